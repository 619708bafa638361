from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from feint.attacks.steps import Stepped
from feint.core.goal import Loss, LossName
from feint.core.settings import setting
from feint.search.run import Run


@dataclass(frozen=True, kw_only=True)
class BIM(Stepped):
    """Basic iterative method: small gradient steps from the image (Kurakin et al., 2017)."""

    name = "bim"

    loss: LossName = setting("ce", "the loss to raise")

    def search(self, run: Run) -> None:
        descend(run, run.images, self.step(run), [self.loss] * self.steps)


def descend(run: Run, start: Tensor, size: Tensor, losses: Sequence[LossName | Loss]) -> None:
    """One projected gradient step for each of the `losses`. `size` is per row or per pixel."""
    state = run.state(x=start, size=size)
    for step in run.steps(len(losses)):
        gradient = run.probe(state.x, losses[step]).gradient
        state.x = run.project(state.x.addcmul(state.size, run.norm.ascent(gradient)))
    run.scores(state.x)
