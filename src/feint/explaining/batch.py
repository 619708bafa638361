"""A batch of images that is being explained."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from torch import Tensor

from feint.core import random
from feint.core.batch import Batch
from feint.core.findings import Finding
from feint.core.modules import moved
from feint.engine.evaluator import Evaluator
from feint.errors import InputError
from feint.explaining.methods import ONE_PASS, Explainer


@dataclass
class ExplainedBatch:
    """Images whose maps are for the classes that are `asked` or, without those, for the predicted ones."""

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
        self.logits, maps = explainer(self.evaluator, self.images, self.asked, self.keys, True, None)
        return maps

    def blank(self, maps: Mapping[str, Tensor]) -> Counter[str]:
        """By method, how many images with an answer have a map that is zero everywhere."""
        return Counter({name: int((~own.flatten(1).any(1) & (self.answers >= 0)).sum()) for name, own in maps.items()})

    def at(self, images: Tensor) -> Self:
        return replace(self, images=images, asked=self.classes)

    def only(self, rows: Tensor) -> Self:
        if rows.all():
            return self
        return replace(self, images=self.images[rows], asked=self.classes[rows], keys=self.keys[rows])

    def uniform(self, salt: int, *shape: int) -> Tensor:
        return random.uniform(random.derive(random.derive(self.keys, -1), salt), shape, self.images.dtype)


@contextmanager
def explaining(evaluator: Evaluator, batch: Batch, classes: Tensor | None, seed: int) -> Iterator[ExplainedBatch]:
    """The batch, to be explained for these classes or, without them, the model's predictions."""
    with evaluator.active(batch.noise_seed(seed)):
        if classes is not None:
            evaluator.require_class(int(classes.max()))
            classes = classes.to(evaluator.device)
        images = moved(batch.images, evaluator.device)
        yield ExplainedBatch(evaluator, images, classes, batch.keys(seed, images.device))


def blank_findings(blank: Counter[str]) -> list[Finding]:
    findings = []
    for name, count in (+blank).items():
        cause = f"The {name} map is zero everywhere for {count:,} image{'s' * (count != 1)}, and shows nothing there."
        remedy = "Try another layer (--layer, or layer=) or method." if name == "gradcam" else "Try another method."
        findings.append(Finding("blank-map", cause, remedy))
    return findings


def require_gradcam(layer: str | None, methods: Collection[str]) -> None:
    if layer is not None and "gradcam" not in methods:
        raise InputError(f"Only gradcam takes a layer, and the maps would be by {', '.join(methods)}.")
