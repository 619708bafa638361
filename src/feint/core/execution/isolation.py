"""Borrowing a user's model and leaving everything as it was."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from feint.core.classifier import Classifier
from feint.core.execution.memory import memory_kept


@contextmanager
def borrowed(classifier: Classifier, seed: int | None) -> Iterator[None]:
    """Eval mode, gradients allowed, and a seeded generator for any noise inside the model.

    Without a seed, noise comes from the generator of the enclosing block.
    """
    modes = [(module, module.training) for module in classifier.modules() if hasattr(module, "training")]
    device = classifier.device
    try:
        if any(training for _, training in modes):
            set_mode(classifier, False)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            memory_kept(),
            torch.autocast(device.type, enabled=False),
            seeded(seed, device) if seed is not None else nullcontext(),
        ):
            yield
    finally:
        for module, training in modes:
            if module.training != training:
                set_mode(module, training)


def set_mode(module: nn.Module, training: bool) -> None:
    """By `train()`, in which a model may clear a cache or merge weights."""
    try:
        module.train(training)
    except NotImplementedError:  # an exported graph forbids it, and ignores the flag
        module.training = training
        for child in module.children():
            set_mode(child, training)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """torch's own generators start from `seed`, and are put back afterwards."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        kinds = {"cpu": torch.device("cpu"), device.type: device}
        restore_generators(
            {kind: torch.Generator(at).manual_seed(seed).get_state() for kind, at in kinds.items()}, device
        )
        yield


def generator_states(device: torch.device) -> dict[str, Tensor]:
    """By the type of device."""
    own = {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)}
    return {"cpu": torch.get_rng_state()} | own


def restore_generators(states: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)
