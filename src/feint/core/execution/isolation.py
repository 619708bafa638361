"""Borrowing a user's model and leaving everything as it was."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from feint.core.classifier import Classifier


@contextmanager
def borrowed(classifier: Classifier, seed: int | None) -> Iterator[None]:
    """Eval mode, gradients allowed, and a seeded generator for any noise inside the model.

    Without a seed, noise comes from the generator of the enclosing block.
    """
    # Flags are set directly: `train()` may be overridden with side effects, and exported models forbid it.
    modes = [(module, module.training) for module in classifier.modules()]
    device = classifier.device
    try:
        for module, _ in modes:
            module.training = False
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            seeded(seed, device) if seed is not None else nullcontext(),
        ):
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """torch's own generators start from `seed`, and are put back afterwards."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
