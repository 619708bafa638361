"""Training TREMBA's generator on surrogate models."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from feint.core.goal import Goal, cross_entropy
from feint.core.norms import L2, LINF, unit
from feint.engine.evaluator import Evaluator
from feint.engine.surrogates import prepare_for_fitting
from feint.generators.autoencoder import Autoencoder
from feint.generators.base import Purpose
from feint.generators.fitting import Advance, Learner, Pool, descend, diverse_gradients, fit, warm_cosine

BATCH_SIZE, RATE = 4, 2e-2
DIVERSITY = 15  # without it every code gives the same pattern, and there is nothing to search
SMOOTHING = 0.3  # smoothed gradients carry over to other models far better


def fit_generator(
    surrogates: Sequence[Evaluator], pool: Pool, eps: float, target: int | None, steps: int, advance: Advance
) -> Autoencoder:
    """Inside `active` of each surrogate."""
    device, turns = surrogates[0].device, itertools.cycle(surrogates)
    with torch.enable_grad():
        for surrogate in surrogates:
            surrogate.require_class(max(int(pool.classes.max()), target or 0))
            prepare_for_fitting(surrogate)
        generator = Autoencoder(Purpose("tremba", pool.shape, LINF.name, eps, target))
        generator.to(device)
        optimiser = torch.optim.Adam(generator.parameters(), betas=(0.8, 0.99), fused=True)

        def step(images: Tensor, classes: Tensor, done: float) -> None:
            goal, surrogate = Goal.plain(classes, target), next(turns)
            codes = generator.encode(images.float()).repeat(2, 1, 1, 1)
            # The search will visit codes far from the image's own.
            codes = codes + 1.5 * torch.randn_like(codes[:, :, :1, :1])
            x = (images + eps * generator.decode(codes, images).unflatten(0, (2, -1))).clamp(0, 1)
            gradients = diverse_gradients(
                surrogate, x, lambda z, rows: cross_entropy(z, goal[rows]), DIVERSITY, SMOOTHING
            )
            descend(optimiser, RATE * warm_cosine(done), x, unit(gradients.flatten(0, 1), L2.size).view_as(x))

        fit(Learner(generator, step), pool, steps, BATCH_SIZE, device, advance)
    return generator.cpu().eval().requires_grad_(False)
