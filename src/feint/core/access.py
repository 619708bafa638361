"""How much a model shows of itself, and models that are plain functions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn

from feint.errors import InputError, ModelError

Access = Literal["gradients", "scores", "labels"]
LEVELS: tuple[Access, ...] = get_args(Access)


def least(*accesses: Access) -> Access:
    return max(accesses, key=LEVELS.index)


def checked_access(access: Any) -> Access:
    if access not in LEVELS:
        raise InputError(f"access must be one of {', '.join(LEVELS)}, not {access!r}.")
    return access


class ArrayModel(nn.Module):
    """A function from a NumPy batch (N, C, H, W) to probabilities, logits, class numbers or class names."""

    def __init__(self, function: Callable[[np.ndarray], Any], class_names: Sequence[str] | None = None) -> None:
        super().__init__()
        self.function = function
        self._numbers = {name: number for number, name in enumerate(class_names or ())}

    def forward(self, x: Tensor) -> Any:
        return self._tensors(self.function(x.detach().cpu().contiguous().numpy()))

    def _tensors(self, answer: Any) -> Any:
        if isinstance(answer, Mapping):
            return {key: self._tensors(value) for key, value in answer.items()}
        if isinstance(answer, Tensor):
            return answer.detach().cpu()
        # One entry per output, as onnxruntime gives them, and not one per image.
        if isinstance(answer, tuple | list) and answer and np.ndim(answer[0]) > (isinstance(answer, list)):
            return tuple(self._tensors(part) for part in answer)
        values = np.array(answer, order="C")
        if values.dtype.kind in "UO" and all(isinstance(value, str) for value in values.flat):
            if unknown := set(values.flat) - self._numbers.keys():
                raise ModelError(
                    f"The model answered {str(min(unknown))!r}; give every class name, in order, as class_names "
                    "or with --classes."
                )
            values = np.array([self._numbers[name] for name in values.flat])
        if values.dtype.kind not in "fiub":
            raise ModelError(f"The model must return numbers or class names, not {type(answer).__name__}.")
        return torch.from_numpy(values if values.dtype.kind == "f" else values.astype(np.int64))
