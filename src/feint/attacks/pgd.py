from dataclasses import dataclass

from feint.attacks.bim import descend
from feint.attacks.steps import Stepped, share_of_eps
from feint.core.goal import Loss, LossName, soft_margin
from feint.core.settings import setting
from feint.search.run import Run


@dataclass(frozen=True, kw_only=True)
class PGD(Stepped):
    """Projected gradient descent: BIM from random starts (Madry et al., 2018).

    The paper raises cross-entropy. The default here is the margin, which ignores the logits' scale.
    It is softened at first, or the search would stay with whichever wrong class is highest at the start.
    """

    name = "pgd"

    steps: int = setting(40, "gradient steps per start", least=1)
    step_size: float = share_of_eps(0.1)
    restarts: int = setting(1, "random starts", least=1)
    loss: LossName = setting("margin", "the loss to raise")
    opening: float = setting(0.2, "the share of the steps, at first, with a softmax-weighted margin", most=1)

    def search(self, run: Run) -> None:
        opening = int(self.opening * self.steps) if self.loss == "margin" else 0
        losses: list[LossName | Loss] = [soft_margin if step < opening else self.loss for step in range(self.steps)]
        for _ in run.steps(self.restarts):
            descend(run, run.random_point(), self.step(run), losses)
