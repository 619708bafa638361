"""Writing an audit or an attack to its folder, so that no pixels pile up in memory."""

from pathlib import Path

import torch
from torch import Tensor

from feint.comparing.bout import Part
from feint.core.files import write_whole
from feint.core.result import Result
from feint.core.rows import where_true
from feint.data.files import DataSet
from feint.data.images import read_image, write_image
from feint.explaining.batch import Lens
from feint.runs import summary
from feint.runs.gallery import Gallery
from feint.runs.schema import Environment, Recipe, StoredResult
from feint.runs.store import claim, csv_text


class Recorder:
    def __init__(self, folder: Path, recipe: Recipe, data: DataSet) -> None:
        self.folder, self.recipe, self.data, self.gallery = folder, recipe, data, Gallery()

    def save_images(self, part: Part) -> None:
        """The model has been checked on exactly these pixels, so each file must give them back."""
        claim(self.folder, self.recipe)
        for row in _saved_rows(part.result).tolist():
            path, pixels = self._path(int(part.indices[row])), part.result.pixels[row]
            write_image(pixels, path)
            if not torch.equal(read_image(path, self.data.classifier.geometry, len(pixels)), pixels):
                path.unlink()
                raise OSError(f"{path} did not read back as it was written")

    def finish(self, result: Result, environment: Environment, seconds: float) -> StoredResult:
        data, names = self.data, [self.data.name(index) for index in self.data.indices]
        saved = [(self._path(data.indices[row]).name, int(result.labels[row])) for row in _saved_rows(result).tolist()]
        is_explained = self.recipe.command == "audit" and result.access == "gradients"
        lens = Lens(data.classifier, self.recipe.seed) if is_explained else None
        own = {
            "recipe": self.recipe,
            "labelled": data.labels is not None,
            "saved_images": len(saved) if self.recipe.save_images else None,
            "gallery": self.gallery.draw(self.folder, data, result, lens),
            "seconds": seconds,
            "environment": environment,
        }
        if saved:
            write_whole(self.folder / "adversarial" / "labels.csv", csv_text([("filename", "label"), *saved]))
        write_whole(self.folder / "images.csv", csv_text(summary.table(result, data.indices, names, data.class_name)))
        return StoredResult.model_validate(own | summary.figures(result, data.unjudged(result.errors), data.class_name))

    def _path(self, index: int) -> Path:
        return self.folder / "adversarial" / f"{self.data.file_stem(index)}.png"


def _saved_rows(result: Result) -> Tensor:
    return where_true(result.grid_distance.isfinite())
