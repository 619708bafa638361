"""`feint.attack`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from feint.attacks.catalogue import get_attack
from feint.core.attack import Attack
from feint.core.batch import Batch
from feint.core.classifier import as_classifier
from feint.core.job import Job
from feint.core.ledger import Stop
from feint.core.result import Result
from feint.core.worker import Worker


def attack(
    model: nn.Module,
    images: Any,
    labels: Any,
    attack: str | Attack,
    *,
    norm: str = "linf",
    eps: float | Sequence[float] | None = None,
    targets: Any = None,
    queries: int | None = None,
    seed: int = 0,
    stop: Stop | None = None,
    grid: bool = False,
    indices: Any = None,
    device: str | torch.device | None = None,
) -> Result:
    """Run one attack on images (NCHW, in [0, 1]) and check every example on the unmodified model.

    Without `eps` it looks for the smallest perturbation. docs/python.md describes each argument.
    """
    job = Job.of(get_attack(attack), norm, eps, queries=queries, stop=stop, seed=seed, grid=grid)
    batch = Batch.of(images, labels, targets, indices)
    return Result.join([part for _, part in Worker(job, as_classifier(model, device)).results([batch])])
