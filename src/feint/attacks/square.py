import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import normalize

from feint.attacks.random_search import RandomSearch
from feint.attacks.steps import query_steps
from feint.core.norms import LINF
from feint.core.rows import choose, per_row
from feint.core.settings import setting
from feint.search.attack import Attack
from feint.search.run import Run, State

# The paper halves the window's area at these shares of the budget.
HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)


@dataclass(frozen=True, kw_only=True)
class Square(Attack):
    """Square attack: random search that redraws one square window per query (Andriushchenko et al., 2020)."""

    name = "square"
    needs = "scores"

    steps: int = query_steps(5000)
    area: float = setting(0.8, "the first window, as a share of the image")
    side: int = setting(50, "the first window's side at most, in pixels", least=1)

    def search(self, run: Run) -> None:
        self.explore(run.branch())

    def explore(self, run: Run, start: Tensor | None = None, patience: int = 0) -> State:
        """The state holds each remaining row's `best` point and its `margin`."""
        steps = self.steps or run.allowance(5000)
        if start is None:
            start = _stripes(run) if run.norm is LINF else _tiles(run)
        search = RandomSearch(run, start, start, patience)
        channels, height, width = start.shape[1:]
        propose = _redraw if run.norm is LINF else _move_mass
        for step, uniforms in search.steps(steps - 1, 5 + channels):
            halvings = sum(step > share * max(steps, 1000) for share in HALVINGS)
            side = round(math.sqrt(min(self.area * height * width, self.side**2) / 2**halvings))
            side = min(max(1 if run.norm is LINF else 3, side), height, width)
            x = propose(run, search.state.best, side, uniforms)
            search.query(x, x)
        return search.state


def _signs(uniforms: Tensor) -> Tensor:
    return (uniforms - 0.5).sign()


def _window(shape: torch.Size, side: int, uniforms: Tensor) -> Tensor:
    """Flat indices (N, C, side * side) of one window per image, placed by two uniform random numbers."""
    _, channels, height, width = shape
    top, left = (uniforms[:, 0] * (height - side + 1)).long(), (uniforms[:, 1] * (width - side + 1)).long()
    return ((top * width + left)[:, None, None] + _offsets(side, width, uniforms.device)).expand(-1, channels, -1)


@lru_cache(maxsize=64)
def _offsets(side: int, width: int, device: torch.device) -> Tensor:
    span = torch.arange(side, device=device)
    return (span[:, None] * width + span).flatten()


def _stripes(run: Run) -> Tensor:
    _, channels, _, width = run.images.shape
    return run.project(run.images + run.eps * _signs(run.uniform(channels, 1, width)))


def _redraw(run: Run, x: Tensor, side: int, uniforms: Tensor) -> Tensor:
    window, change = _window(x.shape, side, uniforms), run.eps.flatten(2) * _signs(uniforms[:, 5:, None])
    pixels = run.images.flatten(2).gather(2, window)
    new = (pixels + change).clamp_(0, 1)
    # A draw that repeats the window would waste the query; its opposite cannot.
    unchanged = (new - x.flatten(2).gather(2, window)).abs_().flatten(1).amax(1) < 1e-6
    return x.flatten(2).scatter(2, window, choose(unchanged, (pixels - change).clamp_(0, 1), new)).view_as(x)


@lru_cache(maxsize=64)
def _pattern(side: int) -> Tensor:
    """Two opposite mounds, one above the other, of unit length."""

    def mound(rows: int) -> Tensor:
        down, across = ((torch.arange(length) - length // 2).abs() for length in (rows, side))
        rings = torch.maximum(down[:, None], across)
        return (1 / torch.arange(1, side + 2).square()).flip(0).cumsum(0).flip(0)[rings]

    pattern = torch.cat([mound(side // 2), -mound(side - side // 2)])
    return pattern / pattern.norm()


def _oriented_pattern(side: int, uniforms: Tensor) -> Tensor:
    """Flat patterns (N, 1, side * side), half of them turned on their side."""
    pattern = _pattern(side).to(uniforms)
    return torch.where(uniforms[:, None, None] < 0.5, pattern.flatten(), pattern.T.flatten())


def _tiles(run: Run) -> Tensor:
    count, channels, height, width = run.images.shape
    side = max(1, min(height, width) // 5)
    rows, columns = -(-height // side), -(-width // side)
    patterns = _oriented_pattern(side, run.uniform(rows * columns).flatten())
    tiles = patterns.view(count, 1, rows, columns, side, side) * _signs(run.uniform(channels, rows, columns, 1, 1))
    delta = tiles.transpose(3, 4).reshape(count, channels, rows * side, columns * side)[:, :, :height, :width]
    return run.project(run.images + run.eps * run.norm.ascent(delta))


def _move_mass(run: Run, x: Tensor, side: int, uniforms: Tensor) -> Tensor:
    """Empty one window, and put its length and any unused budget into a new pattern in another."""
    channels = x.shape[1]
    receiver, donor = _window(x.shape, side, uniforms), _window(x.shape, side, uniforms[:, 2:])
    delta = (x - run.images).flatten(2)
    old, energy = delta.gather(2, receiver), delta.square().sum(2, keepdim=True)
    delta.scatter_(2, donor, 0.0).scatter_(2, receiver, 0.0)
    unused = (run.eps.flatten(2).square() - per_row(energy.sum(1), energy)) / channels
    freed = energy - delta.square().sum(2, keepdim=True) + unused
    new = _oriented_pattern(side, uniforms[:, 4]) * _signs(uniforms[:, 5:, None]) + normalize(old, dim=2)
    scale = (freed.clamp_min_(0) / new.square().sum(2, keepdim=True).clamp_min_(1e-30)).sqrt_()
    return delta.scatter_(2, receiver, new * scale).view_as(x).add_(run.images).clamp_(0, 1)
