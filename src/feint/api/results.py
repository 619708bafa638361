"""How every workflow ends, and `feint.load`."""

import csv
import html
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from feint.core.files import write_whole
from feint.core.findings import Finding, Unjudged
from feint.core.result import Reported
from feint.core.settings import Settings
from feint.data.dataset import DataSet
from feint.runs.config import Config
from feint.runs.schema import Recipe, Stored, read_result
from feint.runs.store import RESULT, Store
from feint.search.diagnosis import of_unjudged

Shown = TypeVar("Shown", bound=Reported)
Write = Callable[[Path], Stored]
"""Writes a result's tables and pictures to a folder, and returns its figures."""
TEXT_COLUMNS = "name", "label_name", "class_name", "clean_prediction", "prediction", "status", "found_by", "error"


class Report:
    """A stored result. Each key of its result.json is an attribute, and `rows` is its images.csv."""

    def __init__(self, folder: Path | Write) -> None:
        self._source = folder

    @cached_property
    def folder(self) -> Path:
        """For a run without `out`, a temporary one."""
        if isinstance(self._source, Path):
            return self._source
        self._temporary = tempfile.TemporaryDirectory(prefix="feint-")
        _store(folder := Path(self._temporary.name), self._source(folder))
        return folder

    @cached_property
    def stored(self) -> Stored:
        return read_result(self.folder)

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """One per image. An empty cell is None."""
        with suppress(FileNotFoundError), open(self.folder / "images.csv", newline="", encoding="utf-8") as file:
            return [{name: _cell(name, text) for name, text in row.items()} for row in csv.DictReader(file)]
        return []

    def plot(self) -> Any:
        """The main chart, as a Matplotlib figure."""
        from feint.report import render  # Matplotlib is slow to import

        return render.plot(self.folder)

    def _repr_html_(self) -> str:
        from feint.report import render

        page = html.escape(render.report_html(self.folder))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 700px; border: 0"></iframe>'

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("folder", "stored"):
            raise AttributeError(name)
        return getattr(self.stored, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *type(self.stored).model_fields]

    def __len__(self) -> int:
        return self.stored.images

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        figures = {name: value for name, value in self.stored if name.endswith(("accuracy", "images", "conclusive"))}
        shown = ", ".join(f"{name}={value}" for name, value in figures.items())
        return f"Report({self.stored.recipe.command}, {shown})"

    def __deepcopy__(self, memo: Any) -> "Report":
        return self

    def __reduce__(self) -> tuple[type, tuple[Path, ...]]:
        """One that is not stored needs the model and the data, which do not belong in a pickle of the result."""
        return (Report, (self._source,)) if isinstance(self._source, Path) else (type(None), ())


def load(folder: str | Path) -> Report:
    """The result in the output folder of any run, from this release or an earlier one."""
    report = Report(Path(folder).parent if Path(folder).name == RESULT else Path(folder))
    report.stored  # noqa: B018
    return report


def _cell(column: str, text: str) -> Any:
    if not text or column in TEXT_COLUMNS:
        return (text[1:] if text.lstrip("' ").startswith(tuple("=+-@\t\r")) and text[0] == "'" else text) or None
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def opened(config: Config, recipe: Callable[[], Recipe]) -> AbstractContextManager[Store | None]:
    """Without `out` nothing is stored, and the recipe is not worked out."""
    return nullcontext() if config.out is None else Store.locate(config, recipe()).claimed()


def published(result: Shown, store: Store | None, write: Write, can_go_on: bool = False) -> Shown:
    """With its report, which is stored now or else made when it is first looked at."""
    if store is not None:
        from feint.report import render

        _store(store.folder, write(store.folder))
        render.write_report(store.folder)
    object.__setattr__(result, "report", Report(write) if store is None else load(store.finish(can_go_on)))
    return result


def _store(folder: Path, stored: Stored) -> None:
    stored = stored.concluded(None) if stored.conclusive is None else stored
    write_whole(folder / RESULT, stored.model_dump_json(indent=2))


def common_fields(
    config: Config, recipe: Recipe, data: DataSet, unjudged: list[Unjudged], warnings: Iterable[Finding], **more: Any
) -> dict[str, Any]:
    """Those of a `StoredWork`, unless `more` says otherwise."""
    fields = {"recipe": recipe, "images": len(data), "unjudged": unjudged, "warnings": list(warnings)}
    return fields | config.origin(data.classifier) | more


def of_inputs(data: DataSet, unjudged: Sequence[Unjudged], images: int | None = None) -> list[Finding]:
    """What the loader had to decide, and the images that were left out."""
    return [*data.classifier.findings, *of_unjudged((image.cause for image in unjudged), images or len(data))]


def labels_and_method(labels: Any, method: Any, usual: Any) -> tuple[Any, Any]:
    """Data that has its own labels leaves their place free, so the method may stand there."""
    entries = labels if isinstance(labels, list | tuple) else [labels]
    if method is None and entries and all(isinstance(each, str | Settings) for each in entries):
        return None, labels
    return labels, usual if method is None else method


def listed(models: Any) -> list[Any]:
    return [] if models is None else list(models) if isinstance(models, list | tuple) else [models]


def named(models: Any, first: int) -> dict[str, Any]:
    """A model that has no name gets a number, counted from `first`."""
    if isinstance(models, Mapping):
        return {str(name): model for name, model in models.items()}
    numbered = enumerate(listed(models), first)
    return {str(each) if isinstance(each, str | Path) else f"model {number}": each for number, each in numbered}


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
