"""Perturbations made of an image's lowest frequencies."""

import math
from functools import lru_cache

import torch
from torch import Tensor


@lru_cache(maxsize=32)
def _cosines(count: int, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The first `count` rows of the orthonormal DCT-II."""
    angles = torch.arange(count, dtype=torch.float64)[:, None] * (torch.arange(length) + 0.5) * math.pi / length
    return torch.nn.functional.normalize(angles.cos(), dim=1).to(device, dtype)


def lowest(images: Tensor, share: float, fewest: int) -> tuple[int, int, int]:
    """The shape of the coefficients: `share` of the frequencies along each side, or at least `fewest`."""
    channels, height, width = images.shape[-3:]
    rows, columns = (min(side, max(fewest, round(share * side))) for side in (height, width))
    return channels, rows, columns


def to_pixels(coefficients: Tensor, images: Tensor) -> Tensor:
    """The inverse DCT at the size of `images`. It keeps lengths. A full set of coefficients is taken as pixels."""
    if coefficients.shape[-2:] == images.shape[-2:]:
        return coefficients
    down, across = (_cosines(coefficients.shape[d], images.shape[d], images.dtype, images.device) for d in (-2, -1))
    return down.T @ (coefficients @ across)
