"""TREMBA's generator: from an image to a small code, and from a code to a perturbation."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.generators.base import Generator, Purpose, activated
from feint.models.networks import AveragePool

TEXTURES, CELLS, TILE = 16, 28, 56


class Autoencoder(Generator):
    """The code says, for each cell of a coarse grid, how much of each learnt texture to lay there.

    The paper's deconvolutions need tens of thousands of images. On a few hundred they settle on one
    pattern whatever the code, which leaves nothing to search.
    """

    kind = "autoencoder"

    def __init__(self, purpose: Purpose) -> None:
        super().__init__(purpose)
        channels, height, width = purpose.shape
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
