"""Choosing, by trial on two images, how the search's passes run and how gradients reach the image."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from feint.core.goal import Goal, is_valid, logit_range, logit_size, margin
from feint.engine.bpda import LinearBPDA
from feint.engine.calls import CallError
from feint.engine.chunks import is_out_of_memory
from feint.engine.outputs import LabelReading
from feint.engine.rewrite import Path
from feint.engine.weights import FastWeights, bfloat16_is_faster

if TYPE_CHECKING:
    from feint.engine.evaluator import Evaluator


class Paths:
    """Each choice is made when it is first needed. `error` is how far bfloat16 may move a margin.

    `plain` has no faster weights, and gives the `reference` logits. `fine` says that the search changes pixels by less
    than bfloat16 can tell apart.
    """

    def __init__(self, evaluator: "Evaluator", chunk_size: int, fine: bool) -> None:
        self._evaluator, self._info, self._chunk_size, self._fine = evaluator, evaluator.info, chunk_size, fine
        self._is_comparable = not self._info.noisy and not isinstance(self._info.reading, LabelReading)
        self.plain, self.reference, self.blockers = Path(), self._info.logits, set(self._info.trace.blockers)
        if evaluator.classifier.access == "gradients" and (self._info.squash or self._info.reading.probabilities):
            path = Path(unsquash=True) if self._info.squash else Path(wide_softmax=True)
            with evaluator.setting_up(), suppress(RuntimeError, TypeError):  # the device or the model has no float64
                self.plain, self.reference = path, evaluator.logits(self._info.images, path)
        self._forward: dict[bool, Path] = {}
        self.chosen_backward: Path | None = None
        self.error = 0.0
        self._verified: dict[tuple[FastWeights | None, bool], bool] = {}
        self._gradients: dict[Path, Tensor] = {}

    @property
    def reduced(self) -> bool:
        """Whether any search ran in bfloat16."""
        return False in self._forward and self._forward[False].reduced

    def forward(self, precise: bool) -> Path:
        if precise not in self._forward:
            with self._evaluator.setting_up():
                path = None if precise else self._reduced_path()
                self._forward[precise] = path or self._forward.get(True) or self._folded_path()
            if not self._forward[precise].reduced:
                self._forward[True] = self._forward[precise]
        return self._forward[precise]

    def backward(self) -> Path:
        if self.chosen_backward is None:
            with self._evaluator.setting_up():
                self.chosen_backward = self._choose_backward()
        return self.chosen_backward

    def verify_gradients(self, precise: bool, smoothed: bool) -> bool:
        """Gives up the fast path unless its gradient is the model's. Returns whether smoothing may be used.

        A model with a backward pass of its own may not follow the calls that were replaced in the forward pass.
        """
        weights = self.forward(precise).weights
        if weights is not None and not self._has_true_gradient(weights, False):
            self._forward = dict.fromkeys((False, True), self.forward(True) if weights.reduced else self.plain)
            return self.verify_gradients(precise, smoothed)
        return smoothed and self._has_true_gradient(weights, True)

    def _has_true_gradient(self, weights: FastWeights | None, smoothed: bool) -> bool:
        if (weights, smoothed) not in self._verified:
            backward = self.backward()
            with self._evaluator.setting_up():
                true = self._gradient(backward)
                try:
                    ours = self._gradient(replace(backward, weights=weights), smoothed)
                except RuntimeError:
                    ours = torch.full_like(true, torch.nan)
            error = float(
                (ours - true).norm() / true.norm().clamp_min(1e-30) if self._is_comparable else ours.sum() * 0
            )
            is_true = error <= max(0.05, 30 * self._info.rounding)
            if not is_true and weights is not None and weights.reduced and error < 0.8:
                # In bfloat16 some units fall on the other side, which would hide a fault in the folding.
                folded = self.forward(True).weights
                is_true = folded is None or self._has_true_gradient(folded, smoothed)
            self._verified[weights, smoothed] = is_true
        return self._verified[weights, smoothed]

    def _gradient(self, path: Path, smoothed: bool = False) -> Tensor:
        """At the probe, of the gap between the first image's two highest classes. Smoothing has the width 0."""
        if smoothed or path not in self._gradients:
            probe, (first, second) = self._info.probe, self.reference[0].topk(2).indices.tolist()
            width = probe.new_zeros(1) if smoothed else None
            gradient = self._evaluator.differentiate(probe, lambda z, _: z[:, second] - z[:, first], path, width)[2]
            if smoothed:
                return gradient
            self._gradients[path] = gradient
        return self._gradients[path]

    def give_up_fast_path(self) -> None:
        self._forward = dict.fromkeys((False, True), self.plain)

    def refresh(self) -> None:
        """The model's weights have been changed in place."""
        self._gradients.clear()
        for path in set(self._forward.values()):
            if path.weights is not None:
                path.weights.refresh()

    def _reduced_path(self) -> Path | None:
        trace, count = self._info.trace, len(self._info.images)
        if self._evaluator.classifier.precision == "full" or not self._is_comparable:
            return None
        if not bfloat16_is_faster(trace, count, self._chunk_size):
            return None
        path = replace(self.plain, weights=FastWeights(trace, reduced=True, fine=self._fine))
        try:
            error = self._disagreement(path)
        except Exception:  # any objection to bfloat16, such as the model's own assertion
            return None
        spread = logit_range(self.reference)
        self.error = 1.5 * error
        return path if error <= 0.03 * float(spread.nan_to_num(0).max()) else None

    def _folded_path(self) -> Path:
        if not self._info.trace.layers or not self._is_comparable:
            return self.plain
        path = replace(self.plain, weights=FastWeights(self._info.trace, reduced=False))
        try:
            agrees = self._disagreement(path) <= 10 * self._info.rounding * float(logit_size(self.reference).max())
        except CallError:
            agrees = False
        return path if agrees else self.plain

    @torch.no_grad()
    def _disagreement(self, path: Path) -> float:
        """The most that a difference between two of the highest logits moves on this path."""
        valid = is_valid(self.reference)
        reference, logits = self.reference[valid], self._evaluator.logits(self._info.images, path)[valid]
        if len(reference) == 0:
            return torch.inf
        leading = reference.topk(min(10, reference.shape[1])).indices
        shift = torch.where(logits == reference, 0, logits - reference).gather(1, leading)
        return float((shift.amax(1) - shift.amin(1)).nan_to_num(torch.inf).max())

    def _inset_path(self) -> tuple[Path, bool]:
        """A clamp, `abs` or a root has no gradient, or no useful one, at exactly black or white.

        Returns the path that steps inside if that helps, and whether those pixels have no gradient even then.
        """
        plain, probe = self.plain, self._info.probe
        try:
            self._gradient(plain)
        except RuntimeError as error:
            if "inplace operation" not in str(error):
                raise
            plain = replace(plain, copies_saved=True)
        inside = replace(plain, inset=max(1e-6, torch.finfo(self._evaluator.classifier.dtype or probe.dtype).eps / 2))
        at_edge, within = self._gradient(plain), self._gradient(inside)
        is_edge = (probe == 0) | (probe == 1)

        def share_dead(gradient: Tensor, pixels: Tensor) -> float:
            return float(((gradient == 0) & pixels).sum() / pixels.sum().clamp_min(1))

        revives = share_dead(at_edge, is_edge) > share_dead(within, is_edge) + 0.1
        turns = bool(((at_edge - within) * is_edge).norm() > 0.5 * (within * is_edge).norm())
        is_flat = share_dead(within, is_edge) > share_dead(within, (probe - 0.5).abs() < 0.3) + 0.2
        return inside if revives or turns else plain, is_flat

    @torch.no_grad()
    def _choose_backward(self) -> Path:
        """If some call cuts the gradient, the path along which one step gains the most."""
        trace, images = self._info.trace, self._info.images
        direct, is_flat = self._inset_path() if self._info.connected else (self.plain, False)
        if is_flat:
            self.blockers.add("a step that is flat near black or white")
        if self._info.connected and not self.blockers:
            return direct
        paths = [direct, replace(direct, straight_through=True)]
        if trace.entry is not None and (linear_bpda := LinearBPDA.fit(images, trace.entry)) is not None:
            linear = [replace(path, linear_bpda=linear_bpda) for path in paths]
            paths = linear + paths if is_flat else paths + linear  # one step may not get past the flat part
        goal = Goal.of(self.reference, self.reference.argmax(1), None)
        best, most = direct, -torch.inf
        for path in paths:
            try:
                _, before, gradient = self._evaluator.differentiate(images, lambda z, _: margin(z, goal), path)
            except RuntimeError as error:
                if is_out_of_memory(error) or path == direct:
                    raise
                continue
            if gradient.any():
                points = [(images + size * gradient.sign()).clamp(0, 1) for size in (0.02, 0.1)]
                gain = sum(float((margin(self._evaluator.logits(x, direct), goal) - before).nansum()) for x in points)
                if most == -torch.inf or gain > most + 0.2 * abs(most):  # the earlier path is kept if they are close
                    best, most = path, gain
        return best
