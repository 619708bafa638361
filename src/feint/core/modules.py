"""Copying a model, setting its mode, and moving images to its device."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.overrides import TorchFunctionMode

Module = TypeVar("Module", bound=nn.Module)


class _Detaching(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


def copied(model: Module) -> Module:
    """`copy.deepcopy` alone refuses a model that keeps a computed tensor, as a pruned layer keeps its weight."""
    with _Detaching():
        return copy.deepcopy(model)


def moved(images: Tensor, device: torch.device) -> Tensor:
    """A contiguous copy on `device`; in float32 on MPS, which has no float64."""
    images = images.float() if device.type == "mps" else images
    return images.to(device, copy=True, memory_format=torch.contiguous_format)


def set_mode(module: nn.Module, training: bool) -> None:
    """It calls `train()`, in which a model may clear a cache or merge weights."""
    try:
        module.train(training)
    except NotImplementedError:  # an exported graph forbids it, and ignores the flag
        module.training = training
        for child in module.children():
            set_mode(child, training)


def has_hooks(module: nn.Module) -> bool:
    return any((module._forward_hooks, module._forward_pre_hooks, _global_forward_hooks, _global_forward_pre_hooks))
