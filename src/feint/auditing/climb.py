"""The audit's one gradient routine: a short run towards a rival class."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from feint.core.losses import margin
from feint.core.norms import LINF, usable
from feint.core.rows import dot, per_row
from feint.core.run import Run


class Summit(NamedTuple):
    """One row per run."""

    lead: Tensor  # the highest seen
    x: Tensor  # the last point
    logits: Tensor  # at that point
    promise: Tensor  # the gain that the first step would have made on a linear model
    agreement: Tensor  # the cosine between the first gradient and the last direction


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
    broad shape of the network and ends on its true slope.
    """
    run = parent.branch()
    lead = torch.full_like(run.slack, -torch.inf)
    summit = Summit(lead, start.clone(), run.clean_logits, torch.zeros_like(lead), torch.ones_like(lead))
    state = run.state(x=start, velocity=torch.zeros_like(start), lead=summit.lead.clone())
    state.width = torch.zeros_like(summit.lead) if width is None else width
    momentum = torch.where(state.width > 0.5, 0.0, 0.3) if run.norm is LINF else torch.full_like(state.width, 0.2)
    state.momentum = per_row(momentum, start).to(start.dtype)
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
        if step == 0:
            summit.promise[run.origin] = dot(probe.gradient, state.x - start[run.origin]).to(lead.dtype)
            if rivals is None:
                state.first = probe.gradient
    logits = run.scores(state.x)
    if rivals is None:
        lead = margin(logits, run.goal)
        if len(run) > 0:
            cosine = torch.cosine_similarity(state.first.flatten(1), state.velocity.flatten(1), eps=1e-30)
            summit.agreement[run.origin] = cosine.to(lead.dtype)
    else:
        lead = run.goal.lead(logits, logits.gather(1, state.rivals[:, None]))[:, 0]
    summit.lead[run.origin], summit.x[run.origin] = torch.fmax(state.lead, lead), state.x
    summit.logits[run.origin] = logits
    return summit
