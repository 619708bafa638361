"""Image files and arrays, brought to a model's input size."""

import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile
from torch import Tensor

from feint.core.files import drafted
from feint.core.geometry import Geometry
from feint.data import limits
from feint.data.sources import Scale
from feint.errors import first_line

FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".pbm"}
UNSUPPORTED_SUFFIXES = {".heic", ".heif", ".avif", ".jxl", ".jp2"}
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIXTEEN_BITS = re.compile(r"(?<=;16)[BLN]")  # in Pillow's raw modes, the order of the bytes

# Pillow warns at a size just above our limit, which refuses such a file anyway.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


class UnreadableImage(Exception):
    """One image is lost; the run goes on and says so."""


def is_image(name: str) -> bool:
    """Formats that feint cannot read count too, so that they are reported and not passed over."""
    return not name.startswith(".") and os.path.splitext(name)[1].lower() in SUFFIXES | UNSUPPORTED_SUFFIXES


def by_convention(values: np.ndarray, white: int | None) -> np.ndarray:
    if white is None:
        raise UnreadableImage("its type of pixel has no agreed brightness")
    return values if white == 1 else values.astype(np.float32) / white


def read_image(
    file: Path | bytes, geometry: Geometry | None, channels: int | None, scale: Scale = by_convention
) -> Tensor:
    """uint8 (C, H, W), as a viewer shows it: upright, and with transparency on white. `scale` is for over 8 bits."""
    with _decoding():
        image, values, white = _decode(file)
    if values is not None:
        image = _eight_bit(image, values, white, scale)
    with _decoding():
        return fit(image, geometry, channels)


def fit(image: Image.Image, geometry: Geometry | None, channels: int | None) -> Tensor:
    """An image that has the model's input size already is left alone, so saved examples read back unchanged."""
    is_grey = channels == 1 if channels else Image.getmodebase(image.mode) == "L" and image.mode != "P"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if is_grey else "RGB")
    if geometry is not None and (image.height, image.width) != geometry.size:
        image = _resize_and_crop(image, geometry)
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def to_image(pixels: Tensor) -> Image.Image:
    """From uint8 (C, H, W) with one or three channels."""
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())


def write_image(pixels: Tensor, path: Path, side: int | None = None) -> None:
    """A PNG, shrunk to `side` if it is larger."""
    picture = to_image(pixels)
    if side is not None:
        picture.thumbnail((side, side))
    path.parent.mkdir(exist_ok=True)
    with drafted(path) as stream:
        picture.save(stream, "PNG", compress_level=1)


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise UnreadableImage("no such file") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage(f"not one of {', '.join(FORMATS)}") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"it is over the limit of {limits.MOST_PIXELS:,} pixels") from error
    except MemoryError:
        raise
    except Exception as error:  # on a damaged file, Pillow's parsers raise all kinds
        raise UnreadableImage(first_line(error)) from error


def _open(file: Path | bytes) -> ImageFile.ImageFile:
    if isinstance(file, Path) and not file.is_file():  # a pipe would never end
        raise FileNotFoundError
    limits.require_size("it", file.stat().st_size if isinstance(file, Path) else len(file), limits.MOST_IMAGE_BYTES)
    return Image.open(file if isinstance(file, Path) else io.BytesIO(file), formats=FORMATS)


def _decode(file: Path | bytes) -> tuple[Image.Image, np.ndarray | None, int | None]:
    """The image and, if it has more than 8 bits, its values and their type's white."""
    with _open(file) as opened:
        if opened.width * opened.height > limits.MOST_PIXELS:
            raise ValueError(f"{opened.width} x {opened.height} is over the limit of {limits.MOST_PIXELS:,} pixels")
        is_deep = any(SIXTEEN_BITS.search(str(tile.args)) for tile in opened.tile[:1])
        image = _upright(opened)
    if image.mode == "F" and not np.isfinite(np.asarray(image)).all():
        raise ValueError("it has NaN or infinite pixels")
    if image.mode.startswith("I") or image.mode == "F":
        is_unsigned = image.mode.startswith("I;16") or opened.format == "PPM"
        return image, np.asarray(image), 1 if image.mode == "F" else 65535 if is_unsigned else None
    if is_deep and image.mode in ("RGB", "RGBA"):
        return image, np.asarray(image)[..., :3].astype(np.uint16) << 8 | _low_bytes(file), 65535
    return image, None, 255


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's exif_transpose also writes the other tags again, and fails on any of an unusual type."""
    image.load()
    turn = UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image.copy() if turn is None else image.transpose(turn)


def _low_bytes(file: Path | bytes) -> np.ndarray:
    """Of 16-bit colour Pillow keeps the high bytes. Told the opposite order, it keeps the low ones."""

    def swapped(mode: str) -> str:
        if mode == "LA;16B":
            return "RGBA"
        return SIXTEEN_BITS.sub(lambda order: "L" if order[0] == "B" else "B", mode)

    with _open(file) as image:
        is_grey = image.tile[0].args == "LA;16B"
        image.tile = [
            tile._replace(args=swapped(args) if isinstance(args, str) else (swapped(args[0]), *args[1:]))
            for tile in image.tile
            if (args := tile.args)
        ]
        return np.asarray(_upright(image))[..., [1, 1, 1] if is_grey else [0, 1, 2]]


def _eight_bit(image: Image.Image, values: np.ndarray, white: int | None, scale: Scale) -> Image.Image:
    """Pillow's own conversion clips at 255."""
    scaled = scale(values, white)
    if values.ndim == 2:
        levels = np.where(values == image.info.get("transparency"), 255, scaled * 255)
        return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    colours = np.array(image)
    colours[..., :3] = (scaled * 256).clip(0, 255)  # at full range, the high byte, as in every loader built on Pillow
    image.frombytes(colours.tobytes())
    return image


def _resize_and_crop(image: Image.Image, geometry: Geometry) -> Image.Image:
    if geometry.crop_first:
        image = image.crop(geometry.box(image.height, image.width))
        return image.resize(geometry.size[::-1], Image.Resampling[geometry.interpolation.upper()])
    (height, width), (top, left) = geometry.plan(image.height, image.width)
    if height * width > limits.MOST_PIXELS:
        raise ValueError(f"{image.width} x {image.height} is too narrow to resize")
    image = image.resize((width, height), Image.Resampling[geometry.interpolation.upper()])
    return image.crop((left, top, left + geometry.size[1], top + geometry.size[0]))
