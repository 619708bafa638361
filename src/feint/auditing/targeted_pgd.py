"""The audit's one gradient attack: PGD with momentum on the margin of a target class."""

from typing import NamedTuple

import torch
from torch import Tensor

from feint.attacks.steps import cosine, decayed_width
from feint.core.goal import margin
from feint.core.norms import LINF
from feint.core.rows import dot, per_row
from feint.search.run import Run


class PGDResult(NamedTuple):
    """Each field has one row per run."""

    margin: Tensor  # the highest seen
    logits: Tensor  # at the last point
    linear_gain: Tensor  # what the first step would have added to the margin of a linear model
    similarity: Tensor  # the cosine between the first gradient and the last direction


def targeted_pgd(
    parent: Run,
    start: Tensor,
    steps: int,
    *,
    targets: Tensor | None = None,
    width: Tensor | None = None,
    decay: bool = True,
    step_size: float = 2.0,
    noisy: bool = False,
) -> PGDResult:
    """The steps follow a cosine schedule from `step_size` times eps. Without `targets` the attack is untargeted.

    `width` smooths the backward pass of each row. With `decay` it falls to 0, so that the run ends on the true
    gradient. `noisy` adds decaying noise to the steps, which lets a long run in linf leave local maxima.
    """
    run = parent.branch()
    best = torch.full_like(run.slack, -torch.inf)
    result = PGDResult(best, run.clean_logits, torch.zeros_like(best), torch.ones_like(best))
    state = run.state(x=start, velocity=torch.zeros_like(start), best=best.clone())
    state.width = torch.zeros_like(best) if width is None else width
    momentum = torch.where(state.width > 0.5, 0.0, 0.3) if run.norm is LINF else torch.full_like(state.width, 0.2)
    state.momentum = per_row(momentum, start).to(start.dtype)
    if targets is not None:
        state.targets = targets
    for step in run.steps(steps):
        smoothing = decayed_width(state.width, step, steps) if decay else state.width
        probe = run.probe(state.x, targets=None if targets is None else state.targets, smoothing=smoothing)
        state.best = torch.fmax(state.best, probe.loss)
        state.velocity = probe.gradient.addcmul_(state.momentum, state.velocity)
        move = run.full_step(state.x, state.velocity)
        if noisy and run.norm is LINF:
            move.addcmul_(run.uniform(*start.shape[1:]).sub_(0.5), 4 * (1 - step / steps) * run.eps)
        state.x = run.project(move.mul_(step_size * cosine(step, steps)).add_(state.x))
        if step == 0:
            result.linear_gain[run.origin] = dot(probe.gradient, state.x - start[run.origin]).to(best.dtype)
            if targets is None:
                state.first = probe.gradient
    logits = run.scores(state.x)
    last = margin(logits, run.goal) if targets is None else run.goal.margins(logits, state.targets)
    if targets is None and len(run) > 0:
        similarity = torch.cosine_similarity(state.first.flatten(1), state.velocity.flatten(1), eps=1e-30)
        result.similarity[run.origin] = similarity.to(last.dtype)
    result.margin[run.origin], result.logits[run.origin] = torch.fmax(state.best, last), logits
    return result
