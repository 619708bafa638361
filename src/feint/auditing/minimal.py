"""The audit without a bound: the smallest perturbation per image, from the best of several searches."""

from collections.abc import Callable

import torch
from torch import Tensor

from feint.attacks.fmn import FMN
from feint.attacks.sigma_zero import SigmaZero
from feint.attacks.superdeepfool import SuperDeepFool
from feint.attacks.target_classes import linear_distances
from feint.auditing.efforts import RACES, EffortName, Heat
from feint.auditing.portfolio import RIVALS
from feint.core.norms import L0, L2
from feint.core.rows import places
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
    for number, heat in enumerate(RACES[effort], 1):
        if not run.prune():
            return
        with run.stage(f"fmn by rival, round {number}"):
            _race(run, state, heat, _entrants(run, state, heat) if number == 1 else _leaders(state.least, heat))
    # This is what catches misleading gradients: it goes on for as long as it keeps succeeding.
    with run.stage("bounded audit"):
        seek_smallest(run, lambda trial, _: bounded_audit(trial), tolerance=0.05)


def _entrants(run: Run, state: State, heat: Heat) -> Tensor:
    """A mask by (image, rival, width): the nearest rivals by their slopes, and the runner-up in any case."""
    state.rivals = run.goal.rivals(run.clean_logits, RIVALS)
    _, state.leads, state.gradients = run.probe(run.images, rivals=state.rivals)
    state.least = run.images.new_full((*state.rivals.shape, len(WIDTHS)), torch.inf)
    is_near = places(linear_distances(run, state.leads, state.gradients)) < heat.most // len(WIDTHS)
    is_near[:, 0] = True
    return (is_near & state.leads.isfinite())[:, :, None].expand_as(state.least)


def _leaders(least: Tensor, heat: Heat) -> Tensor:
    flat = least.flatten(1)
    return ((flat <= heat.reach * flat.amin(1, keepdim=True)) & (places(flat) < heat.most)).view_as(least)


def _race(run: Run, state: State, heat: Heat, chosen: Tensor) -> None:
    rows, columns, variants = chosen.nonzero().unbind(1)
    least = FMN(steps=heat.steps, step_size=1.5).shrink(
        run.branch(rows, precise=heat.precise),
        state.leads[rows, columns],
        state.gradients[rows, columns],
        rivals=state.rivals[rows, columns],
        width=state.leads.new_tensor(WIDTHS)[variants],
    )
    state.least[chosen] = torch.minimum(state.least[chosen], least)
