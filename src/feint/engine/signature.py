"""A model's behaviour in a few numbers, to notice a change in a service or in imported code."""

import torch
from torch import Tensor

from feint.core.goal import logit_size
from feint.core.modules import moved
from feint.core.rows import choose, per_row
from feint.engine.evaluator import Evaluator

IMAGES, BISECTIONS, SAMPLES = 6, 10, 16


def signature(evaluator: Evaluator, images: Tensor) -> Tensor:
    """Some values, and how far each may move by rounding or by chance, (2, N)."""
    with evaluator.active(0), evaluator.setting_up():
        x = moved(images[:IMAGES], evaluator.device)
        if evaluator.info.noisy:
            x = torch.cat([x, (x + x.roll(1, 0)) / 2]) if evaluator.access == "labels" else x
            samples = torch.stack([_moments(evaluator, x) for _ in range(SAMPLES)])
            values, tolerance = samples.mean(0), 6 * samples.std(0) / SAMPLES**0.5
        elif evaluator.access == "labels":
            return _boundaries(evaluator, x)
        else:
            values = evaluator.exact(x)
            tolerance = torch.zeros_like(values)
        tolerance += 10 * evaluator.info.rounding * logit_size(values).max()
    return torch.stack([values, tolerance]).flatten(1).cpu()


def _moments(evaluator: Evaluator, x: Tensor) -> Tensor:
    """One sample of the scores' level and of their spread."""
    first, second = (evaluator.scores(x, precise=True) for _ in range(2))
    if evaluator.access == "labels":  # the table's width may vary
        first, second = (votes @ torch.arange(votes.shape[1]).to(votes)[:, None] for votes in (first, second))
    return torch.cat([(first + second) / 2, (first - second).abs()], 1)


def _boundaries(evaluator: Evaluator, x: Tensor) -> Tensor:
    """Two models may agree on every image, but hardly on where the label changes between two of them."""
    labels, ends = evaluator.answers(x).repeat(2), torch.cat([x.roll(1, 0), 1 - x])
    x, place = x.repeat(2, 1, 1, 1), x.new_zeros(len(ends))
    for step in range(1, BISECTIONS + 1):
        trial = place + 0.5**step
        place = choose(evaluator.answers(x.lerp(ends, per_row(trial, x))) == labels, trial, place)
    values = (labels + place / 2).cpu()
    return torch.stack([values, torch.full_like(values, 0.6 * 0.5**BISECTIONS + evaluator.info.rounding)])


def are_alike(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    is_same = (first[0] == second[0]) | ((first[0] - second[0]).abs() <= first[1].hypot(second[1]))
    return bool((is_same | first[0].isnan() | second[0].isnan()).all())
