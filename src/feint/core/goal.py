"""Scores of an attack's progress. Higher is better for the attacker, targeted or not."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

TINY_SPREAD, HUGE_SPREAD = 0.02, 150


@dataclass(frozen=True)
class Goal:
    """Per image, the class to leave (untargeted) or to reach (targeted)."""

    classes: Tensor
    targeted: bool
    temperature: Tensor

    @classmethod
    def of(cls, clean_logits: Tensor, labels: Tensor, targets: Tensor | None) -> "Goal":
        return cls(labels if targets is None else targets, targets is not None, temperature(clean_logits))

    @classmethod
    def plain(cls, labels: Tensor, target: int | None = None) -> "Goal":
        """A goal at a temperature of 1, with the same target for all images."""
        classes = labels if target is None else torch.full_like(labels, target)
        return cls(classes, target is not None, torch.ones_like(labels))

    def __getitem__(self, rows: Tensor | slice) -> "Goal":
        return Goal(self.classes[rows], self.targeted, self.temperature[rows])

    def reached(self, logits: Tensor) -> Tensor:
        return ((logits.argmax(1) == self.classes) == self.targeted) & is_valid(logits)

    def others(self, logits: Tensor) -> Tensor:
        """The logits with the goal's class ruled out."""
        return logits.scatter(1, self.classes[:, None], -torch.inf)

    def top_others(self, logits: Tensor, count: int) -> Tensor:
        """The other classes with the highest logits, best first: (N, at most count)."""
        return self.others(logits).topk(min(count, logits.shape[1] - 1)).indices

    def difference(self, logits: Tensor, other: Tensor) -> Tensor:
        """Between the goal's logit and `other` (N, R), signed so that higher is better for the attacker."""
        own = logits.gather(1, self.classes[:, None])
        return own - other if self.targeted else other - own

    def margins(self, logits: Tensor, classes: Tensor) -> Tensor:
        """The margin with each of `classes`, (N,) or (N, R), as the other class."""
        if classes.dim() == 1:
            return self.margins(logits, classes[:, None]).squeeze(1)
        return self.difference(logits, logits.gather(1, classes))


Loss = Callable[[Tensor, Goal], Tensor]
LossName = Literal["ce", "margin", "dlr"]


def temperature(logits: Tensor) -> Tensor:
    """The divisor of each row: 1 for ordinary logits, and one that brings huge or tiny ones to a range of 10."""
    spread = (logits.amax(1) - logits.amin(1)).nan_to_num(1, 1).clamp_min(1e-30)
    return torch.where((spread > HUGE_SPREAD) | (spread < TINY_SPREAD), spread / 10, 1)


def is_valid(logits: Tensor) -> Tensor:
    """False for rows with NaN or +inf. A class that is masked with -inf is fine."""
    return logits.amax(1).isfinite()


def logit_range(logits: Tensor) -> Tensor:
    """Per row, the highest logit less the lowest; a class that is masked with -inf counts as 0."""
    return logits.amax(1) - logits.nan_to_num(neginf=0).amin(1)


def logit_size(logits: Tensor) -> Tensor:
    return logits.nan_to_num(0, 0, 0).abs().amax(1)


def margin(logits: Tensor, goal: Goal) -> Tensor:
    """Positive once the attack has succeeded. Its direction does not depend on the logits' scale."""
    return goal.difference(logits, goal.others(logits).max(1, keepdim=True).values).squeeze(1)


def cross_entropy(logits: Tensor, goal: Goal) -> Tensor:
    """Cross-entropy as log-odds: the same gradient direction, but it does not vanish when p rounds to 1."""
    logits = logits / goal.temperature[:, None]
    return goal.difference(logits, goal.others(logits).logsumexp(1, keepdim=True)).squeeze(1)


def soft_margin(logits: Tensor, goal: Goal) -> Tensor:
    """Cross-entropy with the logits scaled to a range of 5: it weighs all the near classes, at any scale."""
    return cross_entropy(logits, replace(goal, temperature=logit_range(logits.detach()).clamp_min(1e-30) / 5))


def logit_ratio(logits: Tensor, goal: Goal) -> Tensor:
    """The DLR loss of Croce and Hein (2020). It needs four classes; with fewer it is the margin."""
    if logits.shape[1] < 4:
        return margin(logits, goal)
    top = logits.topk(4).values
    return margin(logits, goal) / (top[:, 0] - (top[:, 2:].mean(1) if goal.targeted else top[:, 2])).clamp_min(1e-30)


LOSSES: dict[LossName, Loss] = {"ce": cross_entropy, "margin": margin, "dlr": logit_ratio}
