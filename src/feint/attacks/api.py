"""`feint.attack`."""

from collections.abc import Sequence
from typing import Any

import torch

from feint.attacks.catalogue import ATTACKS, get_attack
from feint.core.access import Access
from feint.core.batch import Batch
from feint.core.classifier import Model, as_classifier
from feint.core.result import Result
from feint.search.aids import Aids, Donors
from feint.search.attack import Attack
from feint.search.job import Job
from feint.search.tracker import Stop
from feint.search.worker import run_job


def attack(
    model: Model,
    images: Any,
    labels: Any,
    attack: str | Attack,
    *,
    norm: str = "linf",
    eps: float | Sequence[float] | None = None,
    targets: Any = None,
    queries: int | None = None,
    access: Access = "gradients",
    starts: Any = None,
    seed: int = 0,
    stop: Stop | None = None,
    grid: bool = False,
    indices: Any = None,
    device: str | torch.device | None = None,
) -> Result:
    """Run one attack on images (NCHW, in [0, 1]) and check every example on the unmodified model.

    Without `eps` it looks for the smallest perturbation. docs/python.md describes each argument.
    """
    job = Job.of(
        get_attack(attack), norm, eps, queries=queries, stop=stop, seed=seed, grid=grid, others=ATTACKS.values()
    )
    batch = Batch.of(images, labels, targets, indices, starts)
    return run_job(job.aided(Aids(Donors.among(batch))), as_classifier(model, device, access), [batch])
