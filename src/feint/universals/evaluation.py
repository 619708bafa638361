"""What a perturbation does to images that it was not fitted on."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core import random
from feint.core.batch import Batch
from feint.core.norms import L2, LINF, get_norm, unit
from feint.core.result import wilson_interval
from feint.core.rows import per_row
from feint.engine.evaluator import Evaluator
from feint.errors import InputError
from feint.generators.base import PerturbationSpec

DESTINATIONS = 10


@dataclass(frozen=True)
class Effect:
    """Shares of the images. `accuracy` needs labels; `target_rate` leaves out those predicted as the target anyway."""

    fooling_rate: float
    accuracy: float | None
    target_rate: float | None


@dataclass(frozen=True)
class Verdict:
    """The effect on one model. `destinations` counts the classes that its changed answers went to, commonest first."""

    model: str
    images: int
    clean_accuracy: float | None
    perturbed: Effect
    noise: Effect  # of random noise of the same size
    destinations: list[tuple[int, int]]
    unanswered: int = 0  # images that are left out of the figures, as the model returned NaN or kept raising

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the fooling rate."""
        return wilson_interval(self.perturbed.fooling_rate, self.images)


class TransferEvaluation:
    """Shows each model the images as they are, perturbed, and with noise."""

    def __init__(self, models: Mapping[str, Evaluator], spec: PerturbationSpec, seed: int) -> None:
        self.models, self.spec, self.seed = models, spec, seed
        self._answers: dict[str, list[Tensor]] = {name: [] for name in models}
        self._labels: list[Tensor] = []

    def add(self, batch: Batch, perturbed: Tensor) -> Tensor:
        """The first model's answers, (3, N)."""
        images, norm = batch.images, get_norm(self.spec.norm)
        keys = batch.keys(self.seed, images.device)
        noise = random.uniform(keys, images.shape[1:], images.dtype)
        noise = (noise - 0.5).sign() if norm is LINF else unit(random.to_normal(noise), L2.size)
        noisy = (images + noise * per_row(norm.size(perturbed - images), images)).clamp_(0, 1)
        for name, model in self.models.items():
            answers = [model.predict(x, self.seed).cpu() for x in (images, perturbed, noisy)]
            self._answers[name].append(torch.stack(answers))
        self._labels += [] if batch.labels is None else [batch.labels]
        return next(iter(self._answers.values()))[-1]

    def verdicts(self) -> list[Verdict]:
        if not all(self._answers.values()):
            raise InputError("There is no image to judge on.")
        return [self._verdict(name, torch.cat(answers, 1)) for name, answers in self._answers.items()]

    def _verdict(self, name: str, answers: Tensor) -> Verdict:
        valid = (answers >= 0).all(0)
        if not valid.any():
            raise InputError(f"{name} gave no valid answer for any of the images.")
        (clean, perturbed, noisy), target = answers[:, valid], self.spec.target
        labels = torch.cat(self._labels)[valid] if self._labels else None

        def share(mask: Tensor) -> float:
            return int(mask.sum()) / max(1, len(mask))

        def effect(after: Tensor) -> Effect:
            accuracy = None if labels is None else share(after == labels)
            target_rate = None if target is None else share(after[clean != target] == target)
            return Effect(share(after != clean), accuracy, target_rate)

        destinations = Counter(perturbed[perturbed != clean].tolist()).most_common(DESTINATIONS)
        accuracy, unanswered = effect(clean).accuracy, int((~valid).sum())
        return Verdict(name, len(clean), accuracy, effect(perturbed), effect(noisy), destinations, unanswered)
