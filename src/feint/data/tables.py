"""A labels table: one row per image file, with its class and perhaps a target class."""

import csv
import os
import re
import sys
from array import array
from collections.abc import Iterator
from pathlib import Path

from feint.data.classes import LABEL_NAMES, TRUTH_NAMES, heading_key, whole_number
from feint.data.folders import from_files
from feint.data.images import is_image
from feint.data.limits import read_text, require_count
from feint.data.locating import locate
from feint.data.sources import Source
from feint.errors import InputError

DELIMITERS = ",;\t|"
FILE_NAMES = "filename", "filepath", "file", "path", "imagepath", "imagefile", "image", "img", "imagename"
ID_NAMES = "name", "imageid", "imgid", "fileid", "idcode", "id"  # these may also stand for something else
TARGET_NAMES = "target", "targetlabel", "targetclass"
MOST_TITLE_LINES = 50
Column = list[str]


def from_table(path: Path) -> Source:
    lines = read_text(path).split("\n")
    start, delimiter, has_header = _start(path, lines)
    numbers, columns = _columns(path, lines, start, delimiter, has_header)
    del lines
    headings = [column.pop(0) for column in columns] if has_header else _implied_headings(path, columns)
    if not numbers:
        raise InputError(f"{path} lists no images.")
    require_count(path, len(numbers))
    header, keys = f"Line {start + 1} of {path}", list(map(heading_key, headings))

    def place(index: int) -> str:
        return f"Line {numbers[index]} of {path}"

    def named(aliases: tuple[str, ...]) -> list[int]:
        places = [keys.index(alias) for alias in aliases if alias in keys]
        if places and keys.count(keys[places[0]]) > 1:
            raise InputError(f"{header} has two columns named {headings[places[0]]!r}; keep one.")
        return places

    pictured = [at for at, column in enumerate(columns) if _names_image(column[0])]
    file, names, files = _file_column(path, header, columns, named(FILE_NAMES)[:1] or named(ID_NAMES) + pictured)
    if "" in names:
        raise InputError(f"{place(names.index(''))} has no file.")
    others = [at for at, key in enumerate(keys) if at != file and key not in ("", "unnamed0", *ID_NAMES, *FILE_NAMES)]
    labelled, aimed = named(LABEL_NAMES), named(TARGET_NAMES)
    if (len(others) > 2 or not labelled) and (hot := _one_hot([columns[at] for at in others])):
        labels, legend = _numbered_by_headings(hot, [headings[at] for at in others])
        return from_files(path.parent, files, names, labels=labels, place=place, class_names=legend)
    if not labelled:
        if any(headings[at] or (at > file and any(columns[at])) for at in range(len(columns)) if at != file):
            raise InputError(
                f"{header} has no label column; name the true class `label`, "
                "or give one column per class with a single 1 in each row."
            )
        return from_files(path.parent, files, names, place=place)
    labels = columns[labelled[0]]
    if "" in labels:
        raise InputError(f"{place(labels.index(''))} has no label.")
    for at in labelled[1:]:
        is_rival = keys[labelled[0]] not in ("label", *TRUTH_NAMES) or keys[at] in TRUTH_NAMES
        if is_rival and not len(set(labels)) == len(set(columns[at])) == len({*zip(labels, columns[at], strict=True)}):
            raise InputError(
                f"{header} has both {headings[labelled[0]]!r} and {headings[at]!r}, which differ; "
                "name the true class `label`, and rename the other."
            )
    targets = columns[aimed[0]] if aimed else None
    return from_files(path.parent, files, names, labels=labels, targets=targets, place=place)


def _start(path: Path, lines: list[str]) -> tuple[int, str, bool]:
    """The line on which the table begins, its delimiter, and whether that line is a header. Titles may stand above."""
    above: list[tuple[int, int, str]] = []
    for number, line in enumerate(lines[:MOST_TITLE_LINES]):
        splits = {delimiter: next(_rows(path, [line], 0, delimiter), (0, []))[1] for delimiter in DELIMITERS}
        delimiter = max(splits, key=lambda d: (_known(splits[d]), any(map(_names_image, splits[d])), len(splits[d])))
        cells = splits[delimiter]
        if any(map(_names_image, cells)):
            if not above:
                return number, delimiter, False
            break
        if _known(cells) or (sum(map(bool, cells)) > 1 and not line.startswith("sep=")):
            above.append((_known(cells), number, delimiter))
    else:
        if not any(known for known, _, _ in above):
            raise InputError(f"{path} has no header with the columns `filename` and `label`.")
    most = max(known for known, _, _ in above)
    _, number, delimiter = next(line for line in above if line[0] == most) if most else above[-1]
    return number, delimiter, True


def _known(cells: list[str]) -> int:
    keys = set(map(heading_key, cells))
    return sum(not keys.isdisjoint(aliases) for aliases in (FILE_NAMES + ID_NAMES, LABEL_NAMES, TARGET_NAMES))


def _names_image(cell: str) -> bool:
    return is_image(os.path.basename(cell.replace("\\", "/")))


def _columns(path: Path, lines: list[str], start: int, delimiter: str, has_header: bool) -> tuple[array, list[Column]]:
    """The line of each row below the header, and the cells by column, the header's included."""
    numbers, columns, header = array("L"), list[Column](), None
    for count, (number, row) in enumerate(_rows(path, lines, start, delimiter)):
        if row == header:
            continue
        if header is not None and any(row[len(header) :]):
            raise InputError(f"Line {number} of {path} has more cells than the header; quote any {delimiter!r}.")
        if header is None:
            columns += [[""] * count for _ in row[len(columns) :]]
        for at, column in enumerate(columns):
            column.append(sys.intern(row[at]) if at < len(row) else "")
        if has_header and header is None:
            header = row
        else:
            numbers.append(number)
    return numbers, columns


def _rows(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """A quote that is left open takes in the rows below it, so a row of several lines is read again, strictly."""
    reader = csv.reader((line + "\n" for line in lines[start:]), delimiter=delimiter, skipinitialspace=True)
    first = start
    try:
        for row in reader:
            if len(spanned := lines[first : start + reader.line_num]) > 1:
                list(csv.reader(spanned, delimiter=delimiter, skipinitialspace=True, strict=True))
                inner = (line for cell in row if "\n" in cell for line in cell.split("\n"))
                if any(_is_row(line.split(delimiter), len(row)) for line in inner):
                    raise csv.Error("a quoted cell takes in other rows")
            if any(cells := [cell.strip() for cell in row]):
                yield first + 1, cells
            first = start + reader.line_num
    except csv.Error as error:
        raise InputError(f"Line {first + 1} of {path} cannot be read ({error}); close or remove its quote.") from error


def _is_row(cells: list[str], width: int) -> bool:
    """As opposed to a line of prose, which has a space after its commas."""
    is_full = len(cells) >= width and not any(cell.startswith(" ") for cell in cells)
    return is_full or (len(cells) > 1 and any(_names_image(cell.strip()) for cell in cells))


def _implied_headings(path: Path, columns: list[Column]) -> list[str]:
    """File, label and target, unless the columns could as well be one-hot, or a prediction and a label."""
    while not any(columns[-1]):
        columns.pop()
    in_doubt = len(columns) == 3 and (_one_hot(columns[1:]) or 2 * sum(map(str.__eq__, *columns[1:])) > len(columns[0]))
    if in_doubt or len(columns) > 3 or not _names_image(columns[0][0]):
        raise InputError(f"{path} needs a header that says which columns are `filename` and `label`.")
    return ["filename", "label", "target"][: len(columns)]


def _file_column(path: Path, header: str, columns: list[Column], places: list[int]) -> tuple[int, Column, Column]:
    """The one that leads to files: its place, the names as they are written, and the files."""
    if not places:
        raise InputError(f"{header} has no column of files; name one `filename`.")
    names = {at: [name.replace("\\", "/") for name in columns[at]] for at in places}
    files = {at: locate(path, column) for at, column in names.items()}
    at, *others = [at for at in files if any(files[at])] or places[:1]
    if any(files[other] != files[at] for other in others):
        raise InputError(f"{header} has several columns of files; name the one to read `filename`.")
    return at, names[at], [file or name for file, name in zip(files[at], names[at], strict=True)]


def _one_hot(columns: list[Column]) -> list[int] | None:
    """The column that is set in each row, if every row has exactly one."""
    hot = []
    for row in zip(*columns, strict=True):
        bits = [{"true": 1, "false": 0}.get(cell.lower(), whole_number(cell)) for cell in row]
        if len(bits) < 2 or bits.count(1) != 1 or bits.count(0) != len(bits) - 1:
            return None
        hot.append(bits.index(1))
    return hot


def _numbered_by_headings(hot: list[int], headings: list[str]) -> tuple[Column, list[str] | None]:
    """Labels and their legend. A prefix that all the headings share, as in label_cat and label_7, is no part of it."""
    prefix = re.sub(r"[^_ =]*$", "", headings[0])
    is_shared = all(name.startswith(prefix) for name in headings)
    names = [name.removeprefix(prefix) for name in headings] if is_shared else headings
    if None not in map(whole_number, names):
        return [names[at] for at in hot], None
    return [sys.intern(str(at)) for at in hot], names
