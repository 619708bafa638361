"""A first point with the wanted label, however far from the image."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from feint.search.run import Run

DATA_IMAGES, GUESSES_BEFORE_DATA_IMAGES, GUESSES = 4, 40, 200


def find_start(run: Run, hints: Sequence[Tensor] = ()) -> Tensor:
    """One point for each row that is left. The others have the status `no-start`.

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
