"""BPDA: a differentiable stand-in, in the backward pass only, for a step without a gradient (Athalye et al., 2018)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from feint.engine import calls
from feint.engine.calls import Arguments, Keywords


def straight_through(name: str, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
    """Make the call as if rounding and detaching were the identity."""
    x, kind = args[0] if args else None, name.rstrip("_")
    if not isinstance(x, Tensor) or not x.requires_grad:
        return function(*args, **kwargs)
    if kind in calls.DETACHMENTS:
        return x.clone()
    if kind not in calls.ROUNDINGS and not kwargs.get("rounding_mode"):
        return function(*args, **kwargs)
    smooth = x / args[1] if "div" in kind else x
    result = function(x.detach().clone(), *args[1:], **kwargs) + (smooth - smooth.detach())
    return x.copy_(result) if name.endswith("_") else result


@dataclass(frozen=True, eq=False)
class LinearBPDA:
    """Stands in for all that precedes the first layer, such as a JPEG round trip: a resize and a channel mix."""

    mix: Tensor
    size: tuple[int, int]

    @classmethod
    def fit(cls, images: Tensor, entry: Tensor) -> "LinearBPDA | None":
        """Least squares from `images` to `entry`, the values that the first layer was given for them."""
        if entry.dim() != 4 and entry.numel() == images.numel():
            entry = entry.reshape(images.shape)
        if entry.dim() != 4 or len(entry) != len(images):
            return None
        size = entry.shape[2], entry.shape[3]
        source, target = (t.cpu().double().transpose(0, 1).flatten(1) for t in (_resized(images, size), entry))
        source = source - source.mean(1, keepdim=True)
        # Channels are strongly correlated, so a free fit would smear noise across them. Take one source each.
        covariance, power = target @ source.T, source.square().sum(1).clamp_min(1e-12)
        preference = covariance.square() / power * (1 + 1e-6 * torch.eye(len(target), len(source)))
        chosen = functional.one_hot(preference.argmax(1), len(source)) if len(target) >= len(source) else 1
        return cls((covariance / power * chosen).to(images), size)

    def attach(self, entry: Tensor, x: Tensor) -> Tensor:
        link = torch.einsum("oc,nchw->nohw", self.mix, _resized(x, self.size)).reshape(entry.shape)
        return entry.detach() + (link - link.detach()).to(entry.dtype)


def _resized(x: Tensor, size: tuple[int, int]) -> Tensor:
    return x if x.shape[2:] == size else functional.interpolate(x, size, mode="bilinear")
