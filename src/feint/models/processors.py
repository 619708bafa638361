"""A library's image processor as a normalisation and a Geometry, measured from what it does to test images."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np
from PIL import Image

from feint.core.geometry import Geometry
from feint.data.images import fit
from feint.errors import InputError

Processor = Callable[[np.ndarray], np.ndarray]
"""From uint8 (H, W, C) to the model's input (C, H, W)."""

FILTERS = ("bilinear", "bicubic", "nearest", "lanczos", "box", "hamming")
SHAPES = ((301, 411), (347, 263), (97, 131), (523, 127))
FACTORY = "write a factory that returns a feint.Classifier with the preprocessing that you want"


def measure_normalisation(process: Processor, channels: int, name: str) -> tuple[list[float], list[float], list[int]]:
    """The mean and std of each colour, and the colour that each of the model's channels gets."""

    def response(colour: np.ndarray) -> np.ndarray:
        output = process(np.full((64, 64, channels), colour, np.uint8)).astype(np.float64)
        return output[:, output.shape[1] // 2, output.shape[2] // 2]

    black = response(np.zeros(channels))
    gains = np.stack([response(255 * colour) - black for colour in np.eye(channels)])
    order, gain, mixed = gains.argmax(0), gains.max(0), np.linspace(51, 153, channels).round()
    is_affine = np.allclose(255 * (response(mixed) - black), gain * mixed[order], rtol=1e-3)
    if sorted(order) != list(range(channels)) or not is_affine:
        raise InputError(f"The image processor of {name} changes colours by more than a mean and a std; {FACTORY}.")
    statistics = np.stack([-black / gain, 1 / gain])[:, order.argsort()]
    mean, std = ([float(f"{value + 0:.6g}") for value in values] for values in statistics)
    return mean, std, order.tolist()


def measure_geometry(
    process: Processor, mean: list[float], std: list[float], order: list[int], name: str
) -> Geometry | None:
    """The one with which feint reads images as `process` does; None if that leaves their size alone."""
    channels = len(order)

    def levels(image: np.ndarray) -> np.ndarray:
        return 255 * (process(image)[np.argsort(order)].transpose(1, 2, 0) * std + mean)

    @cache
    def trial(shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        noise = np.random.default_rng(0).integers(64, 192, (*shape, channels), np.uint8)
        return noise, levels(noise)

    def agrees(geometry: Geometry | None, shape: tuple[int, int]) -> bool:
        image, theirs = trial(shape)
        ours = fit(Image.fromarray(image.squeeze()), geometry, channels).permute(1, 2, 0).numpy()
        # Pillow and torch round differently between a resize's two passes, and break a few ties differently.
        return ours.shape == theirs.shape and np.mean(np.abs(ours - theirs) > 1.5) < 0.05

    for geometry in itertools.chain([None], _candidates(levels, channels)):
        if all(agrees(geometry, shape) for shape in _shapes(geometry)):
            return geometry
    raise unmatched(name)


def unmatched(name: str) -> InputError:
    return InputError(
        f"feint cannot resize and crop as the library does for {name}. Give --size: it resizes without cropping, "
        "and leaves alone the images that you have brought to that size yourself."
    )


def _shapes(geometry: Geometry | None) -> Iterator[tuple[int, int]]:
    """SHAPES, and for each way to round a shape on which it matters."""
    yield from SHAPES
    if geometry is not None:
        window = Geometry.box if geometry.crop_first else Geometry.plan
        for other in (
            replace(geometry, round_resize=not geometry.round_resize),
            replace(geometry, truncate_crop=not geometry.truncate_crop),
        ):
            shapes = ((211, width) for width in range(212, 500))
            yield from itertools.islice((s for s in shapes if window(geometry, *s) != window(other, *s)), 2)


def _candidates(levels: Processor, channels: int) -> Iterator[Geometry]:
    """A ramp of one level per pixel comes out with a slope that tells the length it was resized to."""
    ramp = np.tile(np.arange(256, dtype=np.uint8)[:, None, None], (1, 256, channels))
    outputs = levels(ramp), levels(ramp.swapaxes(0, 1).copy()).swapaxes(0, 1)
    down, across = (output[:, output.shape[1] // 2, 0] for output in outputs)
    middles = [line[len(line) // 4 : len(line) - len(line) // 4] for line in (down, across)]
    slopes = [np.polyfit(np.arange(len(line)), line, 1)[0] for line in middles]
    height, width = (round(256 / max(slope, 0.1)) for slope in slopes)
    heights, widths = ([length + error for error in (0, -1, 1) if length + error > 0] for length in (height, width))
    resizes: list[int | tuple[int, int] | None] = [*heights, *itertools.product(heights, widths), None]
    resizes.sort(key=lambda resize: resize not in (height, (height, width)))  # each trial costs a resize
    for resize, interpolation in itertools.product(resizes, FILTERS):
        for crop_first, round_resize, truncate_crop in itertools.product((False, True), repeat=3):
            if isinstance(resize, int) or not (crop_first or round_resize):
                size = len(down), len(across)
                yield Geometry(channels, size, resize, interpolation, round_resize, truncate_crop, crop_first)
