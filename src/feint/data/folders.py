"""Data sets of image files: class folders, a folder without labels, or a single image."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from feint.data.images import is_image, read_image
from feint.data.sources import Source
from feint.data.splits import parse_split
from feint.errors import InputError

JUNK_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir")


def from_files(folder: Path, files: Sequence[str], names: Sequence[str] | None = None, **fields: Any) -> Source:
    """A Path takes several times the memory of its text, so each is made when it is needed."""

    def path(index: int) -> Path:
        return folder / files[index]

    return Source(names or files, lambda indices: (partial(read_image, path(i)) for i in indices), path, **fields)


def from_folder(folder: Path) -> Source:
    names = sorted(images_under(folder))
    if not names:
        raise InputError(f"There are no images in {folder}.")
    loose = [name for name in names if "/" not in name]
    if loose and len(loose) < len(names):
        raise InputError(f"{folder} has class folders, but {loose[0]} lies outside them; move it, or use a labels CSV.")
    labels = None if loose else [sys.intern(name.split("/")[0]) for name in names]
    return from_files(folder, names, labels=labels, place=lambda i: f"The folder {folder / names[i].split('/')[0]}")


def split_folders(folder: Path) -> dict[str, Path]:
    """Names that differ only in their split, as train and val do. One `train` among other folders is a class."""
    filled = [path for path in subfolders(folder) if has_images(path)]
    families = defaultdict[str, dict[str, Path]](dict)
    for path in filled:
        split, rest = parse_split(path.name)
        if split:
            families[rest][split] = path
    if len(filled) == 1 and "" in families and subfolders(filled[0]):
        return families[""]
    splits = max(families.values(), key=len, default={})
    if len(splits) < 2:
        return {}
    if others := [path.name for path in filled if path not in splits.values()]:
        raise InputError(
            f"{folder} has folders that look like splits ({', '.join(splits)}) beside {others[0]}; "
            "give one split by its path or, if they are classes, use a labels CSV."
        )
    return splits


def has_images(path: Path) -> bool:
    return path.is_dir() and any(images_under(path))


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and _is_wanted(Path(entry)))


def images_under(folder: Path, depth: int = sys.maxsize) -> Iterator[str]:
    """Relative to the folder, with forward slashes."""

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        above, parts = [Path(parent).resolve(), *Path(parent).resolve().parents], Path(parent).relative_to(folder).parts
        inner = [Path(parent, name) for name in folders if len(parts) < depth]
        folders[:] = [path.name for path in inner if _is_wanted(path) and path.resolve() not in above]
        yield from ("/".join([*parts, name]) for name in files if is_image(name))


def _is_wanted(folder: Path) -> bool:
    """A folder with a run.json is feint's own output."""
    return not (folder.name.startswith(".") or folder.name in JUNK_FOLDERS or os.path.exists(folder / "run.json"))
