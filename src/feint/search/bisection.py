"""The smallest eps at which a bounded search succeeds, found for each image by bisection."""

from collections.abc import Callable

import torch
from torch import Tensor

from feint.core.norms import L0, within
from feint.search.run import Run


def seek_smallest(parent: Run, trial: Callable[[Run, Tensor], None], tolerance: float = 0.02) -> None:
    """Call `trial` on branches with one eps per image, and their rows in `parent`.

    An image with a known success starts just below it.
    """
    run = parent.branch()
    widest = run.norm.size(torch.ones_like(run.images))
    state = run.state(widest=widest, low=torch.zeros_like(widest))
    state.eps = torch.where(run.distance.isfinite(), run.distance / (1 + tolerance), widest / 64)
    for _ in run.steps(24):
        if run.norm is L0:
            state.eps = torch.maximum(state.eps.floor(), state.low + 1)
        trial(run.branch(eps=state.eps), run.origin)
        high = run.distance
        state.low = torch.where(within(high, state.eps), state.low, state.eps)
        is_narrow = high <= state.low * (1 + 1.01 * tolerance) + (run.norm is L0)
        run.retire(is_narrow | (state.low >= state.widest))
        between = torch.where(state.low > 0, (state.low * high).sqrt(), high / 2)
        state.eps = torch.where(high.isfinite(), between, torch.minimum(2 * state.eps, state.widest))
