"""Turning whatever scores a model gives into logits for at least two classes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.errors import ModelError


def as_table(scores: Tensor, count: int) -> Tensor:
    """The scores, or the labels, as (count, K), in float32 or better."""
    if scores.dim() == 0 or (count == 1 and scores.dim() == 1):  # the model squeezed a batch of one
        scores = scores.reshape(1, -1)
    if len(scores) != count or scores.numel() == 0 or any(length != 1 for length in scores.shape[2:]):
        raise ModelError(f"The model must return one row of scores per image; {count} gave {tuple(scores.shape)}.")
    return scores.reshape(count, -1).to(torch.promote_types(scores.dtype, torch.float32))


@dataclass(frozen=True)
class Reading:
    """How to read a table of scores."""

    probabilities: bool = False
    independent: bool = False  # each column is a sigmoid's

    @classmethod
    def of(cls, table: Tensor, squash: str | None, extremes: Callable[[], Tensor]) -> "Reading":
        """`squash` names a softmax or sigmoid that the model applies to as many values as it returns.

        One output in [0, 1] may be a small logit or a probability. A logit leaves that range on
        `extremes()`, the scores of inputs far outside the pixel box, and a probability never does.
        """
        table = table[~table.isnan().any(1)]
        if len(table) == 0 or table.min() < 0:
            return cls()
        if table.shape[1] > 1:
            is_share = bool(table.max() <= 1)
            if squash == "sigmoid":
                return cls(is_share, is_share)
            return cls(squash == "softmax" or (is_share and bool(((table.sum(1) - 1).abs() < 1e-2).all())))
        if table.max() > 1:
            return cls()
        far = extremes().nan_to_num(0.5)
        return cls(bool(far.min() >= 0 and far.max() <= 1))

    def logits(self, table: Tensor, unsquashed: Tensor | None = None) -> Tensor:
        """They may be `unsquashed`, from before the last softmax or sigmoid. The top class is the table's."""
        if table.shape[1] == 1:
            table = torch.cat([1 - table if self.probabilities else torch.zeros_like(table), table], 1)
            if unsquashed is not None:
                unsquashed = torch.cat([torch.zeros_like(unsquashed), unsquashed], 1)
        if unsquashed is not None:
            return _with_top_of(unsquashed, table)
        if not self.probabilities:
            return table
        limits = torch.finfo(table.dtype)
        logits = table.clamp_min(limits.tiny).log()
        return _with_top_of(logits - (1 - table).clamp_min(limits.eps / 4).log() if self.independent else logits, table)


def _with_top_of(logits: Tensor, table: Tensor) -> Tensor:
    """Saturation, rounding or a step after the softmax may put another class first. That class is lifted."""
    with torch.no_grad():
        highest, top_class = table.max(1, keepdim=True)
        top, ours = logits.max(1, keepdim=True)
        lift = top - logits.gather(1, top_class) + 4 * torch.finfo(top.dtype).eps * top.abs().clamp_min(1)
        lift = (1.001 * lift).nan_to_num(0, 0, 0) * (ours != top_class)
    return logits.scatter_add(1, top_class, lift + 0 * highest)  # NaN and infinity stay invalid


@dataclass
class LabelReading:
    """Labels as logits: 1 for the class that was named, and 0 for the others.

    Where the number of classes is unknown, the last column stands for all the classes that no goal
    mentions, and its value says which of them was named.
    """

    width: int
    open_ended: bool
    probabilities = False

    def cover(self, label: int) -> None:
        """Give this class a column of its own."""
        if self.open_ended:
            self.width = max(self.width, label + 2)

    def logits(self, table: Tensor, unsquashed: Tensor | None = None) -> Tensor:
        labels = table.round().masked_fill(table < 0, torch.nan)
        columns = labels.nan_to_num(0).clamp(max=self.width - 1)
        return table.new_zeros(len(table), self.width).scatter_(1, columns.long(), 1 + labels - columns)

    def labels(self, logits: Tensor) -> Tensor:
        """The inverse of `logits`."""
        values, columns = logits.max(1, keepdim=True)
        return columns + values - 1


def top_only(logits: Tensor, doubt: float) -> Tensor:
    """All that a label says about these logits. Classes within `doubt` of the top tie with it."""
    values, columns = logits.max(1, keepdim=True)
    shown = (logits > values - doubt).to(logits.dtype) if doubt else torch.zeros_like(logits)
    return shown.scatter_(1, columns, values * 0 + 1)
