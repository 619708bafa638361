"""The audit without a bound: the smallest perturbation per image, from the best of several searches."""

from collections.abc import Callable

import torch

from feint.attacks.minimal.deepfool import linear_distances
from feint.attacks.minimal.fmn import FMN
from feint.attacks.minimal.sigma_zero import SigmaZero
from feint.attacks.minimal.superdeepfool import SuperDeepFool
from feint.auditing.portfolio import RIVALS
from feint.core.norms import L0, L2
from feint.core.rows import where_true
from feint.core.run import Run
from feint.core.smallest import seek_smallest

# Per round: steps, how much farther than an image's best a candidate may be, and how many go on at most.
ROUNDS = {
    "quick": ((8, torch.inf, 18), (30, 1.15, 2)),
    "standard": ((8, torch.inf, 18), (30, 1.3, 4), (120, 1.04, 2)),
    "thorough": ((8, torch.inf, 18), (30, 1.3, 4), (120, 1.04, 2), (60, 2.0, 12), (400, 1.1, 4)),
}
WIDTHS = 0.1, 0.6


def minimise(run: Run, effort: str, bounded_audit: Callable[[Run], None]) -> None:
    if run.norm is L2:
        with run.stage("superdeepfool"):
            SuperDeepFool().search(run.branch())
    if run.norm is L0:
        with run.stage("sigma-zero"):
            SigmaZero(steps=50 if effort == "quick" else 200).search(run)
    if run.prune():
        _race(run, effort)
    # This is what catches misleading gradients: it goes on for as long as it keeps succeeding.
    with run.stage("bounded audit"):
        seek_smallest(run, lambda trial, _: bounded_audit(trial), tolerance=0.05)


def _race(run: Run, effort: str) -> None:
    """FMN for each rival and smoothing width. The closest candidates go on to longer runs."""
    state = run.state(rivals=run.goal.rivals(run.clean_logits, RIVALS))
    for number, (steps, reach, most) in enumerate(ROUNDS[effort], 1):
        if not run.prune():
            return
        with run.stage(f"fmn, round {number}"):
            if number == 1:
                _, state.leads, state.gradients = run.probe(run.images, rivals=state.rivals)
                linear = linear_distances(run, state.leads, state.gradients)
                # Far rivals are left to the smoothed runs, which do not trust the slope at the image.
                is_near = linear.argsort(1).argsort(1) < 4
                is_wanted = torch.stack(
                    [is_near, is_near | (torch.arange(linear.shape[1], device=linear.device) < 2)], 2
                )
                chosen, state.least = (
                    is_wanted.flatten(1),
                    torch.full_like(is_wanted.flatten(1), torch.inf, dtype=linear.dtype),
                )
            else:
                place = state.least.argsort(dim=1, stable=True).argsort(1)
                chosen = (state.least <= reach * state.least.amin(1, keepdim=True)) & (place < most)
            flat = where_true(chosen.flatten())
            rows, columns, variants = flat // chosen.shape[1], flat % chosen.shape[1] // len(WIDTHS), flat % len(WIDTHS)
            least = FMN(steps=steps, step_size=2.0).shrink(
                run.branch(rows),
                state.leads[rows, columns],
                state.gradients[rows, columns],
                rivals=state.rivals[rows, columns],
                width=state.leads.new_tensor(WIDTHS)[variants],
            )
            state.least.view(-1)[flat] = torch.minimum(state.least.view(-1)[flat], least)
