"""The counted passes through one model: exact ones for verdicts, fast ones for the search."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from feint.core.access import Access, least
from feint.core.classifier import Classifier
from feint.core.goal import is_valid, logit_size
from feint.core.modules import copied, moved
from feint.core.observations import Observations, Passes
from feint.engine.calls import CallError
from feint.engine.chunks import Chunker
from feint.engine.isolation import buffers_kept, isolated, without_checkpointing
from feint.engine.model_info import inspect_model
from feint.engine.outputs import LabelReading, as_table, top_only
from feint.engine.paths import Paths
from feint.engine.retry import Again, Retry
from feint.engine.rewrite import Path, run_on_path
from feint.errors import InputError

Objective = Callable[[Tensor, slice], Tensor]
"""From the logits of a slice of the rows to one value or R values per row, each of which gets a gradient."""
Output = TypeVar("Output")
EOT_SAMPLES, VOTES = 4, 32


class Evaluator:
    """It serves one job, so that its copies of the weights cannot go stale. Make its passes inside `active`.

    `info` describes the model, from the first two images of `sample`. `access` may hide more than the model does.
    `setup` counts the passes that every process repeats to get to know the model; `passes` counts the others.
    """

    def __init__(
        self,
        classifier: Classifier,
        sample: Tensor,
        *,
        seed: int | None = 0,
        fine: bool = False,
        access: Access = "gradients",
        judges: bool = True,
    ) -> None:
        self.classifier, self.device = classifier, classifier.device
        with self.active(seed):
            if any(tensor.is_inference() for tensor in itertools.chain(classifier.parameters(), classifier.buffers())):
                self.classifier = copied(classifier)  # autograd cannot use weights made under inference_mode
            self.info = info = inspect_model(self.classifier, moved(sample[:2], self.device), judges)
            self.passes, self.setup = Passes(), Passes(info.passes)
            self._labels = info.reading if isinstance(info.reading, LabelReading) else None
            self._model_access = least(classifier.access, "labels" if self._labels else "gradients")
            self.access = least(access, self._model_access)
            self.eot_samples, self.votes = (EOT_SAMPLES, VOTES) if info.noisy else (1, 1)
            self.temperature = 1.0  # it divides the logits that a gradient's objective sees
            self.memo: dict[object, Any] = {}  # what others have worked out about this model, such as its bound
            values = (info.trace.activations or 100 * sample[0].numel()) + sample[0].numel()
            fixed = 1 if info.per_image else classifier.batch_size
            self._chunkers = {
                kind: Chunker.for_model(values, self.device, fixed, classifier.opaque)
                for kind in ("exact", "scores", "gradients")
            }
            self._retry = Retry(lambda: self.logits(info.images[:1], Path()))
            self._paths = Paths(self, self._chunkers["gradients"].size, fine)
        self.reference = self._paths.reference  # the logits of `info.images`, as the search sees them

    def active(self, seed: int | None = None) -> AbstractContextManager[None]:
        """The model in eval mode, with any noise inside it seeded."""
        return isolated(self.classifier, seed)

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        outer, self.passes = self.passes, Passes()
        try:
            yield
        finally:
            self.setup, self.passes = self.setup + self.passes, outer

    @property
    def classes(self) -> int:
        """For a model that gives only labels and has no class names, as many as have come up."""
        return self._labels.width - self._labels.open_ended if self._labels else self.reference.shape[1]

    @property
    def open_ended(self) -> bool:
        """Whether there may be more than `classes`."""
        return self._labels is not None and self._labels.open_ended

    @property
    def failures(self) -> int:
        """The calls to a black box that raised."""
        return self._retry.failures

    @property
    def down(self) -> bool:
        """Whether a black box has stopped answering."""
        return self._retry.down

    @property
    def reduced(self) -> bool:
        """Whether any search ran in bfloat16."""
        return self._paths.reduced

    @property
    def has_differentiated(self) -> bool:
        return self._paths.chosen_backward is not None

    @property
    def searches_other_logits(self) -> bool:
        """Whether `scores` differs from `exact` in kind: it gives no votes, or looks behind a softmax."""
        return self.info.noisy or self._paths.plain != Path()

    def has_gradient(self) -> bool:
        """Whether the model gives a gradient, by itself or by BPDA."""
        return self.info.connected or self._paths.backward() != self._paths.plain

    def observations(self) -> Observations:
        """What is known of the model, without the counts that belong to a block."""
        info, backward = self.info, self._paths.chosen_backward
        uses_bpda = backward is not None and (backward.straight_through or backward.linear_bpda is not None)
        return Observations(
            classes=self.classes,
            squash=info.squash,
            probabilities=self.access == "gradients" and info.reading.probabilities,
            noisy=info.noisy,
            constant=info.constant,
            per_image=info.per_image and self.classifier.batch_size != 1,
            stateful=info.stateful,
            unnamed_access=self._model_access != self.classifier.named_access,
            reduced=self.reduced,
            blockers=(", ".join(sorted(self._paths.blockers)) or "a call outside PyTorch") * uses_bpda,
            linear_bpda=backward is not None and backward.linear_bpda is not None,
            cause=self._retry.cause,
            down=self.down,
            setup=self.setup,
        )

    def require_class(self, number: int, noun: str = "class") -> None:
        if number >= self.classes and not self.open_ended:
            known = f"the model has only the classes 0 to {self.classes - 1}"
            raise InputError(f"There is a {noun} {number}, but {known}; classes are counted from 0.")

    def refresh(self) -> None:
        """The model's weights have been changed in place."""
        self._paths.refresh()

    def settle_paths(self, *, fast: bool = True) -> None:
        """Make now the trials that `differentiable` would make, so that its `mode` does not see them."""
        if not fast:
            self._paths.give_up_fast_path()
        self._paths.verify_gradients(True, False)
        self._paths.backward()

    def slack(self, clean_logits: Tensor) -> Tensor:
        """Per image, the exact margin above which a success holds in any batch or on fresh samples."""
        if self.info.noisy:
            return torch.ones_like(clean_logits[:, 0])  # the other class has e times the votes
        return self.info.rounding * logit_size(clean_logits).clamp_min(logit_size(self.reference).max())

    def error(self, precise: bool) -> float:
        """How far a margin from `scores` or `gradients` may be from the exact one, beyond the slack."""
        return self._paths.error if self._paths.forward(precise).reduced else 0.0

    def clean(self, images: Tensor, highest: int, again: Again | None = None) -> Tensor:
        """`exact`, with a column for each class up to `highest` and for each that is predicted."""
        if self._labels is None or self.info.noisy:
            if self._labels:
                self._labels.cover(highest)
            return self.exact(images, again)
        labels = self._labels.labels(self.exact(images, again))
        self._labels.cover(max(highest, int(labels.nan_to_num(0).max())))
        return self._labels.logits(labels)

    def prediction(self, logits: Tensor) -> Tensor:
        """The classes; -1 where the model gave none."""
        if self._labels is None or self.info.noisy:
            return torch.where(is_valid(logits), logits.argmax(1), -1)
        return self._labels.labels(logits).nan_to_num(-1).long().squeeze(1)

    def answers(self, images: Tensor) -> Tensor:
        return self.prediction(self.clean(images, 0))

    def predict(self, images: Tensor, seed: int = 0) -> Tensor:
        """`answers` from outside `active`, for images that were prepared for any model."""
        with self.active(seed):
            return self.answers(self.classifier.fitted(moved(images, self.device))).to(images.device)

    def exact(self, x: Tensor, again: Again | None = None) -> Tensor:
        """Logits from the model as the user gave it. For a noisy model, the log of its votes on fresh samples."""
        return _joined(self.in_chunks("exact", partial(self._verdict, x, again), len(x)))

    def scores(self, x: Tensor, precise: bool = False, again: Again | None = None) -> Tensor:
        def work(rows: slice) -> Tensor:
            return _mean(
                [self._visible_logits(x, rows, self._paths.forward(precise), again) for _ in range(self.eot_samples)]
            )

        return _joined(self.in_chunks("scores", work, len(x), precise))

    def gradients(
        self, x: Tensor, objective: Objective, smoothing: Tensor | float | None = None, precise: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Logits (N, K), the objective's values, (N,) or (N, R), and for each a gradient (C, H, W).

        `smoothing` is the width of the smoothed backward pass, for all rows or for each.
        """
        if self.access != "gradients":
            raise InputError(f"The attack asked for a gradient, but has access only to the model's {self.access}.")
        widths = smoothing if isinstance(smoothing, Tensor) else x.new_full((len(x),), smoothing) if smoothing else None
        backward = self._paths.backward()
        if not self._paths.verify_gradients(precise, widths is not None):
            widths = None
        chunks = []
        for attempt in self._attempts("gradients", len(x), precise):
            with attempt as rows:
                path, samples = replace(backward, weights=self._paths.forward(precise).weights), []
                for _ in range(self.eot_samples):
                    samples.append(
                        self.differentiate(x[rows], objective, path, None if widths is None else widths[rows], rows)
                    )
                chunks.append(tuple(map(_mean, zip(*samples, strict=True))))
        logits, values, gradients = map(_joined, zip(*chunks, strict=True))
        return logits, values, gradients

    def differentiable(self, x: Tensor, precise: bool, mode: TorchFunctionMode | None = None) -> Tensor:
        """Logits that autograd can follow back, for the model's owner. `mode` sees each call first."""

        def count(gradient: Tensor) -> None:
            self.passes.backward += len(gradient)

        self._paths.verify_gradients(precise, False)
        path = replace(self._paths.backward(), weights=self._paths.forward(precise).weights)
        logits = self.logits(x, path, None, mode)
        if logits.requires_grad:
            logits.register_hook(count)
        return logits

    def in_chunks(self, kind: str, work: Callable[[slice], Output], count: int, precise: bool = True) -> list[Output]:
        """`work` on as many rows at a time as suit passes of this kind: `exact`, `scores` or `gradients`."""
        outputs = []
        for attempt in self._attempts(kind, count, precise):
            with attempt as rows:
                outputs.append(work(rows))
        return outputs

    def retried(
        self, call: Callable[[Tensor], Tensor], x: Tensor, rows: slice, again: Again | None, width: int
    ) -> Tensor:
        """A black box's table of this width for `x[rows]`, with NaN where it keeps raising."""
        return self._retry.ask(call, x, rows, again, width)

    def logits(
        self, x: Tensor, path: Path, smoothing: Tensor | None = None, mode: TorchFunctionMode | None = None
    ) -> Tensor:
        """One pass. On the empty path it is the model as the user gave it."""
        info = self.info
        if info.per_image and len(x) > 1:
            widths = [None] * len(x) if smoothing is None else smoothing.split(1)
            return torch.cat([self.logits(row, path, w, mode) for row, w in zip(x.split(1), widths, strict=True)])
        self.passes.forward += len(x)
        with (
            buffers_kept(self.classifier, attributes=True) if info.stateful else nullcontext(),
            without_checkpointing() if info.checkpoints else nullcontext(),
        ):
            scores, unsquashed = run_on_path(self.classifier, x, path, smoothing, mode)
        unsquashed = None if unsquashed is None else as_table(unsquashed, len(x))
        logits = info.reading.logits(as_table(scores, len(x)), unsquashed)
        return logits.to(info.logits.dtype) if path.wide_softmax else logits

    def differentiate(
        self, x: Tensor, objective: Objective, path: Path, smoothing: Tensor | None = None, rows: slice = slice(None)
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One forward pass, and a backward pass for each of the objective's columns."""
        has_gradient = self.info.connected or path != replace(self._paths.plain, weights=path.weights)
        with torch.set_grad_enabled(has_gradient):
            x = x.detach().clamp(path.inset, 1 - path.inset) if path.inset else x.detach()
            logits = self.logits(x.requires_grad_(has_gradient), path, smoothing)
            logits = logits if self.temperature == 1 else logits / self.temperature
            values = objective(logits, rows)
            columns = [values.sum()] if values.dim() == 1 else values.sum(0).unbind()
        gradients = []
        for column in columns:
            gradient = None
            if column.requires_grad:
                (gradient,) = torch.autograd.grad(column, x, retain_graph=column is not columns[-1], allow_unused=True)
            self.passes.backward += len(x)
            gradients.append(torch.zeros_like(x) if gradient is None else gradient.contiguous().nan_to_num(0, 0, 0))
        return logits.detach(), values.detach(), gradients[0] if values.dim() == 1 else torch.stack(gradients, 1)

    def _verdict(self, x: Tensor, again: Again | None, rows: slice) -> Tensor:
        if not self.info.noisy:
            return self._visible_logits(x, rows, Path(), again)
        samples = torch.stack([self._visible_logits(x, rows, Path(), again) for _ in range(self.votes)])
        votes = functional.one_hot(samples.argmax(2), samples.shape[2]).sum(0)
        return (votes + 0.5 + 0.25 * samples.softmax(2).mean(0)).log()  # the last term orders ties

    def _visible_logits(self, x: Tensor, rows: slice, path: Path, again: Again | None) -> Tensor:
        """As much of a pass as the access allows."""
        if self.classifier.opaque:
            width = self._labels.width if self._labels else self.classes
            logits = self.retried(lambda some: self.logits(some, path), x, rows, again, width)
        else:
            logits = self.logits(x[rows], path)
        if self.access != "labels" or self._labels:
            return logits
        return top_only(logits, self._paths.error / 2 if path.reduced else 0)

    def _attempts(self, kind: str, count: int, precise: bool) -> Iterator[AbstractContextManager[slice]]:
        def recover(error: Exception) -> bool:
            """Control flow that depends on the image may leave the pass that was traced."""
            if is_mendable := isinstance(error, CallError) and self._paths.forward(precise).weights is not None:
                self._paths.give_up_fast_path()
            return is_mendable

        if kind != "exact":
            self._paths.forward(precise)  # its trial must not be timed as a chunk
        return self._chunkers[kind].attempts(count, recover)


def _mean(samples: Sequence[Tensor]) -> Tensor:
    return samples[0] if len(samples) == 1 else torch.stack(list(samples)).mean(0)


def _joined(chunks: Sequence[Tensor]) -> Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(list(chunks))
