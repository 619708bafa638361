from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.decision_based import DecisionBased, towards_image
from feint.core.rows import where_true
from feint.core.settings import setting
from feint.search.run import Run, State


@dataclass(frozen=True, kw_only=True)
class RayS(DecisionBased):
    """RayS: flip the signs of ever smaller blocks, and keep a flip that lets the radius shrink (Chen and Gu, 2020).

    The radius shrinks by growing steps, not by bisection. It can start from any point, so it can be targeted.
    """

    name = "rays"
    norms = ("linf",)
    breadth = 1

    tolerance: float = setting(0.01, "the least gain that counts, as a share of the radius")

    def default_starts(self, run: Run) -> list[Tensor]:
        return [] if run.goal.targeted else [torch.ones_like(run.images), torch.zeros_like(run.images)]

    def minimise(self, run: Run, state: State, steps: int) -> None:
        is_extreme = (state.x == 0) | (state.x == 1)
        state.delta = torch.where(is_extreme, 2 * state.x - 1, state.x - run.images).flatten(1)
        state.x = towards_image(run, state.x, 7)
        state.radius = run.norm.size(state.x - run.images)
        # A row with a `cut` above 0 is shrinking its radius. The others try their next block.
        state.cut, state.block = torch.zeros_like(state.radius), torch.full_like(run.goal.classes, 2)
        run.propose(state.x)
        size = state.delta.shape[1]
        positions = torch.arange(size, device=state.x.device).to(state.x.dtype) + 0.5
        for _ in run.steps(steps):
            # Blocks are numbered as in a heap: 2 and 3 are the halves, 4 to 7 the quarters.
            flipping, blocks = state.cut == 0, 2 ** (state.block + 0.5).log2().floor()
            middle, half = (state.block - blocks + 0.5) * size / blocks, flipping * size / blocks / 2
            signs = (positions - middle[:, None]).abs_().sub_(half[:, None] - 1e-3).sign_()
            delta, radius = signs.mul_(state.delta), state.radius * (1 - state.cut.clamp(min=self.tolerance))
            x = delta.clamp(-radius[:, None], radius[:, None]).view_as(state.x).add_(run.images).clamp_(0, 1)
            fooled = run.fools(x)
            rows = where_true(fooled)
            state.x[rows], state.delta[rows], state.radius[rows] = x[rows], delta[rows], radius[rows]
            cut = torch.where(fooled, (2 * state.cut).clamp(2 * self.tolerance, 0.3), state.cut / 3)
            state.cut = cut * (cut >= self.tolerance)
            state.block = (state.block + flipping - 2) % max(1, 2 * size - 2) + 2
            has_arrived = fooled & (state.radius <= run.eps.flatten()) & run.bounded
            run.propose(state.x, has_arrived | (run.remaining <= 0))
