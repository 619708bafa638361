"""Data sets of image files: class folders, a folder without labels, or a single image."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from feint.errors import InputError
from feint.io.images import is_image, read_image
from feint.io.sources import Loader, Source

JUNK_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir")


def file_loaders(paths: Sequence[Path]) -> Callable[[Sequence[int]], Iterator[Loader]]:
    return lambda indices: (partial(read_image, paths[index]) for index in indices)


def from_image(path: Path) -> Source:
    return Source([path.name], file_loaders([path]), [path])


def from_folder(folder: Path) -> Source:
    names = sorted(path.relative_to(folder).as_posix() for path in _images_under(folder))
    if not names:
        raise InputError(f"There are no images in {folder}.")
    loose = [name for name in names if "/" not in name]
    if loose and len(loose) < len(names):
        raise InputError(f"{folder} has class folders, but {loose[0]} lies outside them; move it, or use a labels CSV.")
    paths = [folder / name for name in names]
    labels = None if loose else [name.split("/")[0] for name in names]
    return Source(
        names, file_loaders(paths), paths, labels, place=lambda i: f"The folder {folder / names[i].split('/')[0]}"
    )


def has_images(path: Path) -> bool:
    return path.is_dir() and any(_images_under(path))


def has_class_folders(folder: Path) -> bool:
    return sum(path.is_dir() and _is_wanted(path.name) for path in folder.iterdir()) > 1


def _is_wanted(folder_name: str) -> bool:
    return not folder_name.startswith(".") and folder_name not in JUNK_FOLDERS


def _images_under(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        above = [Path(parent).resolve(), *Path(parent).resolve().parents]
        folders[:] = [name for name in folders if _is_wanted(name) and Path(parent, name).resolve() not in above]
        yield from (Path(parent, name) for name in files if is_image(name))
