"""What an attacker has besides the model: images to start from, and models of their own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from feint.core.batch import Batch
from feint.core.classifier import Classifier, Model, as_classifier
from feint.core.goal import Goal, temperature
from feint.core.intervals import wilson_interval
from feint.core.rows import occurrence, where_true
from feint.engine.accuracy import AccuracyCheck
from feint.engine.evaluator import Evaluator, Objective
from feint.engine.isolation import borrowed
from feint.errors import InputError


@dataclass(frozen=True, eq=False)
class Donors:
    """The data set as a source of starting points. `load` takes rising indices. A label of -1 is unknown."""

    labels: Tensor
    load: Callable[[Tensor], Tensor]

    @classmethod
    def of(cls, count: int, labels: Tensor | None, load: Callable[[Tensor], Tensor]) -> "Donors":
        return cls(torch.full((count,), -1) if labels is None else labels, load)

    @classmethod
    def among(cls, batch: Batch) -> "Donors":
        return cls.of(len(batch), batch.labels, batch.images.__getitem__)

    @cached_property
    def _turns(self) -> Tensor:
        return occurrence(self.labels)

    def pick(self, goal: Goal, attempt: int) -> tuple[Tensor, Tensor]:
        """The rows for which there is an image that should meet the goal, and those images."""
        one_per_class = where_true(self._turns == attempt)
        pool = one_per_class if goal.targeted else self._turns.argsort(stable=True)[attempt::4][:8]
        labels = self.labels[pool]
        fits = ((labels == goal.classes.cpu()[:, None]) == goal.targeted) | (labels < 0)
        found = fits.any(1)
        if not found.any():
            return found, torch.empty(0)
        distinct, rows = pool[fits[found].byte().argmax(1)].unique(return_inverse=True)
        return found, self.load(distinct)[rows]


class _Fitted(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.classifier.fitted(x))


class Surrogate:
    """A white-box model on the fast path. It resizes another model's images to its own input."""

    def __init__(self, model: Model) -> None:
        inner = as_classifier(model)
        if inner.access != "gradients":
            raise InputError(f"This needs a PyTorch model with gradients, not one that gives only {inner.access}.")
        self.classifier = Classifier(_Fitted(inner), precision=inner.precision, batch_size=inner.batch_size)
        self._evaluator: Evaluator | None = None
        self._temperature = 1.0

    def require_class(self, sample: Tensor, highest: int) -> None:
        with borrowed(self.classifier, None):
            self._ready(sample).require_class(highest)

    def require_agreement(self, images: Tensor, answers: Tensor) -> None:
        """Examples from a model that sees images otherwise do not transfer, so the audited one looks sturdy."""
        logits = self.scores(images)
        count, halfway = len(images), (1 + 1 / logits.shape[1]) / 2
        share = float((logits.argmax(1) == answers).float().mean())
        if share < halfway and wilson_interval(share, count)[1] < 0.75:
            raise InputError(
                f"A surrogate agrees with the model on only {share:.0%} of {count} images. It needs the same "
                "classes in the same order, and its own preprocessing: --mean and --std describe MODEL alone, so let "
                "the surrogate's factory return feint.Classifier(network, mean=..., std=...)."
            )

    def prepare_for_fitting(self) -> None:
        """Huge or tiny logits are brought to the usual scale. A fit with nothing to learn from would seem to show
        that the model is sturdy, so it is refused.
        """
        survey = self.evaluator.info
        if survey.constant:
            raise InputError("The model's scores do not change with the image.")
        with borrowed(self.classifier, None):
            if not survey.connected and self.evaluator.routes.detour() == self.evaluator.plain:
                raise InputError("The model gives no gradient, not even by a way round the step that cuts it.")
        self._temperature = float(temperature(self.evaluator.reference).median())

    def scores(self, x: Tensor, precise: bool = False) -> Tensor:
        with borrowed(self.classifier, None):
            return self._ready(x).scores(x.to(self.classifier.device), precise).to(x.device)

    def labelled(self, batch: Batch, watch: AccuracyCheck | None = None) -> Batch:
        """The images that the model has an answer for, with those answers as their labels."""
        if len(batch := batch.readable()) == 0:
            return batch
        logits = self.scores(batch.images)
        answers = self.evaluator.prediction(logits).cpu()
        if watch is not None:
            watch.see(self.evaluator, answers, batch.labels)
        return replace(batch, labels=answers).take(answers >= 0)

    def gradients(self, x: Tensor, objective: Objective, width: float = 0) -> tuple[Tensor, Tensor, Tensor]:
        """Logits, the objective and its gradient, with the backward pass smoothed by `width`."""
        with borrowed(self.classifier, None):
            points = x.detach().to(self.classifier.device)
            smoothing = points.new_full((len(x),), width) if width else None
            logits, values, gradient = self._ready(x).gradients(
                points, lambda logits, rows: objective(logits.to(x.device) / self._temperature, rows), smoothing, False
            )
        return logits.to(x.device) / self._temperature, values, gradient.to(x.device)

    def refresh(self) -> None:
        """The model's weights have been changed in place."""
        if self._evaluator is not None:
            self._evaluator.routes.refresh()

    @property
    def evaluator(self) -> Evaluator:
        """After the first pass."""
        assert self._evaluator is not None
        return self._evaluator

    def _ready(self, x: Tensor) -> Evaluator:
        if self._evaluator is None:
            self._evaluator = Evaluator(self.classifier, x.detach(), judges=False)
        return self._evaluator


def as_surrogates(models: Model | Sequence[Model] | None) -> tuple[Surrogate, ...]:
    if models is None:
        return ()
    return tuple(map(Surrogate, models if isinstance(models, list | tuple) else [models]))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Aids:
    donors: Donors | None = None
    surrogates: tuple[Surrogate, ...] = ()
