"""The audit of a model that gives only scores or labels: transfer from surrogates, and then attacks by queries."""

import torch
from torch import Tensor

from feint.attacks import CGBA, RayS, SparseRS, Square
from feint.attacks.steps import cosine
from feint.auditing.efforts import QUERIES, TRANSFERS, EffortName
from feint.core.goal import cross_entropy, margin
from feint.core.norms import L2, LINF, unit
from feint.core.rows import choose
from feint.errors import InputError
from feint.search.run import Run

# After so many queries with the same score, which may be rounded or saturated, a decision-based attack takes over.
PATIENCE = 40
TRANSFER_STEPS = 10
TRANSFER_WIDTHS = 0.3, 0.15, 0.5
GOLDEN = 0.7549, 0.5698  # their multiples cover a square evenly


def black_box_audit(parent: Run, effort: EffortName) -> None:
    steps = parent.allowance(QUERIES[effort])
    run = parent.branch(queries=steps)
    state, is_dense = run.state(), run.norm in (LINF, L2)
    if run.surrogates and (run.bounded or is_dense):
        with run.stage("transfer"):
            state.start = transfer(run, TRANSFERS[effort]) if run.bounded else _transfer_without_bound(run)
    if not run.prune():
        return
    if not is_dense:
        with run.stage(SparseRS.name):
            sparse = SparseRS(steps=steps if run.bounded else max(1, steps // 8))
            (sparse.search if run.bounded else sparse.search_smallest)(run)
        return
    if run.bounded and run.access == "scores":
        with run.stage(Square.name):
            Square(steps=steps).explore(run.branch(), vars(state).get("start"), PATIENCE)
    if run.prune():
        attack = (RayS if run.norm is LINF else CGBA)(steps=steps)
        scales = (2, 4, 8) if run.surrogates else ()
        with run.stage(attack.name):
            attack.search_from(run, [run.images.lerp(state.start, scale).clamp_(0, 1) for scale in scales])


def _transfer_without_bound(run: Run) -> Tensor:
    """An example at 8/255 per pixel, or the same length in l2."""
    return transfer(run.branch(eps=run.norm.size(run.images * 0 + 8 / 255)), 1)


def transfer(parent: Run, rounds: int) -> Tensor:
    """Examples made on the surrogates, at one query each. Returns, per row of `parent`, the one that came closest.

    The first round is untargeted. Later ones go on from the best point so far, each towards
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
        targets = run.goal.top_others(state.ranking, 3)
        x = _attack_surrogates(run, state.best, targets[:, (number - 1) % targets.shape[1]] if number else None, number)
        logits = run.scores(x)
        margins = margin(logits, run.goal)
        better = margins >= state.margin
        state.best, state.margin = choose(better, x, state.best), torch.fmax(state.margin, margins)
        if has_scores:
            state.ranking = choose(better, logits.to(state.ranking), state.ranking)
        closest[run.origin] = state.best
    return closest


def _attack_surrogates(run: Run, x: Tensor, targets: Tensor | None, number: int) -> Tensor:
    """Momentum, shifts and a smoothed backward pass each keep the example from fitting the surrogate alone."""

    def objective(logits: Tensor, rows: slice) -> Tensor:
        goal, logits = run.goal[rows], logits.to(x.device)
        return cross_entropy(logits, goal) if targets is None else goal.margins(logits, targets[rows])

    velocity, width = torch.zeros_like(x), TRANSFER_WIDTHS[number % len(TRANSFER_WIDTHS)]
    for step in range(TRANSFER_STEPS):
        turn = number * TRANSFER_STEPS + step
        down, across = (
            round((turn * golden % 1 - 0.5) * side / 8) for golden, side in zip(GOLDEN, x.shape[2:], strict=True)
        )
        velocity *= 0.8
        for surrogate in run.surrogates:
            with surrogate.active():
                shifted = x.roll((down, across), (2, 3)).to(surrogate.device)
                gradient = surrogate.gradients(shifted, objective, width)[2].to(x.device)
            velocity += unit(gradient.roll((-down, -across), (2, 3)), L2.size)
        x = run.project(x + (0.25 + 0.75 * cosine(step, TRANSFER_STEPS)) * run.full_step(x, velocity))
    return x
