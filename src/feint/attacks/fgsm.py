from dataclasses import dataclass

from torch import Tensor

from feint.core.goal import LossName
from feint.core.settings import setting
from feint.search.attack import Attack
from feint.search.bisection import seek_smallest
from feint.search.run import Run


@dataclass(frozen=True, kw_only=True)
class FGSM(Attack):
    """Fast gradient sign method: one step of the full eps (Goodfellow et al., 2015)."""

    name = "fgsm"

    loss: LossName = setting("ce", "the loss to raise")

    def search(self, run: Run) -> None:
        _step(run, run.norm.ascent(run.gradient(run.images, self.loss)))

    def search_smallest(self, run: Run) -> None:
        direction = run.norm.ascent(run.gradient(run.images, self.loss))
        seek_smallest(run, lambda trial, rows: _step(trial, direction[rows]))


def _step(run: Run, direction: Tensor) -> None:
    run.submit(run.project(run.images + run.eps * direction))
