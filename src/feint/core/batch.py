"""Images with their labels, checked and ready to attack."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.random import image_keys
from feint.errors import InputError, first_line

ROUNDING = 1e-5
CPU_BLOCK_VALUES, GPU_BLOCK_VALUES = 2**22, 2**25


@dataclass(frozen=True)
class Batch:
    """`indices` are places in the data set. Without `labels` the model's own predictions stand in.

    `errors` says, per image, why it is only a placeholder; it is empty for a real image. `starts`
    are points that the model should already get wrong, for the attacks that begin from one.
    """

    images: Tensor
    indices: Tensor
    labels: Tensor | None = None
    targets: Tensor | None = None
    errors: list[str] | None = None
    starts: Tensor | None = None
    numbers: Tensor | None = None  # in place of `indices`, for the random streams

    @classmethod
    def of(cls, images: Any, labels: Any = None, indices: Any = None, starts: Any = None) -> "Batch":
        pixels = as_pixels(images)
        count = len(pixels)
        if starts is not None and (starts := as_pixels(starts)).shape != pixels.shape:
            raise InputError(f"starts must have the shape of images, {tuple(pixels.shape)}, not {tuple(starts.shape)}.")
        return cls(
            pixels,
            torch.arange(count),
            None if labels is None else whole_numbers(labels, count, "labels"),
            starts=starts,
            numbers=None if indices is None else whole_numbers(indices, count, "indices"),
        )

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice) -> "Batch":
        return Batch(**{name: None if value is None else value[rows] for name, value in vars(self).items()})  # type: ignore[arg-type]

    def keys(self, seed: int, device: torch.device) -> Tensor:
        """Of each image's random stream."""
        return image_keys(seed, self.identities.to(device))

    @property
    def identities(self) -> Tensor:
        return self.indices if self.numbers is None else self.numbers

    def noise_seed(self, seed: int) -> int:
        """For any noise inside the model, so that each block of a run has its own."""
        return seed * 1_000_003 + int(self.identities[0])

    def readable(self) -> "Batch":
        """Without the placeholders."""
        if not any(self.errors or ()):
            return self
        return self.take(torch.tensor([not error for error in self.errors or ()]))

    def take(self, rows: Tensor) -> "Batch":
        tensors = {name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return Batch(**tensors)  # type: ignore[arg-type]

    def blocks(self, size: int) -> Iterator["Batch"]:
        return (self[start : start + size] for start in range(0, len(self), size))


def block_size(values_per_image: int, device: torch.device) -> int:
    """How many images are searched together. It bounds memory, and has no effect on the outcome."""
    values = CPU_BLOCK_VALUES if device.type == "cpu" else GPU_BLOCK_VALUES
    return max(1, min(values // values_per_image, 4096))


def from_levels(levels: Tensor) -> Tensor:
    """From 0 to 255. CUDA would multiply by the reciprocal of a plain number, which differs in the last bit."""
    return levels / levels.new_full((1,), 255)


def to_levels(pixels: Tensor) -> Tensor:
    """Rounded to 8 bits, as uint8."""
    return (pixels * 255).round().clamp(0, 255).byte()


def as_pixels(images: Any) -> Tensor:
    """NCHW floats in [0, 1], in float32 or better."""
    pixels = _as_tensor(images, "images")
    if pixels.dim() != 4 or pixels.numel() == 0:
        raise InputError(f"images must have the shape (N, C, H, W) and not be empty, not {tuple(pixels.shape)}.")
    if pixels.dtype == torch.uint8:
        return from_levels(pixels.float())
    pixels = pixels if pixels.dtype == torch.float64 else pixels.float()
    low, high = (float(value) for value in pixels.aminmax())
    if not np.isfinite([low, high]).all():
        raise InputError("images contain NaN or infinite values.")
    if low < -ROUNDING or high > 1 + ROUNDING:
        advice = "divide them by 255" if low >= 0 and high > 16 else "pass the pixels from before standardisation"
        raise InputError(
            f"images must lie in [0, 1], but these range from {low:.3g} to {high:.3g}: {advice}, and give the "
            "statistics as feint.Classifier(model, mean=..., std=...) or as --mean and --std."
        )
    return pixels


def _as_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    try:
        return torch.from_numpy(np.array(values, order="C"))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a tensor or an array of numbers: {first_line(error)}.") from error


def whole_numbers(values: Any, count: int, name: str) -> Tensor:
    numbers = _as_tensor(values, name).cpu()
    if numbers.numel() != count:
        raise InputError(f"{name} must hold one number for each of {count} images, not {tuple(numbers.shape)}.")
    whole = numbers.reshape(count).long()
    if (whole != numbers.reshape(count)).any() or (whole < 0).any():
        raise InputError(f"{name} must be whole numbers, counted from 0.")
    return whole


def split(count: int, share: float, seed: int, most: int | None = None) -> tuple[list[int], list[int]]:
    """The places to learn from and those to judge on, each in rising order."""
    if not 0 < share < 1:
        raise InputError(f"The share to hold out must be above 0 and below 1, not {share}.")
    if count < 2:
        raise InputError("At least two images are needed: one to learn from, and one to judge on.")
    held = min(max(1, round(share * count)), count - 1, most or count)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    return order[held:].sort().values.tolist(), order[:held].sort().values.tolist()
