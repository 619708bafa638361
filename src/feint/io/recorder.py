"""Writing a run to its folder as the blocks come, so that no pixels pile up in memory."""

from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from feint.core.batch import Batch
from feint.core.files import write_whole
from feint.core.result import Result, Status
from feint.core.rows import where_true
from feint.errors import InputError
from feint.explaining.lens import Lens
from feint.explaining.methods import Explainer
from feint.io import summary
from feint.io.datasets import DataSet
from feint.io.images import read_image, to_image
from feint.io.output import claim, csv_text
from feint.io.pictures import magnified, overlay, save_picture
from feint.io.stored import Environment, Exhibit, Recipe, StoredResult

EXHIBITS = 12


class Recorder:
    def __init__(self, folder: Path, recipe: Recipe, data: DataSet) -> None:
        self.folder, self.recipe, self.data = folder, recipe, data
        self._parts: list[Result] = []
        self._gallery: list[Exhibit] = []
        self._saved: list[tuple[str, int]] = []
        self._lens = Lens(data.classifier, recipe.seed)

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
        names = [self.data.name(index) for index in self.data.indices]
        own = {
            "recipe": self.recipe,
            "labelled": self.data.labels is not None,
            "saved_images": len(self._saved) if self.recipe.save_images else None,
            "gallery": self._gallery,
            "seconds": seconds,
            "environment": environment,
        }
        stored = StoredResult.model_validate(own | summary.figures(result, names, self.data.class_name))
        if self._saved:
            write_whole(self.folder / "adversarial" / "labels.csv", csv_text([("filename", "label"), *self._saved]))
        rows = summary.table(result, self.data.indices, names, self.data.class_name)
        write_whole(self.folder / "images.csv", csv_text(rows))
        write_whole(self.folder / "result.json", stored.model_dump_json(indent=2))
        return stored

    def _exhibit(self, batch: Batch, result: Result, row: int, repeats: bool) -> None:
        if len(self._gallery) == EXHIBITS:
            return
        index, label = int(batch.indices[row]), self.data.class_name(int(result.labels[row]))
        if any(shown.index == index or (shown.label == label and not repeats) for shown in self._gallery):
            return
        image, adversarial = batch.images[row], result.adversarial[row]
        perturbation, magnification = magnified(adversarial - image)
        pictures = {"original": image, "perturbation": perturbation, "adversarial": adversarial}
        pair = Batch(torch.stack([image, adversarial]), batch.indices[[row, row]])
        method, maps = self._explain(pair) if result.access == "gradients" else ("", [])
        pictures |= dict(zip(("map-before", "map-after"), map(overlay, pair.images, maps), strict=False))
        for kind, pixels in pictures.items():
            save_picture(pixels, self.folder / "gallery" / f"{index}-{kind}.png")
        self._gallery.append(
            Exhibit(
                index=index,
                name=self.data.name(index),
                label=label,
                prediction=self.data.class_name(int(result.prediction[row])),
                distance=float(result.distance[row]),
                magnification=magnification,
                found_by=result.found_by[row],
                explanation=method,
            )
        )

    def _explain(self, batch: Batch) -> tuple[str, list[Tensor]]:
        """Maps for the predicted classes; none if the model cannot be explained, which must not cost the audit."""
        if self.recipe.command != "audit":
            return "", []
        with suppress(InputError, RuntimeError), self._lens.on(batch) as question:
            method = Explainer().resolved(question.evaluator)
            return method, list(question.maps(Explainer(method)))
        return "", []

    def _save(self, index: int, pixels: Tensor, label: int) -> None:
        """The model has been checked on exactly these pixels, so the file must give them back."""
        stem = self.data.file_stem(index)
        path = self.folder / "adversarial" / f"{stem}.png"
        path.parent.mkdir(exist_ok=True)
        to_image(pixels).save(path, compress_level=1)
        if not torch.equal(read_image(path, self.data.classifier.geometry, len(pixels)), pixels):
            path.unlink()
            raise OSError(f"{path} did not read back as it was written")
        self._saved.append((path.name, label))
