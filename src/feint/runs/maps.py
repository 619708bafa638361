"""Writing explanations to their folder as the blocks come."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from feint.core.batch import Batch
from feint.core.files import drafted, write_whole
from feint.data.files import DataSet
from feint.lipschitz.counterfactuals import Counterfactuals
from feint.runs.pictures import add_strip, magnified, overlay, save_picture
from feint.runs.schema import Recipe, Strip, Unjudged
from feint.runs.store import claim, csv_text
from feint.search.block import NOT_A_NUMBER

SHOWN = 16
PATH = 0, 0.5, 1, 2, 4  # as multiples of the first flip


class Atlas(ExitStack):
    """METHOD.npy has a map for each row of images.csv, and METHOD/ an overlay. The arrays appear when it is left."""

    def __init__(self, folder: Path, recipe: Recipe, data: DataSet) -> None:
        super().__init__()
        self.folder, self.recipe, self.data = folder, recipe, data
        self.gallery: list[Strip] = []
        self.counterfactuals: list[Strip] = []
        self.unjudged: list[Unjudged] = []
        self._arrays: dict[str, tuple[BinaryIO, int]] = {}
        self._rows = {index: row for row, index in enumerate(data.indices)}
        self._classes: dict[int, int] = {}

    def add(self, batch: Batch, classes: Tensor, maps: Mapping[str, Tensor]) -> None:
        """A class of -1 marks an image for which the model had no answer."""
        claim(self.folder, self.recipe)  # only now: input that fails at once leaves no folder behind
        for row, (index, image) in enumerate(zip(batch.indices.tolist(), batch.images, strict=True)):
            if classes[row] < 0:
                self.unjudged.append(Unjudged(name=self.data.name(index), cause=NOT_A_NUMBER))
                continue
            self._classes[index] = int(classes[row])
            for method, values in maps.items():
                self._store(method, self._rows[index], values[row].float().cpu().numpy())
            pictures = {method: overlay(image, values[row]) for method, values in maps.items()}
            for method, picture in pictures.items():
                save_picture(picture, self.folder / method / f"{self.data.file_stem(index)}.png", None)
            if len(self.gallery) < SHOWN:
                caption = f"Image {self.data.name(index)}: {self.data.class_name(self._classes[index])}"
                add_strip(self.folder, self.gallery, caption, {"image": image} | pictures)

    def _store(self, method: str, row: int, values: np.ndarray) -> None:
        """Written, not mapped: a mapped file would count as memory, and end the process when the disk is full."""
        if method not in self._arrays:
            stream = self.enter_context(drafted(self.folder / f"{method}.npy"))
            header = np.lib.format.header_data_from_array_1_0(values) | {"shape": (len(self.data), *values.shape)}
            np.lib.format.write_array_header_1_0(stream, header | {"fortran_order": False})
            self._arrays[method] = stream, stream.tell()
            stream.truncate(stream.tell() + len(self.data) * values.nbytes)
        stream, start = self._arrays[method]
        stream.seek(start + row * values.nbytes)
        stream.write(values.tobytes())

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
        rows: list[list[object]] = [["index", "name", "class", "class_name"]]
        for index in self.data.indices:
            number = self._classes.get(index)
            name = "" if number is None else self.data.class_name(number)
            rows.append([index, self.data.name(index), number, name])
        write_whole(self.folder / "images.csv", csv_text(rows))
