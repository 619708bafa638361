"""Measures of an explanation, one value per image. docs/explanations.md defines each."""

import io
from collections.abc import Callable, Iterable
from typing import Literal

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from feint.core.rows import pick, ranks
from feint.explaining.batch import ExplainedBatch

Scale = Literal["probability", "logit"]
CURVE_STEPS = 10
GRID, MASKS, MASKED_SHARE = 9, 200, 0.2
NEIGHBOURHOOD = 0.1
JPEG_QUALITY = 75


def class_score(explained: ExplainedBatch, x: Tensor, scale: Scale) -> Tensor:
    logits = explained.evaluator.scores(x)
    return pick(logits.softmax(1) if scale == "probability" else logits, explained.classes)


def curve_areas(explained: ExplainedBatch, scale: Scale) -> Callable[[Tensor, bool], Tensor]:
    """The area under the deletion or insertion curve, as a function of the maps. The curves' ends are scored once."""
    images = explained.images
    ends = sum(class_score(explained, x, scale) for x in (images, 0 * images))

    def area(maps: Tensor, inserting: bool) -> Tensor:
        order = ranks(-maps.flatten(1)).view_as(maps)[:, None]
        cuts = (round(step * maps[0].numel() / CURVE_STEPS) for step in range(1, CURVE_STEPS))
        inner = [class_score(explained, images * ((order < cut) == inserting), scale) for cut in cuts]
        return (ends / 2 + torch.stack(inner).sum(0)) / CURVE_STEPS

    return area


def fidelity(explained: ExplainedBatch, baseline: Literal["zero", "uniform"]) -> Callable[[Tensor], Tensor]:
    """muFidelity, as a function of the maps. The masks and the drops in the score serve every map."""
    images = explained.images
    sides = [min(GRID, side) for side in images.shape[2:]]
    grid = torch.arange(sides[0] * sides[1]).to(images).view(1, 1, *sides)
    cells = functional.interpolate(grid, images.shape[2:]).long().flatten()
    masks = explained.uniform(0, MASKS, grid.numel()) < MASKED_SHARE
    filler = explained.uniform(1, *images.shape[1:]) if baseline == "uniform" else 0 * images
    masked = (torch.where(mask[:, cells].view_as(images[:, :1]), filler, images) for mask in masks.unbind(1))
    drops = -torch.stack([class_score(explained, x, "logit") for x in masked], 1)

    def correlation(maps: Tensor) -> Tensor:
        totals = maps.new_zeros(len(maps), masks.shape[2]).index_add_(1, cells, maps.flatten(1))
        return spearman(drops, (masks * totals[:, None]).sum(2))

    return correlation


def spearman(a: Tensor, b: Tensor) -> Tensor:
    """Per row, with ties sharing their mean rank; 0 where one side is constant."""

    def centred_ranks(values: Tensor) -> Tensor:
        values = values.flatten(1).contiguous()
        ordered = values.sort().values
        doubled = torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)
        return functional.normalize((doubled - values.shape[1]).float())

    return (centred_ranks(a) * centred_ranks(b)).sum(1).to(a.dtype)


def distance(a: Tensor, b: Tensor, *, unit: bool) -> Tensor:
    a, b = (functional.normalize(maps.flatten(1)) if unit else maps.flatten(1) for maps in (a, b))
    return (a - b).norm(dim=1)


def neighbours(explained: ExplainedBatch, count: int) -> Iterable[ExplainedBatch]:
    shape = explained.images.shape[1:]
    return (explained.at(explained.images + NEIGHBOURHOOD * explained.uniform(2 + n, *shape)) for n in range(count))


STABILITIES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "stability-l2": lambda a, b: distance(a, b, unit=False),
    "stability-unit": lambda a, b: distance(a, b, unit=True),
    "stability-spearman": lambda a, b: 1 - spearman(a, b),
}


def complexity(maps: Tensor) -> Tensor:
    """The size in kB of each map's magnitude, scaled to its own maximum, as a grey JPEG."""
    levels = (255 * maps.abs() / maps.abs().amax((1, 2), keepdim=True).clamp_min(1e-30)).round().byte().cpu().numpy()

    def size(pixels: object) -> float:
        Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)  # type: ignore[arg-type]
        return stream.tell() / 1000

    return maps.new_tensor(list(map(size, levels)))
