"""A first look at a model, on two images: how to read it, and what would mislead an attack."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.classifier import Classifier, explanation_in, scores_in
from feint.core.execution.anatomy import Anatomy
from feint.core.execution.calls import CallError
from feint.core.execution.outputs import LabelReading, Reading, as_table
from feint.core.execution.patience import insist
from feint.errors import InputError, ModelError, first_line


@dataclass(frozen=True)
class Survey:
    images: Tensor
    anatomy: Anatomy
    reading: Reading | LabelReading
    logits: Tensor
    squash: str | None
    connected: bool  # autograd links the scores to the image
    noisy: bool
    constant: bool
    passes: int
    explains: bool = False  # a function returns maps beside its scores
    single: bool = False  # one output stands for two classes


def survey(classifier: Classifier, images: Tensor) -> Survey:
    passes, whole, explains = 0, False, False

    def once(x: Tensor) -> Tensor:
        nonlocal passes, whole, explains
        passes += len(x)
        scores = scores_in(answer := classifier.answer(x.clone()))
        explains = classifier.opaque and explanation_in(answer) is not None
        whole = not scores.is_floating_point()
        return as_table(scores, len(x))

    def table(x: Tensor) -> Tensor:
        return insist(lambda: once(x)) if classifier.opaque else once(x)

    generator_state = torch.get_rng_state()
    try:
        first = table(images)
    except InputError:
        raise
    except (RuntimeError, ValueError, AssertionError) as error:
        shape = " x ".join(map(str, images.shape[1:]))
        raise ModelError(f"The model fails on images of {shape} (C x H x W): {first_line(error)}.") from error
    draws_numbers = not torch.equal(generator_state, torch.get_rng_state())

    if classifier.opaque:
        anatomy, scores, connected = Anatomy(classifier, len(images)), table(images), False
    else:
        anatomy, scores, connected = _watch(classifier, images)
        passes += len(images)
    watched = as_table(scores, len(images))
    # Kernels may differ when gradients are on, so only plain repeats can prove noise.
    repeats = 8 if draws_numbers else int(not _same(first, watched))
    noisy = any(not _same(first, table(images)) for _ in range(repeats))

    squash = None
    if anatomy.squash is not None and anatomy.squash[1].numel() == watched.numel():
        squash = (
            anatomy.squash[0]
            if _same(as_table(anatomy.squash[1].detach().view_as(scores), len(images)), watched)
            else None
        )
    anatomy.squash = None

    counts_classes = classifier.access == "labels" or bool((first > 1).any())
    if first.shape[1] == 1 and (whole or (classifier.opaque and counts_classes and (first == first.round()).all())):
        names = classifier.class_names
        labels = LabelReading(len(names) if names else 3, not names)
        labels.cover(int(first.nan_to_num(0).max()))
        return Survey(images, anatomy, labels, labels.logits(first), None, False, noisy, False, passes)

    noise = torch.rand(4, *images.shape[1:], generator=torch.Generator().manual_seed(0)).to(images)
    reading = Reading.of(first, squash, lambda: table(1e4 * torch.cat([noise - 0.5, 0.5 - noise])))
    # A saturated softmax gives equal rows too, but has been seen to depend on its input.
    constant = squash is None and bool((first == first[0]).all())
    constant = constant and bool((table(torch.stack([noise[0], 0 * noise[0], noise[0] ** 0])) == first[0]).all())
    logits = reading.logits(first)
    return Survey(
        images, anatomy, reading, logits, squash, connected, noisy, constant, passes, explains, first.shape[1] == 1
    )


def _watch(classifier: Classifier, images: Tensor) -> tuple[Anatomy, Tensor, bool]:
    for differentiable in (True, False):
        anatomy = Anatomy(classifier, len(images))
        try:
            with torch.set_grad_enabled(differentiable):
                leaf = images.clone().requires_grad_(differentiable)
                x = leaf.clone()
                with anatomy:
                    scores = classifier(x)
        except CallError:
            if not differentiable:
                raise
        else:
            break
    anatomy.conclude()
    return anatomy, scores.detach(), _reaches(scores, leaf)


def _reaches(scores: Tensor, leaf: Tensor) -> bool:
    """`requires_grad` cannot tell: the weights alone set it."""
    seen, waiting = set(), [scores.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if getattr(node, "variable", None) is leaf:
                return True
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return False


def _same(a: Tensor, b: Tensor) -> bool:
    tolerance = 1e-6 * float(a.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True)
