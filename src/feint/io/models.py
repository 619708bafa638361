"""Every MODEL that the command line takes."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import nn

from feint import demo
from feint.core.access import Access, checked_access, least
from feint.core.classifier import Classifier, Precision, as_classifier, choose_device
from feint.core.geometry import Geometry
from feint.errors import InputError, first_line
from feint.io import hubs
from feint.io.checkpoints import put_weights, read_weights, tensors_only
from feint.io.onnx import OnnxFunction
from feint.io.trained import load_trained

HUBS = hubs.REBUILDERS | {"hf": hubs.from_hugging_face}
FORMS = "timm:NAME, torchvision:NAME, hf:REPO, file.py:name, file.pt2, file.onnx, a trained folder or demo:standard"


def load_model(
    spec: str | Path,
    *,
    weights: str | Path | None = None,
    weights_key: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    size: tuple[int, int] | None = None,
    class_names: Sequence[str] | None = None,
    device: str | torch.device = "auto",
    precision: Precision = "auto",
    batch_size: int | None = None,
    access: Access = "gradients",
) -> Classifier:
    """A classifier in eval mode. `mean`, `std`, `size` and `class_names` override what came with the weights."""
    spec, device = str(spec), choose_device(device)
    try:
        with torch.random.fork_rng([]):
            found = _load(spec, None if weights is None else Path(weights), device)
    except InputError:
        raise
    except Exception as error:  # hubs and users' factories raise what they like
        raise InputError(f"{spec} could not be loaded: {type(error).__name__}: {first_line(error)}.") from error

    if mean is None and std is None and found.mean is not None and found.std is not None:
        mean, std = found.mean.flatten().tolist(), found.std.flatten().tolist()
    geometry = found.geometry
    if size is not None:
        channels = geometry.channels if geometry else input_channels(found) or 3
        geometry = Geometry(channels, size, size, geometry.interpolation if geometry else "bilinear")
    classifier = Classifier(
        found.model,
        mean=mean,
        std=std,
        class_names=found.class_names if class_names is None else class_names,
        geometry=geometry,
        precision=precision,
        batch_size=batch_size or found.batch_size,
        access=least(checked_access(access), found.access),
    )
    classifier.hub = spec if spec.partition(":")[0] in hubs.REBUILDERS else found.hub
    for module in classifier.modules():
        module.training = False
    return classifier.to(device)


def input_channels(classifier: Classifier) -> int | None:
    """1 or 3, if the model shows which it takes."""
    if classifier.geometry is not None:
        return classifier.geometry.channels
    first = next((module for module in classifier.modules() if isinstance(module, nn.Conv2d)), None)
    return first.in_channels if first is not None and first.in_channels in (1, 3) else None


def _load(spec: str, weights: Path | None, device: torch.device) -> Classifier:
    scheme, _, name = spec.partition(":")
    if scheme in HUBS:
        with tensors_only():
            return HUBS[scheme](name, weights)
    if scheme == "demo" and name in demo.MODELS:
        return load_trained(demo.MODELS[name], weights, device)
    if Path(spec).is_dir():
        return load_trained(Path(spec), weights, device)
    if spec.lower().endswith((".pt2", ".onnx")) and weights is not None:
        raise InputError(f"A {Path(spec).suffix} file carries its own weights; leave out --weights.")
    if spec.lower().endswith(".onnx"):
        function = OnnxFunction(_existing(spec), device)
        return Classifier(function, geometry=function.geometry)
    if spec.lower().endswith(".pt2"):
        from feint.io.exported import load_exported  # torch.export takes a second to import

        graph, geometry = load_exported(_existing(spec), device)
        return Classifier(graph, geometry=geometry)
    file, _, factory = spec.rpartition(":")
    if file.endswith(".py"):
        classifier = _from_factory(_existing(file), factory)
        if weights is not None:
            put_weights(classifier.model, read_weights(weights), weights)
        return classifier
    if Path(spec).suffix in (".pt", ".pth", ".ckpt", ".safetensors", ".bin"):
        raise InputError(f"{spec} holds weights but no architecture; name the model, and add --weights {spec}.")
    raise InputError(f"{spec!r} is not a model that feint knows; MODEL is one of {FORMS}.")


def _existing(file: str) -> Path:
    if not Path(file).is_file():
        raise InputError(f"There is no model file {file}.")
    return Path(file)


def _from_factory(file: Path, factory: str) -> Classifier:
    spec = importlib.util.spec_from_file_location(f"feint_user_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    folder = str(file.resolve().parent)
    sys.path.insert(0, folder)  # the file may import its neighbours, as it could when run as a script
    try:
        spec.loader.exec_module(module)
        if not hasattr(module, factory):
            raise InputError(f"{file} defines no {factory!r}.")
        made = getattr(module, factory)
        return as_classifier(made if isinstance(made, nn.Module) or _takes_images(made) else made())
    finally:
        sys.path.remove(folder)


def _takes_images(function: Callable[..., object]) -> bool:
    """A factory needs no arguments."""
    try:
        inspect.signature(function).bind()
    except TypeError:
        return not isinstance(function, type)
    return False
