"""Reading the torch calls that a model makes, whether through modules, functions, methods or ATen."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from feint.engine.chunks import is_out_of_memory

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

LAYERS = frozenset({"conv2d", "linear"})
ENTRIES = LAYERS | {"matmul", "mm", "convolution"}
SQUASHES = frozenset({"softmax", "log_softmax", "sigmoid"})
ROUNDINGS = frozenset({"round", "floor", "ceil", "trunc", "fix", "sign", "floor_divide", "floordiv"})
RECURRENCES = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
DETACHMENTS = frozenset({"detach", "data"})
RECTIFIERS = frozenset({"relu", "relu6", "leaky_relu", "hardtanh", "clamp", "clamp_min"})
SATURATIONS = {"sigmoid": 1.0, "tanh": 2.0}  # but for a constant, each is gain * sigmoid(gain * x)
SMOOTHED = RECTIFIERS | {"max_pool2d", *SATURATIONS}


class CallError(RuntimeError):
    """A torch call failed while feint was recording or replacing it, so the model itself may be fine."""


class Interceptor(TorchFunctionMode):
    """While active, every torch call in this thread goes through `handle`."""

    def handle(self, name: str, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        raise NotImplementedError

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        name = name_of(function)
        if name in ("numpy", "array"):  # NumPy refuses a tensor that requires a gradient
            args = (args[0].detach(), *args[1:])
        try:
            return self.handle(name, function, args, kwargs or {})
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise CallError(str(error)) from error


@lru_cache(maxsize=4096)
def name_of(function: Callable[..., Any]) -> str:
    """`relu` for F.relu, torch.relu, Tensor.relu and aten.relu.default; `relu_` for their in-place forms."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(getattr(function, "__self__", None), "__name__", "")
    name = name.split(".")[0]
    return name.strip("_") if name.endswith("__") else name


def argument(args: Arguments, kwargs: Keywords, position: int, name: str, default: Any = None) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)


def tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


@dataclass(frozen=True)
class BatchNorm:
    mean: Tensor
    variance: Tensor
    weight: Tensor | None
    bias: Tensor | None
    training: bool
    eps: float

    @classmethod
    def of_call(cls, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> "BatchNorm":
        # torch.nn.functional puts the statistics first; torch.batch_norm and ATen put them after the weights.
        functional = getattr(function, "__module__", "") == "torch.nn.functional"
        positions = (1, 2, 3, 4) if functional else (3, 4, 1, 2)
        names = ("running_mean", "running_var", "weight", "bias")
        mean, variance, weight, bias = (argument(args, kwargs, *where) for where in zip(positions, names, strict=True))
        training, eps = argument(args, kwargs, 5, "training", False), argument(args, kwargs, 7, "eps", 1e-5)
        return cls(mean, variance, weight, bias, training, eps)
