"""Writing explanations to their folder as the blocks come."""

from bisect import bisect_left
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from feint.core.batch import Batch
from feint.core.files import csv_text, drafted, write_whole
from feint.core.findings import Unjudged
from feint.data.dataset import DataSet
from feint.lipschitz.counterfactuals import Counterfactuals
from feint.runs.pictures import magnified, overlay, save_picture, save_strips
from feint.search.diagnosis import NOT_A_NUMBER

SHOWN = 16
PATH = 0, 0.5, 1, 2, 4  # as multiples of the first flip


class MapWriter(ExitStack):
    """METHOD.npy has a map for each row of images.csv, and METHOD/ an overlay. The arrays appear when it is left.

    Without a folder it only keeps what the report shows.
    """

    def __init__(self, folder: Path | None, data: DataSet) -> None:
        super().__init__()
        self.folder, self.data = folder, data
        self.unjudged: list[Unjudged] = []
        self._shown: list[tuple[int, Tensor, dict[str, Tensor]]] = []
        self._paths: list[tuple[str, dict[str, Tensor]]] = []
        self._arrays: dict[str, tuple[BinaryIO, int]] = {}
        self._classes: dict[int, int] = {}

    def add(self, batch: Batch, classes: Tensor, maps: Mapping[str, Tensor]) -> None:
        """A class of -1 marks an image for which the model had no answer."""
        for row, (index, number) in enumerate(zip(batch.indices.tolist(), classes.tolist(), strict=True)):
            if number < 0:
                self.unjudged.append(Unjudged(self.data.name(index), NOT_A_NUMBER))
                continue
            self._classes[index] = number
            if maps and len(self._shown) < SHOWN:
                own = {name: each[row].clone() for name, each in maps.items()}
                self._shown.append((index, batch.images[row].clone(), own))
            if self.folder is not None:
                place, file = bisect_left(self.data.indices, index), f"{self.data.file_stem(index)}.png"
                for method, values in maps.items():
                    self._store(self.folder / f"{method}.npy", place, values[row].float().cpu().numpy())
                    save_picture(overlay(batch.images[row], values[row]), self.folder / method / file, None)

    def _store(self, path: Path, row: int, values: np.ndarray) -> None:
        """Written, not mapped: a mapped file would count as memory, and end the process when the disk is full."""
        if path.name not in self._arrays:
            stream = self.enter_context(drafted(path))
            header = np.lib.format.header_data_from_array_1_0(values) | {"shape": (len(self.data), *values.shape)}
            np.lib.format.write_array_header_1_0(stream, header | {"fortran_order": False})
            self._arrays[path.name] = stream, stream.tell()
            stream.truncate(stream.tell() + len(self.data) * values.nbytes)
        stream, start = self._arrays[path.name]
        stream.seek(start + row * values.nbytes)
        stream.write(values.tobytes())

    def add_counterfactuals(self, batch: Batch, found: Counterfactuals) -> None:
        """counterfactuals/ has a strip along the path for each image that has a flip."""
        flips = found.flip.nan_to_num(posinf=0)
        frames = torch.stack([found.at(share * flips) for share in PATH], 1).cpu()
        for row, index in enumerate(batch.indices.tolist()[: None if self.folder else SHOWN - len(self._paths)]):
            classes = int(found.prediction[row]), int(found.targets[row])
            was, aim = (self.data.class_name(each).split(",")[0] for each in classes)
            flip, pictures = float(flips[row]), {"image": frames[row, 0]}
            caption = f"Image {self.data.name(index)}: why {was}, and not {aim}?"
            if flip > 0:
                if self.folder is not None:
                    path = self.folder / "counterfactuals" / f"{self.data.file_stem(index)}.png"
                    save_picture(torch.cat(list(frames[row]), 2), path, None)
                for share, frame in zip(PATH[1:], frames[row, 1:], strict=True):
                    pictures[f"t = {share * flip:.3g}{', flips' * (share == 1)}"] = frame
                pictures["change"] = magnified(frames[row, -1] - frames[row, 0])[0]
            else:
                caption += " That is the answer already." if found.flip[row] == 0 else " It never wins along this path."
            if len(self._paths) < SHOWN:
                self._paths.append((caption, pictures))

    def finish(self, folder: Path) -> dict[str, Any]:
        """Writes images.csv and the report's pictures, and returns the stored fields that name them."""
        data, names = self.data, {index: self.data.class_name(number) for index, number in self._classes.items()}
        rows = ((index, data.name(index), self._classes.get(index), names.get(index, "")) for index in data.indices)
        write_whole(folder / "images.csv", csv_text([("index", "name", "class", "class_name"), *rows]))
        strips = []
        for index, image, maps in self._shown:
            overlays = {name: overlay(image, each) for name, each in maps.items()}
            strips.append((f"Image {data.name(index)}: {names[index]}", {"image": image} | overlays))
        return {"gallery": save_strips(folder, strips), "counterfactuals": save_strips(folder, self._paths, "path")}
