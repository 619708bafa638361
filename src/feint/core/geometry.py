"""How an image is brought to a model's input size."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Geometry:
    """How an image file becomes the model's input: resized to `resize`, then cropped to `size` at the centre.

    An integer `resize` is the length of the shorter side, a pair is (height, width), and None only crops.
    `channels` is None where the model does not show how many it takes. The last three fields are where
    libraries differ, and their defaults are torchvision's.
    """

    channels: int | None
    size: tuple[int, int]
    resize: int | tuple[int, int] | None
    interpolation: str = "bilinear"
    round_resize: bool = False  # the longer side is rounded, not truncated
    truncate_crop: bool = False  # the crop's corner is truncated, not rounded
    crop_first: bool = False  # `box` is cut out, and then resized to `size`

    def plan(self, height: int, width: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The size to resize an image to, and the crop's top left corner."""
        if isinstance(self.resize, int):
            lengths = [self.resize * side / min(height, width) for side in (height, width)]
            height, width = (round(length) if self.round_resize else int(length) for length in lengths)
        elif self.resize is not None:
            height, width = self.resize
        return (height, width), self._corner(height - self.size[0], width - self.size[1])

    def box(self, height: int, width: int) -> tuple[int, int, int, int]:
        """The left, top, right and bottom of what `crop_first` keeps of an image."""
        assert isinstance(self.resize, int)
        rows, columns = (max(1, int(side / self.resize * min(height, width))) for side in self.size)
        top, left = self._corner(height - rows, width - columns)
        return left, top, left + columns, top + rows

    def _corner(self, spare_rows: int, spare_columns: int) -> tuple[int, int]:
        top, left = spare_rows / 2, spare_columns / 2
        return (int(top), int(left)) if self.truncate_crop else (round(top), round(left))


def declared_layout(sizes: Sequence[int | None]) -> tuple[bool, int | None, Geometry | None]:
    """From the three sizes of one image in a model file: whether the channels are last, their number, and the
    geometry. A size that the file leaves open is None."""
    is_last = sizes[2] in (1, 3) and sizes[0] not in (1, 3)
    channels, height, width = [sizes[2], *sizes[:2]] if is_last else sizes
    return is_last, channels, Geometry(channels, (height, width), (height, width)) if height and width else None
