"""Faster stand-ins for a model's weights: batch norm folded in, channels last, and perhaps bfloat16."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.engine.trace import Layer, Trace

# Below this, a pass is spent on dispatch and on moving memory, and narrower numbers gain nothing.
FEWEST_PRODUCTS_TO_REDUCE = 4_000_000


@dataclass(frozen=True)
class FastLayer:
    original_bias: Tensor | None
    weight: Tensor
    bias: Tensor | None
    folded: bool


class FastWeights:
    """The stand-ins by the `id` of the weight that they replace."""

    def __init__(self, trace: Trace, reduced: bool, fine: bool = False) -> None:
        self.reduced, self.first = reduced, id(trace.layers[0].weight)
        # bfloat16 would round a logit of 10 to the nearest 0.06, and cannot hold a `fine` change to a pixel.
        self._wide = {id(trace.layers[-1].weight), self.first if fine else None}
        self._originals = trace.layers
        self.refresh()

    def refresh(self) -> None:
        self.layers = {
            id(layer.weight): _prepare(layer, self.reduced and id(layer.weight) not in self._wide)
            for layer in self._originals
        }


@torch.no_grad()
def _prepare(layer: Layer, reduced: bool) -> FastLayer:
    weight, bias, norm = layer.weight, layer.bias, layer.norm
    dtype = torch.bfloat16 if reduced else weight.dtype
    if norm is not None:
        wide = torch.promote_types(weight.dtype, torch.float32)
        gain = (norm.variance.to(wide) + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
        bias = ((0 if bias is None else bias) - norm.mean.to(wide)) * gain + (0 if norm.bias is None else norm.bias)
        weight = weight * gain.view(-1, 1, 1, 1)
    layout = torch.channels_last if weight.dim() == 4 else torch.contiguous_format
    weight = weight.detach().to(dtype, memory_format=layout)
    return FastLayer(layer.bias, weight, None if bias is None else bias.detach().to(dtype), norm is not None)


_IS_FASTER: dict[tuple[object, ...], bool] = {}


def bfloat16_is_faster(trace: Trace, count: int, chunk_size: int) -> bool:
    """Whether bfloat16 is clearly faster on this device, timed on the heaviest layer of a pass of `count` images."""
    if trace.products < FEWEST_PRODUCTS_TO_REDUCE or any(x.weight.dtype != torch.float32 for x in trace.layers):
        return False
    layer = max(trace.layers, key=lambda layer: (layer.products, layer.weight[0].numel()))
    device = layer.weight.device
    if device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2":
        return False  # no bfloat16 arithmetic, and its emulation is slow even to time
    images = chunk_size if device.type != "cpu" else min(chunk_size, max(1, 400_000_000 // layer.products))
    shape = (max(1, layer.input_shape[0] * images // count), *layer.input_shape[1:])
    key = device, shape, layer.weight.shape
    if key not in _IS_FASTER:  # timed once per process, so that a rerun takes the same path
        try:
            _IS_FASTER[key] = 1.2 * _seconds(layer, shape, True) < _seconds(layer, shape, False)
        except (RuntimeError, TypeError):  # the device has no bfloat16
            _IS_FASTER[key] = False
    return _IS_FASTER[key]


def _seconds(layer: Layer, shape: tuple[int, ...], reduced: bool) -> float:
    fast = _prepare(layer, reduced)
    x = fast.weight.new_ones(shape)
    x = x.contiguous(memory_format=torch.channels_last) if fast.weight.dim() == 4 and x.dim() == 4 else x
    timings = []
    for _ in range(5):
        start = time.perf_counter()
        output = layer.function(x, fast.weight, fast.bias, *layer.options)
        output[(0,) * output.dim()].item()  # waits for the device
        timings.append(time.perf_counter() - start)
    return min(timings)
