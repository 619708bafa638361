"""Randomized smoothing (Cohen et al., 2019): a radius for the majority vote under Gaussian noise."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core import random
from feint.engine.evaluator import Evaluator
from feint.errors import InputError

SELECTION_SAMPLES = 100
VALUES_AT_ONCE = 2**20


@dataclass(frozen=True)
class Smoothing:
    """Each image's radius is wrong with a chance of at most 1 - `confidence`."""

    sigma: float
    samples: int = 1000
    confidence: float = 0.999

    def __post_init__(self) -> None:
        if not (0 < self.sigma < math.inf and self.samples >= 1 and 0 < self.confidence < 1):
            raise InputError("Smoothing needs a sigma above 0, at least 1 sample, and a confidence between 0 and 1.")

    def certify(
        self, evaluator: Evaluator, images: Tensor, labels: Tensor, keys: Tensor, progress: Callable[[float], None]
    ) -> tuple[Tensor, Tensor]:
        """The smoothed model's classes, with -1 where it abstains, and their l2 radii.

        A wrong class gets no radius, so no further samples are spent on it.
        """
        answers = self._answers(evaluator, images, random.derive(keys, 0), SELECTION_SAMPLES, lambda _: None)
        guess, radius = _commonest(answers), images.new_zeros(len(images))
        if (right := guess == labels).any():
            some, keys = images[right], random.derive(keys[right], 1)
            votes = self._answers(evaluator, some, keys, self.samples, lambda share: progress(share * len(images)))
            radius[right] = self.radius((votes == labels[right, None]).sum(1)).to(radius)
        is_sure = torch.where(right, radius > 0, self.is_significant(answers, guess))
        return torch.where(is_sure, guess, -1), radius

    def is_significant(self, answers: Tensor, winner: Tensor) -> Tensor:
        """The paper's PREDICT: a two-sided binomial test of the winner's votes against the runner-up's."""
        from scipy.special import bdtr  # slow to import

        fillers = -2 - torch.arange(answers.shape[1], device=answers.device)  # all unlike, so they outvote nobody
        runner_up = _commonest(answers.where(answers != winner[:, None], fillers))
        first, second = ((answers == each[:, None]).sum(1).cpu().numpy() for each in (winner, runner_up))
        return torch.from_numpy(2 * bdtr(second, first + second, 0.5) <= 1 - self.confidence).to(winner.device)

    def radius(self, votes: Tensor) -> Tensor:
        """The radius from the Clopper-Pearson lower bound on the share of the votes."""
        from scipy.special import betaincinv, ndtri  # slow to import

        counts = votes.cpu().numpy()
        share = betaincinv(counts.clip(min=1), self.samples - counts + 1, 1 - self.confidence) * (counts > 0)
        return torch.from_numpy(self.sigma * ndtri(share.clip(min=0.5))).float().to(votes.device)

    def _answers(
        self, evaluator: Evaluator, images: Tensor, keys: Tensor, count: int, progress: Callable[[float], None]
    ) -> Tensor:
        answers = keys.new_empty(len(images), count)
        for samples in torch.arange(count).split(max(1, VALUES_AT_ONCE // images.numel())):
            salted = random.derive(keys[:, None], samples := samples.to(keys.device))
            uniforms = random.uniform(salted.flatten(), images.shape[1:], images.dtype)
            noisy = random.to_normal(uniforms).unflatten(0, (len(images), -1)).mul_(self.sigma).add_(images[:, None])
            answers[:, samples] = evaluator.answers(noisy.flatten(0, 1)).view(len(images), -1)
            progress(int(samples[-1]) / count)
        return answers


def _commonest(answers: Tensor) -> Tensor:
    return answers.cpu().mode(1).values.to(answers.device)  # MPS has no `mode`
