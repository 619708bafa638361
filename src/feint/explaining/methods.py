"""The attribution methods: Captum's, run on the fast path."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.core import random
from feint.core.classifier import Classifier, explanation_in, scores_in
from feint.engine.evaluator import Evaluator
from feint.engine.outputs import as_table
from feint.engine.retry import Again
from feint.errors import InputError
from feint.explaining.guided_backprop import Guided
from feint.explaining.target_layer import LayerHook, TargetLayer, find_target_layer

GradientMethod = Literal["saliency", "smoothgrad", "integrated-gradients", "gradient-x-input", "guided-backprop"]
Method = Literal["auto", GradientMethod, "occlusion", "gradcam", "own", "random"]
METHODS: tuple[Method, ...] = get_args(Method)
ONE_PASS = "saliency", "gradient-x-input", "guided-backprop", "gradcam"

LACKS = {
    "own": "returns no maps",
    "gradcam": "has no feature maps that depend on the image and get a gradient",
    "guided-backprop": "has no ReLU or other rectifier that feint can guide, so the map would be the plain gradient",
}


def _captum() -> Any:
    return import_module("captum.attr")  # it takes a second, which most runs need not spend


@dataclass(frozen=True)
class Explainer:
    """A method and its settings. `signed` keeps the evidence against the class in a Grad-CAM map."""

    method: Method = "auto"
    samples: int = 50
    noise: float = 0.2
    steps: int = 50
    window: int | None = None
    signed: bool = False
    layer: str | None = None

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(f"Unknown explanation {self.method!r}; choose from {', '.join(METHODS)}.")
        if min(self.samples, self.steps - 1, self.window or 1) < 1 or self.window == 0 or not self.noise >= 0:
            raise InputError("samples and window must be at least 1, steps at least 2, and noise at least 0.")

    def __call__(
        self, evaluator: Evaluator, x: Tensor, classes: Tensor | None, keys: Tensor, precise: bool, again: Again | None
    ) -> tuple[Tensor, Tensor]:
        """Logits (N, K) and maps (N, H, W). A method of one pass needs no `classes`; it takes the model's own."""
        method = self.resolved(evaluator)
        if method == "own":
            return _own(evaluator, x, again)
        chunks, maps = self._attributed(evaluator, x, classes, keys, precise)
        if method in ONE_PASS and not evaluator.info.noisy:
            return torch.cat([chunk.logits for chunk in chunks]), maps
        return evaluator.scores(x, precise, again), maps

    def maps(self, evaluator: Evaluator, x: Tensor, classes: Tensor, keys: Tensor, precise: bool) -> Tensor:
        if self.resolved(evaluator) == "own":
            return _own(evaluator, x, None)[1]
        return self._attributed(evaluator, x, classes, keys, precise)[1]

    def _attributed(
        self, evaluator: Evaluator, x: Tensor, classes: Tensor | None, keys: Tensor, precise: bool
    ) -> tuple[Sequence["_Chunk"], Tensor]:
        method = self.resolved(evaluator)

        def work(rows: slice) -> tuple[_Chunk, Tensor]:
            chunk = _Chunk(evaluator, x[rows], None if classes is None else classes[rows], keys[rows], precise)
            return chunk, _ATTRIBUTIONS[method](chunk, self).detach().mean(1).to(x.dtype).nan_to_num(0, 0, 0)

        kind = "gradients" if method in get_args(GradientMethod) else "scores"
        chunks, maps = zip(*evaluator.in_chunks(kind, work, len(x), precise), strict=True)
        return chunks, torch.cat(maps)

    def resolved(self, evaluator: Evaluator) -> Method:
        """The method, if this model allows it. `auto` is the model's own maps, or Grad-CAM, or the next best."""
        if self.method == "auto":
            preferred: tuple[Method, ...] = "own", "gradcam", "saliency", "occlusion"
            return next(method for method in preferred if self.allows(evaluator, method))
        if not self.allows(evaluator, self.method):
            lack, others = LACKS.get(self.method, "gives too little"), ", ".join(self.available(evaluator))
            raise InputError(f"{self.method} cannot be used: the model {lack}. Choose from {others}.")
        return self.method

    def available(self, evaluator: Evaluator) -> list[Method]:
        return [method for method in METHODS[1:] if self.allows(evaluator, method)]

    def allows(self, evaluator: Evaluator, method: Method) -> bool:
        if evaluator.access == "labels":
            raise InputError("A model that gives only labels cannot be explained.")
        if method == "own":
            return evaluator.info.explains
        if evaluator.classifier.opaque:
            return method in ("occlusion", "random")
        if method == "gradcam":
            return _target_layer(evaluator, self.layer) is not None
        return method != "guided-backprop" or _can_be_guided(evaluator)


def _trial(evaluator: Evaluator, x: Tensor, mode: Any) -> Tensor:
    """A score from both the top and the bottom logit, since one of them may be a constant."""
    with torch.no_grad():  # these are chosen on first use, by passes that need no graph
        evaluator.settle_paths()
    logits = evaluator.differentiable(x, True, mode)
    return logits.max(1).values - 0.5 * logits.min(1).values


def _target_layer(evaluator: Evaluator, layer: str | None) -> TargetLayer | None:
    if layer not in (targets := evaluator.memo.setdefault(TargetLayer, {})):
        module = None if layer is None else _module(evaluator.classifier, layer)
        if module is not None:  # on the fast path, a convolution's output has the next batch norm in it
            evaluator.settle_paths(fast=False)
        with evaluator.setting_up():
            targets[layer] = find_target_layer(partial(_trial, evaluator), evaluator.info.images[:1], module)
    if layer is not None and targets[layer] is None:
        raise InputError(
            f"The layer {layer!r} gives no feature maps or patch tokens that depend on the image and lead to the "
            "scores; name another, or none."
        )
    return targets[layer]


def _module(model: nn.Module, name: str) -> nn.Module:
    """The module with this name in the user's model, or in a Classifier round it."""
    modules = dict(model.named_modules(remove_duplicate=False))
    while isinstance(model, Classifier):
        model = model.get_submodule("model")
        modules |= dict(model.named_modules(remove_duplicate=False))
    if name not in modules:
        nearest = difflib.get_close_matches(name, [known for known, _ in model.named_modules() if known], 5, 0)
        raise InputError(f"The model has no layer {name!r}; the nearest in named_modules() are {', '.join(nearest)}.")
    if isinstance(modules[name], torch.jit.ScriptModule):
        raise InputError(f"The layer {name!r} is TorchScript, which hides its output; give the model as Python code.")
    return modules[name]


def _can_be_guided(evaluator: Evaluator) -> bool:
    if Guided not in evaluator.memo:
        with evaluator.setting_up(), torch.enable_grad():
            x = evaluator.info.images[:1].detach().requires_grad_()
            if (score := _trial(evaluator, x, guided := Guided())).requires_grad:
                torch.autograd.grad(score, x, allow_unused=True)
        evaluator.memo[Guided] = guided.used
    return evaluator.memo[Guided]


def _own(evaluator: Evaluator, x: Tensor, again: Again | None) -> tuple[Tensor, Tensor]:
    def call(some: Tensor) -> Tensor:
        evaluator.passes.forward += len(some)
        answer = evaluator.classifier.answer(some.clone())
        maps = explanation_in(answer)
        assert maps is not None, "the model returned no explanation"
        maps = _enlarged(maps.to(some).reshape(len(some), -1, *maps.shape[-2:]).mean(1, keepdim=True), some)
        logits = evaluator.info.reading.logits(as_table(scores_in(answer), len(some)))
        return torch.cat([logits.to(some), maps.flatten(1)], 1)

    def work(rows: slice) -> Tensor:
        return evaluator.retried(call, x, rows, again, evaluator.classes + x[0, 0].numel())

    table = torch.cat(evaluator.in_chunks("scores", work, len(x), True))
    return table[:, : evaluator.classes], table[:, evaluator.classes :].nan_to_num(0, 0, 0).reshape(x[:, 0].shape)


def _enlarged(maps: Tensor, images: Tensor) -> Tensor:
    return functional.interpolate(maps.to(images.dtype), images.shape[2:], mode="bilinear")


@dataclass
class _Chunk:
    """One chunk of images. `logits` are those of the last pass."""

    evaluator: Evaluator
    images: Tensor
    classes: Tensor | None
    keys: Tensor
    precise: bool

    def forward(self, x: Tensor, mode: Any = None) -> Tensor:
        logits = self.evaluator.differentiable(x, self.precise, mode)
        self.logits = logits.detach()
        if not logits.requires_grad:
            raise InputError("The model gives no gradient to explain it with; use occlusion.")
        return self.evidence(logits)

    def evidence(self, logits: Tensor) -> Tensor:
        """A single output speaks for class 1, and its negative for class 0, whose own logit is a constant."""
        return logits - logits.flip(1) if self.evaluator.info.single else logits

    def score(self, x: Tensor, mode: Any = None) -> Tensor:
        logits = self.forward(x, mode)
        return logits.gather(1, (logits.argmax(1) if self.classes is None else self.classes)[:, None])[:, 0]

    def gradient(self, x: Tensor, mode: Any = None) -> Tensor:
        saliency = _captum().Saliency(lambda x: self.score(x, mode))
        return saliency.attribute(x.detach().requires_grad_(), abs=False)

    def normal(self, number: int) -> Tensor:
        uniforms = random.uniform(random.derive(self.keys, number), self.images.shape[1:], self.images.dtype)
        return random.to_normal(uniforms)


def _smoothgrad(chunk: _Chunk, settings: Explainer) -> Tensor:
    # Captum's NoiseTunnel draws from torch's generator, which would tie an image's noise to its batch.
    noisy = (chunk.images + settings.noise * chunk.normal(number) for number in range(settings.samples))
    return (sum(map(chunk.gradient, noisy), torch.zeros_like(chunk.images)) / settings.samples).abs()


def _integrated(chunk: _Chunk, settings: Explainer) -> Tensor:
    method, size = _captum().IntegratedGradients(lambda x: chunk.forward(x)), max(8, len(chunk.images))
    return method.attribute(chunk.images, target=chunk.classes, n_steps=settings.steps, internal_batch_size=size)


def _occlusion(chunk: _Chunk, settings: Explainer) -> Tensor:
    count, channels, height, width = chunk.images.shape
    window = (channels, *(min(side, settings.window or -(-side // 8)) for side in (height, width)))
    method = _captum().Occlusion(lambda x: chunk.evidence(chunk.evaluator.scores(x, chunk.precise)))
    at_once = max(1, 8 // count)
    return method.attribute(chunk.images, window, window, target=chunk.classes, perturbations_per_eval=at_once)


def _gradcam(chunk: _Chunk, settings: Explainer) -> Tensor:
    target = _target_layer(chunk.evaluator, settings.layer)
    assert target is not None
    hook = LayerHook(target)
    # Detached, so that nothing before the hook is kept for a backward pass.
    method = _captum().LayerGradCam(lambda x: chunk.score(x.detach(), hook), hook.layer)
    maps = method.attribute(chunk.images, relu_attributions=not settings.signed)
    return _enlarged(maps.detach(), chunk.images)


_ATTRIBUTIONS: dict[Method, Callable[[_Chunk, Explainer], Tensor]] = {
    "saliency": lambda chunk, _: chunk.gradient(chunk.images).abs(),
    "smoothgrad": _smoothgrad,
    "integrated-gradients": _integrated,
    "gradient-x-input": lambda chunk, _: chunk.gradient(chunk.images) * chunk.images,
    "guided-backprop": lambda chunk, _: chunk.gradient(chunk.images, Guided()),
    "occlusion": _occlusion,
    "gradcam": _gradcam,
    "random": lambda chunk, _: random.uniform(chunk.keys, (1, *chunk.images.shape[2:]), chunk.images.dtype),
}
