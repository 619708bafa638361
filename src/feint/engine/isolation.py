"""Using a user's model, and leaving it and the global state as they were."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointFunction

from feint.core.classifier import Classifier
from feint.core.modules import set_mode
from feint.core.random import seeded


@contextmanager
def isolated(classifier: Classifier, seed: int | None) -> Iterator[None]:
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
            autocast(device, False),
            seeded(seed, device) if seed is not None else nullcontext(),
        ):
            yield
    finally:
        for module, training in modes:
            if module.training != training:
                set_mode(module, training)


def autocast(device: torch.device, enabled: bool) -> AbstractContextManager[object]:
    """Autocast to bfloat16, on the devices that have autocast."""
    has_autocast = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, torch.bfloat16 if enabled else None, enabled) if has_autocast else nullcontext()


@contextmanager
def buffers_kept(model: nn.Module, attributes: bool = False) -> Iterator[list[str]]:
    """The model works on copies of its buffers. Afterwards the list names those that it wrote to."""
    swaps, written, restore = [], list[str](), saved_attributes(model.modules() if attributes else [])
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
        restore()


def saved_attributes(modules: Iterable[nn.Module]) -> Callable[[], bool]:
    """A function that puts all the modules' attributes back if a tensor among them has changed, and says so."""
    saved = [(store, dict(store)) for m in modules for store in (vars(m), m._buffers) if isinstance(store, dict)]
    tensors = [t for _, old in saved for t in old.values() if type(t) is Tensor and t.layout == torch.strided]
    copies = [tensor.detach().clone() for tensor in tensors]

    def restore() -> bool:
        written = [(t, copy) for t, copy in zip(tensors, copies, strict=True) if not t.equal(copy)]
        is_bound = any(type(v) is Tensor and v is not old.get(k) for store, old in saved for k, v in store.items())
        for tensor, copy in written:
            tensor.data.copy_(copy)
        for store, old in saved if written or is_bound else []:
            store.clear()
            store.update(old)
        return bool(written or is_bound)

    return restore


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
