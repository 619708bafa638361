"""The one loop that fits generators and universal perturbations."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.core.batch import Batch, as_pixels, to_levels
from feint.core.checkpoint import Checkpoint, learning_state, restore_learning
from feint.core.modules import moved
from feint.core.random import generator_states, restore_generators
from feint.engine.evaluator import Evaluator, Objective
from feint.errors import InputError

Step = Callable[[Tensor, Tensor, float], None]
"""Learns from images and their classes, given the share of the fitting that is done."""
Advance = Callable[[float], None]
"""Moves a progress bar on by this share of the work."""


@dataclass(frozen=True)
class TrainingSet:
    """Images to fit on, kept as bytes where that loses nothing."""

    images: Tensor
    classes: Tensor

    @classmethod
    def of(cls, batches: Iterable[Batch]) -> "TrainingSet":
        """The readable images, with their labels."""
        images, classes = [], []
        for batch in filter(len, map(Batch.readable, batches)):
            if batch.labels is None:
                raise InputError("Training needs labels.")
            pixels = batch.images.cpu()
            levels = to_levels(pixels)
            # The last bit may differ: on CUDA, k / 255 is k * (1 / 255).
            is_whole = torch.allclose(levels.to(pixels) / 255, pixels, rtol=2 * torch.finfo(pixels.dtype).eps, atol=0)
            images.append(levels if is_whole else pixels)
            classes.append(batch.labels.cpu())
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

    def take(self, rows: Tensor) -> "TrainingSet":
        return TrainingSet(self.images[rows], self.classes[rows])

    def pixels(self, rows: Tensor | slice, device: torch.device) -> Tensor:
        images = self.images[rows]
        return moved(images / 255 if images.dtype == torch.uint8 else images, device)

    def batch(self, rows: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        return self.pixels(rows, device), self.classes[rows].to(device)


@dataclass(frozen=True)
class FitState:
    """All that `step` changes is in the other three fields."""

    network: nn.Module
    step: Step
    optimiser: torch.optim.Optimizer | None = None
    memory: dict[str, Tensor] = field(default_factory=dict)


def fit(
    state: FitState,
    train_set: TrainingSet,
    steps: int,
    batch_size: int,
    device: torch.device,
    advance: Advance | None,
    checkpoint: Checkpoint | None = None,
) -> None:
    """Shuffled batches, each shifted and perhaps mirrored, so that a few hundred images go a long way.

    Randomness comes from torch's own generators, which the caller seeds. Their state is kept on `checkpoint` too.
    """
    parts = state.network, state.optimiser, state.memory
    order, first = torch.empty(0, dtype=torch.long), 0
    if checkpoint is not None and (stored := checkpoint.read()) is not None:
        groups, notes = stored
        restore_learning(groups, *parts)
        state.memory.update({name: value.to(device) for name, value in state.memory.items()})
        restore_generators(groups["random"], device)
        order, first = groups["loop"]["order"], notes["steps"]
    advance = advance or (lambda share: None)
    advance(first / steps)
    for number in range(first, steps):
        if len(order) < batch_size:
            epochs = math.ceil(batch_size / len(train_set))
            order = torch.cat([order, *(torch.randperm(len(train_set)) for _ in range(epochs))])
        rows, order = order[:batch_size], order[batch_size:]
        images, classes = train_set.batch(rows, device)
        state.step(augmented(images), classes, number / steps)
        advance(1 / steps)
        if checkpoint is not None and (number + 1 == steps or checkpoint.is_due):
            loop = {"random": generator_states(device), "loop": {"order": order}}
            checkpoint.write(learning_state(*parts) | loop, {"steps": number + 1})


def augmented(images: Tensor) -> Tensor:
    """Mirrored half the time, and moved by up to an eighth of each side, with the edge mirrored into the gap."""
    images, (height, width) = images.flip(3) if torch.rand(()) < 0.5 else images, images.shape[2:]
    down, across = height // 8, width // 8
    top, left = (int(torch.randint(2 * most + 1, ())) for most in (down, across))
    padded = functional.pad(images, (across, across, down, down), mode="reflect")
    return padded[:, :, top : top + height, left : left + width]


def warmup_cosine(done: float) -> float:
    """The share of the peak learning rate: a linear warm-up over the first twentieth, and a cosine decay."""
    return min(1, 0.05 + 20 * done) * (1 + math.cos(math.pi * done)) / 2


def descend(optimiser: torch.optim.Optimizer, learning_rate: float, output: Tensor, ascent: Tensor) -> None:
    """One step that moves `output` along `ascent`."""
    for group in optimiser.param_groups:
        group["lr"] = learning_rate
    optimiser.zero_grad()
    output.backward(-ascent)
    optimiser.step()


def diverse_gradients(model: Evaluator, pairs: Tensor, objective: Objective, weight: float, width: float) -> Tensor:
    """Gradients for two versions of each image, (2, N, C, H, W). The second gains from logits unlike the first's."""
    first, _, gradient = model.gradients(pairs[0], objective, width)

    def unlike_the_first(logits: Tensor, rows: slice) -> Tensor:
        return objective(logits, rows) + weight * (logits - first[rows]).std(1)

    return torch.stack([gradient, model.gradients(pairs[1], unlike_the_first, width)[2]])
