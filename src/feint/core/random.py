"""Random numbers that belong to an image, whatever batch it is in, and the seeding of the global generators.

Each row holds a 64-bit key. A draw advances the keys and hashes them with the position of each
entry, so one set of tensor operations serves every image. Integer overflow wraps, as a hash needs.
"""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

WINDOWS = 2**18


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


@lru_cache(maxsize=16)
def _positions(count: int, device: torch.device) -> Tensor:
    return (derive(torch.arange(count, device=device), 0) >> 32).int()


def uniform(keys: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Values in the open interval (0, 1), of shape (len(keys), *shape)."""
    mixed = _positions(math.prod(shape), keys.device) ^ (keys >> 32).int()[:, None]
    mixed = _mix(mixed.mul_(0x2C1B3C6D), ((16, 0x7FEB352D), (15, 0x846CA68B)), 32)
    return (mixed >> 9).to(dtype).add_(2**22 + 0.5).mul_(2**-23).view(len(keys), *shape)


def to_normal(uniforms: Tensor) -> Tensor:
    return (2 * uniforms - 1).erfinv_().mul_(math.sqrt(2))


@lru_cache(maxsize=4)
def _windows(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    values = to_normal(uniform(torch.zeros(1, dtype=torch.long, device=device), (WINDOWS + length,), dtype))
    return values[0].unfold(0, length, 1)


def noise(uniforms: Tensor, shape: Sequence[int]) -> Tensor:
    """Normal values of `shape` for each uniform draw, which places a window on one fixed sequence.

    That costs a copy, where fresh values would cost a tenth of a small model's pass. Two windows
    that differ at all are as nearly orthogonal as independent draws.
    """
    windows = _windows(math.prod(shape), uniforms.dtype, uniforms.device)
    return windows.index_select(0, (uniforms.flatten() * WINDOWS).long()).view(*uniforms.shape, *shape)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The global generators of torch, NumPy and Python start from `seed`, and are put back afterwards."""
    states, numpy_state, python_state = generator_states(device), np.random.get_state(), random.getstate()
    try:
        places = {kind: device if kind == device.type else kind for kind in states}
        restore_generators(
            {kind: torch.Generator(at).manual_seed(seed).get_state() for kind, at in places.items()}, device
        )
        np.random.seed(seed % 2**32)
        random.seed(seed)
        yield
    finally:
        restore_generators(states, device)
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def generator_states(device: torch.device) -> dict[str, Tensor]:
    """The states of torch's generators, by the type of device."""
    module = getattr(torch, device.type, None)
    own = {device.type: module.get_rng_state(device)} if module and hasattr(module, "get_rng_state") else {}
    return {"cpu": torch.get_rng_state()} | own


def restore_generators(states: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def random_state(device: torch.device) -> object:
    """It changes whenever one of the global generators is drawn from."""
    own = [state.numpy().tobytes() for state in generator_states(device).values()]
    return own, [np.asarray(part).tobytes() for part in np.random.get_state()], random.getstate()
