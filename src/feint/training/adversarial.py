"""The objectives that train on a short attack from a random start."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from feint.core.findings import Finding
from feint.core.settings import setting
from feint.training.objectives import TOTAL_STEP_SIZE, VALIDATION_STEPS, Objective, mixed_loss
from feint.training.state import Metrics, TrainState, away_from, load_weights, weights_of


@dataclass(frozen=True, kw_only=True)
class ShortAttack(Objective):
    """Training on a short attack, with a check for catastrophic overfitting: robustness to that attack alone.

    When that sets in, the weights go back to the last good epoch, and the attack takes more and smaller steps.
    """

    gap: float = setting(0.15, "how far accuracy under PGD-10 may fall below that under the attack trained on")

    def first_attack(self) -> tuple[int, float]:
        """The number of steps at the start, and their size as a share of eps."""
        raise NotImplementedError

    def attack(self, state: TrainState) -> tuple[int, float]:
        if "steps" not in state.memory:
            return self.first_attack()
        return int(state.memory["steps"]), TOTAL_STEP_SIZE / int(state.memory["steps"])

    def review(self, state: TrainState, epoch: int) -> Metrics:
        metrics, weights = super().review(state, epoch), weights_of(state.classifier)
        steps, step_size = self.attack(state)
        best = max((earlier.attacked for earlier in state.history), default=0)
        # An undefended model shows the gap too, so accuracy must also have fallen, or be next to nothing.
        is_suspect = epoch > 0 and steps < VALIDATION_STEPS and metrics.attacked < max(0.05, 0.8 * best)
        if is_suspect and (own := state.accuracy_under(steps, step_size)) - metrics.attacked > self.gap:
            load_weights(state.classifier, {name: state.memory[f"sound.{name}"] for name in weights})
            state.memory["steps"] = torch.tensor(more := max(4, 2 * steps))
            cause = (
                f"After epoch {epoch}, the attack trained on left {own:.0%} right but PGD-10 {metrics.attacked:.0%}."
            )
            remedy = f"The weights went back to the last good epoch, and any further ones used {more} steps."
            state.findings.append(Finding("catastrophic-overfitting", cause, remedy))
        else:
            state.memory |= {f"sound.{name}": value for name, value in weights.items()}
        return metrics


@dataclass(frozen=True, kw_only=True)
class MultiStep(ShortAttack):
    steps: int = setting(5, "gradient steps", least=1)
    reach: float = setting(TOTAL_STEP_SIZE, "the sum of the step sizes, as a multiple of eps", least=1)

    def first_attack(self) -> tuple[int, float]:
        return self.steps, self.reach / self.steps


@dataclass(frozen=True, kw_only=True)
class PGD(MultiStep):
    """The loss at the worst point that PGD finds (Madry et al., 2018)."""

    name = "pgd"

    clean: float = setting(0.0, "the weight of the clean loss", most=1)
    stretch: float = setting(1.0, "train at this multiple of eps; above 1 trades clean for robust accuracy")

    def loss(self, state: TrainState, x: Tensor, y: Tensor) -> Tensor:
        perturbed = state.perturbed(x, away_from(y), *self.attack(state), eps=self.stretch * state.radius)
        return mixed_loss(state, x, perturbed, y, self.clean)


@dataclass(frozen=True, kw_only=True)
class Fast(ShortAttack):
    """One step from a random start (Wong et al., 2020)."""

    name = "fast"

    step_size: float = setting(1.25, "as a share of eps", least=1)

    def first_attack(self) -> tuple[int, float]:
        return 1, self.step_size

    def loss(self, state: TrainState, x: Tensor, y: Tensor) -> Tensor:
        return mixed_loss(state, x, state.perturbed(x, away_from(y), *self.attack(state)), y, 0)


@dataclass(frozen=True, kw_only=True)
class TRADES(MultiStep):
    """The clean loss, plus how far the answer can be moved (Zhang et al., 2019)."""

    name = "trades"

    beta: float = setting(6.0, "the weight of the divergence")

    def loss(self, state: TrainState, x: Tensor, y: Tensor) -> Tensor:
        with state.evaluating() as evaluator:
            clean = evaluator.scores(x)
        # The divergence has no slope at the image, and a start much closer than this is lost in bfloat16.
        perturbed = state.perturbed(x, lambda z, rows: divergence(clean[rows], z), *self.attack(state), start=0.5)
        first, second = state.forward(torch.cat([x, perturbed])).chunk(2)
        return functional.cross_entropy(first, y) + self.beta * divergence(first, second).mean()


def divergence(clean: Tensor, moved: Tensor) -> Tensor:
    return functional.kl_div(moved.log_softmax(1), clean.log_softmax(1), reduction="none", log_target=True).sum(1)
