from dataclasses import dataclass

import torch

from feint.attacks.steps import adam, cosine
from feint.core.norms import LINF, unit
from feint.core.rows import per_row
from feint.core.settings import setting
from feint.search.attack import Attack
from feint.search.run import Run


@dataclass(frozen=True, kw_only=True)
class SigmaZero(Attack):
    """Sigma-zero: Adam on the margin and a smooth count, with a moving threshold (Cina et al., 2025).

    The paper counts channel values; here the count and the threshold are per pixel. The threshold
    moves faster in a short run, and the margin's gradient is normalised before the two are added.
    """

    name = "sigma-zero"
    norms = ("l0",)
    minimises = True

    steps: int = setting(70, "Adam steps", least=1)
    rate: float = setting(1.0, "the first learning rate, in pixel units")
    sigma: float = setting(0.001, "the smooth count of a change d is d^2 / (d^2 + sigma)", least=1e-12)
    threshold: float = setting(0.3, "changes below this are dropped at first")

    def search(self, parent: Run) -> None:
        run = parent.branch()
        zeros = torch.zeros_like(run.images)
        state = run.state(delta=zeros, mean=zeros, square=zeros, threshold=torch.full_like(run.eps, self.threshold))
        pace = max(0.01, 2 / self.steps)
        for step in run.steps(self.steps):
            _, margin, gradient = run.probe((run.images + state.delta).clamp_(0, 1))
            failing = per_row(margin <= run.slack + run.error, gradient)
            energy = state.delta.square().mean(1, keepdim=True)
            count_gradient = state.delta * (2 * self.sigma / zeros[0].numel() / (energy + self.sigma).square())
            descent = unit(unit(gradient, LINF.size).mul_(failing).sub_(count_gradient), LINF.size)
            learning_rate = self.rate * (0.1 + 0.9 * cosine(step, self.steps))
            x = (run.images + state.delta).add_(adam(state, descent, step), alpha=learning_rate)
            delta = x.clamp_(0, 1) - run.images
            state.threshold = (state.threshold + pace * learning_rate * (1 - 2 * failing.to(delta.dtype))).clamp_(0, 1)
            state.delta = delta * (delta.square().mean(1, keepdim=True) >= state.threshold.square())
            run.retire(run.distance <= 1)
