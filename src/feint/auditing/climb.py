"""The audit's one gradient routine: a short run towards a rival class."""

from typing import NamedTuple

import torch
from torch import Tensor

from feint.attacks.schedules import cosine, fading
from feint.core.goal import margin
from feint.core.norms import LINF
from feint.core.rows import dot, per_row
from feint.search.run import Run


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
    fade: bool = True,
    stride: float = 2.0,
    jitter: bool = False,
) -> Summit:
    """Steps that shrink along a cosine from `stride` times eps. Without `rivals` it follows the leading class.

    `width` smooths the backward pass of each row. It fades to nothing, so that the run first sees the
    broad shape of the network and ends on its true slope. `jitter` adds fading noise to the
    steps, which lets a long run in linf escape the many local peaks of nearly equal height.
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
    for step in run.steps(steps):
        smoothing = fading(state.width, step, steps) if fade else state.width
        probe = run.probe(state.x, rivals=None if rivals is None else state.rivals, smoothing=smoothing)
        state.lead = torch.fmax(state.lead, probe.loss)
        state.velocity = probe.gradient.addcmul_(state.momentum, state.velocity)
        move = run.stride(state.x, state.velocity)
        if jitter and run.norm is LINF:
            move.addcmul_(run.uniform(*start.shape[1:]).sub_(0.5), 4 * (1 - step / steps) * run.eps)
        state.x = run.project(move.mul_(stride * cosine(step, steps)).add_(state.x))
        if step == 0:
            summit.promise[run.origin] = dot(probe.gradient, state.x - start[run.origin]).to(lead.dtype)
            if rivals is None:
                state.first = probe.gradient
    logits = run.scores(state.x)
    if rivals is None:
        lead = margin(logits, run.goal)
        if len(run) > 0:
            agreement = torch.cosine_similarity(state.first.flatten(1), state.velocity.flatten(1), eps=1e-30)
            summit.agreement[run.origin] = agreement.to(lead.dtype)
    else:
        lead = run.goal.leads(logits, state.rivals)
    summit.lead[run.origin], summit.x[run.origin] = torch.fmax(state.lead, lead), state.x
    summit.logits[run.origin] = logits
    return summit
