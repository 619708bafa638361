"""The counted passes through one model: exact ones for verdicts, fast ones for the search."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from feint.core.access import Access, least
from feint.core.classifier import Classifier
from feint.core.goal import is_valid
from feint.engine.calls import CallError
from feint.engine.chunks import Chunker
from feint.engine.outputs import LabelReading, top_only
from feint.engine.paths import Paths
from feint.engine.retry import Again, Retry
from feint.engine.rewrite import Path
from feint.engine.runner import Runner, logit_size
from feint.errors import InputError

Objective = Callable[[Tensor, slice], Tensor]
"""From the logits of a slice of the rows to one value or R values per row, each of which gets a gradient."""

Output = TypeVar("Output")

EOT_SAMPLES, VOTES = 4, 32


class Evaluator(Runner):
    """Lives for one job, inside `borrowed`, so that its stand-in weights cannot go stale.

    `access` may hide more than the model does.
    """

    def __init__(
        self,
        classifier: Classifier,
        sample: Tensor,
        *,
        fine: bool = False,
        access: Access = "gradients",
        judges: bool = True,
    ) -> None:
        super().__init__(classifier, sample, judges)
        self.eot_samples, self.votes = (EOT_SAMPLES, VOTES) if self.info.noisy else (1, 1)
        self._labels = self.info.reading if isinstance(self.info.reading, LabelReading) else None
        self.model_access = least(classifier.access, "labels" if self._labels else "gradients")
        self.access = least(access, self.model_access)
        self.patience = Retry(lambda: self.logits(self.info.images[:1], Path()))
        activations = self.info.trace.activations or 100 * sample[0].numel()
        self._chunkers = {
            kind: Chunker.for_model(
                activations + sample[0].numel(),
                self.device,
                1 if self.info.per_image else classifier.batch_size,
                classifier.opaque,
            )
            for kind in ("exact", "scores", "gradients")
        }
        self.routes = Paths(self, self._chunkers["gradients"].size, fine)

    @property
    def classes(self) -> int:
        """For a model that gives only labels and has no class names, as many as have come up."""
        return self._labels.width - self._labels.open_ended if self._labels else self.reference.shape[1]

    @property
    def open_ended(self) -> bool:
        """Whether there may be more than `classes`."""
        return self._labels is not None and self._labels.open_ended

    def require_class(self, number: int, noun: str = "class") -> None:
        if number >= self.classes and not self.open_ended:
            known = f"the model has only the classes 0 to {self.classes - 1}"
            raise InputError(f"There is a {noun} {number}, but {known}; classes are counted from 0.")

    def slack(self, clean_logits: Tensor) -> Tensor:
        """Per image, the exact margin above which a success holds in any batch or on fresh draws."""
        if self.info.noisy:
            return torch.ones_like(clean_logits[:, 0])  # the rival has e times the votes
        return self.rounding * logit_size(clean_logits).clamp_min(logit_size(self.reference).max())

    def error(self, precise: bool) -> float:
        """How far a margin from `scores` or `gradients` may be from the exact one, beyond the slack."""
        return self.routes.error if self.routes.path(precise).reduced else 0.0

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

    def exact(self, x: Tensor, again: Again | None = None) -> Tensor:
        """Logits from the model as the user gave it. For a noisy model, the log of its votes on fresh draws."""

        def work(rows: slice) -> Tensor:
            if not self.info.noisy:
                return self._shown(x, rows, Path(), again)
            draws = torch.stack([self._shown(x, rows, Path(), again) for _ in range(self.votes)])
            votes = functional.one_hot(draws.argmax(2), draws.shape[2]).sum(0)
            return (votes + 0.5 + 0.25 * draws.softmax(2).mean(0)).log()  # the last term orders ties

        return torch.cat(self._chunkers["exact"].map(work, len(x)))

    def scores(self, x: Tensor, precise: bool, again: Again | None = None) -> Tensor:
        def work(rows: slice, path: Path) -> Tensor:
            return _mean([self._shown(x, rows, path, again) for _ in range(self.eot_samples)])

        return _joined(self._map("scores", work, len(x), precise))

    def _shown(self, x: Tensor, rows: slice, path: Path, again: Again | None) -> Tensor:
        """As much of a pass as the access allows."""
        if self.classifier.opaque:
            width = self._labels.width if self._labels else self.classes
            logits = self.patience.ask(lambda some: self.logits(some, path), x, rows, again, width)
        else:
            logits = self.logits(x[rows], path)
        if self.access != "labels" or self._labels:
            return logits
        return top_only(logits, self.routes.error / 2 if path.reduced else 0)

    def gradients(
        self, x: Tensor, objective: Objective, smoothing: Tensor | None, precise: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Logits (N, K), the objective's values, (N,) or (N, R), and for each a gradient (C, H, W)."""
        if self.access != "gradients":
            raise InputError(f"The attack asked for a gradient, but has access only to the model's {self.access}.")
        detour = self.routes.detour()
        if not self.routes.verify_gradients(precise, smoothing is not None):
            smoothing = None

        def work(rows: slice, path: Path) -> list[Tensor]:
            width = None if smoothing is None else smoothing[rows]
            path = replace(detour, weights=path.weights)
            draws = [
                self.differentiate(x[rows], lambda logits: objective(logits, rows), path, width)
                for _ in range(self.eot_samples)
            ]
            return [_mean(list(parts)) for parts in zip(*draws, strict=True)]

        chunks = self._map("gradients", work, len(x), precise)
        logits, values, gradients = (_joined(list(parts)) for parts in zip(*chunks, strict=True))
        return logits, values, gradients

    def differentiable(self, x: Tensor, precise: bool, watcher: TorchFunctionMode | None = None) -> Tensor:
        """Logits that autograd can follow back, for the model's owner. `watcher` sees each call first."""

        def count(gradient: Tensor) -> None:
            self.passes.backward += len(gradient)

        self.routes.verify_gradients(precise, False)
        logits = self.logits(x, replace(self.routes.detour(), weights=self.routes.path(precise).weights), None, watcher)
        if logits.requires_grad:
            logits.register_hook(count)
        return logits

    def in_chunks(self, kind: str, work: Callable[[slice], Output], count: int, precise: bool) -> list[Output]:
        """`work` on as many rows at a time as suit passes of this kind: `scores` or `gradients`."""
        return self._map(kind, lambda rows, _: work(rows), count, precise)

    def _map(self, kind: str, work: Callable[[slice, Path], Output], count: int, precise: bool) -> list[Output]:
        path = self.routes.path(precise)
        try:
            return self._chunkers[kind].map(lambda rows: work(rows, path), count)
        except CallError:  # control flow that depends on the image has left the pass that was watched
            if path.weights is None:
                raise
            self.routes.give_up_shortcuts()
            return self._map(kind, work, count, precise)


def _mean(draws: list[Tensor]) -> Tensor:
    return draws[0] if len(draws) == 1 else torch.stack(draws).mean(0)


def _joined(chunks: list[Tensor]) -> Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks)
