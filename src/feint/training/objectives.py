"""What is minimised. Each objective turns a batch into a loss."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from feint.core.settings import Settings, setting
from feint.generators.fitting import TrainingSet
from feint.training.state import Metrics, TrainState, away_from

TOTAL_STEP_SIZE, VALIDATION_STEPS = 2.5, 10


@dataclass(frozen=True, kw_only=True)
class Objective(Settings):
    usual_epochs: ClassVar[int] = 10
    learning_rate_factor: ClassVar[float] = 1.0
    """It multiplies the default learning rate."""

    def prepare(self, state: TrainState) -> None:
        """Called once, on the model as it was given."""

    def images(self, state: TrainState) -> TrainingSet:
        """The images for the coming epoch."""
        return state.train_set

    def loss(self, state: TrainState, x: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(state.forward(x), y)

    def review(self, state: TrainState, epoch: int) -> Metrics:
        """Validation, at the start and after each epoch."""
        attacked = state.accuracy_under(VALIDATION_STEPS, TOTAL_STEP_SIZE / VALIDATION_STEPS)
        return Metrics(epoch, "defender", None, state.accuracy(state.validation[0]), attacked)

    def attackers_turn(self, state: TrainState) -> Metrics | None:
        """The attacker's turn after each review, if it has one."""
        return None


def mixed_loss(state: TrainState, x: Tensor, perturbed: Tensor, y: Tensor, clean: float) -> Tensor:
    if not clean:
        return functional.cross_entropy(state.forward(perturbed), y)
    first, second = state.forward(torch.cat([x, perturbed])).chunk(2)
    return clean * functional.cross_entropy(first, y) + (1 - clean) * functional.cross_entropy(second, y)


@dataclass(frozen=True, kw_only=True)
class Standard(Objective):
    """Cross-entropy on the images as they are."""

    name = "standard"


@dataclass(frozen=True, kw_only=True)
class FGSM(Objective):
    """A mix of the clean loss and the loss after one gradient step (Goodfellow et al., 2015)."""

    name = "fgsm"

    clean: float = setting(0.5, "the weight of the clean loss", most=1)

    def loss(self, state: TrainState, x: Tensor, y: Tensor) -> Tensor:
        return mixed_loss(state, x, state.perturbed(x, away_from(y), 1, 1, start=0), y, self.clean)
