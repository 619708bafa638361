"""Smoothed backward passes, which give a gradient through inactive units. The forward pass stays exact.

A ReLU that is off at the image passes no gradient, although a perturbation of size eps may well
switch it on. Here its derivative is sigmoid(x / (width * the layer's root mean square for that
image)), and max-pooling hands the share `width` of its gradient evenly to its whole window. A saturated
tanh or sigmoid passes as little as an inactive ReLU, so its derivative is widened by the same amount.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from feint.core.rows import per_row
from feint.engine.calls import SATURATIONS, Arguments, Keywords, argument


def smoothed(name: str, function: Callable[..., Any], args: Arguments, kwargs: Keywords, width: Tensor) -> Any:
    """The call's result with a smoothed derivative; the plain result if it is not a form that can be smoothed."""
    x = args[0] if args else None
    if isinstance(x, Tensor) and x.requires_grad and x.dim() > 1 and len(x) == len(width):
        if name == "max_pool2d":
            if x.dim() == 4 and argument(args, kwargs, 4, "dilation", 1) in (1, (1, 1), [1, 1]):
                return _SoftPool.apply(x, width, args[1:], kwargs)
        elif (gate := _gate(name.rstrip("_"), args, kwargs, width)) is not None:
            return _Gated.apply(x, gate, lambda value: function(value, *args[1:], **kwargs))
    return function(*args, **kwargs)


def _gate(name: str, args: Arguments, kwargs: Keywords, width: Tensor) -> Tensor | None:
    """The smoothed derivative of a call that works on each value alone."""
    x = args[0].detach()
    if (gain := SATURATIONS.get(name)) is not None:
        sharpness = (_sharpness(x, width) ** -2 + gain**-2).rsqrt_()
        gate = (x * sharpness).sigmoid_()
        return gate.mul_(1 - gate).mul_(gain * sharpness)
    if (shape := _rectifier(name, args, kwargs)) is None:
        return None
    (slope, ceiling), sharpness = shape, _sharpness(x, width)
    gate = (x * sharpness).sigmoid_()
    if ceiling is not None:
        gate *= (ceiling - x).mul_(sharpness).sigmoid_()
    return gate.mul_(1 - slope).add_(slope) if slope else gate


def _rectifier(name: str, args: Arguments, kwargs: Keywords) -> tuple[float, float | None] | None:
    """The slope below 0 and the ceiling of a ReLU-like call."""
    if name == "leaky_relu":
        return argument(args, kwargs, 1, "negative_slope", 0.01), None
    if name in ("relu", "relu6"):
        return 0.0, 6.0 if name == "relu6" else None
    suffix = "_val" if name == "hardtanh" else ""
    floor, ceiling = argument(args, kwargs, 1, "min" + suffix), argument(args, kwargs, 2, "max" + suffix)
    if isinstance(floor, Tensor) or isinstance(ceiling, Tensor) or floor != 0 or ceiling == 1:
        return None  # a clamp to [0, 1] guards pixels; it is no unit
    return 0.0, ceiling


def pair(size: int | Sequence[int]) -> list[int]:
    return [size, size] if isinstance(size, int) else [size[0], size[-1]]  # torch reads (3,) as (3, 3)


def _sharpness(x: Tensor, width: Tensor) -> Tensor:
    values = (x.permute(0, 2, 3, 1) if x.dim() == 4 and x.stride(1) == 1 else x).flatten(1)
    spread = width * torch.linalg.vector_norm(values, dim=1) / values.shape[1] ** 0.5
    return per_row(spread.reciprocal_().clamp_(max=min(1e20, torch.finfo(x.dtype).max)).to(x.dtype), x)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, call: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(gate)
        result = call(x)
        if result is x:
            ctx.mark_dirty(x)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * gradient, None, None


class _SoftPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, width: Tensor, args: Arguments, kwargs: Keywords) -> Tensor:
        kernel = argument(args, kwargs, 0, "kernel_size")
        stride, padding = argument(args, kwargs, 1, "stride") or kernel, argument(args, kwargs, 2, "padding", 0)
        ctx.window = [pair(size) for size in (kernel, stride, padding)]
        ctx.ceil_mode = argument(args, kwargs, 4, "ceil_mode", False)
        result, winners = torch.ops.aten.max_pool2d_with_indices(x, *ctx.window, [1, 1], ctx.ceil_mode)
        ctx.save_for_backward(x, winners, per_row(width.clamp(max=1).to(x.dtype), x))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, winners, share = ctx.saved_tensors
        shared = gradient * share
        aten, kept = torch.ops.aten, gradient - shared
        to_winners = aten.max_pool2d_with_indices_backward(kept, x, *ctx.window, [1, 1], ctx.ceil_mode, winners)
        to_all = aten.avg_pool2d_backward(shared, x, *ctx.window, ctx.ceil_mode, True, None)
        return to_winners.add_(to_all), None, None, None
