"""From the names in a labels table to the files that they stand for."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from feint.data.folders import images_under
from feint.data.images import is_image
from feint.data.splits import parse_split
from feint.errors import InputError

DEPTH = 2  # an archive of train/ is often unpacked into train/


def locate(table: Path, names: Sequence[str]) -> list[str | None]:
    """Relative to the table. Subfolders are searched only if no name leads to a file from the table's own folder.

    A name may lack its extension, and spell accents and letter case otherwise than the disk does.
    """
    folder = table.parent

    @cache
    def entries(parent: str) -> dict[str, list[str]]:
        found = defaultdict(list)
        for entry in os.listdir(folder / parent) if os.path.isdir(folder / parent) else ():
            for spelling in _spellings(entry):
                found[spelling].append(os.path.join(parent, entry))
        return found

    def beside(name: str) -> list[str]:
        if os.path.isfile(os.path.join(folder, name)):
            return [name]
        parent, last = os.path.split(name)
        return [path for path in entries(respelled(parent)).get(_folded(last), []) if os.path.isfile(folder / path)]

    @cache
    def respelled(path: str) -> str:
        parent, last = os.path.split(path)
        if not last or os.path.isdir(folder / path):
            return path
        matches = entries(respelled(parent)).get(_folded(last), [])
        return matches[0] if len(matches) == 1 else path

    found = [_only(table, name, beside(name)) for name in names]
    return found if any(found) else _in_subfolders(table, names)


def _in_subfolders(table: Path, names: Sequence[str]) -> list[str | None]:
    matches: dict[str, list[str]] = {_folded(name): [] for name in names}
    for path in images_under(table.parent, DEPTH + names[0].count("/")):
        parts = path.split("/")
        for start in range(1, len(parts)):
            for spelling in _spellings("/".join(parts[start:])) & matches.keys():
                matches[spelling].append(path)
    split = parse_split(table.stem)[0]

    def is_own(path: str) -> bool:  # train.csv is about train_images/, even if test_images/ has the same names
        return parse_split(path.split("/")[0])[0] == split

    if split and any(is_own(path) for paths in matches.values() for path in paths):
        matches = {name: list(filter(is_own, paths)) for name, paths in matches.items()}
    return [_only(table, name, matches[_folded(name)]) for name in names]


def _only(table: Path, name: str, paths: list[str]) -> str | None:
    if len(paths) > 1:
        first, second, *_ = sorted(paths)
        raise InputError(f"{name!r} in {table} could be {first} or {second}; write the whole path in the table.")
    return paths[0] if paths else None


def _spellings(path: str) -> set[str]:
    return {_folded(path), _folded(os.path.splitext(path)[0] if is_image(os.path.basename(path)) else path)}


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
