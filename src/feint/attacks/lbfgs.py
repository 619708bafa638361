from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from feint.attacks.deepfool import DeepFool
from feint.attacks.target_classes import nearest_boundary
from feint.core.goal import margin
from feint.core.norms import usable
from feint.core.rows import choose, dot, per_row
from feint.core.settings import setting
from feint.search.attack import Attack
from feint.search.run import Run, State

MEMORY = 4


@dataclass(frozen=True, kw_only=True)
class LBFGS(Attack):
    """Box-constrained L-BFGS on |r|^2 + c * cross-entropy, with a search for c (Szegedy et al., 2014).

    The solver is a projected L-BFGS that runs on all images at once, not the Fortran L-BFGS-B, and
    it starts from DeepFool's example. The paper's attack is targeted; untargeted, any wrong class counts.
    """

    name = "lbfgs"
    norms = ("l2",)
    minimises = True

    steps: int = setting(15, "evaluations for each value of c", least=1)
    searches: int = setting(6, "values of c", least=1)

    def search(self, parent: Run) -> None:
        x, gradient = DeepFool().cross(parent, *nearest_boundary(parent, 10))
        run = parent.branch(precise=True)  # a line search cannot work on bfloat16's noise
        # On the boundary the cross-entropy's slope is half the margin's, and this c balances it against |r|^2.
        c = 4 * run.goal.temperature * run.norm.size(x - run.images) / run.norm.size(gradient).clamp_min(1e-30)
        state = run.state(x=x, c=c.to(x.dtype), low=torch.zeros_like(c), high=torch.full_like(c, torch.inf))
        for _ in run.steps(self.searches):
            self._minimise(run, state)
            succeeded = state.margin > 0
            state.low, state.high = state.low.where(succeeded, state.c), state.c.where(succeeded, state.high)
            between = torch.where(state.low > 0, (state.low * state.high).sqrt(), state.high / 1.5)
            state.c = torch.where(state.high.isfinite(), between, 2 * state.c).to(x.dtype)
        if run.bounded:
            run.scores(run.project(state.x))

    def _minimise(self, run: Run, state: State) -> None:
        """Each evaluation either moves an image's point or shortens its step, so no image waits for another."""
        state.value, state.gradient, state.margin = _objective(run, state.x, state.c)
        state.moves = state.changes = state.x.new_zeros(len(run), MEMORY, *state.x.shape[1:])
        state.size = torch.ones_like(state.c)
        for _ in run.steps(self.steps):
            direction = usable(state.x, _two_loops(usable(state.x, -state.gradient), state.moves, state.changes))
            x = (state.x + per_row(state.size, direction) * direction).clamp_(0, 1)
            value, gradient, margins = _objective(run, x, state.c)
            move, change = x - state.x, gradient - state.gradient
            accepted = value < state.value + 1e-4 * dot(move, state.gradient).clamp(max=0)
            is_convex = accepted & (dot(move, change) > 1e-3 * dot(move, move))
            state.moves = choose(is_convex, torch.cat([move[:, None], state.moves[:, :-1]], 1), state.moves)
            state.changes = choose(is_convex, torch.cat([change[:, None], state.changes[:, :-1]], 1), state.changes)
            state.x, state.gradient = choose(accepted, x, state.x), choose(accepted, gradient, state.gradient)
            state.value, state.margin = choose(accepted, value, state.value), choose(accepted, margins, state.margin)
            state.size = torch.where(accepted, (2 * state.size).clamp(max=1), state.size / 3)
            # Below this the differences are rounding, and would send the search astray.
            state.size = state.size * (dot(move, move) > 1e-10 * dot(x - run.images, x - run.images))


def _objective(run: Run, x: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logits, log_odds, gradient = run.probe(x, "ce")
    delta, log_odds = x - run.images, log_odds.to(x.dtype)
    gradient = 2 * delta - per_row(c * (-log_odds).sigmoid(), x) * gradient
    return dot(delta, delta) + c * softplus(-log_odds), gradient, margin(logits, run.goal)


def _two_loops(descent: Tensor, moves: Tensor, changes: Tensor) -> Tensor:
    """L-BFGS's inverse Hessian times `descent`, from the last `moves` and the gradient's `changes`, newest first."""
    history = list(zip(moves.unbind(1), changes.unbind(1), strict=True))
    weights = [per_row(dot(move, change).reciprocal().nan_to_num(0, 0, 0), descent) for move, change in history]
    shares = []
    for (move, change), weight in zip(history, weights, strict=True):
        shares.append(weight * per_row(dot(move, descent), descent))
        descent = descent - shares[-1] * change
    descent = descent / 2  # the inverse Hessian of |r|^2
    for (move, change), weight, share in reversed(list(zip(history, weights, shares, strict=True))):
        descent = descent + (share - weight * per_row(dot(change, descent), descent)) * move
    return descent
