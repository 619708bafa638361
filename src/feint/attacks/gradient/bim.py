from dataclasses import dataclass

from torch import Tensor

from feint.core.attack import Attack
from feint.core.losses import LossName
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
        self.descend(run, run.images)

    def descend(self, run: Run, start: Tensor) -> None:
        state = run.state(x=start)
        for _ in run.steps(self.steps):
            gradient = run.gradient(state.x, self.loss)
            state.x = run.project(state.x.addcmul(self.step_size * run.eps, run.norm.ascent(gradient)))
        run.scores(state.x)
