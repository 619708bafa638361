from dataclasses import dataclass

from feint.core.attack import Attack, setting
from feint.core.losses import LossName
from feint.core.run import Run


@dataclass(frozen=True, kw_only=True)
class FGSM(Attack):
    """Fast gradient sign method: one step of the full eps (Goodfellow et al., 2015)."""

    name = "fgsm"

    loss: LossName = setting("ce", "the loss to raise")

    def search(self, run: Run) -> None:
        gradient = run.gradient(run.images, self.loss)
        run.scores(run.project(run.images + run.eps * run.norm.ascent(gradient)))
