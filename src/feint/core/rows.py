"""Tensors whose first dimension counts images."""

import torch
from torch import Tensor


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value per row, shaped to broadcast against `like`."""
    return values.reshape(len(values), *[1] * (like.dim() - 1))


def choose(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """The rows of `chosen` where `mask` holds, and of `other` elsewhere."""
    return torch.where(per_row(mask, chosen), chosen, other)


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).flatten(1).sum(1)


def pick(table: Tensor, columns: Tensor) -> Tensor:
    """`table[i, columns[i]]` for each row i."""
    return table[torch.arange(len(table), device=table.device), columns]


def where_true(mask: Tensor) -> Tensor:
    return mask.nonzero().squeeze(1)


def spread_over(mask: Tensor, values: Tensor, filler: Tensor) -> Tensor:
    """`filler`, with `values` in the rows where `mask` holds."""
    return filler.index_put((mask,), values.to(filler.dtype))


def ranks(table: Tensor) -> Tensor:
    """Each entry's rank in its row, from 0 for the lowest."""
    return table.argsort(dim=1, stable=True).argsort(1)


def occurrence(groups: Tensor) -> Tensor:
    """For each entry, how many earlier entries hold the same value."""
    ordered, order = groups.sort(stable=True)
    position = torch.arange(len(groups), device=groups.device) - torch.searchsorted(ordered, ordered).to(groups.device)
    return torch.empty_like(position).scatter_(0, order, position)


def top_of_group(groups: Tensor, merit: Tensor) -> Tensor:
    """The index of the entry with the highest merit in each group; the first, if several tie."""
    order = merit.argsort(descending=True, stable=True)
    return order[occurrence(groups[order]) == 0]
