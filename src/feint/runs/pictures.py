"""The pictures in an output folder."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from feint.core.batch import to_levels
from feint.data.images import write_image
from feint.runs.schema import Strip

LARGEST_SIDE = 320


def save_picture(pixels: Tensor, path: Path, side: int | None = LARGEST_SIDE) -> None:
    """From floats (C, H, W) in [0, 1]."""
    write_image(to_levels(pixels[: 3 if len(pixels) >= 3 else 1]), path, side)


def magnified(perturbation: Tensor) -> tuple[Tensor, float]:
    """Round mid-grey, as strong as fits, and the factor that this took."""
    factor = 0.5 / max(float(perturbation.abs().max()), 1e-9)
    return 0.5 + perturbation * factor, factor


def overlay(image: Tensor, attribution: Tensor) -> Tensor:
    """The evidence for the class as heat over the dimmed image. The top 1% of the pixels share the top colour."""
    from matplotlib import colormaps  # slow to import, and only needed here

    evidence = attribution.float().cpu().clamp_min(0)
    top = evidence.flatten().kthvalue(max(1, round(0.99 * evidence.numel()))).values
    heat = (evidence / (top if top > 0 else evidence.max().clamp_min(1e-30))).clamp_(max=1)
    colours = torch.from_numpy(colormaps["inferno"](heat.numpy())[..., :3]).permute(2, 0, 1).float()
    return colours.lerp(image.float().cpu().mean(0), 0.55 - 0.35 * heat)


def save_strips(folder: Path, strips: Iterable[tuple[str, Mapping[str, Tensor]]], prefix: str = "row") -> list[Strip]:
    """From pairs of a caption and pictures by name."""
    saved: list[Strip] = []
    for row, (caption, pictures) in enumerate(strips):
        files = [(name, f"{prefix}-{row}-{column}.png") for column, name in enumerate(pictures)]
        for name, file in files:
            save_picture(pictures[name], folder / "gallery" / file)
        saved.append(Strip(caption=caption, pictures=files))
    return saved
