import math
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.attack import Attack, setting
from feint.core.norms import LINF
from feint.core.rows import choose, per_row
from feint.core.run import Run, State

# The paper halves the window's area at these shares of the budget.
HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)


@dataclass(frozen=True, kw_only=True)
class Square(Attack):
    """Square attack: random search that redraws one square window per query (Andriushchenko et al., 2020)."""

    name = "square"
    needs = "scores"

    steps: int = setting(5000, "queries per image", least=1)
    area: float = setting(0.05, "the first window, as a share of the image")

    def search(self, run: Run) -> None:
        self.explore(run)

    def explore(self, run: Run) -> State:
        """The state holds each remaining row's best `x` and its `margin`."""
        start = _stripes(run) if run.norm is LINF else _tiles(run)
        state = run.state(x=start, delta=start - run.images, margin=run.margin(start))
        height, width = start.shape[2:]
        propose = _redraw if run.norm is LINF else _move_mass
        for step in run.steps(self.steps - 1):
            area = self.area / 2 ** sum(step > share * max(self.steps, 1000) for share in HALVINGS)
            side = max(1 if run.norm is LINF else 3, round(math.sqrt(area * height * width)))
            delta = propose(run, state.delta, min(side, height, width))
            x = run.project(run.images + delta) if run.norm is not LINF else (run.images + delta).clamp_(0, 1)
            margins = run.margin(x)
            better = margins > state.margin
            state.x, state.delta = choose(better, x, state.x), choose(better, delta, state.delta)
            state.margin = torch.maximum(margins, state.margin)
        return state


def _signs(draws: Tensor) -> Tensor:
    return (draws - 0.5).sign()


def _window(shape: torch.Size, side: int, draws: Tensor) -> Tensor:
    """Flat indices (N, C, side * side) of one window per image, placed by two uniform draws."""
    _, channels, height, width = shape
    top, left = (draws[:, 0] * (height - side + 1)).long(), (draws[:, 1] * (width - side + 1)).long()
    span = torch.arange(side, device=draws.device)
    offsets = (span[:, None] * width + span).flatten()
    return ((top * width + left)[:, None, None] + offsets).expand(-1, channels, -1)


def _stripes(run: Run) -> Tensor:
    _, channels, _, width = run.images.shape
    return run.project(run.images + run.eps * _signs(run.uniform(channels, 1, width)))


def _redraw(run: Run, delta: Tensor, side: int) -> Tensor:
    draws = run.uniform(2 + delta.shape[1])
    window, images = _window(delta.shape, side, draws), run.images.flatten(2)
    pixels, old = images.gather(2, window), delta.flatten(2).gather(2, window)
    new = (run.eps.flatten(2) * _signs(draws[:, 2:, None])).expand_as(old)
    # A draw that repeats the window would waste the query; its opposite cannot.
    unchanged = ((pixels + new).clamp(0, 1) - (pixels + old).clamp(0, 1)).abs().flatten(1).amax(1) < 1e-6
    return delta.flatten(2).scatter(2, window, choose(unchanged, -new, new)).view_as(delta)


def _pattern(side: int, like: Tensor) -> Tensor:
    """Two opposite mounds, one above the other, of unit length."""

    def mound(rows: int) -> Tensor:
        down, across = ((torch.arange(length) - length // 2).abs() for length in (rows, side))
        rings = torch.maximum(down[:, None], across)
        return (1 / torch.arange(1, side + 2).square()).flip(0).cumsum(0).flip(0)[rings]

    pattern = torch.cat([mound(side // 2), -mound(side - side // 2)])
    return (pattern / pattern.norm()).to(like)


def _oriented_pattern(side: int, draws: Tensor) -> Tensor:
    """Flat patterns (N, 1, side * side), half of them turned on their side."""
    pattern = _pattern(side, draws)
    return torch.where(draws[:, None, None] < 0.5, pattern.flatten(), pattern.T.flatten())


def _tiles(run: Run) -> Tensor:
    count, channels, height, width = run.images.shape
    side = max(1, min(height, width) // 5)
    rows, columns = -(-height // side), -(-width // side)
    patterns = _oriented_pattern(side, run.uniform(rows * columns).flatten())
    tiles = patterns.view(count, 1, rows, columns, side, side) * _signs(run.uniform(channels, rows, columns, 1, 1))
    delta = tiles.transpose(3, 4).reshape(count, channels, rows * side, columns * side)[:, :, :height, :width]
    return run.project(run.images + run.eps * run.norm.ascent(delta))


def _move_mass(run: Run, delta: Tensor, side: int) -> Tensor:
    """Empty one window, and put its length and any unused budget into a new pattern in another."""
    channels = delta.shape[1]
    draws = run.uniform(5 + channels)
    receiver, donor = _window(delta.shape, side, draws), _window(delta.shape, side, draws[:, 2:])
    flat = ((run.images + delta).clamp(0, 1) - run.images).flatten(2)
    old = flat.gather(2, receiver)
    rest = flat.scatter(2, donor, 0.0).scatter_(2, receiver, 0.0)
    energy, rest_energy = flat.square().sum(2, keepdim=True), rest.square().sum(2, keepdim=True)
    unused = (run.eps.flatten(2).square() - per_row(energy.sum(1), energy)).clamp_min(0) / channels
    new = _oriented_pattern(side, draws[:, 4]) * _signs(draws[:, 5:, None]) + torch.nn.functional.normalize(old, dim=2)
    new = torch.nn.functional.normalize(new, dim=2) * (energy - rest_energy + unused).clamp_min(0).sqrt()
    return rest.scatter_(2, receiver, new).view_as(delta)
