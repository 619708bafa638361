"""TREMBA's generator, which turns an image into a small code and a code into a perturbation, and its training."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.core.goal import Goal, cross_entropy
from feint.core.norms import L2, LINF, unit
from feint.engine.evaluator import Evaluator
from feint.engine.surrogates import prepare_for_fitting
from feint.generators.base import Generator, PerturbationSpec, activated
from feint.generators.fitting import Advance, FitState, TrainingSet, descend, diverse_gradients, fit, warmup_cosine
from feint.models.networks import AveragePool

TEXTURES, CELLS, TILE = 16, 28, 56
BATCH_SIZE, LEARNING_RATE = 4, 2e-2
DIVERSITY = 15  # without it every code gives the same pattern, and there is nothing to search
SMOOTHING = 0.3  # smoothed gradients transfer to other models far better


class Autoencoder(Generator):
    """The code says, for each cell of a coarse grid, how much of each learnt texture to lay there.

    The paper's deconvolutions need tens of thousands of images. On a few hundred they settle on one
    pattern whatever the code, which leaves nothing to search.
    """

    kind = "autoencoder"

    def __init__(self, spec: PerturbationSpec) -> None:
        super().__init__(spec)
        channels, height, width = spec.shape
        self.encoder = nn.Sequential(
            AveragePool(2 * CELLS, 2 * CELLS),
            activated(nn.Conv2d(channels, 32, 4, 2, 1)),
            activated(nn.Conv2d(32, 32, 4, 2, 1)),
            nn.Conv2d(32, TEXTURES, 3, 1, 1),
            nn.GroupNorm(1, TEXTURES, affine=False),
        )
        self.cell = max(2, min(height, width) // CELLS)
        tile = [self.cell * math.ceil(min(TILE, side) / self.cell) for side in (height, width)]
        # Noise of several grains, so that the textures end up unlike each other.
        grains = (torch.randn(TEXTURES // 4, channels, TILE // grain, TILE // grain) for grain in (1, 2, 4, 8))
        self.textures = nn.Parameter(0.3 * torch.cat([functional.interpolate(noise, tile) for noise in grains]))

    def encode(self, images: Tensor) -> Tensor:
        cells = [math.ceil(side / self.cell) for side in images.shape[-2:]]
        return 0.5 * functional.interpolate(self.encoder(2 * images - 1), cells)

    def decode(self, codes: Tensor, images: Tensor) -> Tensor:
        """Values in (-1, 1), at the size of `images`."""
        count, cell, (height, width) = len(codes), self.cell, images.shape[-2:]
        tall, wide = (side // cell for side in self.textures.shape[-2:])
        weights = functional.normalize(codes**3)  # cubes let one or two textures stand out in each cell
        weights = functional.pad(weights, (0, -codes.shape[3] % wide, 0, -codes.shape[2] % tall))
        textures = self.textures * (2 / self.textures.square().mean((1, 2, 3), keepdim=True).sqrt())
        mixed = torch.einsum(
            "nkaibj,kciyjx->ncaiybjx",
            weights.unflatten(3, (-1, wide)).unflatten(2, (-1, tall)),
            textures.unflatten(3, (wide, cell)).unflatten(2, (tall, cell)),
        )
        return mixed.reshape(count, -1, *(cell * side for side in weights.shape[2:]))[..., :height, :width].tanh()


def fit_generator(
    models: Sequence[Evaluator], train_set: TrainingSet, eps: float, target: int | None, steps: int, advance: Advance
) -> Autoencoder:
    """Train on the surrogate `models` in turn. Call it inside `active` of each."""
    device, turns = models[0].device, itertools.cycle(models)
    with torch.enable_grad():
        for surrogate in models:
            surrogate.require_class(max(int(train_set.classes.max()), target or 0))
            prepare_for_fitting(surrogate)
        generator = Autoencoder(PerturbationSpec("tremba", train_set.shape, LINF.name, eps, target)).to(device)
        optimiser = torch.optim.Adam(generator.parameters(), betas=(0.8, 0.99), fused=True)

        def step(images: Tensor, classes: Tensor, done: float) -> None:
            goal, model = Goal.plain(classes, target), next(turns)
            codes = generator.encode(images.float()).repeat(2, 1, 1, 1)
            # The search will visit codes far from the image's own.
            codes = codes + 1.5 * torch.randn_like(codes[:, :, :1, :1])
            x = (images + eps * generator.decode(codes, images).unflatten(0, (2, -1))).clamp(0, 1)
            gradients = diverse_gradients(model, x, lambda z, rows: cross_entropy(z, goal[rows]), DIVERSITY, SMOOTHING)
            ascent = unit(gradients.flatten(0, 1), L2.size).view_as(x)
            descend(optimiser, LEARNING_RATE * warmup_cosine(done), x, ascent)

        fit(FitState(generator, step), train_set, steps, BATCH_SIZE, device, advance)
    return generator.cpu().eval().requires_grad_(False)
