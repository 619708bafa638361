"""Image files and arrays, brought to a model's input size."""

import io
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from feint.core.files import drafted
from feint.core.geometry import Geometry
from feint.errors import first_line
from feint.io import limits

FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
SUFFIXES = frozenset(
    [".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".pbm"]
)
UNSUPPORTED_SUFFIXES = frozenset({".heic", ".heif", ".avif", ".jxl", ".jp2"})

# Pillow warns at a size just above our limit, which refuses such a file anyway.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


class UnreadableImage(Exception):
    """One image is lost; the run goes on and says so."""


def is_image(name: str) -> bool:
    """Formats that feint cannot read count too, so that they are reported and not passed over."""
    return not name.startswith(".") and Path(name).suffix.lower() in SUFFIXES | UNSUPPORTED_SUFFIXES


def read_image(file: Path | bytes, geometry: Geometry | None, channels: int | None) -> Tensor:
    """uint8 (C, H, W), as a viewer shows it: upright, and with transparency on white."""
    try:
        if isinstance(file, Path) and not file.is_file():  # a pipe would never end
            raise FileNotFoundError
        limits.require_size("it", file.stat().st_size if isinstance(file, Path) else len(file), limits.MOST_IMAGE_BYTES)
        with Image.open(file if isinstance(file, Path) else io.BytesIO(file), formats=FORMATS) as image:
            if image.width * image.height > limits.MOST_PIXELS:
                raise ValueError(f"{image.width} x {image.height} is over the limit of {limits.MOST_PIXELS:,} pixels")
            return fit(ImageOps.exif_transpose(image), geometry, channels)
    except FileNotFoundError as error:
        raise UnreadableImage("no such file") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage(f"not one of {', '.join(FORMATS)}") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"it is over the limit of {limits.MOST_PIXELS:,} pixels") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise UnreadableImage(first_line(error)) from error


def fit(image: Image.Image, geometry: Geometry | None, channels: int | None) -> Tensor:
    """An image that has the model's input size already is left alone, so saved examples read back unchanged."""
    is_grey = channels == 1 if channels else Image.getmodebase(image.mode) == "L" and image.mode != "P"
    image = _eight_bit(image).convert("L" if is_grey else "RGB")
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


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion clips these at 255
        values = np.asarray(image)
        if image.mode == "F" and values.max() > 1:
            raise ValueError("floating-point pixels above 1 have no agreed brightness")
        levels = values * 255 if image.mode == "F" else values / 257
        levels = np.where(values == image.info.get("transparency"), 255, levels)
        return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _resize_and_crop(image: Image.Image, geometry: Geometry) -> Image.Image:
    (height, width), (top, left) = geometry.plan(image.height, image.width)
    if height * width > limits.MOST_PIXELS:
        raise ValueError(f"{image.width} x {image.height} is too narrow to resize")
    image = image.resize((width, height), Image.Resampling[geometry.interpolation.upper()])
    return image.crop((left, top, left + geometry.size[1], top + geometry.size[0]))
