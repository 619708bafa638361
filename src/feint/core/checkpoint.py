"""Unfinished work in a safetensors file: groups of tensors, and notes as JSON."""

import json
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from feint.core.files import write_whole
from feint.errors import InputError, first_line

FORMAT_VERSION = 1
CHECKPOINT = "checkpoint.safetensors"
SECONDS_BETWEEN_CHECKPOINTS, MOST_TIME_WRITING = 5, 0.03
Groups = dict[str, dict[str, Tensor]]


@dataclass
class Checkpoint:
    """It gives back only what was written under the same `identity`."""

    path: Path
    identity: str
    _due_at: float = field(default_factory=lambda: time.monotonic() + SECONDS_BETWEEN_CHECKPOINTS, init=False)

    @property
    def is_due(self) -> bool:
        """Every few seconds, and more seldom where that would spend much of the time on writing."""
        return time.monotonic() >= self._due_at

    def write(self, groups: Groups, notes: Mapping[str, Any]) -> None:
        start = time.monotonic()
        tensors = {
            f"{group}/{name}": value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for group, values in groups.items()
            for name, value in values.items()
        }
        texts = {name: json.dumps(note, default=vars) for name, note in notes.items()}
        self.path.parent.mkdir(exist_ok=True)
        write_whole(
            self.path, save(tensors, texts | {"format_version": str(FORMAT_VERSION), "identity": self.identity})
        )
        self._due_at = start + max(SECONDS_BETWEEN_CHECKPOINTS, (time.monotonic() - start) / MOST_TIME_WRITING)

    def read(self) -> tuple[Groups, dict[str, Any]] | None:
        if not self.path.exists():
            return None
        groups: Groups = defaultdict(dict)
        try:
            with safe_open(self.path, "pt") as file:
                texts, keys = file.metadata() or {}, file.keys()
                for key in keys:
                    group, _, name = key.partition("/")
                    groups[group][name] = file.get_tensor(key).clone()  # or the file would stay mapped
        except SafetensorError as error:
            raise InputError(
                f"{self.path} is damaged ({first_line(error)}); delete it to do its work again."
            ) from error
        if (texts.pop("format_version", None), texts.pop("identity", None)) != (str(FORMAT_VERSION), self.identity):
            raise InputError(f"{self.path} is from another model, data set, method or release; choose another folder.")
        return groups, {name: json.loads(text) for name, text in texts.items()}


def learning_state(network: nn.Module, optimiser: torch.optim.Optimizer | None, memory: dict[str, Tensor]) -> Groups:
    averages = {} if optimiser is None else optimiser.state_dict()["state"]
    return {"model": network.state_dict(), "memory": memory} | {str(n): state for n, state in averages.items()}


def restore_learning(
    groups: Groups, network: nn.Module, optimiser: torch.optim.Optimizer | None, memory: dict[str, Tensor]
) -> None:
    """What `learning_state` gave, put back in place."""
    network.load_state_dict(groups["model"])
    memory.update(groups["memory"])
    if optimiser is None:
        return
    averages = {int(group): state for group, state in groups.items() if group.isdigit()}
    optimiser.load_state_dict(optimiser.state_dict() | {"state": averages})
    for weight, state in optimiser.state.items():  # the fused step takes each average to be laid out as its weight is
        state.update({name: torch.empty_like(weight).copy_(value) for name, value in state.items() if value.dim()})
