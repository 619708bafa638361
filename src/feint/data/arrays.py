"""Data sets held as arrays: an .npz file, or one of torchvision's."""

import math
import os
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from feint.core.geometry import Geometry
from feint.data import limits
from feint.data.classes import LABEL_NAMES
from feint.data.folders import from_files
from feint.data.images import fit, to_image
from feint.data.sources import Loader, Scale, Source
from feint.data.splits import choose_split, parse_split
from feint.errors import InputError, first_line

NAMED_SETS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10", "imagenet": "ImageNet"}
IMAGE_NAMES = "x", "images", "image", "imgs", "img", "data", "inputs"
Shapes = dict[str, tuple[int, ...]]
DAMAGE = (zipfile.BadZipFile, zipfile.zlib.error, ValueError, EOFError)  # type: ignore[attr-defined]


def from_npz(path: Path, train: bool = False, split: str | None = None) -> Source:
    try:
        with zipfile.ZipFile(path) as archive:
            headers = {}
            for member in filter(lambda name: name.endswith(".npy"), archive.namelist()):
                with archive.open(member) as stream:
                    headers[member.removesuffix(".npy")] = _header(stream)
            shapes = {key: header[0] for key, header in headers.items()}
            splits = _image_keys(path, shapes)
            split = choose_split(path, splits, train, split)
            shape, by_columns, dtype = headers[key := splits[split]]
            _require_images(path, shape, by_columns, dtype)
            names = _label_keys(path, shapes, key, splits)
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
            with zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as stream:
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

    texts, aimed = (None if values is None else _label_texts(values, shape[0], path) for values in (labels, targets))
    numbers, class_names = list(map(str, range(shape[0]))), None if legend is None else list(map(str, legend.flat))
    return Source(
        numbers, loaders, [path], texts, aimed, lambda i: f"Entry {i} of {path}", class_names, split, list(splits)
    )


def _image_keys(path: Path, shapes: Shapes) -> dict[str, str]:
    """The array of images of each split. One that mentions no split goes by its own name."""
    keys = [key for key in shapes if parse_split(key)[1] in IMAGE_NAMES]
    if not keys:
        raise InputError(f"{path} holds {list(shapes)}; name the images `x` and the labels `y`.")
    keys = [key for key in keys if len(shapes[key]) > 2] or keys
    splits = {parse_split(key)[0] for key in keys}
    found = {split: _one_key(path, keys, split, IMAGE_NAMES, "x") for split in sorted(splits)}
    return {split or key.lower(): key for split, key in found.items() if key}


def _label_keys(path: Path, shapes: Shapes, images: str, splits: dict[str, str]) -> tuple[str | None, ...]:
    """The arrays of labels, of targets, and of class names."""
    split = parse_split(images)[0]
    labels = _one_key(path, shapes, split, LABEL_NAMES, "y")
    targets = _one_key(path, shapes, split, ("targets",), "targets")
    legend = _one_key(path, shapes, "", ("classnames",), "classnames")
    elsewhere = {parse_split(key)[0] for key in splits.values()} - {split, ""}
    for key, shape in shapes.items() if labels is None else ():
        if key != legend and parse_split(key)[0] not in elsewhere and len(shape) < 3 and shapes[images][0] in shape:
            name = f"y_{split}" if split else "y"
            raise InputError(f"`{key}` in {path} may hold the labels; name the true classes `{name}`, or remove it.")
    return labels, targets, legend


def _one_key(path: Path, keys: Iterable[str], split: str, aliases: Sequence[str], usual: str) -> str | None:
    found = [key for key in keys if parse_split(key) in [(split, alias) for alias in aliases]]
    found = [key for key in found if parse_split(key)[1] == usual] or found
    if len(found) > 1:
        raise InputError(f"{path} holds both `{found[0]}` and `{found[1]}`; name the one to read `{usual}`.")
    return found[0] if found else None


def from_torchvision(name: str, root: Path | None, train: bool = False, split: str | None = None) -> Source:
    """Downloaded into `root` if need be. ImageNet's held-out split is its validation set."""
    from torchvision import datasets

    if root is None:
        raise InputError(f"Say where {name} is, or may be downloaded to, with --root DIR.")
    splits = "train", "val" if name == "imagenet" else "test"
    split = choose_split(name, splits, train, split)
    try:
        if name == "imagenet":
            data = datasets.ImageNet(root, split=split)
            files, labels = [file for file, _ in data.samples], list(map(str, data.targets))
            names = list(map(os.path.basename, files))
            return from_files(Path(), files, names, labels=labels, split=split, splits=splits)
        data = getattr(datasets, NAMED_SETS[name])(root, train=split == "train", download=True)
    except (RuntimeError, OSError) as error:
        raise InputError(f"{name} is not in {root} and could not be fetched: {first_line(error)}.") from error
    images, labels = np.asarray(data.data), [str(int(label)) for label in data.targets]

    def loaders(indices: Sequence[int]) -> Iterator[Loader]:
        return (partial(_fit_array, images[index]) for index in indices)

    names = list(map(str, range(len(images))))
    return Source(names, loaders, [], labels, class_names=data.classes, split=split, splits=splits)


def _require_images(path: Path, shape: tuple[int, ...], by_columns: bool, dtype: np.dtype) -> None:
    if len(shape) not in (3, 4) or 0 in shape or dtype.kind not in "uif":
        raise InputError(f"The images in {path} must be numbers, (N, H, W, C), (N, C, H, W) or (N, H, W), not {shape}.")
    if math.prod(sorted(shape[1:])[-2:]) > limits.MOST_PIXELS or math.prod(shape[1:]) > 4 * limits.MOST_PIXELS:
        raise InputError(f"The images in {path} are over the limit of {limits.MOST_PIXELS:,} pixels.")
    limits.require_count(path, shape[0])
    if by_columns:
        size = math.prod(shape) * dtype.itemsize
        limits.require_size(f"The Fortran-ordered array in {path}", size, limits.MOST_BYTES_AT_ONCE)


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


def _fit_array(image: np.ndarray, geometry: Geometry | None, channels: int | None, scale: Scale) -> Tensor:
    if image.ndim == 2:
        image = image[None]
    elif image.shape[0] != channels and (image.shape[2] == channels or image.shape[2] <= 4 < image.shape[0]):
        image = image.transpose(2, 0, 1)
    if not np.isfinite(image).all():
        raise InputError("The images contain NaN or infinite values.")
    pixels = torch.from_numpy(np.array(scale(image, 1 if image.dtype.kind == "f" else 255), np.float32, order="C"))
    if len(pixels) == 1 and channels == 3:
        pixels = pixels.expand(3, -1, -1)
    if (geometry is None or pixels.shape[1:] == geometry.size) and channels in (None, len(pixels)):
        return pixels
    if len(pixels) not in (1, 3, 4):
        raise InputError(f"Images of {tuple(pixels.shape)} do not have the model's size, and cannot be resized.")
    return fit(to_image((pixels * 255).round().byte()), geometry, channels)
