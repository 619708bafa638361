"""Holding images out."""

import torch

from feint.core.batch import Batch
from feint.errors import InputError


def split(count: int, share: float, seed: int, most: int | None = None) -> tuple[list[int], list[int]]:
    """The places to learn from and those to judge on, each in rising order."""
    if not 0 < share < 1:
        raise InputError(f"The share to hold out must be above 0 and below 1, not {share}.")
    if count < 2:
        raise InputError("At least two images are needed: one to learn from, and one to judge on.")
    held = min(max(1, round(share * count)), count - 1, most or count)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    return order[held:].sort().values.tolist(), order[:held].sort().values.tolist()


def held_out(batch: Batch, test: object, share: float, seed: int, most: int | None = None) -> tuple[Batch, Batch]:
    """`test` is images, or a pair of images and labels. Without it, a share of the batch is held out."""
    if test is None:
        first, second = split(len(batch), share, seed, most)
        return batch.take(torch.tensor(first)), batch.take(torch.tensor(second))
    second_batch = Batch.of(*test) if isinstance(test, tuple) else Batch.of(test)
    if second_batch.images.shape[1:] != batch.images.shape[1:]:
        raise InputError(f"The test images must have the shape of the others, {tuple(batch.images.shape[1:])}.")
    return batch, second_batch
