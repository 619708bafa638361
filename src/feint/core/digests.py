"""Fingerprints of tensors and files."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor

MOST_BYTES_READ = 64 * 2**20


def digest(*parts: bytes | Tensor) -> str:
    found = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            found.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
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
