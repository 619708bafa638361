"""Reading weights without running any code from the file."""

import os
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from feint.core.findings import Finding
from feint.errors import InputError, first_line

State = dict[str, Any]
PREFIXES = ("module.", "_orig_mod.", "model.")
COUNTERS = ("num_batches_tracked", "n_averaged")  # of batch norm and AveragedModel; no answer depends on them
# Settings and figures that training scripts save beside the weights.
PLAIN_DATA = {
    "argparse": "Namespace",
    "builtins": "bool dict float frozenset int list range slice str tuple",
    "datetime": "date datetime timedelta timezone",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy._core.multiarray": "_reconstruct scalar",
    "pathlib": "Path PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "pathlib._local": "Path PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "torch.torch_version": "TorchVersion",
    "types": "SimpleNamespace",
}


class _Skipped:
    """Stands in for PLAIN_DATA, so that not even those constructors see the file's bytes."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


@dataclass
class WeightsFile:
    """A weights file. `key` names one of several state dicts; `findings` say which was taken without it."""

    path: Path
    key: str | None = None
    findings: list[Finding] = field(default_factory=list)

    def state_for(self, model: nn.Module, preferred: Sequence[str] = ()) -> State:
        """`preferred` are the keys that the model's own library looks under, in its order."""
        states = read_states(self.path)
        listed = ", ".join(states)
        if self.key is not None:
            if self.key not in states:
                remedy = f"choose from {listed}" if listed else "it is one bare state dict, so leave out --weights-key"
                raise InputError(f"{self.path} has no state dict under {self.key!r}; {remedy}.")
            return states[self.key]
        if len(states) == 1:
            return next(iter(states.values()))
        names = set(map(_bare, model.state_dict()))
        fitting = [key for key, state in states.items() if names & set(map(_bare, state))]
        if not (chosen := fitting if len(fitting) == 1 else [key for key in preferred if key in fitting]):
            raise InputError(f"{self.path} holds several state dicts: {listed}; choose one with --weights-key.")
        reason = "which alone fits the model" if len(fitting) == 1 else "as the model's library does"
        cause = f"{self.path.name} holds the state dicts {listed}; feint took {chosen[0]}, {reason}."
        self.findings.append(Finding("several-weights", cause, "Choose with --weights-key."))
        return states[chosen[0]]

    def load_into(self, model: nn.Module) -> None:
        put_weights(model, self.state_for(model), self.path)


def tensors_only() -> AbstractContextManager[object]:
    """Hold every `torch.load` in this block, other libraries' too, to plain data."""
    return patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1")


def read_states(path: Path) -> dict[str, State]:
    """Every state dict in the file, by the keys that lead to it, joined with dots."""
    if not path.is_file():
        raise InputError(f"There is no weights file {path}.")
    stand_ins: list[Any] = [(_Skipped, f"{at}.{name}") for at, names in PLAIN_DATA.items() for name in names.split()]
    try:
        with torch.serialization.safe_globals([*stand_ins, (lambda *_: {}, "collections.defaultdict")]):
            content = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # a damaged file fails in many ways
        raise InputError(f"{path} {_refusal(path, error)}.") from error
    if not (states := dict(_states_in(content))):
        raise InputError(f"{path} holds no state dict; save model.state_dict().")
    return states


def _refusal(path: Path, error: Exception) -> str:
    factory = "if you trust the file, load it in a factory and give MODEL as file.py:factory"
    if "TorchScript" in str(error) and zipfile.is_zipfile(path):
        return f"is a TorchScript program, not a checkpoint; {factory}"
    if not isinstance(error, pickle.UnpicklingError):
        return f"is damaged, cut short or not a checkpoint: {first_line(error)[:120]}"
    if not (named := re.search(r"GLOBAL (\S+)", str(error))):
        return "is not a plain checkpoint; save model.state_dict() with torch.save's defaults"
    return (
        f"holds a pickled object, {named[1][:120]}, and feint never runs pickled code. Save model.state_dict() "
        f"alone and give it as --weights; or, {factory}"
    )


def _states_in(content: object, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, State]]:
    if not isinstance(content, Mapping) or not all(isinstance(key, str) for key in content):
        return  # an optimiser's state is numbered
    tensors = [value for value in content.values() if isinstance(value, Tensor)]
    # What state_dict() returns has `_metadata`, and for a quantised model more than tensors.
    if any(tensor.dim() for tensor in tensors) and (len(tensors) == len(content) or hasattr(content, "_metadata")):
        yield ".".join(keys), dict(content)
    else:
        for key, value in content.items():
            yield from _states_in(value, (*keys, key))


def _bare(key: str) -> str:
    while key.startswith(PREFIXES):
        key = key.split(".", 1)[1]
    return key


def renamed(weights: State, model: nn.Module) -> State:
    """The weights with the model's prefixes in place of a wrapper's, unless two would then share a name."""
    expected = model.state_dict()
    names = {_bare(key): key for key in expected}
    result = {names.get(_bare(key), _bare(key)): value for key, value in weights.items()}
    return weights if weights.keys() == expected.keys() or len(result) < len(weights) else result


def class_count(weights: State, model: nn.Module) -> int | None:
    """The number of classes in `weights`, if they differ from the model in that alone."""
    shapes = {key: getattr(value, "shape", None) for key, value in model.state_dict().items()}
    matrices = {key: value for key, value in renamed(weights, model).items() if getattr(value, "ndim", 0) > 1}
    changed = {len(value) for key, value in matrices.items() if shapes.get(key, value.shape) != value.shape}
    counts = changed or {len(value) for key, value in matrices.items() if key not in shapes}  # a model with no head
    return counts.pop() if len(counts) == 1 else None


def put_weights(model: nn.Module, weights: State, path: Path) -> None:
    expected, state = model.state_dict(), OrderedDict(renamed(weights, model))
    for key, value in state.items():
        if isinstance(value, Tensor) and key in expected and value.shape != expected[key].shape:
            shapes = f"{tuple(value.shape)} there and {tuple(expected[key].shape)} in the model"
            raise InputError(f"{path} does not fit the model: {key} is {shapes}.")
    # Without the layers' versions, which safetensors does not keep, they take the weights for an old format.
    if all(key in expected or key.endswith(COUNTERS) for key in state):
        vars(state).update(getattr(expected, "__dict__", {}))
    require_match(path, *model.load_state_dict(state, strict=False))


def require_match(path: Path, missing: Sequence[str], unexpected: Sequence[str]) -> None:
    """Every weight must be matched: a half-loaded model would be judged as if it were the real one."""
    for found, problem in ((missing, "the file lacks"), (unexpected, "the model has no place for")):
        if keys := sorted(key for key in found if not key.endswith(COUNTERS)):
            raise InputError(f"{path} does not fit the model: {problem} {len(keys)} weights, as {keys[0]}.")
