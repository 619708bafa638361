"""Finding Grad-CAM's target layer, and hooking it.

It works on torch calls and not on modules, so a function, or a module that is used twice, is no special case.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import wrap_torch_function
from torch.utils._pytree import tree_flatten, tree_unflatten

from feint.engine.bpda import straight_through
from feint.engine.calls import Arguments, Interceptor, Keywords

CONVOLUTIONS, NORMS = ("conv2d", "convolution"), ("layer_norm", "rms_norm")
MOST_EXTRA_TOKENS = 8

Call = tuple[str, int]
"""A function's name, and which of its calls in a pass it is."""
Score = Callable[[Tensor, Interceptor], Tensor]
"""One differentiable value per image, from a pass under this interceptor."""


@dataclass(frozen=True)
class TargetLayer:
    """The result of `call`, with the images along `axis`. With `grid` its channels are last, after `extra` tokens.

    `through` says that its gradient has to pass `no_grad` or `detach`.
    """

    call: Call
    axis: int
    grid: tuple[int, int] | None
    extra: int
    module: nn.Module | None
    through: bool

    def maps(self, values: Tensor) -> Tensor:
        """A view as (N, C, H, W)."""
        values = values.movedim(self.axis, 0)
        if self.grid is None:
            return values
        return (values[:, self.extra :].unflatten(1, self.grid) if values.dim() == 3 else values).movedim(3, 1)


@wrap_torch_function(lambda x: (x,))
def module_output(x: Tensor) -> Tensor:
    return x.clone()


class _Visitor(Interceptor):
    """Shows `visit` each result that may hold feature maps. What `module` returns is a call of `module_output`."""

    def __init__(self, module: nn.Module | None, through: bool) -> None:
        super().__init__()
        self.module, self.through = module, through
        self.shapes: dict[Call, torch.Size] = {}
        self._calls: Counter[str] = Counter()

    def visit(self, call: Call, result: Tensor, in_place: bool) -> Tensor:
        """Unless it is overridden, this only notes the `shapes`."""
        self.shapes[call] = result.shape
        return result

    def handle(self, name: str, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        if not self.through or name == "_set_grad_enabled" or (args and isinstance(args[0], nn.Parameter)):
            return self._visited(name, function(*args, **kwargs), args)
        with torch.inference_mode(False), torch.enable_grad():
            return self._visited(name, straight_through(name, function, args, kwargs), args)

    def _visited(self, name: str, result: Any, args: Arguments) -> Any:
        if not isinstance(result, Tensor) or result.dim() not in (3, 4) or not result.is_floating_point():
            return result
        self._calls[name] += 1
        return self.visit((name, self._calls[name]), result, bool(args) and result is args[0])

    def __enter__(self) -> Self:
        def mark(module: nn.Module, inputs: object, output: object) -> object:
            (first, *rest), structure = tree_flatten(output)
            return tree_unflatten([module_output(first) if isinstance(first, Tensor) else first, *rest], structure)

        self._hook = None if self.module is None else self.module.register_forward_hook(mark)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        if self._hook is not None:
            self._hook.remove()
        super().__exit__(*error)


class _Candidates(_Visitor):
    """It runs on two images. `shapes` are those for one, so the axis that has grown is the images'."""

    def __init__(self, single: _Visitor, images: Tensor) -> None:
        super().__init__(single.module, single.through)
        self.found: dict[TargetLayer, GradientEdge] = {}
        self.shapes, self._anchor = single.shapes, images.new_zeros((), requires_grad=True)
        self._size, self._is_convolved = (images.shape[2], images.shape[3]), False
        self._channels = 0, 0  # their number and stride in the latest layer

    def visit(self, call: Call, result: Tensor, in_place: bool) -> Tensor:
        sides = enumerate(zip(self.shapes.get(call, ()), result.shape, strict=False))
        axis = next((axis for axis, pair in sides if pair == (1, 2)), None)
        if axis is None or (layout := self._layout(call[0], values := result.movedim(axis, 0))) is None:
            return result
        if torch.is_grad_enabled() and not torch.equal(*values):
            edge = get_gradient_edge(result if result.requires_grad else result.add_(self._anchor))
            self.found[TargetLayer(call, axis, *layout, self.module, self.through)] = edge
        return result

    def _layout(self, name: str, values: Tensor) -> tuple[tuple[int, int] | None, int] | None:
        """A candidate's `grid` and `extra`."""
        shape, is_flat = values.shape, values.dim() == 3
        if name in CONVOLUTIONS and not is_flat:
            self._channels = shape[1], values.stride(1)
            if shape[2] * shape[3] > 1:
                self._size, self._is_convolved = (shape[2], shape[3]), True
        elif name in (*NORMS, "linear"):
            self._channels = shape[-1], values.stride(-1)
        if self.module is not None:
            if name != "module_output":
                return None
            if is_flat:
                return self._grid(shape[1])
            return ((shape[1], shape[2]) if (shape[3], values.stride(3)) == self._channels else None), 0
        if is_flat:
            is_residual = name in ("add", "add_") and shape[2] == self._channels[0]
            return self._grid(shape[1]) if name in NORMS or is_residual else None
        if name in NORMS and (grid := self._grid(shape[1] * shape[2])) == (shape[1:3], 0):
            return grid
        is_map = self._is_convolved and shape[2:] == self._size and "pool" not in name and "dropout" not in name
        return (None, 0) if is_map else None

    def _grid(self, tokens: int) -> tuple[tuple[int, int], int] | None:
        """That of the latest convolution, or else one of the same proportions."""
        if 0 <= (extra := tokens - math.prod(self._size)) <= MOST_EXTRA_TOKENS:
            return self._size, extra
        aspect = self._size[1] / self._size[0]
        for extra in range(min(MOST_EXTRA_TOKENS + 1, tokens - 1)):
            width = max(1, round(math.sqrt((tokens - extra) * aspect)))
            if round(width / aspect) * width == tokens - extra:
                return ((tokens - extra) // width, width), extra
        return None


def find_target_layer(score: Score, image: Tensor, module: nn.Module | None) -> TargetLayer | None:
    """The last candidate that depends on the image and gets a gradient; failing that, one whose gradient is zero.

    A transformer's candidates are its norms or, if it calls none of torch's, its residual sums.
    """
    shift = 0.25 + 0.5 * torch.rand(image.shape, generator=torch.Generator().manual_seed(0)).to(image)
    pair = torch.cat([image, (image + shift) % 1])  # they differ in every pixel
    connected = None
    for through in (False, True):
        score(image, single := _Visitor(module, through))
        with torch.enable_grad():
            total = score(pair, candidates := _Candidates(single, pair)).sum()
        has_norms = any(target.call[0] in NORMS for target in candidates.found)
        for target, edge in reversed(candidates.found.items()) if total.requires_grad else ():
            if has_norms and target.grid and target.call[0] not in NORMS:
                continue
            (gradient,) = torch.autograd.grad(total, [edge], retain_graph=True, allow_unused=True)
            if gradient is not None:
                if target.maps(gradient).nan_to_num(0).any():
                    return target
                connected = connected or target
    return connected


class LayerHook(_Visitor):
    """Sends the target layer's values, as (N, C, H, W), through `layer`, where Captum can hook them."""

    def __init__(self, target: TargetLayer) -> None:
        super().__init__(target.module, target.through)
        self.target, self.layer = target, nn.Identity()

    def visit(self, call: Call, result: Tensor, in_place: bool) -> Tensor:
        if call != self.target.call:
            return result
        maps = self.target.maps(values := result.detach().clone())
        maps.copy_(self.layer(maps.clone().requires_grad_()))
        return result.copy_(values) if in_place else values  # a caller of relu_ may ignore what it returns
