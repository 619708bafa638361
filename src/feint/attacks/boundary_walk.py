"""What the attacks that walk along the decision boundary share."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.frequencies import to_pixels
from feint.attacks.starting_point import find_start
from feint.attacks.steps import query_steps
from feint.core.norms import L2, unit
from feint.core.rows import per_row
from feint.search.attack import Attack
from feint.search.run import Run, State

PROBES = 10
SETTLING = 6  # queries kept back to bring the last point onto the boundary of the user's own model


@dataclass(frozen=True, kw_only=True)
class Walk(Attack):
    """From a point with the wanted label, towards the image, without ever losing that label."""

    needs = "labels"
    minimises = True
    breadth = PROBES // 2

    steps: int = query_steps(2000)

    def search(self, run: Run) -> None:
        self.approach(run)

    def approach(self, parent: Run, hints: Sequence[Tensor] = ()) -> None:
        """`hints` are tried first as starting points."""
        steps = self.steps or parent.allowance(2000)
        queries = parent.remaining.clamp(max=steps)
        if not parent.bounded:
            queries = queries - (queries // 4).clamp(max=SETTLING)
        run = parent.branch(queries=queries)
        start = find_start(run, [*hints, *self.first_guesses(run)])
        if len(run) > 0:
            self.walk(run, run.state(x=start), steps)

    def first_guesses(self, run: Run) -> list[Tensor]:
        return []

    def walk(self, run: Run, state: State, steps: int) -> None:
        """Move `state.x`, and `propose` it now and then."""
        raise NotImplementedError


def bisect(run: Run, path: Callable[[Tensor], Tensor], steps: int) -> Tensor:
    """Per row, the furthest t in [0, 1) found to keep the label that `path(0)` has."""
    t = run.images.new_zeros(len(run), 1, 1, 1)
    for step in range(1, steps + 1):
        t = t + per_row(run.fools(path(t + 0.5**step)), t) * 0.5**step
    return t


def towards_image(run: Run, x: Tensor, steps: int, reach: float = 1.0) -> Tensor:
    """x moved in the run's norm, by up to `reach` of its distance, for as long as it keeps its label."""
    delta = x - run.images
    size = per_row(run.norm.size(delta), x)

    def path(t: Tensor) -> Tensor:
        if run.norm is L2:
            return x.addcmul(delta, t, value=-reach)
        radius = size * (1 - reach * t)
        return delta.clamp(-radius, radius).add_(run.images)

    return path(bisect(run, path, steps))


def rounds(run: Run, first: int, moves: int) -> Iterator[int]:
    """The number of probes for each round, growing as its square root, while a row can probe and make `moves`."""
    for number in itertools.count(1):
        run.retire(run.remaining < 2 + moves)
        if not run.prune():
            return
        yield PROBES * max(1, round(first * math.sqrt(number) / PROBES))


def boundary_normal(run: Run, x: Tensor, radius: Tensor, probes: int, shape: Sequence[int], spare: int) -> Tensor:
    """The unit vector towards the wanted label, from the labels of random points about `radius` from x.

    The probes are made of frequencies of this `shape`. They stop short of a row's last `spare` queries.
    """
    scale = (radius / math.sqrt(math.prod(shape))).view(-1, 1, 1, 1, 1)
    sums, counts = x.new_zeros(len(x), 2, math.prod(shape)), x.new_zeros(len(x), 2, 1)
    probing = run.branch(queries=run.remaining - spare)
    for _ in range(probes // PROBES):
        asked = torch.arange(PROBES, device=x.device) < probing.remaining[:, None]
        noise = probing.noise(PROBES, shape)
        fooled = probing.fools(torch.addcmul(x[:, None], scale, to_pixels(noise, x)).clamp_(0, 1))
        sides = torch.stack([fooled, asked & ~fooled], 1).to(x.dtype)
        sums.baddbmm_(sides, noise.flatten(2))
        counts += sides.sum(2, keepdim=True)
    means = sums / counts.clamp_min(1)
    return unit(to_pixels((means[:, 0] - means[:, 1]).view(-1, *shape), x), L2.size)
