"""The state of a training run, as the objectives see it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from feint.core.classifier import Classifier
from feint.core.findings import Finding
from feint.core.goal import Goal, cross_entropy
from feint.core.modules import set_mode
from feint.core.norms import Norm
from feint.engine.evaluator import Evaluator, Objective
from feint.engine.surrogates import surrogate
from feint.generators.fitting import TrainingSet
from feint.models.networks import is_lipschitz

WARM_UP = 0.1  # the share of the run over which eps grows to its full size


@dataclass(frozen=True)
class Metrics:
    """The model's accuracy on the validation images, after an epoch or a turn of the attacker. Epoch 0 is the start.

    `attacked` is the accuracy under PGD-10, or under the newest perturbation of cat-and-mouse.
    """

    epoch: int
    by: str  # "defender" or "attacker"
    loss: float | None
    accuracy: float
    attacked: float
    rho_adv: float | None = None
    seconds: float = 0.0


@dataclass
class TrainState:
    """`memory` holds what an objective must find again after a restart."""

    classifier: Classifier
    norm: Norm
    eps: float
    train_set: TrainingSet
    validation: tuple[Tensor, Tensor]  # images and labels that are neither trained nor audited on
    seed: int
    history: list[Metrics] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    memory: dict[str, Tensor] = field(default_factory=dict)
    done: float = 0.0

    def __post_init__(self) -> None:
        self.evaluator = surrogate(self.classifier, self.validation[0])
        self.is_constrained = is_lipschitz(self.classifier.model)
        self.forward: Callable[[Tensor], Tensor] = self.classifier
        self.all_reduce: Callable[[Tensor], Tensor] = lambda value: value  # the mean over the processes

    @property
    def radius(self) -> float:
        return self.eps * min(1, 0.2 + self.done / WARM_UP)

    @contextmanager
    def evaluating(self) -> Iterator[Evaluator]:
        """The model in eval mode. The fast path copies the weights only then, since `train()` may change them."""
        with self.evaluator.active():
            self.evaluator.refresh()
            yield self.evaluator

    def perturbed(
        self, x: Tensor, objective: Objective, steps: int, step_size: float, start: float = 1, eps: float | None = None
    ) -> Tensor:
        """PGD on the fast path, with every step taken. `step_size` and the random `start` are shares of eps."""
        bound = x.new_full((len(x), 1, 1, 1), self.radius if eps is None else eps)
        point = x
        if start:
            noise = self.norm.sample(torch.rand_like(x).clamp_min_(1e-7), start * bound)
            point = self.norm.project(x, x + noise, bound)
        with self.evaluating() as evaluator:
            for _ in range(steps):
                ascent = self.norm.ascent(evaluator.gradients(point, objective)[2])
                point = self.norm.project(x, point.addcmul(ascent, bound, value=step_size), bound)
        return point

    def accuracy(self, x: Tensor) -> float:
        """The accuracy on x, which is a version of the validation images."""
        with self.evaluating() as evaluator:
            return float((evaluator.scores(x, precise=True).argmax(1) == self.validation[1]).float().mean())

    def accuracy_under(self, steps: int, step_size: float) -> float:
        x, y = self.validation
        return self.accuracy(self.perturbed(x, away_from(y), steps, step_size, eps=self.eps))


@contextmanager
def training_mode(model: nn.Module) -> Iterator[None]:
    """Weights are changed, read and loaded only in here, so that nothing a model derives for eval mode goes stale."""
    set_mode(model, True)
    try:
        yield
    finally:
        set_mode(model, False)


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    with training_mode(model):
        return copy.deepcopy(model.state_dict())


def load_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    with training_mode(model):
        model.load_state_dict(weights)


def away_from(labels: Tensor) -> Objective:
    goal = Goal.plain(labels)
    return lambda logits, rows: cross_entropy(logits, goal[rows])
