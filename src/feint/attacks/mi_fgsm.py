from dataclasses import dataclass

import torch

from feint.attacks.steps import Stepped
from feint.core.goal import LossName
from feint.core.norms import L1, unit
from feint.core.settings import setting
from feint.search.run import Run


@dataclass(frozen=True, kw_only=True)
class MIFGSM(Stepped):
    """Momentum iterative FGSM, whose examples carry over well to other models (Dong et al., 2018)."""

    name = "mi-fgsm"

    decay: float = setting(1.0, "how much of the earlier gradients is kept")
    loss: LossName = setting("ce", "the loss to raise")

    def search(self, run: Run) -> None:
        state = run.state(x=run.images, velocity=torch.zeros_like(run.images))
        for _ in run.steps(self.steps):
            state.velocity = self.decay * state.velocity + unit(run.gradient(state.x, self.loss), L1.size)
            state.x = run.project(state.x + self.step(run) * run.norm.ascent(state.velocity))
        run.scores(state.x)
