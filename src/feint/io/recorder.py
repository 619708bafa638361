"""Writing a run to its folder as the blocks come, so that no pixels pile up in memory."""

import re
from pathlib import Path

import torch
from torch import Tensor

from feint.core.batch import Batch
from feint.core.files import write_whole
from feint.core.result import Result, Status
from feint.core.rows import where_true
from feint.errors import InputError
from feint.io import summary
from feint.io.datasets import DataSet
from feint.io.images import read_image, to_image
from feint.io.output import claim, csv_text
from feint.io.stored import Environment, Exhibit, Recipe, StoredResult

EXHIBITS, EXHIBIT_SIDE = 12, 320


class Recorder:
    def __init__(self, folder: Path, recipe: Recipe, data: DataSet) -> None:
        self.folder, self.recipe, self.data = folder, recipe, data
        self._parts: list[Result] = []
        self._gallery: list[Exhibit] = []
        self._saved: list[tuple[str, int]] = []

    def class_name(self, number: int) -> str:
        names = self.data.class_names or ()
        return names[number] if number < len(names) else str(number)

    def add(self, batch: Batch, result: Result) -> None:
        if not self._parts:  # only now: input that fails at once leaves no folder behind
            if self.recipe.save_images and batch.images.shape[1] not in (1, 3):
                raise InputError(f"--save-images needs images of 1 or 3 channels, not {batch.images.shape[1]}.")
            claim(self.folder, self.recipe)
        self._parts.append(result.without_images())
        broken = where_true(result.has(Status.BROKEN)).tolist()
        # Two of a class only when the last block leaves room, as sorted data would fill the gallery with one.
        is_last = sum(map(len, self._parts)) == len(self.data)
        for repeats in (False, True) if is_last else (False,):
            for row in broken:
                self._exhibit(batch, result, row, repeats)
        for row in where_true(result.grid_distance.isfinite()).tolist():
            self._save(int(batch.indices[row]), result.pixels[row], int(result.labels[row]))

    def finish(self, environment: Environment, seconds: float) -> StoredResult:
        result = Result.join(self._parts)
        names = [_printable(self.data.source.names[index]) for index in self.data.indices]
        own = {
            "recipe": self.recipe,
            "labelled": self.data.labels is not None,
            "saved_images": len(self._saved) if self.recipe.save_images else None,
            "gallery": self._gallery,
            "seconds": seconds,
            "environment": environment,
        }
        stored = StoredResult.model_validate(own | summary.figures(result, names, self.class_name))
        if self._saved:
            write_whole(self.folder / "adversarial" / "labels.csv", csv_text([("filename", "label"), *self._saved]))
        rows = summary.table(result, self.data.indices, names, self.class_name)
        write_whole(self.folder / "images.csv", csv_text(rows))
        write_whole(self.folder / "result.json", stored.model_dump_json(indent=2))
        return stored

    def _exhibit(self, batch: Batch, result: Result, row: int, repeats: bool) -> None:
        if len(self._gallery) == EXHIBITS:
            return
        index, label = int(batch.indices[row]), self.class_name(int(result.labels[row]))
        if any(shown.index == index or (shown.label == label and not repeats) for shown in self._gallery):
            return
        image, adversarial = batch.images[row], result.adversarial[row]
        magnification = 0.5 / max(float((adversarial - image).abs().max()), 1e-9)
        perturbation = 0.5 + (adversarial - image) * magnification
        (self.folder / "gallery").mkdir(exist_ok=True)
        for kind, pixels in (("original", image), ("perturbation", perturbation), ("adversarial", adversarial)):
            picture = to_image((pixels[: 3 if len(pixels) >= 3 else 1] * 255).round().clamp(0, 255).byte())
            picture.thumbnail((EXHIBIT_SIDE, EXHIBIT_SIDE))
            picture.save(self.folder / "gallery" / f"{index}-{kind}.png", compress_level=3)
        self._gallery.append(
            Exhibit(
                index=index,
                name=_printable(self.data.source.names[index]),
                label=label,
                prediction=self.class_name(int(result.prediction[row])),
                distance=float(result.distance[row]),
                magnification=magnification,
                found_by=result.found_by[row],
            )
        )

    def _save(self, index: int, pixels: Tensor, label: int) -> None:
        """The model has been checked on exactly these pixels, so the file must give them back."""
        stem = re.sub(r"[^\w-]", "_", Path(self.data.source.names[index]).stem, flags=re.ASCII)[:80]
        path = self.folder / "adversarial" / (f"{index}.png" if stem == str(index) else f"{index}-{stem}.png")
        path.parent.mkdir(exist_ok=True)
        to_image(pixels).save(path, compress_level=1)
        if not torch.equal(read_image(path, self.data.classifier.geometry, len(pixels)), pixels):
            path.unlink()
            raise OSError(f"{path} did not read back as it was written")
        self._saved.append((path.name, label))


def _printable(name: str) -> str:
    """A file name may hold bytes that are no text."""
    return name.encode(errors="backslashreplace").decode()
