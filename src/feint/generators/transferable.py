"""Training TREMBA's generator on surrogate models."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from feint.core.batch import Batch
from feint.core.classifier import Model
from feint.core.goal import Goal, cross_entropy
from feint.core.norms import L2, LINF, unit
from feint.core.threat import Threat
from feint.engine.isolation import seeded
from feint.errors import InputError
from feint.generators.autoencoder import Autoencoder
from feint.generators.base import Purpose
from feint.generators.fitting import Advance, Learner, Pool, descend, diverse_gradients, fit, warm_cosine
from feint.search.aids import Surrogate, as_surrogates

BATCH_SIZE, RATE = 4, 2e-2
DIVERSITY = 15  # without it every code gives the same pattern, and there is nothing to search
SMOOTHING = 0.3  # smoothed gradients carry over to other models far better


def train_generator(
    surrogates: Model | Sequence[Model],
    images: Any,
    labels: Any = None,
    *,
    eps: float = 0.03125,
    target: int | None = None,
    steps: int = 1000,
    seed: int = 0,
) -> Autoencoder:
    """A generator for `feint.attacks.TREMBA`, fitted to fool the surrogates within a linf `eps`."""
    batches = Batch.of(images, labels).blocks(64)
    return train_on(as_surrogates(surrogates), batches, eps=eps, target=target, steps=steps, seed=seed)


def train_on(
    surrogates: Sequence[Surrogate],
    batches: Iterable[Batch],
    *,
    eps: float,
    target: int | None,
    steps: int,
    seed: int,
    advance: Advance | None = None,
) -> Autoencoder:
    if not surrogates or steps < 1 or not Threat(LINF, eps).eps:
        raise InputError("A generator needs at least one surrogate model, one step, and an eps above 0.")
    device, turns = surrogates[0].classifier.device, itertools.cycle(surrogates)
    with seeded(seed, device), torch.inference_mode(False), torch.enable_grad():
        pool = Pool.of(batch if batch.labels is not None else surrogates[0].labelled(batch) for batch in batches)
        for surrogate in surrogates:
            surrogate.require_class(pool.pixels(slice(2), device), max(int(pool.classes.max()), target or 0))
            surrogate.prepare_for_fitting()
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
