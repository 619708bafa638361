"""The ways to measure a perturbation, and the geometry that attacks need from each."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from feint.core.random import to_normal
from feint.core.rows import per_row, where_true
from feint.errors import InputError


@dataclass(frozen=True)
class Norm:
    """Every function takes and returns one row per image; `eps` has the shape (N, 1, 1, 1).

    size(delta): the length of a perturbation.
    dual(gradient): how much a linear score can gain from a perturbation of length 1.
    ascent(gradient): a step of length 1 along which that score rises.
    full_step(images, x, gradient, eps): a full-sized step from x for an iterative search within eps.
    project(images, x, eps): the point nearest to x that is within eps of the image and inside [0, 1].
    sample(uniforms, eps): a random perturbation of length at most eps, from uniform random numbers.
    """

    name: str
    size: Callable[[Tensor], Tensor] = field(repr=False)
    dual: Callable[[Tensor], Tensor] = field(repr=False)
    ascent: Callable[[Tensor], Tensor] = field(repr=False)
    full_step: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] = field(repr=False)
    project: Callable[[Tensor, Tensor, Tensor], Tensor] = field(repr=False)
    sample: Callable[[Tensor, Tensor], Tensor] = field(repr=False)

    def __reduce__(self) -> tuple[Callable[[str], "Norm"], tuple[str]]:
        return get_norm, (self.name,)  # norms are told apart by identity, also in a worker process


def usable(x: Tensor, direction: Tensor) -> Tensor:
    """`direction` without the entries that would push a pixel of x out of [0, 1]."""
    return direction.clamp(x.mul(-1e30).clamp_(max=0), (1 - x).clamp_(min=0).mul_(1e30))


def _largest(delta: Tensor) -> Tensor:
    return delta.flatten(1).abs().amax(1)


def _total(delta: Tensor) -> Tensor:
    return delta.flatten(1).abs().sum(1)


def _length(delta: Tensor) -> Tensor:
    # vector_norm adds up in a row on the CPU, and is off by 6e-5 on a photograph: enough to put an example outside eps.
    return delta.square().flatten(1).sum(1).sqrt_()


def _pixels(delta: Tensor) -> Tensor:
    return (delta != 0).any(1).flatten(1).sum(1).to(delta.dtype)


def unit(vector: Tensor, size: Callable[[Tensor], Tensor]) -> Tensor:
    return vector / per_row(size(vector).clamp_min(torch.finfo(vector.dtype).tiny), vector)


def _project_linf(images: Tensor, x: Tensor, eps: Tensor) -> Tensor:
    return x.clamp(images - eps, images + eps).clamp_(0, 1)


def _project_l2(images: Tensor, x: Tensor, eps: Tensor) -> Tensor:
    delta = x - images
    scale = (eps / per_row(_length(delta).clamp_min(torch.finfo(x.dtype).tiny), x)).clamp_(max=1)
    nearest = delta.mul_(scale).add_(images).clamp_(0, 1)
    short = where_true((scale.flatten() < 1) & (_length(nearest - images) < (1 - 1e-4) * eps.flatten()))
    if len(short) > 0:
        nearest[short] = _project_l2_at_the_box(images[short], x[short], eps[short])
    return nearest


def _project_l2_at_the_box(images: Tensor, x: Tensor, eps: Tensor) -> Tensor:
    """The nearest point is clip(images + t * delta) for the largest t <= 1 that stays in the ball.

    Its squared length is concave and piecewise linear in t^2, so Newton's method converges to that t
    from inside the ball and is exact once the set of clipped pixels stops changing.
    """
    delta = x - images
    wanted = delta.square().flatten(1)
    allowed = (x.clamp(0, 1) - images).square_().flatten(1)
    budget = eps.flatten(1).square()
    tiny = torch.finfo(x.dtype).tiny
    share = (budget / wanted.sum(1, keepdim=True).clamp_min(tiny)).clamp_(max=1)
    for _ in range(12):
        spent = torch.minimum(wanted * share, allowed)
        spare = budget - spent.sum(1, keepdim=True)
        unsettled = (spare > 2e-4 * budget) & (share < 1)
        if not unsettled.any():
            break
        slope = (allowed - spent).sign_().mul_(wanted).sum(1, keepdim=True)
        share = (share + unsettled * spare / slope.clamp_min(tiny)).clamp_(max=1)
    return torch.addcmul(images, delta, per_row(share.sqrt(), x)).clamp_(0, 1)


def _project_l1(images: Tensor, x: Tensor, eps: Tensor) -> Tensor:
    """Shrink every entry by one threshold, found by bisection, and clip to the box."""
    delta = (x - images).flatten(1)
    wanted, allowed = delta.abs(), (x.clamp(0, 1) - images).abs_().flatten(1)
    budget, zero = eps.flatten(1), delta.new_zeros(())

    def shrunk(threshold: Tensor) -> Tensor:
        return (wanted - threshold).clamp_(zero, allowed)

    low, width = torch.zeros_like(budget), wanted.amax(1, keepdim=True)
    for _ in range(12 if x.dtype == torch.float32 else 40):
        width = width / 2
        low = low + width * (shrunk(low + width).sum(1, keepdim=True) > budget)
    outside, inside = shrunk(low), shrunk(low + width)
    spare, span = budget - inside.sum(1, keepdim=True), (outside - inside).sum(1, keepdim=True)
    amount = torch.lerp(inside, outside, (spare / span.clamp_min(1e-30)).clamp_(0, 1))
    return (images + amount.copysign_(delta).view_as(x)).clamp_(0, 1)


def _top_pixels(merit: Tensor, count: Tensor) -> Tensor:
    """A mask, shaped like `merit` (N, 1, H, W), of each image's `count` best pixels."""
    flat, count = merit.flatten(1), count.flatten(1).floor()
    most = int(count.max().clamp(max=flat.shape[1])) if len(flat) else 0
    kept = torch.arange(most, device=flat.device) < count
    return torch.zeros_like(flat, dtype=torch.bool).scatter_(1, flat.topk(most).indices, kept).view_as(merit)


def _project_l0(images: Tensor, x: Tensor, eps: Tensor) -> Tensor:
    clipped = x.clamp(0, 1)
    gain = ((x - images).square_() - (x - clipped).square_()).sum(1, keepdim=True)
    return torch.where(_top_pixels(gain, eps), clipped, images)


def _ascent_l1(gradient: Tensor) -> Tensor:
    # The steepest step moves one entry, which the box stops at once. A cube spreads it over the steepest few.
    return unit(unit(gradient, _largest).pow_(3), _total)


def _full_step_l1(images: Tensor, x: Tensor, gradient: Tensor, eps: Tensor) -> Tensor:
    # A dense step as large as the largest entry lets any entry replace one in use; projecting makes it sparse again.
    height = torch.maximum(per_row(_largest(x - images), x), eps.clamp(max=1) / 8)
    return _full_step_l0(images, x, gradient, eps).mul_(height)


def _full_step_l0(images: Tensor, x: Tensor, gradient: Tensor, eps: Tensor) -> Tensor:
    # Entries that x has saturated keep their gradient, or the projection would drop them.
    return unit(usable(images, gradient), _largest)


def _ascent_l0(gradient: Tensor) -> Tensor:
    gain = gradient.abs().sum(1, keepdim=True)
    return gradient.sign() * _top_pixels(gain, gain.new_ones(len(gain), 1))


def _sample_l0(uniforms: Tensor, eps: Tensor) -> Tensor:
    # The low digits of a draw are independent of its high ones, so one draw gives place and colour.
    return (2 * (uniforms * 256).frac() - 1) * _top_pixels(uniforms[:, :1], eps)


LINF = Norm(
    "linf",
    size=_largest,
    dual=_total,
    ascent=torch.sign,
    full_step=lambda images, x, gradient, eps: gradient.sign().mul_(eps),
    project=_project_linf,
    sample=lambda uniforms, eps: (2 * uniforms - 1) * eps,
)
L2 = Norm(
    "l2",
    size=_length,
    dual=_length,
    ascent=lambda gradient: unit(gradient, _length),
    full_step=lambda images, x, gradient, eps: unit(usable(x, gradient), _length).mul_(eps),
    project=_project_l2,
    sample=lambda uniforms, eps: unit(to_normal(uniforms), _length) * eps,
)
L1 = Norm(
    "l1",
    size=_total,
    dual=_largest,
    ascent=_ascent_l1,
    full_step=_full_step_l1,
    project=_project_l1,
    sample=lambda uniforms, eps: _ascent_l1(to_normal(uniforms)) * eps,
)
L0 = Norm(
    "l0",
    size=_pixels,
    dual=lambda gradient: _largest(gradient.abs().sum(1)),
    ascent=_ascent_l0,
    full_step=_full_step_l0,
    project=_project_l0,
    sample=_sample_l0,
)
NORMS = {norm.name: norm for norm in (LINF, L2, L1, L0)}


def get_norm(norm: str | Norm) -> Norm:
    if isinstance(norm, Norm):
        return norm
    if str(norm).lower() not in NORMS:
        raise InputError(f"Unknown norm {norm!r}; choose from {', '.join(NORMS)}.")
    return NORMS[norm.lower()]


def within(size: Tensor, eps: Tensor | float) -> Tensor:
    """`size <= eps`, but for the rounding of adding a perturbation to a pixel."""
    return size <= eps * (1 + 4e-6) + 2e-7
