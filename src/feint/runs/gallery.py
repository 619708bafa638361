"""The examples of an audit or an attack that are written as pictures."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from feint.core.batch import Batch
from feint.core.files import csv_text, write_whole
from feint.core.result import Result, Status
from feint.core.rows import where_true
from feint.data.dataset import DataSet
from feint.data.images import read_image, write_image
from feint.engine.evaluator import Evaluator
from feint.errors import InputError
from feint.explaining.batch import explaining
from feint.explaining.methods import Explainer
from feint.runs.pictures import magnified, overlay, save_picture
from feint.runs.schema import Exhibit

EXHIBITS = 12


class Gallery:
    """The report shows the first example of each class, as sorted data would fill it with one; then the first others.

    With a folder to `save_in`, every 8-bit example is written there as it comes.
    """

    def __init__(self, data: DataSet, save_in: Path | None) -> None:
        self._data, self._saved = data, save_in and save_in / "adversarial"
        self._examples: dict[int, Tensor] = {}
        self._first_of_class: dict[int, int] = {}

    def take(self, indices: Sequence[int], part: Result) -> dict[int, Tensor]:
        """From a fresh block, the examples that may be shown, by index."""
        for row in where_true(part.grid_distance.isfinite()).tolist() if self._saved else ():
            write_image(pixels := part.pixels[row].cpu(), path := self._path(indices[row]))
            if not torch.equal(read_image(path, None, len(pixels)), pixels):  # the model was checked on exactly these
                path.unlink()
                raise OSError(f"{path} did not read back as it was written")
        classes, found, labels = set(self._first_of_class), dict[int, Tensor](), part.labels.tolist()
        for row in (row for row, status in enumerate(part.status) if status is Status.BROKEN):
            if (len(classes) < EXHIBITS and labels[row] not in classes) or len(self._examples) + len(found) < EXHIBITS:
                classes.add(labels[row])
                found[indices[row]] = part.adversarial[row].to("cpu", copy=True)
        return found

    def keep(self, indices: Sequence[int], part: Result, examples: dict[int, Tensor]) -> None:
        for index in sorted(examples):
            self._examples[index] = examples[index]
            self._first_of_class.setdefault(int(part.labels[indices.index(index)]), index)

    def list_saved(self, result: Result) -> int | None:
        """Writes the table that makes the saved examples a DATA, and returns their number."""
        if self._saved is None:
            return None
        rows = where_true(result.grid_distance.isfinite()).tolist()
        labels = {self._path(self._data.indices[row]).name: int(result.labels[row]) for row in rows}
        for path in self._saved.glob("*.png"):  # from a block that was done again after a stop
            if path.name not in labels:
                path.unlink()
        if labels:
            write_whole(self._saved / "labels.csv", csv_text([("filename", "label"), *labels.items()]))
        return len(labels)

    def _path(self, index: int) -> Path:
        assert self._saved is not None
        return self._saved / f"{self._data.file_stem(index)}.png"

    def draw(self, folder: Path, result: Result, with_maps: bool, seed: int) -> list[Exhibit]:
        data = self._data
        indices = sorted([*dict.fromkeys([*self._first_of_class.values(), *self._examples])][:EXHIBITS])
        if not indices:
            return []
        images, examples = data.pixels(indices).cpu(), torch.stack([self._examples[index] for index in indices])
        both = Batch(torch.cat([images, examples]), torch.tensor(2 * indices))
        method, overlays = _explained(data, both, seed) if with_maps else ("", [])
        exhibits = []
        for place, index in enumerate(indices):
            perturbation, magnification = magnified(examples[place] - images[place])
            pictures = {"original": images[place], "perturbation": perturbation, "adversarial": examples[place]}
            pictures |= dict(zip(("map-before", "map-after"), overlays[place :: len(indices)], strict=False))
            for kind, pixels in pictures.items():
                save_picture(pixels, folder / "gallery" / f"{index}-{kind}.png")
            row = data.indices.index(index)
            exhibits.append(
                Exhibit(
                    index=index,
                    name=data.name(index),
                    label=data.class_name(int(result.labels[row])),
                    prediction=data.class_name(int(result.prediction[row])),
                    distance=float(result.distance[row]),
                    magnification=magnification,
                    found_by=result.found_by[row],
                    explanation=method,
                )
            )
        return exhibits


def _explained(data: DataSet, batch: Batch, seed: int) -> tuple[str, list[Tensor]]:
    """Maps for the predicted classes; none if the model cannot be explained, which must not cost the audit."""
    with suppress(InputError, RuntimeError):
        evaluator = Evaluator(data.classifier, batch.images, seed=seed, judges=False)
        with explaining(evaluator, batch, None, seed) as explained:
            method = Explainer().resolved(evaluator)
            if (maps := explained.maps(Explainer(method))).flatten(1).any(1).all():
                return method, list(map(overlay, batch.images, maps))
    return "", []
