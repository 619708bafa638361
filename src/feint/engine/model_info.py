"""What two images show about a model: how to read its output, and what would mask its gradients."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from feint.core.classifier import Classifier, explanation_in, scores_in
from feint.core.modules import has_hooks
from feint.core.random import random_state, seeded
from feint.engine.isolation import buffers_kept, saved_attributes, without_checkpointing
from feint.engine.outputs import LabelReading, Reading, as_table
from feint.engine.retry import retried
from feint.engine.trace import Trace
from feint.errors import InputError, ModelError, first_line

# A fair coin shows one side this often in a row once in 65,000 times. More repeats catch rarer events.
REPEATS, REPEATS_AFTER_A_DRAW = 16, 64
MOST_PIXELS = 2048**2
LIBRARIES = "torch.nn.", "torch.ao.", "torchvision.", "timm.", "transformers.", "feint."  # a graph is the user's code
BATCH_DEPENDENCE = "batch norm without running statistics, or a softmax over the first dimension"


@dataclass(frozen=True)
class ModelInfo:
    """`logits` are those of `images`. The inspection took so many `passes`."""

    images: Tensor
    probe: Tensor  # the first image, dithered, with some black, mid-grey and white pixels
    trace: Trace
    reading: Reading | LabelReading
    logits: Tensor
    passes: int
    rounding: float  # how far scores may move with the batch size, as a share of their size
    noisy: bool
    per_image: bool  # images go through the model one at a time
    stateful: bool  # a pass writes to the model's buffers, or to other tensors that change its next answer
    checkpoints: bool  # the model recomputes activations in its backward pass
    connected: bool = False  # autograd links the scores to the image
    squash: str | None = None  # the softmax or sigmoid whose result the model returns untouched
    constant: bool = False
    explains: bool = False  # a function returns maps beside its scores
    single: bool = False  # one output stands for two classes


def _rounding(classifier: Classifier, images: Tensor) -> float:
    dtype = classifier.dtype or images.dtype
    if dtype == torch.float32 and images.device.type != "cpu":
        return 1e-3  # TF32, which several of torch's settings turn on
    return {torch.float64: 1e-12, torch.float32: 1e-5}.get(dtype, 2 * torch.finfo(dtype).eps)


def inspect_model(
    classifier: Classifier, images: Tensor, judges: bool = True, per_image: bool = False, remembers: bool = False
) -> ModelInfo:
    """A model that `judges` examples is searched harder for noise. One that `remembers` has state in attributes."""
    if math.prod(images.shape[2:]) > MOST_PIXELS:
        raise InputError(
            f"The model would get images of {images.shape[3]} x {images.shape[2]}, over the limit of {MOST_PIXELS:,} "
            "pixels, as a search keeps dozens of copies of each; give the size at which it works with --size."
        )
    per_image |= classifier.batch_size == 1
    images = images[:1] if per_image else images
    passes, whole, explains, written = 0, False, False, list[str]()
    restore = saved_attributes(own := _own_code(classifier))

    def once(x: Tensor) -> Tensor:
        nonlocal passes, whole, explains, written
        keeps = remembers or written or not passes
        with buffers_kept(classifier, remembers) if keeps else nullcontext(written) as written:
            passes += len(x)
            scores = scores_in(answer := (classifier if classifier in own else classifier.answer)(x.clone()))
        explains = classifier.opaque and explanation_in(answer) is not None
        whole = not scores.is_floating_point()
        return as_table(scores.detach(), len(x)).clone()

    def table(x: Tensor) -> Tensor:
        parts = x.split(1) if per_image else [x]
        try:
            return torch.cat([retried(partial(once, part)) if classifier.opaque else once(part) for part in parts])
        except InputError:
            raise
        except (RuntimeError, ValueError, AssertionError) as error:
            shape = " x ".join(map(str, images.shape[1:])) + " (C x H x W)" + ", one at a time" * per_image
            raise ModelError(f"The model fails on images of {shape}: {first_line(error)}.") from error

    drawn, versions = random_state(images.device), _versions(classifier)
    first = table(images)
    draws_numbers, stateful = drawn != random_state(images.device), remembers or bool(written)
    if classifier.opaque:
        trace, scores, connected, checkpoints = Trace(classifier, len(images)), table(images), False, False
    else:
        if versions != _versions(classifier):
            raise ModelError("The model changes its own weights while it answers, so no two passes judge one model.")
        with buffers_kept(classifier, remembers) if stateful else nullcontext(), without_checkpointing() as uses:
            trace, scores, connected = _traced(classifier, images)
        passes, checkpoints = passes + len(images), bool(uses)
    traced = as_table(scores, len(images))

    noise, rounding = _noise(1, images), _rounding(classifier, images)
    probe = noise.where((noise - 0.5).abs() < 0.05, images[:1].lerp(noise, 0.1))
    probe = probe.masked_fill_(noise < 0.15, 0).masked_fill_(noise > 0.85, 1)
    # Kernels may differ when gradients are on, so only plain repeats can prove noise.
    is_steady = _same(first, traced)
    noisy = not is_steady and (classifier.opaque or not _same(first, table(images)))
    is_suspect = draws_numbers or not is_steady or (judges and (classifier.opaque or bool(own)))
    if not noisy and is_suspect:
        expected, repeats = table(probe), REPEATS_AFTER_A_DRAW if draws_numbers else REPEATS
        noisy = any(not _same(expected, table(probe)) for _ in range(repeats))
    may_remember = noisy and not remembers and restore()
    if may_remember and not (again := inspect_model(classifier, images, judges, per_image, remembers=True)).noisy:
        return replace(again, passes=passes + again.passes)
    if not per_image and (judges or not noisy):
        # Of two images with different ranges, one moves if the model uses the batch's minimum or maximum.
        pair, share = torch.cat([0.25 + probe / 2, images[:1]]), 10 * rounding
        apart = torch.cat([table(pair[[0, 0]])[:1], first[:1]]) if is_suspect and not noisy else first[:1]
        if _mixes(table, pair, share) if noisy else not _same(apart, table(pair)[-len(apart) :], share):
            alone = inspect_model(classifier, images, judges, True, remembers)
            if alone.constant:
                raise ModelError(
                    f"The model's scores depend only on the rest of the batch; look for {BATCH_DEPENDENCE}."
                )
            return replace(alone, passes=passes + alone.passes)
    seen = partial(
        ModelInfo, images, probe, trace, rounding=rounding, noisy=noisy, per_image=per_image, stateful=stateful
    )

    counts_classes = classifier.access == "labels" or bool((first > 1).any())
    if first.shape[1] == 1 and (whole or (classifier.opaque and counts_classes and (first == first.round()).all())):
        names = classifier.class_names
        labels = LabelReading(len(names) if names else 3, not names)
        labels.cover(int(first.nan_to_num(0).max()))
        return seen(labels, labels.logits(first), passes, checkpoints=checkpoints)

    squash, is_last = _squash(trace, scores)
    if is_last:
        reading = Reading(squash != "log_softmax", squash == "sigmoid" and first.shape[1] > 1)
    else:
        reading = Reading.of(first, squash, lambda: table(_far_outside(images)))
    # A saturated softmax gives equal rows too, but has been seen to depend on its input.
    constant = (not is_last or per_image) and bool((first == first[0]).all())
    constant = constant and bool((table(torch.cat([noise, 0 * noise, noise**0])) == first[0]).all())
    return seen(
        reading,
        reading.logits(first),
        passes,
        checkpoints=checkpoints,
        connected=connected,
        squash=squash if is_last else None,
        constant=constant,
        explains=explains,
        single=first.shape[1] == 1,
    )


def _noise(count: int, images: Tensor) -> Tensor:
    return torch.rand(count, *images.shape[1:], generator=torch.Generator().manual_seed(0)).to(images)


def _far_outside(images: Tensor) -> Tensor:
    values = 1e4 * (_noise(4, images) - 0.5)
    return torch.cat([values, -values])


def _versions(classifier: Classifier) -> list[int]:
    return [weight._version for weight in classifier.parameters()]


def _own_code(net: nn.Module) -> list[nn.Module]:
    """Code of the user's may draw from a generator that feint cannot see, or keep state outside buffers."""
    return [m for m in net.modules() if has_hooks(m) or "forward" in vars(m) or not m.__module__.startswith(LIBRARIES)]


def _mixes(table: Callable[[Tensor], Tensor], pair: Tensor, share: float) -> bool:
    """Whether the second image's noisy scores move with the first image, by more than the noise that a seed leaves."""
    rows = []
    for x in [pair, pair[[1, 1]]] * (REPEATS // 2):
        with seeded(0, pair.device):
            rows.append(table(x)[1].nan_to_num(0, 0, 0))
    a, b = torch.stack(rows[::2]), torch.stack(rows[1::2])
    return bool(((a - b).mean(0).abs() > 3 * (a.std(0) + b.std(0)) + share * a.abs().max()).any())


def _squash(trace: Trace, scores: Tensor) -> tuple[str | None, bool]:
    """The last softmax or sigmoid, if it has one value per score, and whether its result is the model's."""
    found, trace.squash = trace.squash, None
    if found is None or found[1].numel() != scores.numel():
        return None, False
    name, result, version = found
    values = result.detach().reshape(scores.shape).to(scores)
    return name, result._version == version and torch.allclose(values, scores, 0, 0, equal_nan=True)


def _traced(classifier: Classifier, images: Tensor) -> tuple[Trace, Tensor, bool]:
    for differentiable in (True, False):
        trace = Trace(classifier, len(images))
        try:
            with torch.set_grad_enabled(differentiable):
                leaf = images.clone().requires_grad_(differentiable)
                x = leaf.clone()
                with trace:
                    scores = classifier(x)
        except RuntimeError:
            if not differentiable:
                raise
        else:
            break
    trace.conclude()
    return trace, scores.detach(), _depends_on(scores, leaf)


def _depends_on(scores: Tensor, leaf: Tensor) -> bool:
    """`requires_grad` cannot tell: the weights alone set it."""
    seen, waiting = set(), [scores.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if getattr(node, "variable", None) is leaf:
                return True
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return False


def _same(a: Tensor, b: Tensor, share: float = 1e-6) -> bool:
    return torch.allclose(a, b, rtol=0, atol=share * float(a.nan_to_num(0, 0, 0).abs().max()), equal_nan=True)
