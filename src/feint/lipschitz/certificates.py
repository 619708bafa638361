"""`feint.certify`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from feint.core import random
from feint.core.batch import Batch, block_size
from feint.core.classifier import Classifier, Model, as_classifier
from feint.core.modules import moved
from feint.engine.accuracy import AccuracyCheck
from feint.engine.evaluator import Evaluator
from feint.engine.isolation import borrowed
from feint.lipschitz.bounds import Bound, bound
from feint.lipschitz.smoothing import Smoothing
from feint.search.block import NOT_A_NUMBER


@dataclass(frozen=True)
class Certificate:
    """Per image. With `smoothing`, all of it is about the smoothed model, whose prediction is -1 where it abstains."""

    radius: Tensor  # in l2; 0 where the prediction is wrong
    prediction: Tensor
    labels: Tensor
    slope: float | None  # the bound on the features' Lipschitz constant
    smoothing: Smoothing | None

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


def certificates(
    classifier: Classifier,
    batches: Iterable[Batch],
    smoothing: Smoothing | None,
    seed: int,
    watch: AccuracyCheck | None = None,
) -> Iterator[tuple[Batch, Certificate]]:
    """Each batch comes back with `errors` that also name the images for which the model had no answer."""
    evaluator: Evaluator | None = None
    proof: Bound | None = None
    for batch in batches:
        with borrowed(classifier, batch.noise_seed(seed)):
            images = moved(batch.images, classifier.device)
            evaluator = evaluator or Evaluator(classifier, images)
            prediction = evaluator.answers(images)
            if any(batch.errors or ()):
                prediction[torch.tensor(list(map(bool, batch.errors or ())))] = -1
            if watch is not None:
                watch.see(evaluator, prediction, batch.labels)
            unanswered = prediction < 0
            labels = prediction.clamp_min(0) if batch.labels is None else batch.labels.to(images.device)
            evaluator.require_class(int(labels.max()), "label")
            if smoothing is None:
                proof = proof or bound(evaluator.classifier, images)
                radius = proof.radius(evaluator, images, labels)
            else:
                keys = random.image_keys(seed, batch.indices.to(labels))
                prediction, radius = smoothing.certify(evaluator, images, labels, keys)
        prediction = prediction.masked_fill(unanswered, -1)
        causes = zip(batch.errors or [""] * len(batch), unanswered.tolist(), strict=True)
        batch = replace(batch, errors=[error or NOT_A_NUMBER * is_silent for error, is_silent in causes])
        radius, home = radius.where(prediction == labels, 0), batch.images.device
        slope = proof.slope if proof else None
        yield batch, Certificate(radius.to(home), prediction.to(home), labels.to(home), slope, smoothing)


def certify(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    sigma: float | None = None,
    samples: int = 1000,
    confidence: float = 0.999,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> Certificate:
    """A proven l2 radius per image: from the weights or, with `sigma`, for the model smoothed by that much noise."""
    classifier, batch = as_classifier(model, device), Batch.of(images, labels)
    smoothing = None if sigma is None else Smoothing(sigma, samples, confidence)
    blocks = batch.blocks(block_size(batch.images[0].numel(), classifier.device))
    return Certificate.join([part for _, part in certificates(classifier, blocks, smoothing, seed)])
