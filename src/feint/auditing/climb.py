"""The audit's one gradient routine: a short run towards a rival class."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from feint.core.losses import margin
from feint.core.norms import LINF, usable
from feint.core.rows import per_row
from feint.core.run import Run


class Summit(NamedTuple):
    """Per row: the highest lead seen, the last point, and the logits there."""

    lead: Tensor
    x: Tensor
    logits: Tensor


def climb(
    parent: Run,
    start: Tensor,
    steps: int,
    *,
    rivals: Tensor | None = None,
    width: Tensor | None = None,
    fading: bool = True,
    stride: float = 2.0,
) -> Summit:
    """Steps that shrink along a cosine from `stride` times eps. Without `rivals` it follows the leading class.

    `width` smooths the backward pass of each row. It fades to nothing, so that the run first sees the
    broad shape of the network and ends on its true slope. Unsmoothed rows use momentum instead.
    """
    run = parent.branch()
    summit = Summit(torch.full_like(run.slack, -torch.inf), start.clone(), run.clean_logits)
    state = run.state(x=start, velocity=torch.zeros_like(start), lead=summit.lead.clone())
    state.width = torch.zeros_like(summit.lead) if width is None else width
    state.momentum = per_row(torch.where(state.width > 0, 0.0 if run.norm is LINF else 0.3, 0.4), start).to(start.dtype)
    if rivals is not None:
        state.rivals = rivals
    is_smoothed = bool(state.width.any())
    for step in run.steps(steps):
        fade = (1 - step / max(1, steps - 1)) ** 2 if fading else 1
        probe = run.probe(
            state.x,
            rivals=None if rivals is None else state.rivals,
            smoothing=state.width * fade if is_smoothed and fade > 0.01 else None,
        )
        state.lead = torch.fmax(state.lead, probe.loss)
        state.velocity = probe.gradient.addcmul_(state.momentum, state.velocity)
        direction = run.norm.ascent(state.velocity if run.norm is LINF else usable(state.x, state.velocity))
        size = stride * (1 + math.cos(math.pi * step / steps)) / 2
        state.x = run.project(direction.mul_(size * run.eps).add_(state.x))
    logits = run.scores(state.x)
    if rivals is None:
        lead = margin(logits, run.goal)
    else:
        lead = run.goal.lead(logits, logits.gather(1, state.rivals[:, None]))[:, 0]
    summit.lead[run.origin], summit.x[run.origin] = torch.fmax(state.lead, lead), state.x
    summit.logits[run.origin] = logits
    return summit
