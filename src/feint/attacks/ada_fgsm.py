from dataclasses import dataclass

import torch

from feint.core.goal import LossName
from feint.core.settings import setting
from feint.search.attack import Attack
from feint.search.run import Run


@dataclass(frozen=True, kw_only=True)
class AdaFGSM(Attack):
    """Ada-FGSM: each entry spends its own travel budget, faster while its direction holds (Shi et al., 2020).

    It follows the first author's later code; the paper's own text was not available.
    """

    name = "ada-fgsm"

    steps: int = setting(10, "gradient steps", least=1)
    loss: LossName = setting("ce", "the loss to raise")

    def search(self, run: Run) -> None:
        # Directions and budgets are per entry: the norm of an image of ones converts from and to eps.
        spread = float(run.norm.size(run.images.new_ones(1, *run.images.shape[1:])))
        zeros = torch.zeros_like(run.images)
        state = run.state(x=run.images, left=zeros + run.eps / spread, directions=zeros)
        for step in run.steps(self.steps):
            direction = spread * run.norm.ascent(run.gradient(state.x, self.loss))
            if step == 0:
                size = 0.9 * state.left / self.steps
            else:
                pace = 2 * (direction / (state.directions / step + 1e-6)).sigmoid()
                size = state.left * pace / (pace + self.steps - step - 1 + 1e-6)
            state.left, state.directions = state.left - size, state.directions + direction
            state.x = run.project(state.x + size * direction)
        run.scores(state.x)
