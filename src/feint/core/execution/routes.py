"""Choosing, by trial on two images, how the search's passes run and how gradients reach the image."""

from dataclasses import replace

import torch

from feint.core.execution.calls import CallError
from feint.core.execution.chunks import is_out_of_memory
from feint.core.execution.detours import Bridge
from feint.core.execution.outputs import LabelReading
from feint.core.execution.rewrite import Path
from feint.core.execution.runner import Runner, logit_size
from feint.core.execution.weights import FastWeights, reduction_pays
from feint.core.losses import Goal, is_valid, logit_range, margin


class Routes:
    """Each choice is made when it is first needed. `error` is how far bfloat16 may move a margin.

    `fine` says that the search changes pixels by less than bfloat16 can tell apart.
    """

    def __init__(self, runner: Runner, chunk_size: int, fine: bool) -> None:
        self._runner, self._chunk_size, self._fine = runner, chunk_size, fine
        self._is_comparable = not runner.survey.noisy and not isinstance(runner.survey.reading, LabelReading)
        self._paths: dict[bool, Path] = {}
        self.chosen_detour: Path | None = None
        self.error = 0.0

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

    def give_up_shortcuts(self) -> None:
        self._paths = dict.fromkeys((False, True), self._runner.plain)

    def refresh(self) -> None:
        """The model's weights have been changed in place."""
        for path in set(self._paths.values()):
            if path.weights is not None:
                path.weights.refresh()

    def _reduced_path(self) -> Path | None:
        anatomy, count = self._runner.survey.anatomy, len(self._runner.survey.images)
        if self._runner.classifier.precision == "full" or not self._is_comparable:
            return None
        if not reduction_pays(anatomy, count, self._chunk_size):
            return None
        path = replace(self._runner.plain, weights=FastWeights(anatomy, reduced=True, fine=self._fine))
        try:
            error = self._disagreement(path)
        except Exception:  # any objection to bfloat16, such as the model's own assertion
            return None
        spread = logit_range(self._runner.reference)
        self.error = 1.5 * error
        return path if error <= 0.03 * float(spread.nan_to_num(0).max()) else None

    def _folded_path(self) -> Path:
        if not self._runner.survey.anatomy.layers or not self._is_comparable:
            return self._runner.plain
        path = replace(self._runner.plain, weights=FastWeights(self._runner.survey.anatomy, reduced=False))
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
        reference, logits = self._runner.reference[valid], self._runner.logits(self._runner.survey.images, path)[valid]
        if len(reference) == 0:
            return torch.inf
        leading = reference.topk(min(10, reference.shape[1])).indices
        shift = torch.where(logits == reference, 0, logits - reference).gather(1, leading)
        return float((shift.amax(1) - shift.amin(1)).nan_to_num(torch.inf).max())

    def _choose_detour(self) -> Path:
        """If some call cuts the gradient, the route along which one step gains the most."""
        anatomy, images = self._runner.survey.anatomy, self._runner.survey.images
        if self._runner.survey.connected and not anatomy.blockers:
            return self._runner.plain
        routes = [self._runner.plain, replace(self._runner.plain, straight_through=True)]
        if anatomy.entry is not None and (bridge := Bridge.fit(images, anatomy.entry)) is not None:
            routes += [replace(route, bridge=bridge) for route in routes]
        goal = Goal.of(self._runner.reference, self._runner.reference.argmax(1), None)
        best, most = self._runner.plain, -torch.inf
        for route in routes:
            try:
                _, before, gradient = self._runner.differentiate(images, lambda logits: margin(logits, goal), route)
            except RuntimeError as error:
                if is_out_of_memory(error) or route == self._runner.plain:
                    raise
                continue
            if gradient.any():
                after = margin(
                    self._runner.logits((images + 0.02 * gradient.sign()).clamp(0, 1), self._runner.plain), goal
                )
                gain = float((after - before).nansum())
                if most == -torch.inf or gain > most + 0.2 * abs(most):  # the simpler route wins a close call
                    best, most = route, gain
        return best
