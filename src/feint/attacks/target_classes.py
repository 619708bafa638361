"""The choice of a target class: the one whose boundary is nearest, which is often not the runner-up."""

import torch
from torch import Tensor

from feint.core.norms import L0, usable
from feint.core.rows import per_row, pick, ranks
from feint.search.run import Run

# The distance is refined for so many classes, if their boundaries seem at most so many times as far as the nearest.
MOST_REFINED, MAX_RATIO = 3, 1.6


def nearest_boundary(run: Run, candidates: int, *, refine: bool = True) -> tuple[Tensor, Tensor]:
    """The margin and its gradient at the image, for the nearest of the `candidates` highest classes."""
    if run.goal.targeted:
        return run.probe(run.images)[1:]
    targets = run.goal.top_others(run.clean_logits, candidates - 1)
    _, margins, gradients = run.probe(run.images, targets=targets)
    distances = linear_distances(run, margins, gradients)
    if refine:
        is_near = (distances < MAX_RATIO * distances.amin(1, keepdim=True)) & (ranks(distances) < MOST_REFINED)
        is_unclear = is_near.sum(1, keepdim=True) > 1
        pairs = (is_near & is_unclear).nonzero().unbind(1)
        closer = _estimate(run.branch(pairs[0]), targets[pairs], margins[pairs], gradients[pairs], distances[pairs])
        distances = distances.masked_fill(is_unclear, torch.inf).index_put_(pairs, closer)
    nearest = distances.argmin(1)
    return pick(margins, nearest), pick(gradients, nearest)


def linear_distances(run: Run, margins: Tensor, gradients: Tensor) -> Tensor:
    """From the image to each of R linearised boundaries, (N, R); inf where there is no slope."""
    slopes = torch.stack([run.norm.dual(usable(run.images, gradient)) for gradient in gradients.unbind(1)], 1)
    return (-margins / slopes).nan_to_num(torch.inf, torch.inf).to(gradients.dtype)


def _estimate(run: Run, targets: Tensor, clean: Tensor, gradient: Tensor, radius: Tensor) -> Tensor:
    """The distance to a class's boundary after a few steps towards it, by the secant through the image."""
    x = run.images
    for size in (2.0, 1.5, 0.7):
        radius = radius.ceil() if run.norm is L0 else radius
        x = run.project(x + size * run.norm.full_step(run.images, x, gradient, per_row(radius, x)), radius)
        _, margin, gradient = run.probe(x, targets=targets)
        factor = (clean / (clean - margin)).nan_to_num(2).clamp(0.5, 2).where(margin > clean, 2)
        radius = radius * factor.to(x.dtype)
    return radius
