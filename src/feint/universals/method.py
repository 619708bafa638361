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
from feint.generators.base import Purpose
from feint.generators.fitting import Advance, Learner, Pool, fit
from feint.generators.perturbers import Pattern, Perturber

CANDIDATES, TRIAL_IMAGES = 8, 16  # the latter in batches
AIM = "aim"


@dataclass(frozen=True, kw_only=True)
class Method(Settings):
    steps: int = setting(1000, "batches to learn from", least=1)
    batch: int = setting(0, "images per batch; 0 takes from 8 to 64, by their size")
    smoothing: float = setting(0.2, "the width of the smoothed backward pass at first; it fades to 0")
    scouting: float = setting(0.33, "further steps at most, as a share, to find a class to aim at; 0 aims at none")

    @property
    def is_per_image(self) -> bool:
        return False

    def begin(self, model: Evaluator, purpose: Purpose) -> Learner:
        """Its network is the Perturber that is to be fitted."""
        raise NotImplementedError

    def fit(
        self,
        model: Evaluator,
        pool: Pool,
        purpose: Purpose,
        advance: Advance | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> Perturber:
        with torch.enable_grad():
            learner = self.begin(model, purpose)
            if purpose.target is not None:
                learner.memory[AIM] = torch.tensor(purpose.target)
            fit(learner, pool, self.steps, self._batch_size(pool), model.device, advance, checkpoint)
        return cast(Perturber, learner.network.eval().requires_grad_(False))

    def best_sample(self, model: Evaluator, pool: Pool, perturber: Perturber) -> Pattern:
        """The one of a few samples that fools the most of some images in the pool."""
        samples = perturber.sample(CANDIDATES)
        if (samples == samples[0]).all():
            return Pattern(perturber.purpose, samples[0].clone())
        images, classes = self.trial(pool, samples.device)
        goal = Goal.plain(classes, perturber.purpose.target)
        fooled = [int(goal.reached(model.scores((images + delta).clamp_(0, 1))).sum()) for delta in samples]
        return Pattern(perturber.purpose, samples[fooled.index(max(fooled))].clone())

    def trial(self, pool: Pool, device: torch.device) -> tuple[Tensor, Tensor]:
        """Some images to compare perturbations on, and their classes."""
        rows = torch.randperm(len(pool))[: TRIAL_IMAGES * self._batch_size(pool)]
        return pool.pixels(rows, device), pool.classes[rows].to(device)

    def width(self, done: float) -> float:
        return self.smoothing * (1 - done / 0.7) if done < 0.65 else 0.0

    def _batch_size(self, pool: Pool) -> int:
        return self.batch or min(64, max(8, 2**20 // math.prod(pool.shape)))


def unfooled(lead: Tensor, reach: float) -> Tensor:
    """A loss that follows the lead until it is about `reach` past the boundary, and then lets the image be."""
    return -torch.nn.functional.softplus(reach - lead)
