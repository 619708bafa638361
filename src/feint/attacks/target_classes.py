"""Which class to head for: the one whose boundary is nearest, which is often not the runner-up."""

import torch
from torch import Tensor

from feint.core.norms import L0, usable
from feint.core.rows import per_row, pick, places
from feint.search.run import Run

CONTENDERS, CONTENDING = 3, 1.6  # how many rivals get a second look, and how much farther they may seem


def nearest_rival(run: Run, candidates: int, *, second_look: bool = True) -> tuple[Tensor, Tensor]:
    """The lead and its gradient at the image, for the nearest of the `candidates` highest classes."""
    if run.goal.targeted:
        return run.probe(run.images)[1:]
    rivals = run.goal.rivals(run.clean_logits, candidates - 1)
    _, leads, gradients = run.probe(run.images, rivals=rivals)
    distances = linear_distances(run, leads, gradients)
    if second_look:
        contends = (distances < CONTENDING * distances.amin(1, keepdim=True)) & (places(distances) < CONTENDERS)
        contested = contends.sum(1, keepdim=True) > 1
        pairs = (contends & contested).nonzero().unbind(1)
        closer = _estimate(run.branch(pairs[0]), rivals[pairs], leads[pairs], gradients[pairs], distances[pairs])
        distances = distances.masked_fill(contested, torch.inf).index_put_(pairs, closer)
    nearest = distances.argmin(1)
    return pick(leads, nearest), pick(gradients, nearest)


def linear_distances(run: Run, leads: Tensor, gradients: Tensor) -> Tensor:
    """From the image to each of R linearised boundaries, (N, R); inf where there is no slope."""
    slopes = torch.stack([run.norm.dual(usable(run.images, gradient)) for gradient in gradients.unbind(1)], 1)
    return (-leads / slopes).nan_to_num(torch.inf, torch.inf).to(gradients.dtype)


def _estimate(run: Run, rivals: Tensor, clean_lead: Tensor, gradient: Tensor, radius: Tensor) -> Tensor:
    """The distance to a rival's boundary after a few steps towards it, by the secant through the image."""
    x = run.images
    for size in (2.0, 1.5, 0.7):
        radius = radius.ceil() if run.norm is L0 else radius
        x = run.project(x + size * run.norm.stride(run.images, x, gradient, per_row(radius, x)), radius)
        _, lead, gradient = run.probe(x, rivals=rivals)
        radius = radius * (clean_lead / (clean_lead - lead)).nan_to_num(2).clamp(0.5, 2).where(lead > clean_lead, 2).to(
            x.dtype
        )
    return radius
