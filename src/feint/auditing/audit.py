"""The audit as an attack, and `feint.audit`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from feint.attacks import APGD, SigmaZero, SparseRS
from feint.auditing.efforts import EFFORTS, TRANSFERS, EffortName
from feint.auditing.limited import by_queries
from feint.auditing.minimal import minimise
from feint.auditing.portfolio import SQUARE, Portfolio
from feint.auditing.proofs import proven_radius
from feint.auditing.transfer import transfer
from feint.core.access import Access
from feint.core.batch import Batch
from feint.core.classifier import Model, as_classifier
from feint.core.findings import Finding
from feint.core.result import Result, Stage
from feint.core.settings import setting
from feint.core.threat import Threat
from feint.engine.accuracy import AccuracyCheck
from feint.engine.evaluator import Evaluator
from feint.errors import InputError
from feint.search.aids import Aids, Donors, as_surrogates
from feint.search.attack import Attack
from feint.search.job import Job
from feint.search.run import Run
from feint.search.worker import run_job


@dataclass(frozen=True, kw_only=True)
class Audit(Attack):
    """All the tactics, each on the images that the others left standing."""

    name = "audit"
    norms = ("linf", "l2", "l1", "l0")
    minimises = True
    needs = "labels"
    adapts = True
    can_target = False

    effort: EffortName = setting("standard", "how hard to try")

    def require(self, threat: Threat, targeted: bool, access: Access) -> None:
        super().require(threat, targeted, access)
        if access == "labels" and threat.norm.name in ("l1", "l0") and threat.eps != 0:
            raise InputError(f"From labels alone the audit works in linf and l2, not in {threat.norm.name}.")

    def search(self, run: Run) -> None:
        if run.access != "gradients":
            return by_queries(run, self.effort)
        Portfolio(run).carry_out(EFFORTS[self.effort])
        specialist = {"l1": APGD(loss="margin"), "l0": SigmaZero(steps=200)}.get(run.norm.name)
        if specialist is not None and self.effort != "quick" and run.prune():
            with run.stage(specialist.name):
                specialist.search(run.branch())
        if run.aids.surrogates and run.prune():
            with run.stage("transfer"):
                transfer(run, TRANSFERS[self.effort])

    def search_smallest(self, run: Run) -> None:
        if run.access != "gradients":
            return by_queries(run, self.effort)
        minimise(run, self.effort, self._trial)

    def _trial(self, run: Run) -> None:
        Audit(effort="quick").search(run)
        if run.norm.name == "l0" and self.effort != "quick" and run.prune():  # a few pixels are far from linear
            SparseRS(steps=600).search(run)

    def proven(self, evaluator: Evaluator, images: Tensor, labels: Tensor, threat: Threat) -> Tensor | None:
        return proven_radius(evaluator, images, labels, threat)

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
                True,
            )
        ]


def audit(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    norm: str = "linf",
    eps: float | Sequence[float] | None = None,
    effort: EffortName = "standard",
    access: Access = "gradients",
    queries: int | None = None,
    surrogate: Model | Sequence[Model] | None = None,
    seed: int = 0,
    grid: bool = False,
    indices: Any = None,
    allow_chance: bool = False,
    device: str | torch.device | None = None,
) -> Result:
    """Accuracy under the worst perturbation that feint can find for each image (NCHW, in [0, 1]).

    Without `eps` it looks for the smallest one instead. docs/python.md describes each argument.
    """
    job = Job.of(Audit(effort=effort), norm, eps, queries=queries, seed=seed, grid=grid)
    batch = Batch.of(images, labels, None, indices)
    aids = Aids(Donors.among(batch), as_surrogates(surrogate))
    watch = AccuracyCheck(len(batch), lambda stride: [batch[::stride]], allow_chance)
    return run_job(job.aided(aids), as_classifier(model, device, access), [batch], watch=watch)
