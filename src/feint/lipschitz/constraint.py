"""A built-in 1-Lipschitz network on deel-torchlip's layers while it trains, and on plain ones otherwise."""

import math
from functools import partial

import torch
from deel import torchlip
from torch import Tensor, nn
from torch.nn.utils import parametrize

from feint.models.networks import Network

# torchlip takes one. That can miss a singular value that a step has just raised, and Björck's iteration then diverges.
POWER_ITERATIONS = 8


@torch.no_grad()
def constrain(network: Network) -> None:
    """Orthogonal layers, and a last one with rows of length 1."""
    for place, plain in enumerate(network):
        if isinstance(plain, nn.Conv2d):
            shape = plain.in_channels, plain.out_channels, plain.kernel_size, plain.stride, plain.padding
            layer = torchlip.SpectralConv2d(*shape)
        elif isinstance(plain, nn.Linear) and place == len(network) - 1:
            layer = torchlip.FrobeniusLinear(plain.in_features, plain.out_features)
        elif isinstance(plain, nn.Linear):
            layer = torchlip.SpectralLinear(plain.in_features, plain.out_features)
        else:
            continue
        layer.to(plain.weight.device, plain.weight.dtype).bias.copy_(plain.bias)
        layer.parametrizations.weight.original.copy_(plain.weight)
        if not isinstance(layer, torchlip.FrobeniusLinear):
            layer.parametrizations.weight[0].n_power_iterations = POWER_ITERATIONS
        network[place] = layer
    renew_weights(network)


@torch.no_grad()
def release(network: Network) -> None:
    for place, layer in enumerate(network):
        if parametrize.is_parametrized(layer):
            network[place] = layer.vanilla_export()  # type: ignore[operator]


@torch.no_grad()
def renew_weights(model: nn.Module) -> None:
    """In eval mode these layers reuse the weights of their last training pass, which are one step old."""
    for layer in filter(parametrize.is_parametrized, model.modules()):
        for steps in layer.parametrizations.values():  # type: ignore[operator]
            was_training = steps.training
            steps.train()()
            steps.train(was_training)


def keep_orthogonal(model: nn.Module, optimiser: torch.optim.Optimizer) -> None:
    """Take each step from the orthogonal weights. Then a few of Björck's iterations suffice, and not fifteen."""
    latest: dict[Tensor, Tensor] = {}

    def note(free: Tensor, module: nn.Module, inputs: object, weight: Tensor) -> None:
        latest[free] = weight.detach()

    def start_from_them(*arguments: object) -> None:
        for free, weight in latest.items():
            free.data.copy_(weight * (math.sqrt(min(len(weight), weight[0].numel())) / weight.norm()))

    for layer in model.modules():
        if isinstance(layer, torchlip.SpectralLinear | torchlip.SpectralConv2d):
            layer.parametrizations.weight.register_forward_hook(partial(note, layer.parametrizations.weight.original))
    optimiser.register_step_pre_hook(start_from_them)
