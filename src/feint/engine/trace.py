"""What a model does, recorded from the torch calls of one pass. No graph is built, so any Python will do."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from feint.engine import calls
from feint.engine.calls import Arguments, BatchNorm, Keywords


@dataclass
class Layer:
    """One call of a convolution or a dense layer on weights that the model keeps."""

    function: Callable[..., Tensor]
    weight: Tensor
    bias: Tensor | None
    options: Arguments
    input_shape: torch.Size
    products: int
    norm: BatchNorm | None = None
    readers: int = 0


class Trace(calls.Interceptor):
    """Run the model once inside this mode, on an input that requires a gradient, and read the fields."""

    def __init__(self, model: nn.Module, count: int) -> None:
        super().__init__()
        self.layers: list[Layer] = []
        self.blockers: set[str] = set()  # calls that cut the gradient to the image
        self.entry: Tensor | None = None  # what the first layer was given
        self.activations = 0  # values computed per image
        self.squash: tuple[str, Tensor, int] | None = None  # the last softmax or sigmoid: its result and version
        self._count = count
        self._kept = {id(tensor) for tensor in itertools.chain(model.parameters(), model.buffers())}
        self._outputs: dict[int, tuple[Tensor, Layer]] = {}

    def handle(self, name: str, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        inputs = list(calls.tensors_in((*args, *kwargs.values())))
        followed = any(tensor.requires_grad and not isinstance(tensor, nn.Parameter) for tensor in inputs)
        result = function(*args, **kwargs)
        if next(calls.tensors_in([result]), None) is None:  # asking for a shape reads no values
            return result
        for tensor in inputs:
            if id(tensor) in self._outputs:
                self._outputs[id(tensor)][1].readers += 1
        if not isinstance(result, Tensor):
            return result

        if followed and not name.endswith("_like") and not name.startswith("new_") and not result.requires_grad:
            self.blockers.add(name if torch.is_grad_enabled() else "no_grad")
        if followed and (name.rstrip("_") in calls.ROUNDINGS or kwargs.get("rounding_mode")):
            self.blockers.add(name.rstrip("_"))
        if name in calls.ENTRIES:
            self.activations += result.numel() // self._count
            if self.entry is None and inputs[0].is_floating_point():
                self.entry = inputs[0].detach()
        if name in calls.LAYERS and len(args) >= 3 and not kwargs:
            self._note_layer(function, args, result)
        elif name == "batch_norm" and id(inputs[0]) in self._outputs:
            self._outputs[id(inputs[0])][1].norm = BatchNorm.of_call(function, args, kwargs)
        elif name in calls.SQUASHES:
            self.squash = name, result, result._version
        return result

    def _note_layer(self, function: Callable[..., Tensor], args: Arguments, result: Tensor) -> None:
        x, weight, bias, *options = args
        if self._is_kept(weight, bias):
            products = result.numel() // self._count * weight[0].numel()
            self.layers.append(Layer(function, weight, bias, tuple(options), x.shape, products))
            self._outputs[id(result)] = result, self.layers[-1]

    def _is_kept(self, *tensors: Tensor | None) -> bool:
        return all(tensor is None or id(tensor) in self._kept for tensor in tensors)

    def conclude(self) -> None:
        """Keep only the batch norms that can be folded, and let go of the activations."""
        uses = Counter(id(layer.weight) for layer in self.layers)
        for layer in self.layers:
            norm = layer.norm
            alone = layer.readers == 1 and uses[id(layer.weight)] == 1 and layer.weight.dim() == 4
            if norm and (norm.training or not alone or not self._is_kept(norm.mean, norm.weight, norm.bias)):
                layer.norm = None
        self._outputs.clear()

    @property
    def products(self) -> int:
        """Multiplications per image."""
        return sum(layer.products for layer in self.layers)
