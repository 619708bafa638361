"""Single passes through one model, counted."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from feint.core.classifier import Classifier
from feint.core.modules import copied
from feint.engine.isolation import buffers_kept, without_checkpointing
from feint.engine.model_info import inspect_model, rounding
from feint.engine.outputs import as_table
from feint.engine.rewrite import Path, run_on_path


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

    def __init__(self, classifier: Classifier, sample: Tensor, judges: bool) -> None:
        if any(tensor.is_inference() for tensor in itertools.chain(classifier.parameters(), classifier.buffers())):
            classifier = copied(classifier)  # autograd cannot use weights made under inference_mode
        self.classifier, self.device = classifier, classifier.device
        self.info = inspect_model(classifier, sample[:2].to(self.device), judges)
        self.rounding = rounding(classifier, self.info.images)
        self.passes, self.setup = Passes(), Passes(self.info.passes)
        self.plain = Path(unsquash=self.info.squash is not None and classifier.access == "gradients")
        self.reference = self.info.logits
        with self.setting_up():
            if self.plain.unsquash:
                self.reference = self.logits(self.info.images, self.plain)
            elif self.info.reading.probabilities and classifier.access == "gradients":
                with suppress(RuntimeError, TypeError):  # the device, or a later step, has no float64
                    self.reference = self.logits(self.info.images, wide := Path(wide_softmax=True))
                    self.plain = wide

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        outer, self.passes = self.passes, Passes()
        try:
            yield
        finally:
            self.setup, self.passes = self.setup + self.passes, outer

    def logits(
        self, x: Tensor, path: Path, smoothing: Tensor | None = None, watcher: TorchFunctionMode | None = None
    ) -> Tensor:
        """On the empty path they come from the model as the user gave it. `watcher` sees each call first."""
        if self.info.per_image and len(x) > 1:
            widths = [None] * len(x) if smoothing is None else smoothing.split(1)
            return torch.cat([self.logits(row, path, w, watcher) for row, w in zip(x.split(1), widths, strict=True)])

        def model(x: Tensor) -> Tensor:
            with watcher or nullcontext():
                return self.classifier(x)

        self.passes.forward += len(x)
        with (
            buffers_kept(self.classifier) if self.info.stateful else nullcontext(),
            without_checkpointing() if self.info.checkpoints else nullcontext(),
        ):
            if path == Path() and not x.requires_grad:
                scores, unsquashed = model(x.clone()), None
            else:
                scores, unsquashed = run_on_path(model, x, path, smoothing)
        before = None if unsquashed is None else as_table(unsquashed, len(x))
        logits = self.info.reading.logits(as_table(scores, len(x)), before)
        return logits.to(self.info.logits.dtype) if path.wide_softmax else logits

    def differentiate(
        self, x: Tensor, objective: Callable[[Tensor], Tensor], path: Path, smoothing: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        differentiable = self.info.connected or path != replace(self.plain, weights=path.weights)
        with torch.set_grad_enabled(differentiable):
            x = (x.detach().clamp(path.inset, 1 - path.inset) if path.inset else x.detach()).requires_grad_(
                differentiable
            )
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
