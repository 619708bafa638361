"""Small networks to train from scratch. A stored model names one of these, so their layers must not change."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from feint.errors import InputError

Layers = list[nn.Module]
WIDEST = 8  # feature maps are pooled down to this side before a dense layer reads them


def _unit(before: int, after: int, stride: int = 1, side: int = 3, activation: type[nn.Module] = nn.ReLU) -> Layers:
    return [nn.Conv2d(before, after, side, stride, side // 2, bias=False), nn.BatchNorm2d(after), activation()]


class _Block(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(*_unit(width, width, activation=nn.SiLU), *_unit(width, width)[:2])
        nn.init.zeros_(self.get_parameter("4.weight"))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.silu(x + super().forward(x))


class Centre(nn.Module):
    """Stands in for batch norm: without either, brightness is slow to learn."""

    def forward(self, x: Tensor) -> Tensor:
        return x - 0.5


class _ChannelsLast(nn.Module):
    """Flattened in this order, the gradient comes back in the layout that the convolutions train in."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1)


class AveragePool(nn.Module):
    """`nn.AdaptiveAvgPool2d`, for which MPS has no kernel unless the sizes divide."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.size = height, width

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2] % self.size[0] == 0 and x.shape[3] % self.size[1] == 0:
            return nn.functional.adaptive_avg_pool2d(x, self.size)
        rows, columns = (_windows(before, after).to(x) for before, after in zip(x.shape[2:], self.size, strict=True))
        return torch.einsum("nchw,hi,wj->ncij", x, rows, columns)


def _windows(before: int, after: int) -> Tensor:
    """(before, after): each column averages the places that its window overlaps."""
    places, windows = torch.arange(before)[:, None], torch.arange(after)
    overlaps = ((places + 1) * after > windows * before) & (places * after < (windows + 1) * before)
    return overlaps / overlaps.sum(0)


class MaxMin(nn.Module):
    """Sorts each channel of the first half with its partner in the second. It keeps the gradient's length."""

    def forward(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, 1)
        excess = (first - second).relu()  # several times faster to differentiate than maximum and minimum
        return torch.cat([second + excess, first - excess], 1)


class LengthPool(nn.Module):
    """The length of each 2 x 2 window. It keeps the gradient's length too."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.avg_pool2d(x.square(), 2, divisor_override=1).add_(1e-8).sqrt()


def _lenet(channels: int) -> Layers:
    return [Centre(), nn.Conv2d(channels, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2)]


def _nin(channels: int) -> Layers:
    def stage(before: int, width: int, side: int) -> Layers:
        return [*_unit(before, width, side=side), *_unit(width, width, side=1), *_unit(width, width, side=1)]

    layers = [*stage(channels, 48, 5), nn.MaxPool2d(2), *stage(48, 96, 5), nn.AvgPool2d(2), *stage(96, 96, 3)]
    return [*layers, nn.AdaptiveAvgPool2d(1)]


def _resnet(channels: int) -> Layers:
    return [*_unit(channels, 32, 2, 5, nn.SiLU), _Block(32), *_unit(32, 64, 2, 3, nn.SiLU), _Block(64)]


def _lipschitz_cnn(channels: int) -> Layers:
    # With more outputs than a window has values, or windows that do not overlap, no length is lost to the constraint.
    return [Centre(), nn.Conv2d(channels, 32, 4, 2, 1), MaxMin(), nn.Conv2d(32, 64, 2, 2), MaxMin()]


# The layers on the image, for a number of channels, and the widths of the hidden dense layers after them.
BODIES: dict[str, tuple[Callable[[int], Layers], list[int]]] = {
    "lenet": (_lenet, [500]),
    "mlp": (lambda channels: [Centre()], [500, 150]),
    "cnn": (lambda channels: [*_unit(channels, 16), nn.MaxPool2d(2), *_unit(16, 32), nn.MaxPool2d(2)], [64]),
    "nin": (_nin, []),
    "resnet": (_resnet, [256]),
    "lipschitz-mlp": (lambda channels: [Centre()], [128, 128, 128]),
    "lipschitz-cnn": (_lipschitz_cnn, [128]),
}


@dataclass(frozen=True)
class Architecture:
    """`shape` is (C, H, W)."""

    name: str
    shape: tuple[int, int, int]
    classes: int

    @property
    def is_lipschitz(self) -> bool:
        """Whether training keeps each output 1-Lipschitz in l2."""
        return self.name.startswith("lipschitz")


class Network(nn.Sequential):
    def __init__(self, architecture: Architecture) -> None:
        if architecture.name not in BODIES:
            raise InputError(f"Unknown network {architecture.name!r}; choose from {', '.join(BODIES)}.")
        body, widths = BODIES[architecture.name]
        layers = body(architecture.shape[0])
        try:
            features = nn.Sequential(*layers).eval()(torch.zeros(1, *architecture.shape))
        except RuntimeError as error:
            raise InputError(f"Images of {architecture.shape} are too small for {architecture.name}.") from error
        widest = WIDEST**2 if architecture.name.endswith("mlp") else WIDEST
        while architecture.is_lipschitz and min(features.shape[2:]) > widest:
            layers.append(LengthPool())
            features = layers[-1](features)
        if max(features.shape[2:]) > widest and not architecture.is_lipschitz:
            layers.append(AveragePool(min(widest, features.shape[2]), min(widest, features.shape[3])))
            features = layers[-1](features)
        layers += [_ChannelsLast(), nn.Flatten()] if architecture.name == "resnet" else [nn.Flatten()]
        for before, after in zip([features.numel(), *widths], [*widths, architecture.classes], strict=True):
            layers += [nn.Linear(before, after), MaxMin() if architecture.is_lipschitz else nn.ReLU()]
        super().__init__(*layers[:-1])
        for layer in layers if architecture.is_lipschitz else ():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight)
                nn.init.zeros_(layer.bias)
        self.train()
        self.architecture = architecture


def is_lipschitz(model: nn.Module) -> bool:
    return isinstance(model, Network) and model.architecture.is_lipschitz
