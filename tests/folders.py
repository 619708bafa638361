"""Reading and comparing output folders."""

import csv
import json
from pathlib import Path

from safetensors.torch import load_file

from feint.core.files import digest


def result(folder):
    return json.loads(Path(folder, "result.json").read_text())


def rows(folder):
    with open(Path(folder, "images.csv"), newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def without_times(value):
    if isinstance(value, dict):
        return {key: without_times(entry) for key, entry in value.items() if key not in ("seconds", "command_line")}
    return list(map(without_times, value)) if isinstance(value, list) else value


def contents(folder):
    """Every file's name and, where it holds no times, what it says."""
    readers = {
        ".json": lambda path: without_times(json.loads(path.read_text())),
        ".safetensors": lambda path: {name: (tensor.shape, digest(tensor)) for name, tensor in load_file(path).items()},
        ".png": Path.read_bytes,
    }
    named = {"images.csv": Path.read_text, "transfer.csv": Path.read_text, "labels.csv": Path.read_text}
    return {
        path.relative_to(folder).as_posix(): (named.get(path.name) or readers.get(path.suffix, bool))(path)
        for path in Path(folder).rglob("*")
        if path.is_file()
    }
