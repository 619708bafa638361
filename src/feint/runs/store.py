"""A run's output folder. It belongs to one run at a time, and a finished result gives way only to a whole new one."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError
from torch import Tensor

from feint.core.checkpoint import CHECKPOINT, Checkpoint
from feint.core.files import digest, write_whole
from feint.engine.signature import are_alike
from feint.errors import InputError, first_line
from feint.explaining.methods import METHODS
from feint.runs.config import Config
from feint.runs.schema import Recipe, RunFile, read_result

RESULT, RUN, PROGRESS, REPLACEMENT, LOCK = "result.json", "run.json", "progress", ".replacement", ".lock"
COMMON_FILES = RESULT, RUN, f"{PROGRESS}/*", CHECKPOINT, "report.html", "images.csv", "gallery/*.png"
EXAMPLES = "adversarial/*.png", "adversarial/labels.csv"
PATHS = {"model", "data", "surrogates"}  # of a recipe; the same files may be reached by another path
OWN_FILES = {
    "audit": EXAMPLES,
    "attack": EXAMPLES,
    "compare": ("comparison.csv", "comparison.md", "transfer.csv"),
    "explain": ("counterfactuals/*.png", *(name + ending for name in METHODS for ending in (".npy", "/*.png"))),
    "universal": (*EXAMPLES, "unfooled/*.png", "perturbation.png", "perturbation.safetensors", "generator.safetensors"),
    "train": ("model.json", "model.safetensors", "model.pt2"),
}


@dataclass(frozen=True)
class Store:
    """The run writes to `folder`, which lies inside `target` for as long as that holds the result to replace."""

    recipe: Recipe
    target: Path
    folder: Path
    overwrite: bool

    @classmethod
    def locate(cls, config: Config, recipe: Recipe) -> "Store":
        """Without a name for the folder, the first one named after the run that holds no finished result."""
        stem = f"feint-{recipe.command}-{_identity(recipe)[:8]}"
        names = (Path(f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
        free = (name for name in names if config.overwrite or not _is_finished(name))
        target = config.out if isinstance(config.out, Path) else next(free)
        return cls(recipe, target, target / REPLACEMENT if _is_finished(target) else target, config.overwrite)

    @contextmanager
    def claimed(self) -> Iterator["Store"]:
        """A run that fails before it has stored any work leaves nothing behind."""
        if self.target.exists() and not self.target.is_dir():
            raise InputError(f"{self.target} is a file; --out names a folder.")
        is_new, lock = not self.target.exists(), FileLock(self.target / LOCK, timeout=0)
        try:
            self.target.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            problem = f"Another run is writing to {self.target}"
            raise InputError(f"{problem}; wait for it, or choose another --out.") from None
        except OSError as error:
            cause = error.strerror or first_line(error)
            raise InputError(f"{self.target} cannot be written to ({cause}); choose another --out.") from error
        try:
            self._make_room()
            try:
                yield self
            except BaseException:
                self._remove_if_unused()
                raise
        finally:
            with suppress(OSError):
                (self.target / LOCK).unlink()
            lock.release()
            with suppress(OSError):  # only an empty folder goes
                self.target.rmdir() if is_new else None

    def checkpoint(self, name: str = CHECKPOINT) -> Checkpoint:
        return Checkpoint(self.folder / name, _identity(self.recipe))

    def require_same_model(self, signature: Tensor, number: int = 0) -> None:
        """The recipe cannot see into a service, or into code that the model's file imports."""
        checkpoint = self.checkpoint(f"{PROGRESS}/signature-{number}.safetensors")
        if (stored := checkpoint.read()) is not None and are_alike(stored[0]["model"]["signature"], signature):
            return
        if stored is not None and not (self.overwrite and number == 0):
            raise InputError(
                f"{self.target} holds a different run: the model no longer gives the scores that it gave then; "
                "choose another --out."
            )
        if stored is not None:
            self._remove(self.folder, keep=RUN)
        checkpoint.write({"model": {"signature": signature}}, {})

    def finish(self, can_go_on: bool) -> Path:
        """Once the result is written. Returns the folder that holds it."""
        if not can_go_on:
            shutil.rmtree(self.folder / PROGRESS, ignore_errors=True)
            (self.folder / CHECKPOINT).unlink(missing_ok=True)
        if self.folder != self.target and _is_finished(self.folder):
            self._remove(self.target, keep=RUN)
            _move_up(self.folder)
        return self.folder if self.folder.exists() else self.target

    def _make_room(self) -> None:
        if (self.target / REPLACEMENT / RESULT).exists() and not (self.target / RESULT).exists():
            _move_up(self.target / REPLACEMENT)  # a stop came between removing the old result and moving the new
        if any(not path.name.startswith(".") for path in self.target.iterdir()):
            if (theirs := _recipe(self.target)) is None:
                raise InputError(f"{self.target} holds files that this run did not write; choose another --out.")
            changed, remedy = _differences(self.recipe, theirs), "choose another --out"
            remedy += ", or replace it with --overwrite" * (theirs.command == self.recipe.command)
            if changed and not (self.overwrite and theirs.command == self.recipe.command):
                raise InputError(f"{self.target} holds a different run (another {changed}); {remedy}.")
            if _is_finished(self.target) and not (self.overwrite and self.folder != self.target):
                raise InputError(f"{self.target} holds a finished result; {remedy}.")
        self.folder.mkdir(exist_ok=True)
        if (theirs := _recipe(self.folder)) is None or _differences(self.recipe, theirs):
            self._remove(self.folder)
        elif not (self.folder / PROGRESS).exists():  # nothing is taken up, so no earlier picture may stay
            self._remove(self.folder, keep=RUN)
        write_whole(self.folder / RUN, RunFile(recipe=self.recipe).model_dump_json(indent=2))

    def _remove(self, folder: Path, keep: str = "") -> None:
        """What this command writes, and nothing else that the user has put there."""
        for pattern in (*COMMON_FILES, *OWN_FILES.get(self.recipe.command, ())):
            for path in list(folder.glob(pattern)) if pattern != keep else ():
                path.unlink()
            with suppress(OSError):  # only an empty folder goes
                (folder / pattern).parent.rmdir() if "/" in pattern else None

    def _remove_if_unused(self) -> None:
        files = (path for path in self.folder.rglob("*") if path.is_file())
        if all(path.name in (RUN, LOCK) or path.name.startswith("signature-") for path in files):
            self._remove(self.folder)
            if self.folder != self.target:
                shutil.rmtree(self.folder, ignore_errors=True)


def _identity(recipe: Recipe) -> str:
    return digest(recipe.model_dump_json(exclude=PATHS).encode())


def _differences(ours: Recipe, theirs: Recipe) -> str:
    changed = [name for name, value in ours if value != getattr(theirs, name) and name not in PATHS]
    return ", ".join(name.removesuffix("_sha256").replace("_", " ") for name in changed)


def _recipe(folder: Path) -> Recipe | None:
    with suppress(FileNotFoundError, ValidationError):
        return RunFile.model_validate_json((folder / RUN).read_bytes()).recipe
    return None


def _is_finished(folder: Path) -> bool:
    """A run that could not judge its images is not, and may simply be given again."""
    with suppress(InputError):
        return not read_result(folder).is_unjudged
    return (folder / RESULT).exists()


def _move_up(folder: Path) -> None:
    for path in sorted(filter(Path.is_file, folder.rglob("*")), key=lambda path: path.name == RESULT):
        (place := folder.parent / path.relative_to(folder)).parent.mkdir(exist_ok=True)
        path.replace(place)
    shutil.rmtree(folder)
