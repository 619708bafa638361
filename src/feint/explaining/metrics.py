"""Measures of an explanation, one value per image. docs/explanations.md defines each."""

import io
from collections.abc import Callable, Iterable
from typing import Literal

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from feint.core.rows import pick, places
from feint.explaining.batch import ExplainedBatch

Scale = Literal["probability", "logit"]
CURVE_STEPS = 10
GRID, MASKS, MASKED_SHARE = 9, 200, 0.2
NEIGHBOURHOOD = 0.1
JPEG_QUALITY = 75


def class_score(explained: ExplainedBatch, x: Tensor, scale: Scale, precise: bool = False) -> Tensor:
    logits = explained.evaluator.scores(x, precise)
    return pick(logits.softmax(1) if scale == "probability" else logits, explained.classes)


class Curves:
    """Deletion and insertion. The ends of the curves are the same for every map, and are scored once."""

    def __init__(self, explained: ExplainedBatch, scale: Scale) -> None:
        self.explained, self.scale = explained, scale
        self.ends = sum(class_score(explained, x, scale) for x in (explained.images, 0 * explained.images))

    def area(self, maps: Tensor, *, inserting: bool) -> Tensor:
        images, ranks = self.explained.images, places(-maps.flatten(1)).view_as(maps)[:, None]
        cuts = (round(step * maps[0].numel() / CURVE_STEPS) for step in range(1, CURVE_STEPS))
        inner = (class_score(self.explained, images * ((ranks < cut) == inserting), self.scale) for cut in cuts)
        return (self.ends / 2 + torch.stack(list(inner)).sum(0)) / CURVE_STEPS


class Fidelity:
    """muFidelity. The masks and the drops in the score serve every map."""

    def __init__(self, explained: ExplainedBatch, baseline: Literal["zero", "uniform"] = "zero") -> None:
        images = explained.images
        sides = [min(GRID, side) for side in images.shape[2:]]
        cells = torch.arange(sides[0] * sides[1]).to(images).view(1, 1, *sides)
        self.cells = functional.interpolate(cells, images.shape[2:]).long().flatten()
        self.masks = explained.uniform(0, MASKS, cells.numel()) < MASKED_SHARE
        filler = explained.uniform(1, *images.shape[1:]) if baseline == "uniform" else 0 * images
        masked = (
            torch.where(mask[:, self.cells].view_as(images[:, :1]), filler, images) for mask in self.masks.unbind(1)
        )
        self.drops = -torch.stack([class_score(explained, x, "logit") for x in masked], 1)

    def of(self, maps: Tensor) -> Tensor:
        totals = maps.new_zeros(len(maps), self.masks.shape[2]).index_add_(1, self.cells, maps.flatten(1))
        return spearman(self.drops, (self.masks * totals[:, None]).sum(2))


def spearman(a: Tensor, b: Tensor) -> Tensor:
    """Per row, with ties sharing their mean rank; 0 where one side is constant."""

    def centred_ranks(values: Tensor) -> Tensor:
        values = values.flatten(1).contiguous()
        ordered = values.sort().values
        ranks = torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)
        return functional.normalize((ranks - values.shape[1]).float())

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
