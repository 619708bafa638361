"""Choosing, by trial on two images, how the search's passes run and how gradients reach the image."""

from dataclasses import replace

import torch
from torch import Tensor

from feint.core.goal import Goal, is_valid, logit_range, margin
from feint.engine.bpda import LinearBPDA
from feint.engine.calls import CallError
from feint.engine.chunks import is_out_of_memory
from feint.engine.outputs import LabelReading
from feint.engine.rewrite import Path
from feint.engine.runner import Runner, logit_size
from feint.engine.weights import FastWeights, reduction_pays


class Paths:
    """Each choice is made when it is first needed. `error` is how far bfloat16 may move a margin.

    `fine` says that the search changes pixels by less than bfloat16 can tell apart.
    """

    def __init__(self, runner: Runner, chunk_size: int, fine: bool) -> None:
        self._runner, self._chunk_size, self._fine = runner, chunk_size, fine
        self._is_comparable = not runner.info.noisy and not isinstance(runner.info.reading, LabelReading)
        self._paths: dict[bool, Path] = {}
        self.chosen_detour: Path | None = None
        self.error = 0.0
        self._verified: dict[tuple[FastWeights | None, bool], bool] = {}
        self._gradients: dict[Path, Tensor] = {}

    @property
    def reduced(self) -> bool:
        """Whether any search ran in bfloat16."""
        return False in self._paths and self._paths[False].reduced

    def path(self, precise: bool) -> Path:
        if precise not in self._paths:
            with self._runner.setting_up():
                path = None if precise else self._reduced_path()
                self._paths[precise] = path or self._paths.get(True) or self._folded_path()
            if not self._paths[precise].reduced:
                self._paths[True] = self._paths[precise]
        return self._paths[precise]

    def detour(self) -> Path:
        if self.chosen_detour is None:
            with self._runner.setting_up():
                self.chosen_detour = self._choose_detour()
        return self.chosen_detour

    def verify_gradients(self, precise: bool, smoothed: bool) -> bool:
        """Gives up the fast path unless its gradient is the model's. Returns whether smoothing may be used.

        A model with a backward pass of its own may not follow the calls that were replaced in the forward pass.
        """
        weights = self.path(precise).weights
        if weights is not None and not self._has_true_gradient(weights, False):
            self._paths = dict.fromkeys((False, True), self.path(True) if weights.reduced else self._runner.plain)
            return self.verify_gradients(precise, smoothed)
        return smoothed and self._has_true_gradient(weights, True)

    def _has_true_gradient(self, weights: FastWeights | None, smoothed: bool) -> bool:
        if (weights, smoothed) not in self._verified:
            detour = self.detour()
            with self._runner.setting_up():
                true = self._gradient(detour)
                try:
                    ours = self._gradient(replace(detour, weights=weights), smoothed)
                except RuntimeError:
                    ours = torch.full_like(true, torch.nan)
            # In bfloat16 some units fall on the other side. Noise allows no comparison.
            allowed = 0.7 if weights is not None and weights.reduced else max(0.05, 30 * self._runner.rounding)
            error = (ours - true).norm() if self._is_comparable else ours.sum() * 0
            self._verified[weights, smoothed] = bool(error <= allowed * true.norm())
        return self._verified[weights, smoothed]

    def _gradient(self, path: Path, smoothed: bool = False) -> Tensor:
        """At the probe, of the gap between the first image's two leading classes. Smoothing has the width 0."""
        if smoothed or path not in self._gradients:
            probe, (first, second) = self._runner.info.probe, self._runner.reference[0].topk(2).indices.tolist()
            width = probe.new_zeros(1) if smoothed else None
            gradient = self._runner.differentiate(probe, lambda z: z[:, second] - z[:, first], path, width)[2]
            if smoothed:
                return gradient
            self._gradients[path] = gradient
        return self._gradients[path]

    def give_up_shortcuts(self) -> None:
        self._paths = dict.fromkeys((False, True), self._runner.plain)

    def refresh(self) -> None:
        """The model's weights have been changed in place."""
        self._gradients.clear()
        for path in set(self._paths.values()):
            if path.weights is not None:
                path.weights.refresh()

    def _reduced_path(self) -> Path | None:
        trace, count = self._runner.info.trace, len(self._runner.info.images)
        if self._runner.classifier.precision == "full" or not self._is_comparable:
            return None
        if not reduction_pays(trace, count, self._chunk_size):
            return None
        path = replace(self._runner.plain, weights=FastWeights(trace, reduced=True, fine=self._fine))
        try:
            error = self._disagreement(path)
        except Exception:  # any objection to bfloat16, such as the model's own assertion
            return None
        spread = logit_range(self._runner.reference)
        self.error = 1.5 * error
        return path if error <= 0.03 * float(spread.nan_to_num(0).max()) else None

    def _folded_path(self) -> Path:
        if not self._runner.info.trace.layers or not self._is_comparable:
            return self._runner.plain
        path = replace(self._runner.plain, weights=FastWeights(self._runner.info.trace, reduced=False))
        try:
            agrees = self._disagreement(path) <= 10 * self._runner.rounding * float(
                logit_size(self._runner.reference).max()
            )
        except CallError:
            agrees = False
        return path if agrees else self._runner.plain

    def _disagreement(self, path: Path) -> float:
        """The most that a difference between two leading logits moves on this path."""
        valid = is_valid(self._runner.reference)
        reference, logits = self._runner.reference[valid], self._runner.logits(self._runner.info.images, path)[valid]
        if len(reference) == 0:
            return torch.inf
        leading = reference.topk(min(10, reference.shape[1])).indices
        shift = torch.where(logits == reference, 0, logits - reference).gather(1, leading)
        return float((shift.amax(1) - shift.amin(1)).nan_to_num(torch.inf).max())

    def _past_the_edges(self) -> tuple[Path, bool]:
        """A clamp, `abs` or a root has no gradient, or no useful one, at exactly black or white.

        Returns the path that steps inside if that helps, and whether those pixels have no gradient even then.
        """
        plain, probe = self._runner.plain, self._runner.info.probe
        try:
            self._gradient(plain)
        except RuntimeError as error:
            if "inplace operation" not in str(error):
                raise
            plain = replace(plain, copies_saved=True)
        inside = replace(plain, inset=max(1e-6, torch.finfo(self._runner.classifier.dtype or probe.dtype).eps / 2))
        at_edge, within = self._gradient(plain), self._gradient(inside)
        is_edge = (probe == 0) | (probe == 1)

        def share_dead(gradient: Tensor, pixels: Tensor) -> float:
            return float(((gradient == 0) & pixels).sum() / pixels.sum().clamp_min(1))

        revives = share_dead(at_edge, is_edge) > share_dead(within, is_edge) + 0.1
        turns = bool(((at_edge - within) * is_edge).norm() > 0.5 * (within * is_edge).norm())
        is_flat = share_dead(within, is_edge) > share_dead(within, (probe - 0.5).abs() < 0.3) + 0.2
        return inside if revives or turns else plain, is_flat

    def _choose_detour(self) -> Path:
        """If some call cuts the gradient, the route along which one step gains the most."""
        trace, images = self._runner.info.trace, self._runner.info.images
        direct, is_flat = self._past_the_edges() if self._runner.info.connected else (self._runner.plain, False)
        if is_flat:
            trace.blockers.add("a step that is flat near black or white")
        if self._runner.info.connected and not trace.blockers:
            return direct
        routes = [direct, replace(direct, straight_through=True)]
        if trace.entry is not None and (bridge := LinearBPDA.fit(images, trace.entry)) is not None:
            bridged = [replace(route, bridge=bridge) for route in routes]
            routes = bridged + routes if is_flat else routes + bridged  # one step may not get past the flat part
        goal = Goal.of(self._runner.reference, self._runner.reference.argmax(1), None)
        best, most = direct, -torch.inf
        for route in routes:
            try:
                _, before, gradient = self._runner.differentiate(images, lambda logits: margin(logits, goal), route)
            except RuntimeError as error:
                if is_out_of_memory(error) or route == direct:
                    raise
                continue
            if gradient.any():
                points = [(images + size * gradient.sign()).clamp(0, 1) for size in (0.02, 0.1)]
                gain = sum(float((margin(self._runner.logits(x, direct), goal) - before).nansum()) for x in points)
                if most == -torch.inf or gain > most + 0.2 * abs(most):  # the earlier route wins a close call
                    best, most = route, gain
        return best
