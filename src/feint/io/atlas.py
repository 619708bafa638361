"""Writing explanations to their folder as the blocks come."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from feint.core.batch import Batch
from feint.core.files import write_whole
from feint.io.datasets import DataSet
from feint.io.output import csv_text
from feint.io.pictures import add_strip, magnified, overlay, save_picture
from feint.io.stored import Strip, Unjudged
from feint.lipschitz.counterfactuals import Counterfactuals

SHOWN = 16
PATH = 0, 0.5, 1, 2, 4  # as multiples of the first flip


class Atlas:
    """METHOD.npy has a map for each row of images.csv, and METHOD/ an overlay."""

    def __init__(self, folder: Path, data: DataSet) -> None:
        self.folder, self.data = folder, data
        self.gallery: list[Strip] = []
        self.counterfactuals: list[Strip] = []
        self.unjudged: list[Unjudged] = []
        self.arrays: dict[str, np.memmap] = {}
        self._rows = {index: row for row, index in enumerate(data.indices)}
        self._classes: dict[int, int] = {}

    def add(self, batch: Batch, classes: Tensor, maps: Mapping[str, Tensor]) -> None:
        indices = batch.indices.tolist()
        self._classes.update(zip(indices, classes.tolist(), strict=True))
        for method, values in maps.items():
            if method not in self.arrays:
                path, shape = self.folder / f"{method}.npy", (len(self.data), *values.shape[1:])
                self.arrays[method] = np.lib.format.open_memmap(path, "w+", np.float32, shape)
            self.arrays[method][[self._rows[index] for index in indices]] = values.cpu().numpy()
        for row, (index, image) in enumerate(zip(indices, batch.images, strict=True)):
            pictures = {method: overlay(image, values[row]) for method, values in maps.items()}
            for method, picture in pictures.items():
                save_picture(picture, self.folder / method / f"{self.data.file_stem(index)}.png", None)
            if len(self.gallery) < SHOWN:
                caption = f"Image {self.data.name(index)}: {self.data.class_name(self._classes[index])}"
                add_strip(self.folder, self.gallery, caption, {"image": image} | pictures)

    def add_counterfactuals(self, batch: Batch, found: Counterfactuals) -> None:
        """counterfactuals/ has a strip along the path for each image that has a flip."""
        flips = found.flip.nan_to_num(posinf=0)
        frames = torch.stack([found.at(share * flips) for share in PATH], 1).cpu()
        for row, index in enumerate(batch.indices.tolist()):
            was, aim = (
                self.data.class_name(int(classes[row])).split(",")[0] for classes in (found.prediction, found.targets)
            )
            flip, pictures = float(flips[row]), {"image": frames[row, 0]}
            caption = f"Image {self.data.name(index)}: why {was}, and not {aim}?"
            if flip > 0:
                save_picture(
                    torch.cat(list(frames[row]), 2),
                    self.folder / "counterfactuals" / f"{self.data.file_stem(index)}.png",
                    None,
                )
                pictures |= {
                    f"t = {share * flip:.3g}{', flips' * (share == 1)}": frame
                    for share, frame in zip(PATH[1:], frames[row, 1:], strict=True)
                }
                pictures["change"] = magnified(frames[row, -1] - frames[row, 0])[0]
            else:
                caption += " That is the answer already." if found.flip[row] == 0 else " It never wins along this path."
            if len(self.counterfactuals) < SHOWN:
                add_strip(self.folder, self.counterfactuals, caption, pictures, "path")

    def finish(self) -> None:
        for array in self.arrays.values():
            array.flush()
        rows: list[list[object]] = [["index", "name", "class", "class_name"]]
        for index in self.data.indices:
            number = self._classes.get(index)
            name = "" if number is None else self.data.class_name(number)
            rows.append([index, self.data.name(index), number, name])
        write_whole(self.folder / "images.csv", csv_text(rows))
