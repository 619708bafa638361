from dataclasses import dataclass, replace
from typing import Literal

import torch

from feint.attacks.api import attack
from feint.core.settings import setting
from feint.generators.fitting import Pool
from feint.training.objectives import Objective
from feint.training.state import Metrics, TrainState, away_from


@dataclass(frozen=True, kw_only=True)
class DeepFool(Objective):
    """Fine-tuning on the training set, perturbed once, at half the rate (Moosavi-Dezfooli et al., 2016)."""

    name = "deepfool"
    usual_epochs = 5
    rate_share = 0.5

    alpha: float = setting(1.0, "the factor on each perturbation; 0 is the control, with clean images")
    source: Literal["deepfool", "fgsm"] = setting("deepfool", "where they come from; fgsm takes a step of eps")
    timing: Literal["once", "each-epoch"] = setting("once", "when they are made; the paper has once")

    def prepare(self, course: TrainState) -> None:
        if self.timing == "once":
            course.pool = self._perturbed(course)

    def images(self, course: TrainState) -> Pool:
        return course.pool if self.timing == "once" else self._perturbed(course)

    def _perturbed(self, course: TrainState) -> Pool:
        pool, parts = course.pool, []
        for rows in torch.arange(len(pool)).split(max(1, 2**22 // pool.images[0].numel())) if self.alpha else ():
            x = pool.pixels(rows, course.classifier.device)
            if self.source == "fgsm":
                found = course.perturbed(x, away_from(pool.classes[rows].to(x.device)), 1, 1, start=0, eps=course.eps)
            else:
                result = attack(course.classifier, x, pool.classes[rows], "deepfool", norm=course.norm.name)
                found = x.lerp(result.adversarial, 1.02)  # the paper's overshoot, which `attack` takes back
            parts.append(x.lerp(found, self.alpha).clamp_(0, 1).cpu())
        return Pool(torch.cat(parts), pool.classes) if parts else pool

    def review(self, course: TrainState, epoch: int) -> Metrics:
        result = attack(course.classifier, course.watched[0], None, "deepfool", norm="l2")
        return replace(super().review(course, epoch), rho_adv=result.rho_adv if result.success.any() else None)
