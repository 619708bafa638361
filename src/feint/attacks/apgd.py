import math
from dataclasses import dataclass

import torch

from feint.core.goal import LossName
from feint.core.rows import choose, per_row
from feint.core.settings import setting
from feint.search.attack import Attack
from feint.search.run import Run


@dataclass(frozen=True, kw_only=True)
class APGD(Attack):
    """Auto-PGD: momentum, and a step that halves when progress stalls (Croce and Hein, 2020).

    In l1 it keeps this schedule, with a sparse step and the exact projection of the authors' 2021
    paper, but not that paper's own rules for sparsity and step size.
    """

    name = "apgd"
    norms = ("linf", "l2", "l1")

    steps: int = setting(100, "gradient steps per start", least=1)
    restarts: int = setting(1, "random starts", least=1)
    loss: LossName = setting("ce", "the loss to raise")

    def search(self, run: Run) -> None:
        for _ in run.steps(self.restarts):
            self._descend(run)

    def _descend(self, run: Run) -> None:
        x = run.random_point()
        _, loss, gradient = run.probe(x, self.loss)
        state = run.state(x=x, previous=x, loss=loss, gradient=gradient, size=torch.full_like(run.eps, 2))
        state.best_x, state.best_loss, state.best_gradient = x, loss, gradient
        state.rises, state.loss_at_checkpoint = torch.zeros_like(loss), loss
        state.halved = torch.ones_like(loss, dtype=torch.bool)
        intervals = checkpoints(self.steps)
        for step in run.steps(self.steps):
            ahead = run.project(state.x + state.size * run.full_step(state.x, state.gradient))
            if step > 0:
                ahead = run.project(state.x + 0.75 * (ahead - state.x) + 0.25 * (state.x - state.previous))
            state.previous, state.x = state.x, ahead
            _, loss, state.gradient = run.probe(state.x, self.loss)
            state.rises, state.loss = state.rises + (loss > state.loss), loss
            better = loss > state.best_loss
            state.best_x, state.best_loss = choose(better, state.x, state.best_x), choose(better, loss, state.best_loss)
            state.best_gradient = choose(better, state.gradient, state.best_gradient)

            if step + 1 in intervals:
                stalled = ~state.halved & (state.best_loss <= state.loss_at_checkpoint)
                state.halved = stalled | (state.rises <= 0.75 * intervals[step + 1])
                state.size = state.size / (1 + per_row(state.halved, state.size))
                state.x = choose(state.halved, state.best_x, state.x)
                state.gradient = choose(state.halved, state.best_gradient, state.gradient)
                state.rises, state.loss_at_checkpoint = torch.zeros_like(loss), state.best_loss


def checkpoints(steps: int) -> dict[int, int]:
    """The steps after which progress is judged, each with the number of steps since the last."""
    interval, shrink, shortest = (max(1, math.floor(share * steps)) for share in (0.22, 0.03, 0.06))
    found, step = {}, interval
    while step < steps:
        found[step] = interval
        interval = max(interval - shrink, shortest)
        step += interval
    return found
