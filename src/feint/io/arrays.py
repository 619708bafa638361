"""Data sets held as arrays: an .npz file, or one of torchvision's."""

import math
import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from torch import Tensor

from feint.core.batch import as_pixels
from feint.core.geometry import Geometry
from feint.errors import InputError, first_line
from feint.io import limits
from feint.io.folders import file_loaders
from feint.io.images import fit, to_image
from feint.io.sources import Loader, Source

NAMED_SETS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10", "imagenet": "ImageNet"}
KEYS = {"images": ("x", "images", "x_test"), "labels": ("y", "labels", "y_test"), "targets": ("targets",)}
DAMAGE = (zipfile.BadZipFile, zipfile.zlib.error, ValueError, EOFError)  # type: ignore[attr-defined]


def from_npz(path: Path) -> Source:
    try:
        with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as arrays:
            present = {key.lower(): key for key in arrays.files}
            keys = {role: next((present[k] for k in names if k in present), None) for role, names in KEYS.items()}
            if keys["images"] is None:
                raise InputError(f"{path} holds {arrays.files}; name the images `x` and the labels `y`.")
            with archive.open(keys["images"] + ".npy") as stream:
                shape, by_columns, dtype = _header(stream)
            _require_images(path, shape, by_columns, dtype)
            names = keys["labels"], keys["targets"], present.get("class_names")
            labels, targets, legend = (None if name is None else _small_array(archive, name, path) for name in names)
    except InputError:
        raise
    except DAMAGE as error:
        raise InputError(f"{path} cannot be read as an .npz of plain arrays: {first_line(error)}.") from error
    if labels is None and targets is not None:
        raise InputError(f"{path} has `targets` but no labels; name the true classes `y`.")

    def loaders(indices: Sequence[int]) -> Iterator[Loader]:
        size = math.prod(shape[1:]) * dtype.itemsize
        try:
            with zipfile.ZipFile(path) as archive, archive.open(f"{keys['images']}.npy") as stream:
                if by_columns:  # no image lies in one piece, so it cannot be streamed
                    whole = np.lib.format.read_array(stream)
                    yield from (partial(_fit_array, whole[index]) for index in indices)
                    return
                _header(stream)
                start = stream.tell()
                for index in indices:
                    stream.seek(start + index * size)
                    yield partial(_fit_array, np.frombuffer(stream.read(size), dtype).reshape(shape[1:]))
        except DAMAGE as error:
            raise InputError(f"{path} is damaged: {first_line(error)}.") from error

    columns = (None if values is None else _label_texts(values, shape[0], path) for values in (labels, targets))
    class_names = None if legend is None else list(map(str, legend.flat))
    return Source(
        list(map(str, range(shape[0]))),
        loaders,
        [path],
        next(columns),
        next(columns),
        lambda i: f"Entry {i} of {path}",
        class_names,
    )


def from_torchvision(name: str, root: Path | None, train: bool = False) -> Source:
    """The test or training split, downloaded into `root` if need be; ImageNet is tested on its validation split."""
    from torchvision import datasets

    if root is None:
        raise InputError(f"Say where {name} is, or may be downloaded to, with --root DIR.")
    try:
        if name == "imagenet":
            data = datasets.ImageNet(root, split="train" if train else "val")
            paths = [Path(path) for path, _ in data.samples]
            return Source([path.name for path in paths], file_loaders(paths), paths, list(map(str, data.targets)))
        data = getattr(datasets, NAMED_SETS[name])(root, train=train, download=True)
    except (RuntimeError, OSError) as error:
        raise InputError(f"{name} is not in {root} and could not be fetched: {first_line(error)}.") from error
    images, labels = np.asarray(data.data), [str(int(label)) for label in data.targets]
    return Source(
        [str(index) for index in range(len(images))],
        lambda indices: (partial(_fit_array, images[index]) for index in indices),
        [],
        labels,
        class_names=data.classes,
    )


def _require_images(path: Path, shape: tuple[int, ...], by_columns: bool, dtype: np.dtype) -> None:
    if len(shape) not in (3, 4) or 0 in shape or dtype.kind not in "uif":
        raise InputError(f"The images in {path} must be numbers, (N, H, W, C), (N, C, H, W) or (N, H, W), not {shape}.")
    if math.prod(sorted(shape[1:])[-2:]) > limits.MOST_PIXELS or math.prod(shape[1:]) > 4 * limits.MOST_PIXELS:
        raise InputError(f"The images in {path} are over the limit of {limits.MOST_PIXELS:,} pixels.")
    limits.require_count(path, shape[0])
    if by_columns:
        limits.require_size(
            f"The Fortran-ordered array in {path}", math.prod(shape) * dtype.itemsize, limits.MOST_BYTES_AT_ONCE
        )


def _small_array(archive: zipfile.ZipFile, name: str, path: Path) -> np.ndarray:
    with archive.open(f"{name}.npy") as stream:
        shape, _, dtype = _header(stream)
        limits.require_size(f"`{name}` in {path}", math.prod(shape) * max(1, dtype.itemsize), limits.MOST_TEXT_BYTES)
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    formats = np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(stream) == (1, 0) else formats.read_array_header_2_0
    return read(stream)


def _label_texts(values: np.ndarray, count: int, path: Path) -> list[str]:
    if values.ndim == 2 and values.shape[1] > 1 and values.dtype.kind in "buif" and (values.sum(1) == 1).all():
        values = values.argmax(1)  # one-hot
    if values.size != count:
        raise InputError(f"{path} has {count} images but labels of the shape {values.shape}.")
    return (values.astype(int) if values.dtype == bool else values).astype(str).ravel().tolist()


def _fit_array(image: np.ndarray, geometry: Geometry | None, channels: int | None) -> Tensor:
    if image.ndim == 2:
        image = image[None]
    elif image.shape[0] != channels and (image.shape[2] == channels or image.shape[2] <= 4 < image.shape[0]):
        image = image.transpose(2, 0, 1)
    if image.dtype.kind in "ui" and image.dtype != np.uint8 and image.min() >= 0 and image.max() <= 255:
        image = image.astype(np.uint8)
    pixels = as_pixels(image[None])[0].float()
    if len(pixels) == 1 and channels == 3:
        pixels = pixels.expand(3, -1, -1)
    if (geometry is None or pixels.shape[1:] == geometry.size) and channels in (None, len(pixels)):
        return pixels
    if len(pixels) not in (1, 3, 4):
        raise InputError(f"Images of {tuple(pixels.shape)} do not have the model's size, and cannot be resized.")
    return fit(to_image((pixels * 255).round().byte()), geometry, channels)
