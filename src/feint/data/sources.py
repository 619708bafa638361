"""What a data set is before its pixels are read: names, labels as written, and a way to get each image."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from feint.core.geometry import Geometry

Scale = Callable[[np.ndarray, int | None], np.ndarray]
"""Brings stored values to [0, 1], given the value that is white by their type's convention, if it has one."""

Loader = Callable[[Geometry | None, int | None, Scale], Tensor]
"""Gives one image (C, H, W) for a model's geometry and number of channels. May run in another thread."""


@dataclass(frozen=True)
class Source:
    names: Sequence[str]
    loaders: Callable[[Sequence[int]], Iterator[Loader]]  # for rising indices
    files: Sequence[Path] | Callable[[int], Path]  # the few that hold all the images, or each image's own
    labels: Sequence[str] | None = None
    targets: Sequence[str] | None = None
    place: Callable[[int], str] = "Image {}".format  # where an image's label is written, for messages
    class_names: Sequence[str] | None = None  # for labels that are numbers
    split: str | None = None
    splits: Sequence[str] = ()  # all that there were to choose from
    pixel_range: tuple[float, float] | None = None  # as the user states it
    spec: str = ""  # the DATA that it was opened from

    @property
    def has_file_per_image(self) -> bool:
        return callable(self.files)

    def paths(self, indices: Iterable[int]) -> Iterator[Path]:
        return map(self.files, indices) if callable(self.files) else iter(self.files)
