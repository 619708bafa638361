"""The networks that make universal perturbations. Whatever their weights, the output is inside the bound."""

import itertools
import math
from pathlib import Path

import torch
from torch import Tensor, nn

from feint.core.batch import as_pixels
from feint.core.modules import moved
from feint.core.norms import L2, LINF, unit
from feint.core.random import seeded
from feint.errors import InputError
from feint.generators.base import Generator, PerturbationSpec, activated, restore

LATENT, LARGEST_TILE = 100, 112
FULL_GAIN = 4.0


def tile_of(shape: tuple[int, int, int]) -> tuple[int, int, int]:
    """Large images repeat one tile. That needs far fewer weights, and far fewer images to learn from."""
    channels, height, width = shape
    rows, columns = (math.ceil(side / math.ceil(side / LARGEST_TILE)) for side in (height, width))
    return channels, rows, columns


def tiled(tiles: Tensor, shape: tuple[int, int, int]) -> Tensor:
    _, height, width = shape
    repeats = (math.ceil(side / tile) for side, tile in zip((height, width), tiles.shape[2:], strict=True))
    return tiles.repeat(1, 1, *repeats)[..., :height, :width]


class Perturber(Generator):
    """`gain` is how far past a linf bound the raw output is scaled before it is clipped."""

    is_per_image = False

    def __init__(self, spec: PerturbationSpec) -> None:
        super().__init__(spec)
        self.gain = FULL_GAIN

    def raw(self, images: Tensor) -> Tensor:
        """One output per image, or one for all. Any noise comes from torch's generator."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        raw, eps = self.raw(images.float()), self.spec.eps
        if self.spec.norm == L2.name:
            return unit(raw, lambda values: values.square().flatten(1).sum(1).sqrt()) * eps * (1 - 1e-6)
        raw = raw * (self.gain / raw.square().mean((1, 2, 3), keepdim=True).add(1e-12).sqrt())
        clipped = raw.clamp(-1, 1)
        # The gradient passes the clip, so that an entry at the bound can still change sides.
        return eps * (clipped.detach() + (raw - raw.detach()))

    @property
    def device(self) -> torch.device:
        return next(iter(self.state_dict().values())).device

    @torch.no_grad()
    def sample(self, count: int = 1, seed: int = 0) -> Tensor:
        """Perturbations (count, C, H, W). They differ only for a generator that is fed noise."""
        if self.is_per_image:
            raise InputError("This generator makes a perturbation for each image; use perturb(images).")
        blank = torch.zeros((), device=self.device).expand(count, *self.spec.shape)
        with seeded(seed, self.device):
            return self(blank).expand_as(blank).clone()

    @torch.no_grad()
    def perturb(self, images: object, seed: int = 0) -> Tensor:
        """The images, each with the same sample added, or with its own perturbation if it is made per image."""
        pixels = as_pixels(images)
        if pixels.shape[1:] != self.spec.shape:
            raise InputError(f"The perturbation is for images of {self.spec.shape}, not {tuple(pixels.shape[1:])}.")
        if self.is_per_image:
            delta = torch.cat([self(moved(part, self.device)) for part in pixels.split(32)])
        else:
            delta = self.sample(1, seed)
        return (pixels + delta.to(pixels.device)).clamp_(0, 1)


class Pattern(Perturber):
    """One fixed perturbation."""

    kind = "perturbation"
    perturbation: Tensor

    def __init__(self, spec: PerturbationSpec, perturbation: Tensor | None = None) -> None:
        super().__init__(spec)
        self.register_buffer("perturbation", torch.zeros(spec.shape) if perturbation is None else perturbation)

    def forward(self, images: Tensor) -> Tensor:
        delta, eps = self.perturbation[None], self.spec.eps
        if self.spec.norm == LINF.name:
            return delta.clamp(-eps, eps)
        return delta * (eps / L2.size(delta)).clamp(max=1)


class UanNetwork(Perturber):
    """The paper's five deconvolutions and three dense layers, with 256 units in the last hidden one for 1,024."""

    kind = "uan"

    def __init__(self, spec: PerturbationSpec) -> None:
        super().__init__(spec)
        widths = (256, 128, 64, 32, 3)
        self.layers = nn.Sequential(
            activated(nn.ConvTranspose2d(LATENT, widths[0], 3)),
            *(activated(nn.ConvTranspose2d(a, b, 3, 2, 1)) for a, b in itertools.pairwise(widths)),
            nn.Flatten(),
            nn.Linear(3 * 33 * 33, 512), nn.LayerNorm(512), nn.ReLU(),
            nn.Linear(512, 256), nn.LayerNorm(256), nn.ReLU(),
            nn.Linear(256, math.prod(tile_of(spec.shape))),
        )  # fmt: skip

    def raw(self, images: Tensor) -> Tensor:
        noise = 0.5 * torch.randn(len(images), LATENT, 1, 1, device=images.device)
        return tiled(self.layers(noise).view(-1, *tile_of(self.spec.shape)), self.spec.shape)


class NagNetwork(Perturber):
    """From uniform noise through a dense layer and three deconvolutions, with fresh noise at each scale."""

    kind = "nag"

    def __init__(self, spec: PerturbationSpec) -> None:
        super().__init__(spec)
        channels, *sides = tile_of(spec.shape)
        self.start = [32, *(math.ceil(side / 8) for side in sides)]
        self.dense = nn.Sequential(nn.Linear(LATENT, math.prod(self.start)), nn.ReLU())
        self.rises = nn.ModuleList(activated(nn.ConvTranspose2d(32 + 2, 32, 4, 2, 1)) for _ in range(2))
        self.last = nn.ConvTranspose2d(32, channels, 4, 2, 1)

    def raw(self, images: Tensor) -> Tensor:
        features = self.dense(2 * torch.rand(len(images), LATENT, device=images.device) - 1).view(-1, *self.start)
        for rise in self.rises:
            features = rise(torch.cat([features, 2 * torch.rand_like(features[:, :2]) - 1], 1))
        _, rows, columns = tile_of(self.spec.shape)
        return tiled(self.last(features)[..., :rows, :columns], self.spec.shape)


class _Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(activated(nn.Conv2d(width, width, 3, 1, 1)), nn.Conv2d(width, width, 3, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class GapNetwork(Perturber):
    """A small ResNet from a picture to a perturbation. The picture is one fixed tile of noise."""

    kind = "gap"
    picture: Tensor

    def __init__(self, spec: PerturbationSpec) -> None:
        super().__init__(spec)
        channels = spec.shape[0]
        self.layers = nn.Sequential(
            activated(nn.Conv2d(channels, 32, 5, 2, 2)),
            activated(nn.Conv2d(32, 64, 3, 2, 1)),
            *(_Residual(64) for _ in range(3)),
            activated(nn.ConvTranspose2d(64, 32, 4, 2, 1)),
            nn.Conv2d(32, 4 * channels, 3, 1, 1, bias=False),
            nn.PixelShuffle(2),
        )
        if not self.is_per_image:
            self.register_buffer("picture", torch.rand(1, *tile_of(spec.shape)))

    def raw(self, images: Tensor) -> Tensor:
        source = images if self.is_per_image else self.picture
        output = self.layers(2 * source - 1)[..., : source.shape[2], : source.shape[3]]
        return tiled(output, self.spec.shape)


class GapPerImage(GapNetwork):
    """The picture is the image itself."""

    kind = "gap-per-image"
    is_per_image = True


def load_perturbation(path: str | Path) -> Perturber:
    """A perturbation or a generator that `universal` saved."""
    return restore(path, Pattern, UanNetwork, NagNetwork, GapNetwork, GapPerImage)
