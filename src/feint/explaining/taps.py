"""Reaching into a pass: Grad-CAM's layer and guided backpropagation.

Both work on torch calls and not on modules, so a ReLU that is a function, or a module that is used
twice, is no special case.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from feint.core.execution.calls import Arguments, Interceptor, Keywords

ATTENTIONS = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward", "softmax"})
MOST_EXTRA_TOKENS = 8


@dataclass(frozen=True)
class Spot:
    """The result of the `turn`-th call of `name`. With `grid`, it holds tokens that follow `extra` others."""

    name: str
    turn: int
    grid: tuple[int, int] | None = None
    extra: int = 0


class SpotFinder(Interceptor):
    """Watch one pass, and read `spot`: the last feature maps before pooling, or None.

    In a transformer with a class token, the last patch tokens never reach the scores. There the spot
    is the layer norm in front of the last attention.
    """

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.spot: Spot | None = None
        self._count, self._aspect = len(images), images.shape[3] / images.shape[2]
        self._turns: Counter[str] = Counter()
        self._size: tuple[int, ...] = ()
        self._awaiting_attention: Spot | None = None

    def handle(self, name: str, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        self._turns[name] += 1
        result = function(*args, **kwargs)
        if name in ATTENTIONS and (name != "softmax" or result.dim() > 2):
            self.spot = self._awaiting_attention or self.spot
        elif isinstance(result, Tensor) and result.dim() in (3, 4) and len(result) == self._count:
            self._consider(Spot(name, self._turns[name]), result)
        return result

    def _consider(self, spot: Spot, result: Tensor) -> None:
        if spot.name == "layer_norm":
            self._size = self._size if result.dim() == 4 else ()
            self._consider_tokens(spot, math.prod(result.shape[1:-1]))
            return
        if spot.name in ("conv2d", "convolution") and math.prod(result.shape[2:]) > 1:
            self._size = result.shape[2:]
        if result.shape[2:] == self._size and not any(word in spot.name for word in ("pool", "dropout")):
            self.spot = spot

    def _consider_tokens(self, spot: Spot, tokens: int) -> None:
        for extra in range(min(MOST_EXTRA_TOKENS + 1, tokens - 1)):
            width = max(1, round(math.sqrt((tokens - extra) * self._aspect)))
            if round(width / self._aspect) * width == tokens - extra:
                found = Spot(spot.name, spot.turn, ((tokens - extra) // width, width), extra)
                self.spot, self._awaiting_attention = (self.spot, found) if extra else (found, None)
                return


class Tap(Interceptor):
    """Sends the spot's values, as (N, C, H, W), through `layer`, where Captum can hook them."""

    def __init__(self, spot: Spot) -> None:
        super().__init__()
        self.spot, self.layer, self._turn = spot, nn.Identity(), 0

    def handle(self, name: str, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        result = function(*args, **kwargs)
        self._turn += name == self.spot.name
        if name != self.spot.name or self._turn != self.spot.turn:
            return result
        values, extra = result.detach().clone(), self.spot.extra
        if self.spot.grid is None:
            return result.copy_(self.layer(values.requires_grad_()))  # a caller of relu_ may ignore what it returns
        tokens = values.flatten(1, -2)
        maps = self.layer(tokens[:, extra:].clone().mT.unflatten(2, self.spot.grid).requires_grad_())
        tokens[:, extra:] = maps.flatten(2).mT
        return tokens.view_as(result)


class Guided(Interceptor):
    """Only positive gradients pass a ReLU (Springenberg et al., 2015)."""

    def handle(self, name: str, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        result = function(*args, **kwargs)
        if name.rstrip("_") == "relu" and result.requires_grad:
            result.register_hook(lambda gradient: gradient.clamp_min(0))
        return result
