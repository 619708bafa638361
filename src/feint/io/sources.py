"""What a data set is before its pixels are read: names, labels as written, and a way to get each image."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from feint.core.geometry import Geometry

Loader = Callable[[Geometry | None, int | None], Tensor]
"""Gives one image (C, H, W) for a model's geometry and number of channels. May run in another thread."""


@dataclass(frozen=True)
class Source:
    names: Sequence[str]
    loaders: Callable[[Sequence[int]], Iterator[Loader]]  # for rising indices
    files: Sequence[Path]  # one per image, or the few that hold them all
    labels: Sequence[str] | None = None
    targets: Sequence[str] | None = None
    place: Callable[[int], str] = "Image {}".format  # where an image's label is written, for messages
    class_names: Sequence[str] | None = None  # for labels that are numbers

    @property
    def has_file_per_image(self) -> bool:
        return len(self.files) == len(self.names)
