"""What the universal methods share."""

import math
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from feint.core.checkpoint import Checkpoint
from feint.core.goal import Goal
from feint.core.settings import Settings, setting
from feint.engine.evaluator import Evaluator
from feint.generators.base import PerturbationSpec
from feint.generators.fitting import Advance, FitState, TrainingSet, fit
from feint.generators.perturbers import Pattern, Perturber

CANDIDATES, TRIAL_IMAGES = 8, 16  # the latter in batches
TARGET = "aim"  # the key of the target class in a checkpoint


@dataclass(frozen=True, kw_only=True)
class Method(Settings):
    steps: int = setting(1000, "batches to learn from", least=1)
    batch: int = setting(0, "images per batch; 0 takes from 8 to 64, by their size")
    smoothing: float = setting(0.2, "the width of the smoothed backward pass at first; it decays to 0")
    scouting: float = setting(0.33, "extra steps to choose a target class, as a share of steps; 0 chooses none")

    @property
    def is_per_image(self) -> bool:
        return False

    def begin(self, model: Evaluator, spec: PerturbationSpec) -> FitState:
        """Its network is the Perturber that is to be fitted."""
        raise NotImplementedError

    def fit(
        self,
        model: Evaluator,
        train_set: TrainingSet,
        spec: PerturbationSpec,
        advance: Advance | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> Perturber:
        with torch.enable_grad():
            state = self.begin(model, spec)
            if spec.target is not None:
                state.memory[TARGET] = torch.tensor(spec.target)
            fit(state, train_set, self.steps, self._batch_size(train_set), model.device, advance, checkpoint)
        return cast(Perturber, state.network.eval().requires_grad_(False))

    def best_sample(self, model: Evaluator, train_set: TrainingSet, perturber: Perturber) -> Pattern:
        """The one of a few samples that fools the most of some images in the training set."""
        samples = perturber.sample(CANDIDATES)
        if (samples == samples[0]).all():
            return Pattern(perturber.spec, samples[0].clone())
        images, classes = self.trial(train_set, samples.device)
        goal = Goal.plain(classes, perturber.spec.target)
        fooled = [int(goal.reached(model.scores((images + delta).clamp_(0, 1))).sum()) for delta in samples]
        return Pattern(perturber.spec, samples[fooled.index(max(fooled))].clone())

    def trial(self, train_set: TrainingSet, device: torch.device) -> tuple[Tensor, Tensor]:
        """Some images to compare perturbations on, and their classes."""
        return train_set.batch(torch.randperm(len(train_set))[: TRIAL_IMAGES * self._batch_size(train_set)], device)

    def width(self, done: float) -> float:
        """The smoothing width, once this share of the fit is done."""
        return self.smoothing * (1 - done / 0.7) if done < 0.65 else 0.0

    def _batch_size(self, train_set: TrainingSet) -> int:
        return self.batch or min(64, max(8, 2**20 // math.prod(train_set.shape)))


def capped(loss: Tensor, cap: float) -> Tensor:
    """A soft minimum of `loss` and `cap`, less `cap`, so that an image that is well fooled adds no gradient."""
    return -torch.nn.functional.softplus(cap - loss)
