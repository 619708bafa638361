"""Reading weights without running any code from the file."""

import os
import pickle
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from feint.errors import InputError, first_line

CONTAINERS = ("state_dict", "model_state_dict", "model", "net", "weights")
PREFIXES = ("module.", "_orig_mod.", "model.")


def tensors_only() -> AbstractContextManager[object]:
    """Hold every `torch.load` in this block, other libraries' too, to plain data."""
    return patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1")


def read_weights(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"There is no weights file {path}.")
    try:
        content = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a plain checkpoint: it is another kind of file or holds pickled code, which feint never "
            "runs; save model.state_dict() instead."
        ) from error
    except Exception as error:  # a damaged file fails in many ways
        raise InputError(f"{path} is damaged, cut short or not a checkpoint: {first_line(error)[:120]}.") from error
    while isinstance(content, Mapping) and (keys := [k for k in CONTAINERS if isinstance(content.get(k), Mapping)]):
        content = content[keys[0]]
    if not isinstance(content, Mapping) or not content or not all(isinstance(v, Tensor) for v in content.values()):
        raise InputError(f"{path} holds no state dict, at the top or under {', '.join(CONTAINERS)}.")
    return dict(content)


def put_weights(model: nn.Module, weights: dict[str, Tensor], path: Path) -> None:
    """Every weight must be matched: a half-loaded model would be judged as if it were the real one."""
    expected = model.state_dict()

    def bare(key: str) -> str:
        while key.startswith(PREFIXES):
            key = key.split(".", 1)[1]
        return key

    if weights.keys() != expected.keys():
        names = {bare(key): key for key in expected}
        weights = {names.get(bare(key), key): value for key, value in weights.items()}
    for key, value in weights.items():
        if key in expected and value.shape != expected[key].shape:
            shapes = f"{tuple(value.shape)} there and {tuple(expected[key].shape)} in the model"
            raise InputError(f"{path} does not fit the model: {key} is {shapes}.")
    missing, unexpected = model.load_state_dict(weights, strict=False)
    for keys, problem in ((missing, "lacks"), (unexpected, "has no place for")):
        if keys:
            subject = "the file" if problem == "lacks" else "the model"
            raise InputError(f"{path} does not fit the model: {subject} {problem} {len(keys)} weights, as {keys[0]}.")
