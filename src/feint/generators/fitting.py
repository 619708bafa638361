"""The one loop that fits generators and universal perturbations."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from feint.core.aids import Surrogate
from feint.core.batch import Batch, as_pixels
from feint.core.execution.evaluator import Objective
from feint.errors import InputError

Step = Callable[[Tensor, Tensor, float], None]
"""Learns from images and their classes, given the share of the fitting that is done."""
Advance = Callable[[float], None]


@dataclass(frozen=True)
class Pool:
    """Images to fit on, kept as bytes where that loses nothing."""

    images: Tensor
    classes: Tensor

    @classmethod
    def of(cls, batches: Iterable[Batch], predict: Callable[[Tensor], Tensor]) -> "Pool":
        """The readable images. Where they have no labels, `predict` gives their classes."""
        images, classes = [], []
        for batch in filter(len, map(Batch.readable, batches)):
            levels = (batch.images * 255).round_()
            images.append((levels.byte() if torch.equal(levels / 255, batch.images) else batch.images).cpu())
            classes.append((predict(batch.images) if batch.labels is None else batch.labels).cpu())
        if not images:
            raise InputError("There is no image to fit on.")
        if len({part.dtype for part in images}) > 1:
            images = [as_pixels(part) for part in images]
        return cls(torch.cat(images), torch.cat(classes))

    def __len__(self) -> int:
        return len(self.images)

    @property
    def shape(self) -> tuple[int, int, int]:
        channels, height, width = self.images.shape[1:]
        return channels, height, width

    def take(self, rows: Tensor) -> "Pool":
        return Pool(self.images[rows], self.classes[rows])

    def pixels(self, rows: Tensor | slice, device: torch.device) -> Tensor:
        images = self.images[rows].to(device)
        return images / 255 if images.dtype == torch.uint8 else images


def fit(step: Step, pool: Pool, steps: int, batch_size: int, device: torch.device, advance: Advance | None) -> None:
    """Shuffled batches, each shifted and perhaps mirrored, so that a few hundred images go a long way.

    Randomness comes from torch's own generator, which the caller seeds.
    """
    order = torch.empty(0, dtype=torch.long)
    for number in range(steps):
        if len(order) < batch_size:
            order = torch.cat([order, *(torch.randperm(len(pool)) for _ in range(math.ceil(batch_size / len(pool))))])
        rows, order = order[:batch_size], order[batch_size:]
        step(jostled(pool.pixels(rows, device)), pool.classes[rows].to(device), number / steps)
        if advance is not None:
            advance(1 / steps)


def jostled(images: Tensor) -> Tensor:
    """Mirrored half the time, and moved by up to an eighth of each side, with the edge mirrored into the gap."""
    images, (height, width) = images.flip(3) if torch.rand(()) < 0.5 else images, images.shape[2:]
    down, across = height // 8, width // 8
    top, left = (int(torch.randint(2 * most + 1, ())) for most in (down, across))
    padded = functional.pad(images, (across, across, down, down), mode="reflect")
    return padded[:, :, top : top + height, left : left + width]


def warm_cosine(done: float) -> float:
    """A share of the highest rate: up over the first twentieth, then down along a cosine."""
    return min(1, 0.05 + 20 * done) * (1 + math.cos(math.pi * done)) / 2


def descend(optimiser: torch.optim.Optimizer, rate: float, output: Tensor, ascent: Tensor) -> None:
    """One step that moves `output` along `ascent`."""
    for group in optimiser.param_groups:
        group["lr"] = rate
    optimiser.zero_grad()
    output.backward(-ascent)
    optimiser.step()


def diverse_gradients(model: Surrogate, pairs: Tensor, objective: Objective, weight: float, width: float) -> Tensor:
    """For two versions of each image, (2, N, C, H, W). The second also gains from logits unlike the first's."""
    first, _, gradient = model.gradients(pairs[0], objective, width)

    def unlike_the_first(logits: Tensor, rows: slice) -> Tensor:
        return objective(logits, rows) + weight * (logits - first[rows]).std(1)

    return torch.stack([gradient, model.gradients(pairs[1], unlike_the_first, width)[2]])
