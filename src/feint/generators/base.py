"""What every generator is, and its file."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from feint.core.files import write_whole
from feint.errors import InputError, first_line

FORMAT_VERSION = 1


@dataclass(frozen=True)
class PerturbationSpec:
    """What a generator or a perturbation was fitted for. `shape` is (C, H, W)."""

    method: str
    shape: tuple[int, int, int]
    norm: str
    eps: float
    target: int | None = None


def activated(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Module:
    # Group norm, unlike batch norm, treats an image the same whatever else is in its batch.
    return nn.Sequential(layer, nn.GroupNorm(1, layer.out_channels), nn.ReLU(inplace=True))


class Generator(nn.Module):
    """Its layers follow from its `spec`, so a file holds only that and the weights."""

    kind: ClassVar[str]

    def __init__(self, spec: PerturbationSpec) -> None:
        super().__init__()
        self.spec = spec

    def save(self, path: str | Path) -> None:
        spec = json.dumps(dataclasses.asdict(self.spec))
        weights = {name: value.cpu().contiguous() for name, value in self.state_dict().items()}
        notes = {"format_version": str(FORMAT_VERSION), "kind": self.kind, "purpose": spec}
        write_whole(Path(path), save(weights, notes))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return restore(path, cls)


Kind = TypeVar("Kind", bound=Generator)


def restore(path: str | Path, *kinds: type[Kind]) -> Kind:
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with safe_open(path, "pt") as file:
            notes, keys = file.metadata() or {}, file.keys()
            name, version = notes["kind"], notes["format_version"]
            if version != str(FORMAT_VERSION):
                raise InputError(f"{path} has format version {version}; this feint reads up to {FORMAT_VERSION}.")
            fields = json.loads(notes["purpose"])
            spec = PerturbationSpec(**fields | {"shape": tuple(fields["shape"])})
            weights = {key: file.get_tensor(key) for key in keys}
    except InputError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a generator or perturbation from feint: {first_line(error)}.") from error
    known = {kind.kind: kind for kind in kinds}
    if name not in known:
        raise InputError(f"{path} is of the kind {name!r}, where {' or '.join(known)} is needed.")
    with torch.device("meta"):  # a file cannot claim more memory than its own size
        generator = known[name](spec)
    try:
        generator.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        raise InputError(f"{path} is damaged: its weights do not fit a {name}.") from error
    return generator.eval().requires_grad_(False)
