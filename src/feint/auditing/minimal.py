"""The audit without a bound: the smallest perturbation per image, from the best of several searches."""

from collections.abc import Callable

import torch
from torch import Tensor

from feint.attacks.fmn import FMN
from feint.attacks.sigma_zero import SigmaZero
from feint.attacks.superdeepfool import SuperDeepFool
from feint.attacks.target_classes import linear_distances
from feint.auditing.bounded import TARGET_CLASSES
from feint.auditing.efforts import FMN_ROUNDS, EffortName, FMNRound
from feint.core.norms import L0, L2
from feint.core.rows import ranks
from feint.search.attack import Attack
from feint.search.bisection import seek_smallest
from feint.search.run import Run, State

WIDTHS = 0.1, 0.6


def minimise(run: Run, effort: EffortName, bounded_audit: Callable[[Run], None]) -> None:
    attacks: list[Attack] = [FMN()]
    if run.norm in (L2, L0):
        attacks.insert(0, SuperDeepFool() if run.norm is L2 else SigmaZero(steps=70 if effort == "quick" else 150))
    for attack in attacks:
        with run.stage(attack.name):
            attack.search(run.branch())
    state = run.state()
    for number, round_ in enumerate(FMN_ROUNDS[effort], 1):
        if not run.prune():
            return
        with run.stage(f"targeted FMN, round {number}"):
            chosen = _nearest_classes(run, state, round_) if number == 1 else _closest_so_far(state.least, round_)
            _targeted_fmn(run, state, round_, chosen)
    # This is what catches gradient masking: it goes on for as long as it keeps succeeding.
    with run.stage("bounded audit"):
        seek_smallest(run, lambda trial, _: bounded_audit(trial), tolerance=0.05)


def _nearest_classes(run: Run, state: State, round_: FMNRound) -> Tensor:
    """A mask by (image, class, width) of the classes with the nearest linearised boundaries, and the runner-up."""
    state.targets = run.goal.top_others(run.clean_logits, TARGET_CLASSES)
    _, state.margins, state.gradients = run.probe(run.images, targets=state.targets)
    state.least = run.images.new_full((*state.targets.shape, len(WIDTHS)), torch.inf)
    is_near = ranks(linear_distances(run, state.margins, state.gradients)) < round_.most // len(WIDTHS)
    is_near[:, 0] = True
    return (is_near & state.margins.isfinite())[:, :, None].expand_as(state.least)


def _closest_so_far(least: Tensor, round_: FMNRound) -> Tensor:
    flat = least.flatten(1)
    return ((flat <= round_.max_ratio * flat.amin(1, keepdim=True)) & (ranks(flat) < round_.most)).view_as(least)


def _targeted_fmn(run: Run, state: State, round_: FMNRound, chosen: Tensor) -> None:
    rows, columns, variants = chosen.nonzero().unbind(1)
    least = FMN(steps=round_.steps, step_size=1.5).shrink(
        run.branch(rows, precise=round_.precise),
        state.margins[rows, columns],
        state.gradients[rows, columns],
        targets=state.targets[rows, columns],
        width=state.margins.new_tensor(WIDTHS)[variants],
    )
    state.least[chosen] = torch.minimum(state.least[chosen], least)
