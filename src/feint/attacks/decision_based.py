"""What the decision-based attacks share: they see only labels, and move along the decision boundary."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from feint.attacks.frequencies import to_pixels
from feint.attacks.steps import query_steps
from feint.core.norms import L2, unit
from feint.core.rows import per_row
from feint.search.attack import Attack
from feint.search.run import Run, State

PROBES = 10
DATA_IMAGES, GUESSES_BEFORE_DATA_IMAGES, GUESSES = 4, 40, 200
FINAL_QUERIES = 6  # kept back to bring the last point onto the boundary of the user's own model


@dataclass(frozen=True, kw_only=True)
class DecisionBased(Attack):
    """It starts at a point with the wanted label, and moves towards the image without ever losing that label."""

    needs = "labels"
    minimises = True
    breadth = PROBES // 2

    steps: int = query_steps(2000)

    def search(self, run: Run) -> None:
        self.search_from(run, ())

    def search_from(self, parent: Run, hints: Sequence[Tensor]) -> None:
        """`hints` are tried first as starting points."""
        steps = self.steps or parent.allowance(2000)
        queries = parent.remaining.clamp(max=steps)
        if not parent.bounded:
            queries = queries - (queries // 4).clamp(max=FINAL_QUERIES)
        run = parent.branch(queries=queries)
        start = _find_start(run, [*hints, *self.default_starts(run)])
        if len(run) > 0:
            self.minimise(run, run.state(x=start), steps)

    def default_starts(self, run: Run) -> list[Tensor]:
        return []

    def minimise(self, run: Run, state: State, steps: int) -> None:
        """Move `state.x`, and `propose` it now and then."""
        raise NotImplementedError


def _find_start(run: Run, hints: Sequence[Tensor]) -> Tensor:
    """A point with the wanted label for each row that is left. The others have the status `no-start`.

    It tries the user's starting points, the hints, random pictures, and images from the data set.
    """
    points, found = run.images.clone(), torch.zeros_like(run.goal.classes, dtype=torch.bool)
    search = run.branch(precise=True)
    for x, available in _candidates(search, hints):
        fooled = search.fools(x, available)
        points[search.origin[fooled]], found[search.origin[fooled]] = x[fooled], True
        search.propose(x, fooled)
        search.retire(fooled)
        if not search.prune():
            break
    state = run.state(points=points)
    run.lack_start(~found)
    run.prune()
    return state.points


def _candidates(run: Run, hints: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor | None]]:
    if (given := run.starts) is not None:
        yield given, None
    for hint in hints:
        yield hint[run.origin], None
    for guess in range(GUESSES):
        if guess == (0 if run.goal.targeted else GUESSES_BEFORE_DATA_IMAGES) and (data := run.starting_points):
            for attempt in range(DATA_IMAGES):
                available, images = data.pick(run.goal, attempt)
                if len(images) > 0:
                    available = available.to(run.images.device)
                    yield run.images.index_put((available,), images.to(run.images)), available
        yield _guess(run, guess), None


def _guess(run: Run, number: int) -> Tensor:
    """Noise at first, then ever coarser patches of colour, in turn with the same laid over the negative."""
    channels, height, width = run.images.shape[1:]
    cells = (max(height, width), 8, 4, 2, 1)[number % 5]
    patches = functional.interpolate(run.uniform(channels, min(cells, height), min(cells, width)), (height, width))
    return (patches, patches.round(), patches.lerp(1 - run.images, 0.7))[number // 5 % 3]


def bisect(run: Run, path: Callable[[Tensor], Tensor], steps: int) -> Tensor:
    """Per row, the furthest t in [0, 1) found to keep the label that `path(0)` has."""
    t = run.images.new_zeros(len(run), 1, 1, 1)
    for step in range(1, steps + 1):
        t = t + per_row(run.fools(path(t + 0.5**step)), t) * 0.5**step
    return t


def towards_image(run: Run, x: Tensor, steps: int, share: float = 1.0) -> Tensor:
    """x moved in the run's norm, by up to `share` of its distance, for as long as it keeps its label."""
    delta = x - run.images
    size = per_row(run.norm.size(delta), x)

    def path(t: Tensor) -> Tensor:
        if run.norm is L2:
            return x.addcmul(delta, t, value=-share)
        radius = size * (1 - share * t)
        return delta.clamp(-radius, radius).add_(run.images)

    return path(bisect(run, path, steps))


def probes_per_round(run: Run, first: int, moves: int) -> Iterator[int]:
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
