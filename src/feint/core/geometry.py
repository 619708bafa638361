"""How an image is brought to a model's input size."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Geometry:
    """How an image file becomes the model's input: resized to `resize`, then cropped to `size` at the centre.

    An integer `resize` is the length of the shorter side; a pair is (height, width).
    """

    channels: int
    size: tuple[int, int]
    resize: int | tuple[int, int]
    interpolation: str = "bilinear"

    def plan(self, height: int, width: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The size to resize an image to, and the crop's top left corner, as torchvision computes them."""
        if isinstance(self.resize, int):
            height, width = (int(self.resize * side / min(height, width)) for side in (height, width))
        else:
            height, width = self.resize
        return (height, width), (round((height - self.size[0]) / 2), round((width - self.size[1]) / 2))
