from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from feint.core.attack import Attack
from feint.core.losses import Loss, LossName
from feint.core.run import Run
from feint.core.settings import setting


@dataclass(frozen=True, kw_only=True)
class BIM(Attack):
    """Basic iterative method: small gradient steps from the image (Kurakin et al., 2017)."""

    name = "bim"

    steps: int = setting(10, "gradient steps", least=1)
    step_size: float = setting(0.25, "as a share of eps")
    loss: LossName = setting("ce", "the loss to raise")

    def search(self, run: Run) -> None:
        descend(run, run.images, self.step_size, [self.loss] * self.steps)


def descend(run: Run, start: Tensor, step_size: float, losses: Sequence[LossName | Loss]) -> None:
    """One step on each loss."""
    state = run.state(x=start)
    for step in run.steps(len(losses)):
        gradient = run.probe(state.x, losses[step]).gradient
        state.x = run.project(state.x.addcmul(step_size * run.eps, run.norm.ascent(gradient)))
    run.scores(state.x)
