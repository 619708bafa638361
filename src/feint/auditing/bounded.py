"""The audit within a bound: each attack runs briefly, and then longer where it is close to a success.

Every choice for an image rests on that image's own evidence. So the outcome cannot depend on the
batch, on the order of the images or on how many there are.

The state has a column per target class in `targets`, in their `clean` margins and in their best `margins` so far.
"""

import torch
from torch import Tensor

from feint.attacks.sparse_rs import SparseRS
from feint.attacks.square import Square
from feint.auditing.efforts import PGDRound, QueryRound, Rounds
from feint.auditing.targeted_pgd import targeted_pgd
from feint.core.goal import margin
from feint.core.rows import ranks, where_true
from feint.search.run import Run, State

TARGET_CLASSES = 9
SUPERLINEAR = 1.25  # a run is superlinear if it gains this many times what its first gradient predicted
SQUARE, SPARSE = "square search", "sparse search"
LOW, MEDIUM, HIGH = range(3)  # the curvature of the loss round an image


def bounded_audit(run: Run, rounds: Rounds) -> None:
    state, number = run.state(), 0
    first_stages = {"untargeted PGD": _untargeted, "smoothed PGD": _smoothed, "targeted PGD, every class": _every_class}
    for name, attack in first_stages.items():
        if run.prune():
            with run.stage(name):
                attack(run, state)
    for round_ in rounds:
        if not run.prune():
            return
        if isinstance(round_, QueryRound):
            _query_round(run, state, round_)
            continue
        number += 1
        with run.stage(f"targeted PGD, round {number}"):
            _pgd_round(run, state, round_)
        if number == 1:
            state.early = state.margins.amax(1)


def _untargeted(run: Run, state: State) -> None:
    """The wrong class that ends highest becomes the first target, and the clean logits give the others."""
    result = targeted_pgd(run, run.images, 4)
    logits, highest = run.clean_logits, run.goal.top_others(result.logits, 1)
    state.targets = run.goal.top_others(logits.scatter(1, highest, torch.inf), TARGET_CLASSES)
    state.clean, state.margins = run.goal.margins(logits, state.targets), run.goal.margins(result.logits, state.targets)
    state.margins[:, 0] = state.early = state.gradient_margin = result.margin
    state.start, state.linear_gain, state.similarity = margin(logits, run.goal), result.linear_gain, result.similarity
    state.is_superlinear = result.margin - state.start > SUPERLINEAR * result.linear_gain
    state.square_margin = torch.full_like(state.start, -torch.inf)


def _smoothed(run: Run, state: State) -> None:
    """The curvature is estimated from how far the gradient turned, and from how well a smoothed one does."""
    width = torch.full_like(state.start, 0.4)
    found = targeted_pgd(run, run.images, 4, targets=state.targets[:, 0], width=width, decay=False).margin
    plain, smoothed = state.margins[:, 0] - state.start, found - state.start
    is_high = (smoothed >= 1.05 * plain) | (state.similarity < 0.6)
    is_medium = (smoothed >= 0.99 * plain) | (state.similarity < 0.82)
    state.curvature = torch.where(is_high, HIGH, torch.where(is_medium, MEDIUM, LOW))
    state.is_superlinear &= smoothed < 1.05 * plain  # or the gain came from units switching on, which smoothing finds
    state.margins[:, 0] = torch.maximum(state.margins[:, 0], found)
    state.gradient_margin = torch.maximum(state.gradient_margin, found)


def _every_class(run: Run, state: State) -> None:
    for curvature, steps, width in ((LOW, 2, 0.0), (MEDIUM, 3, 0.0), (HIGH, 5, 0.6)):
        chosen = state.clean.isfinite() & (state.curvature == curvature)[:, None]
        chosen[:, 0] &= width > 0  # untargeted PGD has tried the first class without smoothing
        _attack_targets(run, state, chosen, steps, torch.full_like(state.start, width)[:, None])


def _pgd_round(run: Run, state: State, round_: PGDRound) -> None:
    rules = round_.low, round_.medium, round_.high

    def by_curvature(values: list) -> Tensor:
        return state.margins.new_tensor(values)[state.curvature]

    gap = -state.margins / (state.margins - state.clean).clamp_min(1e-30)
    chosen = gap < by_curvature([[rule.max_gap] for rule in rules])
    closest = by_curvature([rule.closest for rule in rules]).maximum(round_.superlinear * state.is_superlinear)
    chosen |= ranks(-state.margins) < closest[:, None]
    best = state.margins.amax(1)
    gain = best - state.early
    is_slow = (gain > 0.04 * (best - state.start) + run.error) & (state.curvature != LOW)
    chosen |= is_slow[:, None] & (-state.margins < round_.trend * gain[:, None]) & (round_.trend > 0)
    most = max(len(rule.widths) for rule in rules)
    widths = by_curvature([[*rule.widths, *[torch.nan] * (most - len(rule.widths))] for rule in rules])
    for first in range(0, most, 8):
        _attack_targets(run, state, chosen & state.clean.isfinite(), round_.steps, widths[:, first : first + 8], round_)


def _attack_targets(
    run: Run, state: State, chosen: Tensor, steps: int, widths: Tensor, round_: PGDRound | None = None
) -> None:
    """One run for each chosen pair of an image and a class, and each width that is not NaN. Rounds start at random."""
    rows, columns, variants = (chosen[:, :, None] & ~widths.isnan()[:, None]).nonzero().unbind(1)
    if len(rows) == 0:
        return
    precise, noisy = (round_.precise, round_.noisy) if round_ else (False, False)
    branch, width = run.branch(rows, precise=precise), widths[rows, variants]
    start = branch.random_point() if round_ else branch.images
    result = targeted_pgd(branch, start, steps, targets=state.targets[rows, columns], width=width, noisy=noisy)
    if round_:
        _update_curvature(run, state, rows, result.margin, width >= 0.3)
    else:
        state.is_superlinear[rows[result.margin - state.clean[rows, columns] > SUPERLINEAR * result.linear_gain]] = True
    _update_margins(run, state, rows, result.logits)
    state.margins.view(-1).scatter_reduce_(0, rows * chosen.shape[1] + columns, result.margin, "amax")
    state.gradient_margin = state.gradient_margin.scatter_reduce(0, rows, result.margin, "amax")


def _update_curvature(run: Run, state: State, rows: Tensor, margins: Tensor, smoothed: Tensor) -> None:
    """The curvature is high after all if a widely smoothed run clearly beats the less smoothed ones."""
    rest = torch.full_like(state.start, torch.inf)
    rest.scatter_reduce_(0, rows[~smoothed], margins[~smoothed], "amax", include_self=False)
    rest = torch.maximum(rest, state.margins.amax(1))
    enough = rest + 0.02 * (rest - state.start) + run.error
    state.curvature[rows[smoothed & (margins > enough[rows])]] = HIGH


def _update_margins(run: Run, state: State, rows: Tensor, logits: Tensor) -> None:
    """A run towards one class also shows how close the other classes have come."""
    margins = run.goal[rows].margins(logits, state.targets[rows])
    state.margins.scatter_reduce_(0, rows[:, None].expand_as(margins), margins.nan_to_num(-torch.inf), "amax")


def _query_round(run: Run, state: State, round_: QueryRound) -> None:
    """A search without gradients, and then PGD from the best point that it found."""
    by_gradients, by_square = state.gradient_margin - state.start, (state.square_margin - state.start).clamp_min(0)
    # Gradients that gain a tiny part of what they predict are noise, and what they gained was luck.
    is_noise = by_gradients < 0.03 * state.linear_gain
    by_gradients = torch.where(is_noise, 0.3, 1) * by_gradients - 2 * run.error
    gap = -state.square_margin / by_square.clamp_min(1e-30)
    is_close = (gap <= round_.max_gap) | (by_gradients <= 0.1 * by_square)
    if len(rows := where_true((by_square >= round_.min_ratio * by_gradients) & is_close)) == 0:
        return
    is_square, queries = run.norm.name in Square.norms, round_.queries
    with run.stage(f"{SQUARE if is_square else SPARSE}, {queries} queries"):
        branch = run.branch(rows, precise=queries >= 100)
        found = (Square(steps=queries, area=0.3) if is_square else SparseRS(steps=queries)).explore(branch)
        rows = branch.origin
        state.square_margin[rows] = torch.maximum(state.square_margin[rows], found.margin)
    if queries >= 100 and is_square:
        with run.stage(f"PGD after {queries} queries"):
            _update_margins(run, state, rows, targeted_pgd(branch, found.best, 10, step_size=0.5).logits)
