"""Sparse changes, written as genes in [0, 1]: a row, a column and a value per channel."""

import torch
from torch import Tensor

from feint.search.run import Run


def most_pixels(run: Run, counts: Tensor) -> int:
    return int(counts.max().clamp(1, run.images[0, 0].numel()))


def paint(images: Tensor, genes: Tensor, counts: Tensor) -> Tensor:
    """The images with each one's first `counts` genes painted on. `genes` (N, P, k, 2 + C) gives (N, P, C, H, W)."""
    count, channels, height, width = images.shape
    if genes.shape[2] > 1:
        is_used = torch.arange(genes.shape[2], device=genes.device) < counts.view(count, 1, 1)
        genes = torch.where(is_used[..., None], genes, genes[:, :, :1])
    rows, columns = (genes[..., 0] * height).long(), (genes[..., 1] * width).long()
    places = rows.clamp_(max=height - 1) * width + columns.clamp_(max=width - 1)
    places = places[:, :, None].expand(-1, -1, channels, -1)
    painted = images.flatten(2)[:, None].repeat(1, genes.shape[1], 1, 1)
    return painted.scatter_(3, places, genes[..., 2:].transpose(2, 3)).unflatten(3, (height, width))
