from dataclasses import dataclass, replace
from typing import Literal

import torch

from feint import attacks
from feint.core.batch import Batch
from feint.core.result import Result
from feint.core.settings import setting
from feint.generators.fitting import TrainingSet
from feint.search.block import search_all
from feint.search.job import Job
from feint.training.objectives import Objective
from feint.training.state import Metrics, TrainState, away_from


@dataclass(frozen=True, kw_only=True)
class DeepFool(Objective):
    """Fine-tuning on the training set, perturbed once, at half the learning rate (Moosavi-Dezfooli et al., 2016)."""

    name = "deepfool"
    usual_epochs = 5
    learning_rate_factor = 0.5

    alpha: float = setting(1.0, "the factor on each perturbation; 0 is the control, with clean images")
    source: Literal["deepfool", "fgsm"] = setting("deepfool", "where they come from; fgsm takes a step of eps")
    timing: Literal["once", "each-epoch"] = setting("once", "when they are made; the paper has once")

    def prepare(self, state: TrainState) -> None:
        if self.timing == "once":
            state.train_set = self._perturbed(state)

    def images(self, state: TrainState) -> TrainingSet:
        return state.train_set if self.timing == "once" else self._perturbed(state)

    def _perturbed(self, state: TrainState) -> TrainingSet:
        data, parts = state.train_set, []
        if not self.alpha:
            return data
        for rows in torch.arange(len(data)).split(max(1, 2**22 // data.images[0].numel())):
            x, y = data.batch(rows, state.classifier.device)
            if self.source == "fgsm":
                found = state.perturbed(x, away_from(y), 1, 1, start=0, eps=state.eps)
            else:
                result = _deepfool(state, x, y, state.norm.name)
                found = x.lerp(result.adversarial, 1.02)  # the paper's overshoot, which the search takes back
            parts.append(x.lerp(found, self.alpha).clamp_(0, 1).cpu())
        return TrainingSet(torch.cat(parts), data.classes)

    def review(self, state: TrainState, epoch: int) -> Metrics:
        result = _deepfool(state, state.validation[0], None, "l2")
        return replace(super().review(state, epoch), rho_adv=result.rho_adv if result.success.any() else None)


def _deepfool(state: TrainState, images: torch.Tensor, labels: torch.Tensor | None, norm: str) -> Result:
    return search_all(Job.of(attacks.DeepFool(), norm, None), state.classifier, [Batch.of(images, labels)])
