"""Random numbers that belong to an image, whatever batch it is in.

Each row holds a 64-bit key. A draw advances the keys and hashes them with the position of each
entry, so one set of tensor operations serves every image. Integer overflow wraps, as a hash needs.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def _signed(value: int, bits: int) -> int:
    half = 1 << (bits - 1)
    return (value + half) % (2 * half) - half


def _mix(values: Tensor, rounds: Sequence[tuple[int, int]], bits: int) -> Tensor:
    for shift, multiplier in rounds:
        values = values ^ (values >> shift).bitwise_and_((1 << (bits - shift)) - 1)
        values *= _signed(multiplier, bits)
    return values


def derive(keys: Tensor, salt: Tensor | int) -> Tensor:
    """New keys, unrelated to the old and to those from any other salt (SplitMix64's mixer)."""
    rounds = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 0x9E3779B97F4A7C15))
    return _mix(keys + salt + _signed(0x9E3779B97F4A7C15, 64), rounds, 64)


def image_keys(seed: int, indices: Tensor) -> Tensor:
    return derive(derive(torch.full_like(indices, _signed(seed, 64)), 0), indices)


def uniform(keys: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Values in the open interval (0, 1), of shape (len(keys), *shape)."""
    positions = derive(torch.arange(math.prod(shape), device=keys.device), 0) >> 32
    mixed = positions.int() ^ (keys >> 32).int()[:, None]
    mixed = _mix(mixed.mul_(0x2C1B3C6D), ((16, 0x7FEB352D), (15, 0x846CA68B)), 32)
    return (mixed >> 9).to(dtype).add_(2**22 + 0.5).mul_(2**-23).view(len(keys), *shape)


def to_normal(uniforms: Tensor) -> Tensor:
    return (2 * uniforms - 1).erfinv_().mul_(math.sqrt(2))
