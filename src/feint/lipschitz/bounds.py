"""Upper bounds on a network's Lipschitz constant in l2, from its weights as they are."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from feint.core.classifier import Classifier
from feint.core.modules import has_hooks
from feint.engine.evaluator import Evaluator
from feint.engine.outputs import Reading, as_table
from feint.engine.smoothing import pair
from feint.errors import InputError
from feint.models.networks import Centre, LengthPool, MaxMin, Network

ROUNDING = 1e-6  # far above the error of a float64 SVD
# Types are matched exactly: a subclass may compute anything.
CHAINS = nn.Sequential, Network
RESHAPES = nn.Identity, nn.Flatten, nn.Unflatten, nn.Dropout, nn.Dropout2d
SOFTMAXES = nn.Softmax, nn.LogSoftmax
ONE_LIPSCHITZ = *RESHAPES, nn.ReLU, nn.ReLU6, nn.Tanh
ONE_LIPSCHITZ += nn.PixelShuffle, nn.PixelUnshuffle, Centre, MaxMin, LengthPool  # type: ignore[assignment]


class Uncertifiable(InputError):
    """The model has a part with no known bound."""


@dataclass(frozen=True)
class Bound:
    """The features move by at most `slope` times as far as the image. `head`, if known, makes them logits.

    With `squashed`, the model's last softmax or sigmoid is left out of the `layers`.
    """

    slope: float
    head: Tensor | None
    layers: Sequence[nn.Module]
    squashed: bool

    def radius(self, evaluator: Evaluator, images: Tensor, labels: Tensor) -> Tensor:
        """The l2 distance within which the label stays ahead by more than float rounding; 0 where it is not ahead."""
        # The logits come from the very layers that were bounded, however feint reads the model's own output.
        parts = evaluator.in_chunks("scores", lambda rows: self._logits(evaluator, images[rows]), len(images), True)
        logits = torch.cat(parts)
        # Probabilities round a margin that is this small to a tie, whatever the logits' size.
        is_rounded = self.squashed or evaluator.info.reading.probabilities
        slack = evaluator.slack(logits) + is_rounded * 16 * torch.finfo(logits.dtype).eps
        gaps = (logits.gather(1, labels[:, None]) - logits - slack[:, None]).cpu().double()
        spans = torch.tensor(math.sqrt(2)) if self.head is None else _distances(self.head, labels.cpu())
        radii = (gaps / (self.slope * spans)).scatter(1, labels.cpu()[:, None], torch.inf).amin(1)
        return (radii * (1 - ROUNDING)).nan_to_num(0, torch.inf, 0).clamp_min(0).to(logits)

    def _logits(self, evaluator: Evaluator, x: Tensor) -> Tensor:
        evaluator.passes.forward += (count := len(x))
        for layer in self.layers:
            x = _through(layer, x.clone() if layer is self.layers[0] else x, evaluator.classifier)
        table = as_table(x, count)
        is_probability = table.shape[1] == 1 and evaluator.info.reading.probabilities and not self.squashed
        return Reading().logits(table - 0.5 if is_probability else table)


def _through(layer: nn.Module, x: Tensor, classifier: Classifier) -> Tensor:
    if isinstance(layer, Classifier):
        return layer.normalised(x)
    return layer(x.to(classifier.device, classifier.dtype or x.dtype))


def _distances(head: Tensor, rows: Tensor) -> Tensor:
    distinct, inverse = rows.unique(return_inverse=True)
    return torch.cdist(head[distinct], head, compute_mode="donot_use_mm_for_euclid_dist")[inverse]


def bound(classifier: Classifier, sample: Tensor, *, estimate: bool = False) -> Bound:
    """The bound for images like `sample`, with the model in eval mode.

    `estimate` looks at one frequency of each convolution only. That is quick, is no proof, and is never
    above the real bound.
    """
    if classifier.dtype not in (None, torch.float32, torch.float64):
        raise Uncertifiable(f"Rounding in {classifier.dtype} is too coarse for a certificate; certify model.float().")
    parts = list(_chain(classifier))
    _drop_reshapes(parts)
    squash = parts.pop() if type(parts[-1]) in (*SOFTMAXES, nn.Sigmoid) else None
    for part in parts:
        _rule(part)
    inputs = [sample[:1].clone()]
    for part in parts:
        inputs.append(_through(part, inputs[-1].clone(), classifier))
    scores = inputs[-1]
    if squash is not None and not _keeps_the_answer(squash, scores):
        _rule(squash)
        parts, squash = [*parts, squash], None
    elif squash is not None:
        _drop_reshapes(parts)

    slope, head = 1.0, None
    for place, (part, x) in enumerate(zip(parts, inputs, strict=False), 1):
        if isinstance(part, Classifier):
            slope *= _normalisation(part, x)
        elif place == len(parts) and isinstance(part, nn.Linear) and x.dim() == 2 and len(x) == 1:
            head = _weight(part)
            head = torch.cat([0 * head, head]) if len(head) == 1 else head
        else:
            slope *= _convolution(part, x, estimate) if isinstance(part, nn.Conv2d) else _rule(part)(part, x)
    return Bound(slope * (1 + ROUNDING), head, parts, squash is not None)


def _drop_reshapes(parts: list[Any]) -> None:
    while type(parts[-1]) in RESHAPES:
        parts.pop()


def _keeps_the_answer(squash: Any, scores: Tensor) -> bool:
    """Whether the top class is the same after it. Several sigmoids saturate, and then tie."""
    if type(squash) is nn.Sigmoid:
        return scores.numel() == 1
    return squash.dim is not None and scores.dim() > 1 and scores.shape[squash.dim] == scores.numel() > 1


def _normalisation(classifier: Classifier, x: Tensor) -> float:
    """Statistics for three channels make three copies of a grey image."""
    if classifier.std is None:
        return 1.0
    gains = 1 / classifier.std.cpu().double().expand_as(classifier.normalised(x)[:, :, :1, :1].cpu())
    return float(gains.norm() if x.shape[1] == 1 else gains.max())


def _kind(module: nn.Module) -> str:
    """The name of one of deel-torchlip's own classes; empty for any other."""
    kind = parametrize.type_before_parametrizations(module)
    return kind.__name__ if kind.__module__.startswith("deel.torchlip.") else ""


def _chain(module: nn.Module) -> Iterator[Any]:
    if has_hooks(module) or "forward" in vars(module):
        raise Uncertifiable(
            f"{type(module).__name__} cannot be certified: a hook or a patch may change what it computes."
        )
    if type(module) is Classifier:
        yield module
        yield from _chain(module.model)
    elif type(module) in CHAINS or _kind(module) == "Sequential":
        for child in module:  # type: ignore[attr-defined]  # unlike children(), this repeats a layer that is used twice
            yield from _chain(child)
    else:
        yield module


def _rule(module: nn.Module) -> Callable[[Any, Tensor], float]:
    kind = parametrize.type_before_parametrizations(module)
    if kind in ONE_LIPSCHITZ or kind is Classifier:
        return lambda module, x: 1.0
    if rule := RULES.get(_kind(module) or kind):
        return rule
    raise Uncertifiable(
        f"{kind.__name__} is not a layer that feint can bound, so this model has no Lipschitz certificate; "
        "randomized smoothing (--sigma, or sigma=) works for any model."
    )


def _weight(module: Any) -> Tensor:
    weight = module.weight.detach().cpu().double()
    if not weight.isfinite().all():
        raise Uncertifiable(f"{type(module).__name__} has weights that are not finite.")
    return weight


def _dense(module: nn.Linear, x: Tensor) -> float:
    return float(torch.linalg.matrix_norm(_weight(module), 2))


def _convolution(module: nn.Conv2d, x: Tensor, estimate: bool = False) -> float:
    """The largest singular value over the frequencies of a torus that holds the padded input.

    A convolution with zero padding is a part of the matrix of the one on that torus. A stride is first
    turned into channels.
    """
    mode = getattr(module, "old_padding_mode", module.padding_mode)
    pads = [sum(module._reversed_padding_repeated_twice[start : start + 2]) for start in (2, 0)]
    if mode == "zeros" and not isinstance(module.padding, str):  # it may have been set after construction
        pads = [2 * side for side in pair(module.padding)]
    is_short = all(p < k for p, k in zip(pads, module.kernel_size, strict=True))
    wraps = mode == "circular" and pair(module.stride) == [1, 1] and is_short
    if module.dilation != (1, 1) or (any(pads) and mode != "zeros" and not wraps) or mode == "symmetric":
        raise Uncertifiable(f"Conv2d cannot be bounded with dilation, or with this {mode} padding.")
    kernel, (down, across) = _weight(module), pair(module.stride)
    kernel = functional.pad(kernel, (0, -kernel.shape[3] % across, 0, -kernel.shape[2] % down))
    kernel = kernel.unflatten(3, (-1, across)).unflatten(2, (-1, down)).permute(0, 1, 3, 5, 2, 4).flatten(1, 3)
    padded = [math.ceil((n + p) / s) for n, p, s in zip(x.shape[2:], pads, (down, across), strict=True)]
    sides = x.shape[2:] if wraps else padded
    turns = [
        torch.arange(1 if estimate or taps == 1 else side)[:, None] * torch.arange(taps, dtype=torch.float64) / side
        for side, taps in zip(sides, kernel.shape[2:], strict=True)
    ]
    rows, columns = (torch.exp(2j * math.pi * turn) for turn in turns)
    groups = kernel.unflatten(0, (module.groups, -1)).to(rows.dtype)
    spectra = (torch.einsum("goiyx,y,fx->fgoi", groups, row, columns) for row in rows[: len(rows) // 2 + 1])
    return max(float(torch.linalg.matrix_norm(spectrum, 2).max()) for spectrum in spectra)


def _batch_norm(module: Any, x: Tensor) -> float:
    if module.running_var is None:
        raise Uncertifiable("Batch norm without running statistics cannot be bounded.")
    gain = (module.running_var.cpu().double() + module.eps).rsqrt() * (1 if module.weight is None else _weight(module))
    return float(gain.abs().max())


def _window(module: Any) -> tuple[int, int]:
    """A pooling window's area, and the most windows that one pixel is in."""
    if getattr(module, "dilation", 1) not in (1, (1, 1)):
        raise Uncertifiable("Pooling with dilation cannot be bounded.")
    kernel, stride = pair(module.kernel_size), pair(module.stride or module.kernel_size)
    return math.prod(kernel), math.prod(math.ceil(k / s) for k, s in zip(kernel, stride, strict=True))


def _average(module: Any, x: Tensor) -> float:
    area, overlap = _window(module)
    has_short_windows = module.ceil_mode or not module.count_include_pad
    divisor = module.divisor_override or (math.sqrt(area) if has_short_windows else area)
    return math.sqrt(overlap * area) / abs(divisor)


def _global_average(module: Any, x: Tensor) -> float:
    if module(x).shape[2:] != (1, 1):
        raise Uncertifiable("AdaptiveAvgPool2d can be bounded only if it gives one value per channel.")
    return 1 / math.sqrt(x[0, 0].numel())


def _lengths(module: Any, x: Tensor) -> float:
    if module.norm_type != 2 or module.ceil_mode:
        raise Uncertifiable("LPPool2d can be bounded only with the power 2, and without ceil_mode.")
    return math.sqrt(_window(module)[1])


def _scaled(rule: Callable[[Any, Tensor], float]) -> Callable[[Any, Tensor], float]:
    return lambda module, x: rule(module, x) * abs(module._coefficient_lip)


RULES: dict[type | str, Callable[[Any, Tensor], float]] = {
    nn.Linear: _dense,
    nn.Conv2d: _convolution,
    nn.BatchNorm1d: _batch_norm,
    nn.BatchNorm2d: _batch_norm,
    nn.LeakyReLU: lambda module, x: max(1, abs(module.negative_slope)),
    nn.Sigmoid: lambda module, x: 0.25,
    nn.SiLU: lambda module, x: 1.1,
    nn.GELU: lambda module, x: 1.13,
    nn.MaxPool2d: lambda module, x: math.sqrt(_window(module)[1]),
    nn.AvgPool2d: _average,
    nn.AdaptiveAvgPool2d: _global_average,
    nn.LPPool2d: _lengths,
    **dict.fromkeys(["SpectralLinear", "FrobeniusLinear"], _dense),
    **dict.fromkeys(["SpectralConv2d", "FrobeniusConv2d"], _convolution),
    **dict.fromkeys(["GroupSort", "GroupSort2", "FullSort"], _scaled(lambda module, x: 1.0)),
    "ScaledL2NormPool2d": _scaled(_lengths),
    "ScaledAvgPool2d": _scaled(lambda module, x: _average(module, x) * module.scalingFactor),
}
