"""Proven radii for a batch of images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint.core.batch import Batch
from feint.core.findings import Finding
from feint.core.modules import moved
from feint.core.result import Reported
from feint.engine.accuracy import AccuracyCheck
from feint.engine.evaluator import Evaluator
from feint.lipschitz.bounds import bound
from feint.lipschitz.smoothing import Smoothing


@dataclass(frozen=True)
class Certificate(Reported):
    """The tensors have one entry per image.

    With `smoothing`, all of it is about the smoothed model, whose prediction is -1 where it abstains.
    """

    radius: Tensor  # in l2; 0 where the prediction is wrong
    prediction: Tensor
    labels: Tensor
    slope: float | None  # the bound on the features' Lipschitz constant
    smoothing: Smoothing | None
    warnings: Sequence[Finding] = ()

    @property
    def conclusive(self) -> bool:
        return not any(finding.inconclusive for finding in self.warnings)

    @property
    def clean_accuracy(self) -> float:
        return int((self.prediction == self.labels).sum()) / len(self.labels)

    def accuracy_at(self, eps: float) -> float:
        """The share of the images that is proven to be right under every l2 perturbation of at most eps."""
        return int((self.radius > eps).sum()) / len(self.labels)

    @classmethod
    def join(cls, parts: Sequence["Certificate"]) -> "Certificate":
        names = "radius", "prediction", "labels"
        return replace(parts[0], **{name: torch.cat([getattr(part, name) for part in parts]) for name in names})  # type: ignore[arg-type]


def certify_batch(
    evaluator: Evaluator,
    batch: Batch,
    smoothing: Smoothing | None,
    seed: int,
    check: AccuracyCheck | None,
    progress: Callable[[float], None],
) -> tuple[Certificate, Tensor]:
    """The certificate, and the answers of the model itself, which are -1 where it has none."""
    with evaluator.active(batch.noise_seed(seed)):
        images = moved(batch.images, evaluator.device)
        unreadable = torch.tensor(list(map(bool, batch.errors or [""] * len(batch))), device=images.device)
        prediction = answers = evaluator.answers(images).masked_fill(unreadable, -1)
        if check is not None:
            check(answers, batch.labels)
        labels = answers.clamp_min(0) if batch.labels is None else batch.labels.to(images.device)
        evaluator.require_class(int(labels.max()), "label")
        if smoothing is None:
            proof = evaluator.memo[bound] = evaluator.memo.get(bound) or bound(evaluator.classifier, images)
            radius, slope = proof.radius(evaluator, images, labels), proof.slope
        else:
            prediction, radius = smoothing.certify(evaluator, images, labels, batch.keys(seed, images.device), progress)
            slope = None
    prediction, home = prediction.masked_fill(answers < 0, -1), batch.images.device
    radius = radius.where(prediction == labels, 0)
    return Certificate(radius.to(home), prediction.to(home), labels.to(home), slope, smoothing), answers.to(home)
