"""Borrowing a user's model and leaving everything as it was."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointFunction

from feint.cli.memory import memory_kept
from feint.core.classifier import Classifier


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
            autocast(device, False),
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


def autocast(device: torch.device, enabled: bool) -> AbstractContextManager[object]:
    """To bfloat16, on the devices that have autocast."""
    has_autocast = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, torch.bfloat16 if enabled else None, enabled) if has_autocast else nullcontext()


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[list[str]]:
    """The model works on copies of its buffers. Afterwards the list names those that it wrote to."""
    swaps, written = [], list[str]()
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if not nn.parameter.is_lazy(buffer):
                with torch.no_grad():
                    module._buffers[name] = copy = buffer.clone()
                swaps.append((module, name, buffer, copy, copy._version))
    try:
        yield written
    finally:
        for module, name, buffer, copy, version in swaps:
            now = module._buffers[name]
            if now is not copy and name in getattr(module, "_non_persistent_buffers_set", ()):
                continue  # a cache that the model has built anew
            module._buffers[name] = buffer
            # Batch norm's kernels and `.data` write without counting a version.
            if now is not copy or copy._version != version or not (copy.equal(buffer) or buffer.ne(buffer).any()):
                written.append(name)


@contextmanager
def without_checkpointing() -> Iterator[list[object]]:
    """Activations are kept: a recomputation in the backward pass would miss the calls that feint replaced.

    torch has no switch for this. The list stays empty if the model does no checkpointing.
    """
    uses: list[object] = []

    def directly(function: Any, preserve_rng_state: bool, *arguments: Any) -> Any:
        uses.append(function)
        return function(*arguments)

    with (
        patch.object(CheckpointFunction, "apply", directly),
        patch.multiple(saved_tensors_hooks, __enter__=lambda hooks: uses.append(hooks), __exit__=lambda *_: None),
    ):
        yield uses


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The global generators of torch, NumPy and Python start from `seed`, and are put back afterwards."""
    states, numpy_state, python_state = generator_states(device), np.random.get_state(), random.getstate()
    try:
        places = {kind: device if kind == device.type else kind for kind in states}
        restore_generators(
            {kind: torch.Generator(at).manual_seed(seed).get_state() for kind, at in places.items()}, device
        )
        np.random.seed(seed % 2**32)
        random.seed(seed)
        yield
    finally:
        restore_generators(states, device)
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def generator_states(device: torch.device) -> dict[str, Tensor]:
    """torch's, by the type of device."""
    module = getattr(torch, device.type, None)
    own = {device.type: module.get_rng_state(device)} if module and hasattr(module, "get_rng_state") else {}
    return {"cpu": torch.get_rng_state()} | own


def restore_generators(states: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def random_state(device: torch.device) -> object:
    """It changes whenever one of the global generators is drawn from."""
    own = [state.numpy().tobytes() for state in generator_states(device).values()]
    return own, [np.asarray(part).tobytes() for part in np.random.get_state()], random.getstate()
