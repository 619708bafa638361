"""The counted passes through one model: exact ones for verdicts, fast ones for the search."""

import copy
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from feint.core.access import Access, least
from feint.core.classifier import Classifier
from feint.core.execution.calls import CallError
from feint.core.execution.chunks import Chunker, is_out_of_memory
from feint.core.execution.detours import Bridge
from feint.core.execution.outputs import LabelReading, as_table, top_only
from feint.core.execution.patience import Again, Patience
from feint.core.execution.rewrite import Path, run_on_path
from feint.core.execution.survey import survey
from feint.core.execution.weights import FastWeights, reduction_pays
from feint.core.losses import Goal, is_valid, logit_range, margin
from feint.errors import InputError

Objective = Callable[[Tensor, slice], Tensor]
"""From the logits of a slice of the rows to one value or R values per row, each of which gets a gradient."""

Output = TypeVar("Output")

SEARCH_DRAWS, VERDICT_DRAWS = 4, 32


class Evaluator:
    """Lives for one job, inside `borrowed`, so that its stand-in weights cannot go stale.

    `fine` says that the search changes pixels by less than bfloat16 can tell apart. `access` may hide
    more than the model does.
    """

    def __init__(
        self, classifier: Classifier, sample: Tensor, *, fine: bool = False, access: Access = "gradients"
    ) -> None:
        if any(tensor.is_inference() for tensor in itertools.chain(classifier.parameters(), classifier.buffers())):
            classifier = copy.deepcopy(classifier)  # autograd cannot use weights made under inference_mode
        self.classifier, self.device = classifier, classifier.device
        self.survey = survey(classifier, sample[:2].to(self.device))
        self.forward_passes, self.backward_passes = self.survey.passes, 0
        self.search_draws, self.verdict_draws = (SEARCH_DRAWS, VERDICT_DRAWS) if self.survey.noisy else (1, 1)
        self.detour: Path | None = None  # how gradients get to the image; chosen when the first is needed
        self._labels = self.survey.reading if isinstance(self.survey.reading, LabelReading) else None
        self.access = least(access, classifier.access, "labels" if self._labels else "gradients")
        self._plain = Path(unsquash=self.survey.squash is not None and classifier.access == "gradients")
        self.patience = Patience(lambda: self._pass(self.survey.images[:1], Path()))
        self._paths: dict[bool, Path] = {}
        self._error, self._fine = 0.0, fine
        self._reference = self.survey.logits
        if self._plain.unsquash:
            self._reference = self._pass(self.survey.images, self._plain)
        activations = self.survey.anatomy.activations or 100 * sample[0].numel()
        self._chunkers = {
            kind: Chunker.for_model(activations + sample[0].numel(), self.device, classifier.batch_size)
            for kind in ("exact", "scores", "gradients")
        }

    @property
    def classes(self) -> int:
        """For a model that gives only labels and has no class names, as many as have come up."""
        return self._labels.width - self._labels.open_ended if self._labels else self._reference.shape[1]

    @property
    def open_ended(self) -> bool:
        """Whether there may be more than `classes`."""
        return self._labels is not None and self._labels.open_ended

    @property
    def reduced(self) -> bool:
        """Whether any search ran in bfloat16."""
        return False in self._paths and self._paths[False].reduced

    @cached_property
    def _rounding(self) -> float:
        """How far logits may move with the batch size, as a share of their size."""
        dtype = self.classifier.dtype or self.survey.images.dtype
        if dtype == torch.float32 and self.device.type == "cuda" and torch.backends.cudnn.allow_tf32:
            return 1e-3
        return {torch.float64: 1e-12, torch.float32: 1e-5}.get(dtype, 2 * torch.finfo(dtype).eps)

    def require_class(self, number: int, noun: str = "class") -> None:
        if number >= self.classes and not self.open_ended:
            known = f"the model has only the classes 0 to {self.classes - 1}"
            raise InputError(f"There is a {noun} {number}, but {known}; classes are counted from 0.")

    def slack(self, clean_logits: Tensor) -> Tensor:
        """Per image, the exact margin above which a success holds in any batch or on fresh draws."""
        if self.survey.noisy:
            return torch.ones_like(clean_logits[:, 0])  # the rival has e times the votes
        return self._rounding * _size(clean_logits).clamp_min(_size(self._reference).max())

    def error(self, precise: bool) -> float:
        """How far a margin from `scores` or `gradients` may be from the exact one, beyond the slack."""
        return self._error if self.path(precise).reduced else 0.0

    def clean(self, images: Tensor, highest: int, again: Again | None = None) -> Tensor:
        """`exact`, with a column for each class up to `highest` and for each that is predicted."""
        if self._labels is None or self.survey.noisy:
            if self._labels:
                self._labels.cover(highest)
            return self.exact(images, again)
        labels = self._labels.labels(self.exact(images, again))
        self._labels.cover(max(highest, int(labels.nan_to_num(0).max())))
        return self._labels.logits(labels)

    def prediction(self, logits: Tensor) -> Tensor:
        if self._labels is None or self.survey.noisy:
            return logits.argmax(1)
        return self._labels.labels(logits).nan_to_num(0).long().squeeze(1)

    def exact(self, x: Tensor, again: Again | None = None) -> Tensor:
        """Logits from the model as the user gave it. For a noisy model, the log of its votes on fresh draws."""

        def work(rows: slice) -> Tensor:
            if not self.survey.noisy:
                return self._shown(x, rows, self._plain, again)
            draws = torch.stack([self._shown(x, rows, self._plain, again) for _ in range(self.verdict_draws)])
            votes = functional.one_hot(draws.argmax(2), draws.shape[2]).sum(0)
            return (votes + 0.5 + 0.25 * draws.softmax(2).mean(0)).log()  # the last term orders ties

        return torch.cat(self._chunkers["exact"].map(work, len(x)))

    def scores(self, x: Tensor, precise: bool, again: Again | None = None) -> Tensor:
        def work(rows: slice, path: Path) -> Tensor:
            return _mean([self._shown(x, rows, path, again) for _ in range(self.search_draws)])

        return _joined(self._map("scores", work, len(x), precise))

    def _shown(self, x: Tensor, rows: slice, path: Path, again: Again | None) -> Tensor:
        """As much of a pass as the access allows."""
        if self.classifier.opaque:
            width = self._labels.width if self._labels else self.classes
            logits = self.patience.ask(lambda some: self._pass(some, path), x, rows, again, width)
        else:
            logits = self._pass(x[rows], path)
        if self.access != "labels" or self._labels:
            return logits
        return top_only(logits, self._error / 2 if path.reduced else 0)

    def gradients(
        self, x: Tensor, objective: Objective, smoothing: Tensor | None, precise: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Logits (N, K), the objective's values, (N,) or (N, R), and for each a gradient (C, H, W)."""
        if self.access != "gradients":
            raise InputError(f"The attack asked for a gradient, but has access only to the model's {self.access}.")
        detour = self._detour()

        def work(rows: slice, path: Path) -> list[Tensor]:
            width = None if smoothing is None else smoothing[rows]
            path = replace(detour, weights=path.weights)
            draws = [
                self._differentiate(x[rows], lambda logits: objective(logits, rows), path, width)
                for _ in range(self.search_draws)
            ]
            return [_mean(list(parts)) for parts in zip(*draws, strict=True)]

        chunks = self._map("gradients", work, len(x), precise)
        logits, values, gradients = (_joined(list(parts)) for parts in zip(*chunks, strict=True))
        return logits, values, gradients

    def differentiable(self, x: Tensor, precise: bool, watcher: TorchFunctionMode | None = None) -> Tensor:
        """Logits that autograd can follow back, for the model's owner. `watcher` sees each call first."""

        def model(x: Tensor) -> Tensor:
            with watcher or nullcontext():
                return self.classifier(x)

        def count(gradient: Tensor) -> None:
            self.backward_passes += len(gradient)

        self.forward_passes += len(x)
        path = replace(self._detour(), weights=self.path(precise).weights)
        scores, unsquashed = run_on_path(model, x, path)
        logits = self.survey.reading.logits(as_table(scores, len(x)), unsquashed)
        if logits.requires_grad:
            logits.register_hook(count)
        return logits

    def in_chunks(self, kind: str, work: Callable[[slice], Output], count: int, precise: bool) -> list[Output]:
        """`work` on as many rows at a time as suit passes of this kind: `scores` or `gradients`."""
        return self._map(kind, lambda rows, _: work(rows), count, precise)

    def refresh(self) -> None:
        """The model's weights have been changed in place."""
        for path in set(self._paths.values()):
            if path.weights is not None:
                path.weights.refresh()

    def _detour(self) -> Path:
        if self.detour is None:
            self.detour = self._choose_detour()
        return self.detour

    def _map(self, kind: str, work: Callable[[slice, Path], Output], count: int, precise: bool) -> list[Output]:
        path = self.path(precise)
        try:
            return self._chunkers[kind].map(lambda rows: work(rows, path), count)
        except CallError:  # control flow that depends on the image has left the pass that was watched
            if path.weights is None:
                raise
            self._paths = {False: self._plain, True: self._plain}
            return self._map(kind, work, count, precise)

    def _pass(self, x: Tensor, path: Path, smoothing: Tensor | None = None) -> Tensor:
        self.forward_passes += len(x)
        if path == Path() and not x.requires_grad:
            scores, unsquashed = self.classifier(x.clone()), False
        else:
            scores, unsquashed = run_on_path(self.classifier, x, path, smoothing)
        return self.survey.reading.logits(as_table(scores, len(x)), unsquashed)

    def _differentiate(
        self, x: Tensor, objective: Callable[[Tensor], Tensor], path: Path, smoothing: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        differentiable = self.survey.connected or path != replace(self._plain, weights=path.weights)
        with torch.set_grad_enabled(differentiable):
            x = x.detach().requires_grad_(differentiable)
            logits = self._pass(x, path, smoothing)
            values = objective(logits)
            columns = [values.sum()] if values.dim() == 1 else values.sum(0).unbind()
        gradients = []
        for column in columns:
            gradient = None
            if column.requires_grad:
                (gradient,) = torch.autograd.grad(column, x, retain_graph=column is not columns[-1], allow_unused=True)
            self.backward_passes += len(x)
            gradients.append(torch.zeros_like(x) if gradient is None else gradient.contiguous().nan_to_num(0, 0, 0))
        return (
            logits.detach(),
            values.detach(),
            gradients[0] if values.dim() == 1 else torch.stack(gradients, 1),
        )

    def path(self, precise: bool) -> Path:
        if precise not in self._paths:
            path = None if precise else self._reduced_path()
            self._paths[precise] = path or self._paths.get(True) or self._folded_path()
            if not self._paths[precise].reduced:
                self._paths[True] = self._paths[precise]
        return self._paths[precise]

    def _reduced_path(self) -> Path | None:
        anatomy, count = self.survey.anatomy, len(self.survey.images)
        if self.classifier.precision == "full" or self.survey.noisy or self._labels:
            return None
        if not reduction_pays(anatomy, count, self._chunkers["gradients"].size):
            return None
        path = replace(self._plain, weights=FastWeights(anatomy, reduced=True, fine=self._fine))
        try:
            error = self._disagreement(path)
        except Exception:  # any objection to bfloat16, such as the model's own assertion
            return None
        spread = logit_range(self._reference)
        self._error = 1.5 * error
        return path if error <= 0.03 * float(spread.nan_to_num(0).max()) else None

    def _folded_path(self) -> Path:
        if not self.survey.anatomy.layers or self.survey.noisy or self._labels:
            return self._plain
        path = replace(self._plain, weights=FastWeights(self.survey.anatomy, reduced=False))
        try:
            agrees = self._disagreement(path) <= 10 * self._rounding * float(_size(self._reference).max())
        except CallError:
            agrees = False
        return path if agrees else self._plain

    def _disagreement(self, path: Path) -> float:
        """The most that a difference between two leading logits moves on this path."""
        valid = is_valid(self._reference)
        reference, logits = self._reference[valid], self._pass(self.survey.images, path)[valid]
        if len(reference) == 0:
            return torch.inf
        leading = reference.topk(min(10, self.classes)).indices
        shift = torch.where(logits == reference, 0, logits - reference).gather(1, leading)
        return float((shift.amax(1) - shift.amin(1)).nan_to_num(torch.inf).max())

    def _choose_detour(self) -> Path:
        """If some call cuts the gradient, the route along which one step gains the most."""
        anatomy, images = self.survey.anatomy, self.survey.images
        if self.survey.connected and not anatomy.blockers:
            return self._plain
        routes = [self._plain, replace(self._plain, straight_through=True)]
        if anatomy.entry is not None and (bridge := Bridge.fit(images, anatomy.entry)) is not None:
            routes += [replace(route, bridge=bridge) for route in routes]
        goal = Goal.of(self._reference, self._reference.argmax(1), None)
        best, most = self._plain, -torch.inf
        for route in routes:
            try:
                _, before, gradient = self._differentiate(images, lambda logits: margin(logits, goal), route)
            except RuntimeError as error:
                if is_out_of_memory(error) or route == self._plain:
                    raise
                continue
            if gradient.any():
                after = margin(self._pass((images + 0.02 * gradient.sign()).clamp(0, 1), self._plain), goal)
                gain = float((after - before).nansum())
                if most == -torch.inf or gain > most + 0.2 * abs(most):  # the simpler route wins a close call
                    best, most = route, gain
        return best


def _size(logits: Tensor) -> Tensor:
    return logits.nan_to_num(0, 0, 0).abs().amax(1)


def _mean(draws: list[Tensor]) -> Tensor:
    return draws[0] if len(draws) == 1 else torch.stack(draws).mean(0)


def _joined(chunks: list[Tensor]) -> Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks)
