"""How many images go through the model at once, measured on the work itself."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


class Chunker:
    """Starts from a guess, tries twice and half that size while it helps, and halves on out-of-memory."""

    def __init__(self, size: int, largest: int, device: torch.device, *, fixed: bool = False) -> None:
        self.size, self.largest, self.device = size, largest, device
        self._settled = fixed
        self._timings: dict[int, list[float]] = {}

    @classmethod
    def for_model(cls, activations: int, device: torch.device, fixed: int | None, opaque: bool) -> "Chunker":
        """`activations` is the number of values that the model computes per image."""
        if fixed is not None:
            return cls(fixed, fixed, device, fixed=True)
        usual, most, cap = (2**24, 2**27, 1024) if device.type == "cpu" else (2**30, 2**32, 8192)
        largest = max(1, most // activations)
        guess = min(max(usual // activations, 8), cap, largest)
        if device.type == "cpu" and not opaque:  # far past the cache, a larger chunk gains nothing but memory
            largest = min(largest, 2 * guess, cap)
        return cls(1 << (guess.bit_length() - 1), largest, device)

    def attempts(self, count: int, recover: Callable[[Exception], bool]) -> Iterator[AbstractContextManager[slice]]:
        """Enter each to get its rows. They come again if memory ran out, or if `recover` has dealt with the error."""
        start = 0

        @contextmanager
        def attempt(size: int) -> Iterator[slice]:
            nonlocal start
            began = self._now() if (timed := not self._settled and size == self.size) else 0
            try:
                yield slice(start, start + size)
            except (RuntimeError, MemoryError) as error:
                if size > 1 and is_out_of_memory(error):
                    self.size = self.largest = size // 2
                    self._settled = True
                elif not recover(error):
                    raise
            else:
                if timed:
                    self._note((self._now() - began) / size)
                start += size

        while start < count:
            yield attempt(min(self.size, count - start))

    def _now(self) -> float:
        if self.device.type != "cpu" and torch.accelerator.is_available():
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()

    def _note(self, seconds_per_image: float) -> None:
        self._timings.setdefault(self.size, []).append(seconds_per_image)
        if len(self._timings[self.size]) < 3:
            return
        # Smaller chunks are slower for the last few images too, so they must win clearly.
        best = min(self._timings, key=lambda size: min(self._timings[size]) * size**-0.05)
        untried = [size for size in (best * 2, best // 2) if 1 <= size <= self.largest and size not in self._timings]
        self.size, self._settled = (untried[0], False) if untried else (best, True)


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA has its own exception; the CPU and MPS allocators raise a RuntimeError.
    named = "can't allocate memory" in str(error) or "out of memory" in str(error)
    return named or isinstance(error, torch.OutOfMemoryError | MemoryError)
