"""Which stored values are black and white. That never depends on the single image."""

import threading
import warnings
from contextlib import suppress

import numpy as np

from feint.core.batch import ROUNDING
from feint.data.images import UnreadableImage, by_convention
from feint.data.sources import Source
from feint.errors import InputError

FEWEST_SEEN, MOST_SEEN = 16, 1000
# Data that goes no higher may be on a smaller scale: divided by 255 twice, binary, or from a sensor of up to 14 bits.
DARK = {1: 1 / 254, 255: 1, 65535: 2**14 - 1}
REMEDY = "state the values of black and white with --pixel-range LOW,HIGH"


class PixelRange:
    """The `Scale` of a source: its stated range, or else its type's, if images from all over the source support it."""

    def __init__(self, source: Source) -> None:
        self._source, self._lock, self._checked = source, threading.Lock(), set[int | None]()

    def __call__(self, values: np.ndarray, white: int | None) -> np.ndarray:
        if (stated := self._source.pixel_range) is None:
            with self._lock:
                if white not in self._checked:
                    self._check(values, white)
                    self._checked.add(white)
            _require_inside(*_extremes(values), white)
            return by_convention(values, white)
        scaled = (values.astype(np.float64) - stated[0]) / (stated[1] - stated[0])
        if scaled.min() < -ROUNDING or scaled.max() > 1 + ROUNDING:
            (low, high), option = _extremes(values), f"--pixel-range {stated[0]:g},{stated[1]:g}"
            raise InputError(f"An image has values from {low:g} to {high:g}, outside {option}.")
        return scaled

    def _check(self, values: np.ndarray, white: int | None) -> None:
        (low, high), alike = _extremes(values), 0

        def note(others: np.ndarray, their_white: int | None) -> np.ndarray:
            nonlocal low, high, alike
            if their_white == white:
                least, most = _extremes(others)
                low, high, alike = min(low, least), max(high, most), alike + 1
            return np.zeros(others.shape)

        count = len(self._source.names)
        spread = range(0, count, -(-count // MOST_SEEN))
        for seen, loader in enumerate(self._source.loaders(spread), 1):
            with suppress(UnreadableImage):
                loader(None, None, note)
            if seen >= FEWEST_SEEN and white and DARK[white] < high <= white and low >= 0:
                return
        _require_inside(low, high, white)
        if white and 0 < high <= DARK[white]:
            doubt = f"Pixel values range only from {low:g} to {high:g}, which is dark if white is {white}; {REMEDY}."
            if alike > max(1, len(spread) / 2):
                raise InputError(doubt)
            warnings.warn(doubt, stacklevel=1)  # one image, or a few among others, may well be dark


def _extremes(values: np.ndarray) -> tuple[float, float]:
    return float(values.min()), float(values.max())


def _require_inside(low: float, high: float, white: int | None) -> None:
    if white is None or low < -ROUNDING or high > white + ROUNDING:
        raise InputError(
            f"Pixel values range from {low:g} to {high:g}, which has no one reading in their type; {REMEDY}. "
            "If they are standardised, give the pixels from before that, with --mean and --std."
        )
