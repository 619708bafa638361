"""Turning whatever scores a model gives into logits for at least two classes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.errors import ModelError


def as_table(scores: Tensor, count: int) -> Tensor:
    """The scores as (count, K), in float32 or better."""
    if scores.dim() == 0 or (count == 1 and scores.dim() == 1):  # the model squeezed a batch of one
        scores = scores.reshape(1, -1)
    if len(scores) != count or scores.numel() == 0 or any(length != 1 for length in scores.shape[2:]):
        raise ModelError(f"The model must return one row of scores per image; {count} gave {tuple(scores.shape)}.")
    if not scores.is_floating_point():
        raise ModelError(f"The model must return class scores as floats, not {scores.dtype}.")
    return scores.reshape(count, -1).to(torch.promote_types(scores.dtype, torch.float32))


@dataclass(frozen=True)
class Reading:
    """How to read a table of scores."""

    probabilities: bool = False

    @classmethod
    def of(cls, table: Tensor, squash: str | None, extremes: Callable[[], Tensor]) -> "Reading":
        """`squash` names the model's last call, if it is a softmax or sigmoid.

        One output in [0, 1] may be a small logit or a probability. A logit leaves that range on
        `extremes()`, the scores of inputs far outside the pixel box, and a probability never does.
        """
        table = table[~table.isnan().any(1)]
        if squash is not None:
            return cls(squash != "log_softmax")
        if len(table) == 0 or table.min() < 0 or table.max() > 1:
            return cls()
        if table.shape[1] > 1:
            return cls(bool(((table.sum(1) - 1).abs() < 1e-2).all()))
        far = extremes().nan_to_num(0.5)
        return cls(bool(far.min() >= 0 and far.max() <= 1))

    def logits(self, table: Tensor, unsquashed: bool = False) -> Tensor:
        single = table.shape[1] == 1
        if self.probabilities and not unsquashed:
            table = torch.cat([1 - table, table], 1) if single else table
            return table.clamp_min(torch.finfo(table.dtype).tiny).log()
        return torch.cat([torch.zeros_like(table), table], 1) if single else table
