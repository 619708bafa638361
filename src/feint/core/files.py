"""Files that appear whole or not at all, and fingerprints of files and tensors."""

import csv
import hashlib
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

MOST_BYTES_READ = 64 * 2**20


@contextmanager
def drafted(path: Path) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` if the block ends well."""
    draft = path.with_name(f".{path.name}.part")
    try:
        with draft.open("wb") as stream:
            yield stream
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, content: str | bytes) -> None:
    with drafted(path) as stream:
        stream.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def digest(*parts: bytes | Tensor) -> str:
    found = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            found.update(part.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
        else:
            found.update(part)
    return found.hexdigest()


def file_digest(path: Path) -> str:
    """By content, so that a copy is the same file; one that is too large to read at every start, by size and time."""
    try:
        if (stat := path.stat()).st_size > MOST_BYTES_READ or not path.is_file():
            return f"{stat.st_size} {stat.st_mtime_ns}"
        return digest(path.read_bytes())
    except OSError as error:  # the run names it among the images that could not be read
        return type(error).__name__


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def defused(cell: object) -> object:
        return "'" + cell if isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r")) else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(defused, row) for row in rows)
    return text.getvalue()
