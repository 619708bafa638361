"""Single passes through one model, counted."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from feint.core.classifier import Classifier
from feint.core.execution.outputs import as_table
from feint.core.execution.rewrite import Path, run_on_path
from feint.core.execution.survey import survey


@dataclass
class Passes:
    """Images through the model."""

    forward: int = 0
    backward: int = 0

    @property
    def total(self) -> int:
        return self.forward + self.backward

    def __add__(self, other: "Passes") -> "Passes":
        return Passes(self.forward + other.forward, self.backward + other.backward)

    def __sub__(self, other: "Passes") -> "Passes":
        return Passes(self.forward - other.forward, self.backward - other.backward)


class Runner:
    """`setup` counts the passes that size the model up, which every process repeats; `passes` counts the others.

    `reference` holds the logits of the survey's images on the `plain` path.
    """

    def __init__(self, classifier: Classifier, sample: Tensor) -> None:
        if any(tensor.is_inference() for tensor in itertools.chain(classifier.parameters(), classifier.buffers())):
            classifier = copy.deepcopy(classifier)  # autograd cannot use weights made under inference_mode
        self.classifier, self.device = classifier, classifier.device
        self.survey = survey(classifier, sample[:2].to(self.device))
        self.passes, self.setup = Passes(), Passes(self.survey.passes)
        self.plain = Path(unsquash=self.survey.squash is not None and classifier.access == "gradients")
        with self.setting_up():
            self.reference = self.logits(self.survey.images, self.plain) if self.plain.unsquash else self.survey.logits

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        outer, self.passes = self.passes, Passes()
        try:
            yield
        finally:
            self.setup, self.passes = self.setup + self.passes, outer

    @cached_property
    def rounding(self) -> float:
        """How far logits may move with the batch size, as a share of their size."""
        dtype = self.classifier.dtype or self.survey.images.dtype
        if dtype == torch.float32 and self.device.type == "cuda" and torch.backends.cudnn.allow_tf32:
            return 1e-3
        return {torch.float64: 1e-12, torch.float32: 1e-5}.get(dtype, 2 * torch.finfo(dtype).eps)

    def logits(self, x: Tensor, path: Path, smoothing: Tensor | None = None) -> Tensor:
        self.passes.forward += len(x)
        if path == Path() and not x.requires_grad:
            scores, unsquashed = self.classifier(x.clone()), False
        else:
            scores, unsquashed = run_on_path(self.classifier, x, path, smoothing)
        return self.survey.reading.logits(as_table(scores, len(x)), unsquashed)

    def differentiate(
        self, x: Tensor, objective: Callable[[Tensor], Tensor], path: Path, smoothing: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        differentiable = self.survey.connected or path != replace(self.plain, weights=path.weights)
        with torch.set_grad_enabled(differentiable):
            x = x.detach().requires_grad_(differentiable)
            logits = self.logits(x, path, smoothing)
            values = objective(logits)
            columns = [values.sum()] if values.dim() == 1 else values.sum(0).unbind()
        gradients = []
        for column in columns:
            gradient = None
            if column.requires_grad:
                (gradient,) = torch.autograd.grad(column, x, retain_graph=column is not columns[-1], allow_unused=True)
            self.passes.backward += len(x)
            gradients.append(torch.zeros_like(x) if gradient is None else gradient.contiguous().nan_to_num(0, 0, 0))
        return (
            logits.detach(),
            values.detach(),
            gradients[0] if values.dim() == 1 else torch.stack(gradients, 1),
        )


def logit_size(logits: Tensor) -> Tensor:
    return logits.nan_to_num(0, 0, 0).abs().amax(1)
