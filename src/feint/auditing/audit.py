"""The audit as an attack, and `feint.audit`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from feint.attacks import APGD, SigmaZero
from feint.auditing.efforts import EFFORTS, EffortName
from feint.auditing.minimal import minimise
from feint.auditing.portfolio import SQUARE, Portfolio
from feint.core.attack import Attack, setting
from feint.core.batch import Batch
from feint.core.chance import guarded
from feint.core.classifier import as_classifier
from feint.core.findings import Finding
from feint.core.job import Job
from feint.core.result import Result, Stage
from feint.core.run import Run
from feint.core.worker import Worker


@dataclass(frozen=True, kw_only=True)
class Audit(Attack):
    """All the tactics, each on the images that the others left standing."""

    name = "audit"
    norms = ("linf", "l2", "l1", "l0")
    minimises = True
    needs = "scores"
    can_target = False

    effort: EffortName = setting("standard", "how hard to try")

    def search(self, run: Run) -> None:
        Portfolio(run).carry_out(EFFORTS[self.effort])
        specialist = {"l1": APGD(loss="margin"), "l0": SigmaZero(steps=200)}.get(run.norm.name)
        if specialist is not None and self.effort != "quick" and run.prune():
            with run.stage(specialist.name):
                specialist.search(run.branch())

    def search_smallest(self, run: Run) -> None:
        minimise(run, self.effort, Audit(effort="quick").search)

    def findings(self, stages: list[Stage]) -> list[Finding]:
        by_square = sum(stage.broken for stage in stages if stage.name.startswith(SQUARE))
        if by_square <= 0.01 * sum(stage.broken for stage in stages):
            return []
        return [
            Finding(
                "queries-beat-gradients",
                f"Search without gradients broke {by_square} of the images that gradients had left standing, "
                "so this model's gradients mislead.",
                "Images on which it kept ahead got more queries; an attack made for this model may find more.",
            )
        ]


def audit(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    *,
    norm: str = "linf",
    eps: float | Sequence[float] | None = None,
    effort: EffortName = "standard",
    seed: int = 0,
    grid: bool = False,
    indices: Any = None,
    allow_chance: bool = False,
    device: str | torch.device | None = None,
) -> Result:
    """Accuracy under the worst perturbation that feint can find for each image (NCHW, in [0, 1]).

    Without `eps` it looks for the smallest one instead. docs/python.md describes each argument.
    """
    worker = Worker(Job.of(Audit(effort=effort), norm, eps, seed=seed, grid=grid), as_classifier(model, device))
    batch = Batch.of(images, labels, None, indices)
    spread = batch[:: max(1, len(batch) // 128)]
    return Result.join([part for _, part in guarded(worker, [batch], lambda: [spread], allow=allow_chance)])
