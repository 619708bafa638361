"""The last steps on an example: onto the decision boundary, or onto the 8-bit grid."""

import torch
from torch import Tensor

from feint.core.batch import from_levels
from feint.core.goal import margin
from feint.core.norms import L0, LINF, usable, within
from feint.core.rows import choose, per_row
from feint.search.run import Run


def tighten(run: Run, x: Tensor, tolerance: float = 2e-3) -> None:
    """Scale the perturbation of x until it only just succeeds, firmly, on the user's own model.

    A secant search, aimed a little past the boundary. The clean image is the first known failure.
    """
    clean = margin(run.clean_logits, run.goal)
    state = run.state(delta=x - run.images, wanted=2 * run.slack, scale=torch.ones_like(clean))
    state.low, state.high = torch.zeros_like(clean), torch.full_like(clean, torch.inf)
    state.last, state.last_margin = state.low, clean
    for step in run.steps(14):
        point = (run.images + per_row(state.scale.to(x.dtype), x) * state.delta).clamp(0, 1)
        margins = run.exact_margin(point)
        firm = margins > state.wanted / 2
        state.low, state.high = torch.where(firm, state.low, state.scale), torch.where(firm, state.scale, state.high)
        slope = (margins - state.last_margin) / (state.scale - state.last)
        root = state.scale + (state.wanted - margins) / slope
        is_close = (slope > 0) & (state.scale - root < tolerance * state.scale) & (run.access != "labels")
        is_close |= run.norm is L0
        run.retire((firm & is_close) | (state.high - state.low < tolerance * state.low))
        state.last, state.last_margin = state.scale, margins
        guess = root * (1 + tolerance / 3)
        if run.access == "labels":  # there is no slope to follow, and x is close to the boundary already
            guess = (state.low == 0) * state.scale * (1 - 0.015 * 2**step)
        halfway = torch.where(state.high.isinf(), 2 * state.scale - 0.98, (state.low + state.high) / 2)
        state.scale = torch.where((guess > state.low) & (guess < state.high.clamp(max=2 * state.scale)), guess, halfway)


def snapped(images: Tensor) -> Tensor:
    """Values that miss a multiple of 1/255 only by rounding are set to it, so that l0 does not count them."""
    nearest = from_levels((images * 255).round())
    return nearest.where((nearest - images).abs() < 1.5e-7, images)


def finish_on_grid(run: Run, x: Tensor, *, gradients: bool) -> None:
    """From the example x, find one whose pixels are multiples of 1/255.

    Rounding alone erases a small perturbation, so it is scaled first, as far as the bound allows.
    Without a bound, the radius starts at the example's own and grows until a rounded point succeeds.
    """
    state = run.state(delta=x - run.images)
    state.radius = run.eps.flatten() if run.bounded else run.norm.size(state.delta).clamp_min(1 / 255)
    for step in run.steps(40 if run.bounded else 120):
        point = _on_grid(run, state.delta, state.radius)
        if gradients:
            direction = usable(point, run.gradient(point))
            if run.norm is L0 and step < 5:  # at first, only the pixels that have changed already
                direction = direction * (state.delta != 0).any(1, keepdim=True)
        else:
            run.scores(point)
            direction = run.uniform(*x.shape[1:]) - 0.5
        length = per_row(state.delta.flatten(1).norm(dim=1), x)
        if run.norm is LINF:
            change = direction.sign() * per_row(state.radius, x)
        else:
            change = direction * length / per_row(direction.flatten(1).norm(dim=1).clamp_min(1e-30), x)
        if not run.bounded:
            grown = state.radius * (1.03 + 0.005 * step)
            state.radius = grown.clamp(max=1) if run.norm is LINF else grown
        state.delta = run.project(run.images + state.delta + 0.2 * change, state.radius) - run.images


def _on_grid(run: Run, delta: Tensor, radius: Tensor) -> Tensor:
    """The rounding of the largest multiple of `delta` that stays within `radius`."""
    images = run.images
    if run.norm is LINF:
        bound = per_row(radius, images) * 255 + 2e-5
        levels = ((images + delta) * 255).round().clamp((images * 255 - bound).ceil(), (images * 255 + bound).floor())
        return from_levels(levels.clamp(0, 255))

    def rounded(scale: Tensor) -> Tensor:
        return from_levels(((images + per_row(scale, images) * delta).clamp(0, 1) * 255).round())

    # Bisect the exponent: a thin, wide perturbation may need a scale of hundreds to move any pixel.
    low, width = torch.full_like(radius, -4.0), 12.0 if run.norm is not L0 else 8.0
    best = rounded(torch.zeros_like(radius))
    for _ in range(14):
        width /= 2
        point = rounded(2 ** (low + width))
        fits = within(run.norm.size(point - images), radius)
        low, best = low + width * fits, choose(fits, point, best)
    return best
