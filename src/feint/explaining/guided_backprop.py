"""Guided backpropagation, on torch calls, so that a ReLU that is a function is no special case."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from feint.engine.calls import ENTRIES, Arguments, Interceptor, Keywords, argument

# The position and the keyword of the lower bound. A call is a rectifier if that is 0.
LOWER_BOUNDS = {"hardtanh": (1, "min_val"), "threshold": (2, "value")}
LOWER_BOUNDS |= dict.fromkeys(("clamp", "clip", "clamp_min"), (1, "min"))


class Guided(Interceptor):
    """Only positive gradients pass a rectifier (Springenberg et al., 2015). `used` says that one has met a gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.used = self._is_inside = False

    def handle(self, name: str, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        result, kind = function(*args, **kwargs), name.strip("_")
        self._is_inside |= name in ENTRIES  # in front of the first layer, a clamp only keeps pixels in range
        is_rectifier = kind in ("relu", "relu6") or (self._is_inside and _is_bounded_by_zero(kind, args, kwargs))
        if is_rectifier and isinstance(result, Tensor) and result.requires_grad:
            result.register_hook(self._positive)
        return result

    def _positive(self, gradient: Tensor) -> Tensor:
        self.used = True
        return gradient.clamp_min(0)


def _is_bounded_by_zero(kind: str, args: Arguments, kwargs: Keywords) -> bool:
    if kind in ("maximum", "max", "fmax"):
        return any(isinstance(bound, Tensor) and not bound.requires_grad and not bound.any() for bound in args)
    bound = argument(args, kwargs, *LOWER_BOUNDS[kind]) if kind in LOWER_BOUNDS else None
    return bound is not None and not torch.as_tensor(bound).any()
