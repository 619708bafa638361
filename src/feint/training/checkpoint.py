"""A run's state after an epoch, in one safetensors file."""

import dataclasses
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from feint.core.files import write_whole
from feint.core.findings import Finding
from feint.errors import InputError, first_line
from feint.training.course import Course, Move

FORMAT_VERSION = 1
NAME = "checkpoint.safetensors"


def write_checkpoint(folder: Path, identity: str, course: Course, optimiser: torch.optim.Optimizer) -> None:
    groups = {"model": course.classifier.state_dict(), "memory": course.memory}
    groups |= {str(number): state for number, state in optimiser.state_dict()["state"].items()}
    tensors = {f"{group}/{name}": value for group, values in groups.items() for name, value in values.items()}
    notes = {name: json.dumps(list(map(dataclasses.asdict, getattr(course, name)))) for name in ("history", "findings")}
    notes |= {"format_version": str(FORMAT_VERSION), "identity": identity}
    write_whole(folder / NAME, save({name: value.cpu().contiguous().clone() for name, value in tensors.items()}, notes))


def read_checkpoint(folder: Path, identity: str, course: Course, optimiser: torch.optim.Optimizer) -> None:
    """Puts the stored state in place, if there is one."""
    if not (path := folder / NAME).exists():
        return
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    try:
        with safe_open(path, "pt") as file:
            notes, keys = file.metadata() or {}, file.keys()
            for key in keys:
                group, _, name = key.partition("/")
                groups[group][name] = file.get_tensor(key)
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({first_line(error)}); delete it to start again.") from error
    if (notes.get("format_version"), notes.get("identity")) != (str(FORMAT_VERSION), identity):
        raise InputError(f"{path} is from another model, data set, method or release; choose another folder.")
    course.classifier.load_state_dict(groups.pop("model"))
    course.memory = groups.pop("memory", {})
    course.history = [Move(**move) for move in json.loads(notes["history"])]
    course.findings = [Finding(**finding) for finding in json.loads(notes["findings"])]
    optimiser.load_state_dict(optimiser.state_dict() | {"state": {int(n): state for n, state in groups.items()}})
    for weight, state in optimiser.state.items():  # the fused step takes each average to be laid out as its weight is
        state.update({name: torch.empty_like(weight).copy_(value) for name, value in state.items() if value.dim()})
