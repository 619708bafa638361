"""Examples made on the attacker's own models, tried on the one under audit at one query each."""

import torch
from torch import Tensor

from feint.attacks.schedules import cosine
from feint.core.goal import cross_entropy, margin
from feint.core.norms import L2, unit
from feint.core.rows import choose
from feint.errors import InputError
from feint.search.run import Run

STEPS = 10
WIDTHS = 0.3, 0.15, 0.5
GOLDEN = 0.7549, 0.5698  # their multiples cover a square evenly


def transfer(parent: Run, rounds: int) -> Tensor:
    """Per row of `parent`, the point that came closest.

    The first round just leaves the label. Later ones go on from the best point so far, each towards
    one of the classes that the audited model ranked next there, or the surrogate if it gives no scores.
    """
    run, first = parent.branch(), parent.surrogates[0]
    for surrogate in run.surrogates:
        surrogate.require_class(int(run.goal.classes.max()))
    state = run.state(best=run.images, margin=torch.full_like(run.slack, -torch.inf))
    with first.active():
        state.ranking = first.scores(run.images.to(first.device)).to(run.images.device)
    has_scores = run.access != "labels"
    if has_scores and (theirs := state.ranking.shape[1]) != (ours := run.clean_logits.shape[1]):
        raise InputError(f"A surrogate needs the model's {ours} classes, but has {theirs}.")
    closest = parent.images.clone()
    for number in run.steps(rounds):
        rivals = run.goal.rivals(state.ranking, 3)
        x = _ascend(run, state.best, rivals[:, (number - 1) % rivals.shape[1]] if number else None, number)
        logits = run.scores(x)
        margins = margin(logits, run.goal)
        better = margins >= state.margin
        state.best, state.margin = choose(better, x, state.best), torch.fmax(state.margin, margins)
        if has_scores:
            state.ranking = choose(better, logits.to(state.ranking), state.ranking)
        closest[run.origin] = state.best
    return closest


def _ascend(run: Run, x: Tensor, rivals: Tensor | None, number: int) -> Tensor:
    """Momentum, shifts and a smoothed backward pass each keep the example from fitting the surrogate alone."""

    def objective(logits: Tensor, rows: slice) -> Tensor:
        goal, logits = run.goal[rows], logits.to(x.device)
        return cross_entropy(logits, goal) if rivals is None else goal.leads(logits, rivals[rows])

    velocity = torch.zeros_like(x)
    for step in range(STEPS):
        turn = number * STEPS + step
        down, across = (
            round((turn * golden % 1 - 0.5) * side / 8) for golden, side in zip(GOLDEN, x.shape[2:], strict=True)
        )
        velocity *= 0.8
        for surrogate in run.surrogates:
            with surrogate.active():
                shifted = x.roll((down, across), (2, 3)).to(surrogate.device)
                gradient = surrogate.gradients(shifted, objective, WIDTHS[number % len(WIDTHS)])[2].to(x.device)
            velocity += unit(gradient.roll((-down, -across), (2, 3)), L2.size)
        x = run.project(x + (0.25 + 0.75 * cosine(step, STEPS)) * run.stride(x, velocity))
    return x
