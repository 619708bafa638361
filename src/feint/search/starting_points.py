"""The data set as a source of starting points for the attacks on labels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from feint.core.goal import Goal
from feint.core.rows import occurrence, where_true


@dataclass(frozen=True, eq=False)
class StartingPoints:
    """`read_labels` gives -1 where a label is unknown, and is called only if need be. `load` takes rising indices."""

    read_labels: Callable[[], Tensor]
    load: Callable[[list[int]], Tensor]

    @cached_property
    def _labels(self) -> tuple[Tensor, Tensor]:
        return (labels := self.read_labels()), occurrence(labels)

    def pick(self, goal: Goal, attempt: int) -> tuple[Tensor, Tensor]:
        """The rows for which there is an image that should meet the goal, and those images."""
        labels, nth = self._labels
        candidates = where_true(nth == attempt) if goal.targeted else nth.argsort(stable=True)[attempt::4][:8]
        fits = ((labels[candidates] == goal.classes.cpu()[:, None]) == goal.targeted) | (labels[candidates] < 0)
        found = fits.any(1)
        if not found.any():
            return found, torch.empty(0)
        distinct, rows = candidates[fits[found].byte().argmax(1)].unique(return_inverse=True)
        return found, self.load(distinct.tolist())[rows]
