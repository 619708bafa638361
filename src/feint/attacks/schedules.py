"""How step sizes change over a run."""

import math

from torch import Tensor

from feint.search.run import State


def cosine(step: int, steps: int) -> float:
    """From 1 at the first step towards 0."""
    return (1 + math.cos(math.pi * step / steps)) / 2


def fading(width: Tensor, step: int, steps: int) -> Tensor | None:
    """A smoothing width that dies away, so that a run ends on the true gradient."""
    share = (1 - step / max(1, steps - 1)) ** 2
    return width * share if share > 0.01 and width.any() else None


def adam(state: State, gradient: Tensor, step: int, decay: float = 0.9) -> Tensor:
    """Adam's direction, from the running `state.mean` and `state.square`, which start at 0."""
    state.mean = state.mean.lerp(gradient, 1 - decay)
    state.square = state.square.lerp(gradient.square(), 0.001)
    spread = (state.square / (1 - 0.999 ** (step + 1))).sqrt_().add_(1e-8)
    return (state.mean / (1 - decay ** (step + 1))).div_(spread)
