"""One pass of the user's own model with some of its torch calls replaced as they happen."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from feint.engine import calls
from feint.engine.bpda import LinearBPDA, straight_through
from feint.engine.calls import Arguments, Keywords
from feint.engine.isolation import autocast
from feint.engine.smoothing import smoothed
from feint.engine.weights import FastWeights


@dataclass(frozen=True)
class Path:
    """The replacements to make. The default makes none."""

    weights: FastWeights | None = None
    unsquash: bool = False
    wide_softmax: bool = False  # in float64, where small probabilities keep their gradients
    copies_saved: bool = False  # for a model that overwrites what its backward pass needs
    straight_through: bool = False
    linear_bpda: LinearBPDA | None = None
    inset: float = 0.0  # gradients are taken this far inside [0, 1]

    @property
    def reduced(self) -> bool:
        return self.weights is not None and self.weights.reduced


def run_on_path(
    model: Callable[[Tensor], Tensor],
    x: Tensor,
    path: Path,
    smoothing: Tensor | None = None,
    mode: TorchFunctionMode | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The model's scores and, if the path asks for them, those from before its final softmax or sigmoid."""
    if path == Path() and not x.requires_grad and mode is None:
        return model(x.clone()), None
    rewrite = _Rewrite(path, x, smoothing)
    # The copy protects x from a model that works in place, and `clone` records it in the graph.
    x = x.clone()
    with (
        autocast(x.device, True) if path.reduced else nullcontext(),
        saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda copy: copy)
        if path.copies_saved
        else nullcontext(),
        rewrite,
        mode or nullcontext(),
    ):
        scores = model(x)
    if rewrite.awaiting_norm:
        raise calls.CallError("the model skipped a batch norm that was folded into its convolution")
    if rewrite.squashed is not None and rewrite.squashed.numel() == scores.numel():
        return scores, rewrite.squashed.reshape(scores.shape)
    return scores, None


class _Rewrite(calls.Interceptor):
    def __init__(self, path: Path, x: Tensor, smoothing: Tensor | None) -> None:
        super().__init__()
        self.path, self.x, self.smoothing = path, x, smoothing
        self.layers = path.weights.layers if path.weights else {}
        self.linear_bpda = path.linear_bpda if x.requires_grad else None
        self.through = path.straight_through and x.requires_grad
        self.awaiting_norm: dict[int, Tensor] = {}
        self.squashed: Tensor | None = None

    def handle(self, name: str, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        if self.through and not torch.is_grad_enabled() and name != "_set_grad_enabled":
            with torch.enable_grad():
                return self.handle(name, function, args, kwargs)
        if self.linear_bpda is not None and name in calls.ENTRIES:
            args, self.linear_bpda = (self.linear_bpda.attach(args[0], self.x), *args[1:]), None
        if name in calls.LAYERS and len(args) >= 3 and id(args[1]) in self.layers:
            return self._layer(function, args, kwargs)
        if name == "batch_norm" and args and self.awaiting_norm.pop(id(args[0]), None) is not None:
            return args[0]
        if name == "view" and self.layers and not args[0].is_contiguous() and not isinstance(args[-1], torch.dtype):
            return args[0].reshape(*args[1:], *kwargs.values())  # channels last cannot be viewed flat
        if self.path.unsquash and name in calls.SQUASHES:
            self.squashed = calls.argument(args, kwargs, 0, "input")
        if self.path.wide_softmax and name == "softmax" and args and args[0].dim() == 2:
            args = (args[0].double(), *args[1:])
        if name in calls.RECURRENCES and self.x.requires_grad:
            args = _in_training_form(args)
        if self.smoothing is not None and name.rstrip("_") in calls.SMOOTHED:
            return smoothed(name, function, args, kwargs, self.smoothing)
        if self.through:
            return straight_through(name, function, args, kwargs)
        return function(*args, **kwargs)

    def _layer(self, function: Callable[..., Tensor], args: Arguments, kwargs: Keywords) -> Tensor:
        fast = self.layers[id(args[1])]
        if args[2] is not fast.original_bias:
            return function(*args, **kwargs)
        x = args[0].to(fast.weight.dtype)
        if self.path.reduced and x.dtype != torch.bfloat16:
            with autocast(x.device, False):
                result = function(x, fast.weight, fast.bias, *args[3:], **kwargs)
            if self.path.weights is not None and id(args[1]) == self.path.weights.first:
                result = result.bfloat16()
        else:
            result = function(x, fast.weight, fast.bias, *args[3:], **kwargs)
        if fast.folded:
            self.awaiting_norm[id(result)] = result
        return result


def _in_training_form(args: Arguments) -> Arguments:
    """cuDNN has a backward pass only for a recurrent layer in training mode, which differs by its dropout alone."""
    dropout = 6 if isinstance(args[3], list | tuple) else 5  # a packed sequence brings one more argument
    return args if len(args) < 9 or args[dropout + 1] else (*args[:dropout], 0.0, True, *args[dropout + 2 :])
