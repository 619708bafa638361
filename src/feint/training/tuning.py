from dataclasses import dataclass, replace
from typing import Literal

import torch

from feint import attacks
from feint.core.batch import Batch
from feint.core.result import Result
from feint.core.settings import setting
from feint.generators.fitting import Pool
from feint.search.block import search_all
from feint.search.job import Job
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

    def prepare(self, state: TrainState) -> None:
        if self.timing == "once":
            state.pool = self._perturbed(state)

    def images(self, state: TrainState) -> Pool:
        return state.pool if self.timing == "once" else self._perturbed(state)

    def _perturbed(self, state: TrainState) -> Pool:
        pool, parts = state.pool, []
        for rows in torch.arange(len(pool)).split(max(1, 2**22 // pool.images[0].numel())) if self.alpha else ():
            x = pool.pixels(rows, state.classifier.device)
            if self.source == "fgsm":
                found = state.perturbed(x, away_from(pool.classes[rows].to(x.device)), 1, 1, start=0, eps=state.eps)
            else:
                result = _deepfool(state, x, pool.classes[rows], state.norm.name)
                found = x.lerp(result.adversarial, 1.02)  # the paper's overshoot, which the search takes back
            parts.append(x.lerp(found, self.alpha).clamp_(0, 1).cpu())
        return Pool(torch.cat(parts), pool.classes) if parts else pool

    def review(self, state: TrainState, epoch: int) -> Metrics:
        result = _deepfool(state, state.watched[0], None, "l2")
        return replace(super().review(state, epoch), rho_adv=result.rho_adv if result.success.any() else None)


def _deepfool(state: TrainState, images: torch.Tensor, labels: torch.Tensor | None, norm: str) -> Result:
    return search_all(Job.of(attacks.DeepFool(), norm, None), state.classifier, [Batch.of(images, labels)])
