from dataclasses import dataclass

from feint.attacks.gradient.bim import BIM
from feint.core.attack import Attack
from feint.core.losses import LossName
from feint.core.run import Run
from feint.core.settings import setting


@dataclass(frozen=True, kw_only=True)
class PGD(Attack):
    """Projected gradient descent: BIM from random starts (Madry et al., 2018).

    The paper raises cross-entropy. The default here is the margin, which ignores the logits' scale.
    """

    name = "pgd"

    steps: int = setting(40, "gradient steps per start", least=1)
    step_size: float = setting(0.1, "as a share of eps")
    restarts: int = setting(1, "random starts", least=1)
    loss: LossName = setting("margin", "the loss to raise")

    def search(self, run: Run) -> None:
        descent = BIM(steps=self.steps, step_size=self.step_size, loss=self.loss)
        for _ in run.steps(self.restarts):
            descent.descend(run, run.random_point())
