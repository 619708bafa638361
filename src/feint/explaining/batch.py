"""Explaining a stream of images with one model, and `feint.explain`."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from feint.core import random
from feint.core.batch import Batch, block_size
from feint.core.classifier import Classifier, Model, as_classifier
from feint.core.findings import Finding
from feint.core.modules import moved
from feint.engine.evaluator import Evaluator
from feint.engine.isolation import borrowed
from feint.errors import InputError
from feint.explaining.methods import ONE_PASS, Explainer, Method


@dataclass
class ExplainedBatch:
    """Why do these images get the classes that are `asked` or, without those, the model's own?"""

    evaluator: Evaluator
    images: Tensor
    asked: Tensor | None
    keys: Tensor

    @cached_property
    def logits(self) -> Tensor:
        return self.evaluator.scores(self.images, True)

    @property
    def classes(self) -> Tensor:
        return self.logits.argmax(1) if self.asked is None else self.asked

    @property
    def answers(self) -> Tensor:
        """The model's own classes; -1 where it has none, and so no map either."""
        return self.evaluator.prediction(self.logits)

    def maps(self, explainer: Explainer) -> Tensor:
        method = explainer.resolved(self.evaluator)
        if method not in ONE_PASS or self.evaluator.info.noisy or "logits" in vars(self):
            # In bfloat16 too many ReLUs fall on the other side for a gradient to keep its ranks. SmoothGrad's own
            # noise is far larger.
            return explainer.maps(self.evaluator, self.images, self.classes, self.keys, method != "smoothgrad")
        self.logits, maps = explainer(self.evaluator, self.images, self.asked, self.keys, True)
        return maps

    def blank(self, maps: Mapping[str, Tensor]) -> Counter[str]:
        """By method, how many images with an answer have a map that is zero everywhere."""
        return Counter({name: int((~own.flatten(1).any(1) & (self.answers >= 0)).sum()) for name, own in maps.items()})

    def at(self, images: Tensor) -> Self:
        return replace(self, images=images, asked=self.classes)

    def only(self, rows: Tensor) -> Self:
        return (
            self
            if rows.all()
            else replace(self, images=self.images[rows], asked=self.classes[rows], keys=self.keys[rows])
        )

    def uniform(self, salt: int, *shape: int) -> Tensor:
        return random.uniform(random.derive(random.derive(self.keys, -1), salt), shape, self.images.dtype)


class Lens:
    def __init__(self, classifier: Classifier, seed: int = 0) -> None:
        self.classifier, self.seed = classifier, seed
        self.evaluator: Evaluator | None = None

    @contextmanager
    def on(self, batch: Batch) -> Iterator[ExplainedBatch]:
        """About the batch's labels or, if it has none, the model's predictions."""
        with borrowed(self.classifier, batch.noise_seed(self.seed)):
            images = moved(batch.images, self.classifier.device)
            evaluator = self.evaluator = self.evaluator or Evaluator(self.classifier, images, judges=False)
            if batch.labels is not None:
                evaluator.require_class(int(batch.labels.max()))
            keys = random.image_keys(self.seed, batch.indices.to(images.device))
            yield ExplainedBatch(
                evaluator, images, None if batch.labels is None else batch.labels.to(images.device), keys
            )

    def blocks(self, images: Any, classes: Any) -> Iterator[Batch]:
        batch = Batch.of(images, None, classes)
        batch = replace(batch, labels=batch.targets, targets=None)
        return batch.blocks(block_size(batch.images[0].numel(), self.classifier.device))


def blank_findings(blank: Counter[str]) -> list[Finding]:
    findings = []
    for name, count in (+blank).items():
        cause = f"The {name} map is zero everywhere for {count:,} image{'s' * (count != 1)}, and shows nothing there."
        remedy = "Try another layer (--layer, or layer=) or method." if name == "gradcam" else "Try another method."
        findings.append(Finding("blank-map", cause, remedy))
    return findings


def warn_of(blank: Counter[str]) -> None:
    for finding in blank_findings(blank):
        warnings.warn(str(finding), stacklevel=3)


def require_gradcam(layer: str | None, methods: Collection[str]) -> None:
    if layer is not None and "gradcam" not in methods:
        raise InputError(f"Only gradcam takes a layer, and the maps would be by {', '.join(methods)}.")


def explain(
    model: Model,
    images: Any,
    method: Method = "auto",
    *,
    classes: Any = None,
    samples: int = 50,
    noise: float = 0.2,
    steps: int = 50,
    window: int | None = None,
    layer: str | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> Tensor:
    """A map (N, H, W) of what each image's class rests on. docs/explanations.md describes each argument."""
    explainer = Explainer(method, samples, noise, steps, window, layer=layer)
    lens, maps, blank = Lens(as_classifier(model, device), seed), [], Counter[str]()
    for block in lens.blocks(images, classes):
        with lens.on(block) as question:
            require_gradcam(layer, [name := explainer.resolved(question.evaluator)])
            found = question.maps(explainer).masked_fill(question.answers.view(-1, 1, 1) < 0, torch.nan)
            blank += question.blank({name: found})
            maps.append(found.to(block.images.device))
    warn_of(blank)
    return torch.cat(maps)
