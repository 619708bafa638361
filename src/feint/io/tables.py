"""A labels table: one row per image file, with its class and perhaps a target class."""

import csv
import io
import os
import unicodedata
from collections import defaultdict
from functools import cache
from pathlib import Path

from feint.errors import InputError
from feint.io.folders import file_loaders
from feint.io.images import is_image
from feint.io.limits import read_text, require_count
from feint.io.sources import Source

DELIMITERS = ",;\t|"
COLUMNS = {
    "file": ("filename", "filepath", "file", "path", "imagepath", "imagefile", "image", "img", "imagename", "name"),
    "label": ("label", "truelabel", "class", "classid", "classname", "category", "synset", "y"),
    "target": ("target", "targetlabel", "targetclass"),
}
Row = tuple[int, list[str]]


def from_table(path: Path) -> Source:
    columns, rows = _parse(path, read_text(path))
    if not rows:
        raise InputError(f"{path} lists no images.")
    require_count(path, len(rows))
    if "target" in columns and "label" not in columns:
        raise InputError(f"{path} has a target column but no label column; name the true class `label`.")

    def column(name: str) -> list[str]:
        cells = [row[columns[name]] if columns[name] < len(row) else "" for _, row in rows]
        if "" in cells and name != "target":
            raise InputError(f"Line {rows[cells.index('')][0]} of {path} has no {name}.")
        return cells

    names = [name.replace("\\", "/") for name in column("file")]
    paths = list(map(_Finder(path.parent).locate, names))
    labels, targets = (column(name) if name in columns else None for name in ("label", "target"))
    return Source(names, file_loaders(paths), paths, labels, targets, lambda index: f"Line {rows[index][0]} of {path}")


def _parse(path: Path, text: str) -> tuple[dict[str, int], list[Row]]:
    """The header is the first row that names a file column. Title lines may stand above it."""
    lines = text.split("\n")
    for start, line in enumerate(lines[:50]):
        splits = {delimiter: _rows(path, line, delimiter, start) for delimiter in DELIMITERS}
        delimiter = max(splits, key=lambda d: (len(_columns(splits[d])), sum(len(row) for _, row in splits[d])))
        if not splits[delimiter]:
            continue
        cells, columns = splits[delimiter][0][1], _columns(splits[delimiter])
        if "file" in columns:
            if len(columns) == 1 and sum(map(bool, cells)) > 1:
                raise InputError(f"Line {start + 1} of {path} has no label column; name one `label`.")
            if twice := [
                cells[place] for place in columns.values() if list(map(_key, cells)).count(_key(cells[place])) > 1
            ]:
                raise InputError(f"Line {start + 1} of {path} has two columns named {twice[0]!r}; keep one.")
            rows = _rows(path, "\n".join(lines[start + 1 :]), delimiter, start + 1)
            for number, row in rows:
                if any(row[len(cells) :]):
                    raise InputError(
                        f"Line {number} of {path} has more cells than the header; quote any {delimiter!r}."
                    )
            return columns, [row for row in rows if row[1] != cells]
        if is_image(Path(cells[0]).name):  # no header: file, label, target
            positions = dict(zip(COLUMNS, range(len(cells)), strict=False))
            return positions, _rows(path, "\n".join(lines[start:]), delimiter, start)
    raise InputError(f"{path} has no header with the columns `filename` and `label`.")


def _key(heading: str) -> str:
    return "".join(filter(str.isalnum, heading.casefold()))


def _columns(rows: list[Row]) -> dict[str, int]:
    keys = [_key(cell) for _, row in rows[:1] for cell in row]
    found = {name: [keys.index(alias) for alias in aliases if alias in keys] for name, aliases in COLUMNS.items()}
    return {name: places[0] for name, places in found.items() if places}


def _rows(path: Path, text: str, delimiter: str, offset: int) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(offset + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"Line {offset + reader.line_num} of {path} cannot be read: {error}.") from error
    return [(number, row) for number, row in rows if any(row)]


class _Finder:
    """A table from macOS or Windows may spell a file's accents and letter case otherwise than the disk does."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._entries = folder, cache(self._list)

    def locate(self, name: str) -> Path:
        if os.path.exists(path := self._folder / name):
            return path
        found = self._folder
        for part in Path(name).parts:
            matches = [part] if os.path.exists(found / part) else self._entries(found).get(_folded(part), [])
            if len(matches) != 1:
                return path
            found /= matches[0]
        return found

    @staticmethod
    def _list(folder: Path) -> dict[str, list[str]]:
        entries = defaultdict(list)
        for name in os.listdir(folder) if folder.is_dir() else ():
            entries[_folded(name)].append(name)
        return entries


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
