"""Loading a model from any of the forms that MODEL can take."""

import importlib.util
import inspect
import operator
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from feint import demo
from feint.core.access import Access, checked_access, least
from feint.core.classifier import Classifier, Precision, as_classifier, choose_device
from feint.core.geometry import Geometry
from feint.core.modules import set_mode
from feint.core.numbers import numbers
from feint.errors import InputError, first_line
from feint.models import hubs
from feint.models.exported import Exported, load_exported
from feint.models.onnx import OnnxFunction
from feint.models.trained import load_trained
from feint.models.weights import WeightsFile, read_states, tensors_only

HUBS = hubs.REBUILDERS | {"hf": hubs.from_hugging_face}
FORMS = "timm:NAME, torchvision:NAME, hf:REPO, file.py:name, file.pt2, file.onnx, a trained folder or demo:standard"


def load_model(
    spec: str | Path,
    *,
    weights: str | Path | None = None,
    weights_key: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    size: int | tuple[int, int] | None = None,
    class_names: Sequence[str] | None = None,
    device: str | torch.device = "auto",
    precision: Precision = "auto",
    batch_size: int | None = None,
    access: Access = "gradients",
) -> Classifier:
    """A classifier in eval mode. `mean`, `std`, `size` and `class_names` override what came with the weights.

    `weights_key` chooses among several state dicts in `weights`.
    """
    spec, device, size = str(spec), choose_device(device), None if size is None else height_and_width(size)
    if weights is None and weights_key is not None:
        raise InputError("--weights-key chooses a state dict in a checkpoint; give that file with --weights.")
    mean, std = (None if values is None else numbers(values, name) for name, values in (("mean", mean), ("std", std)))
    checkpoint = None if weights is None else WeightsFile(Path(weights), weights_key)
    try:
        with torch.random.fork_rng([]):
            found = _load(spec, checkpoint, size, device, checked_access(access))
            set_mode(found, False)
    except InputError:
        raise
    except SystemExit as stop:
        raise InputError(
            f"{spec} called sys.exit({stop.code!r}) while it was loaded; put what only a script should do, such as "
            'parsing arguments, under `if __name__ == "__main__":`.'
        ) from stop
    except Exception as error:  # hubs and users' factories raise what they like
        raise InputError(f"{spec} could not be loaded: {type(error).__name__}: {first_line(error)}.") from error

    found.spec = spec
    found.hub = spec if spec.partition(":")[0] in hubs.REBUILDERS else found.hub
    found.findings = found.findings + (checkpoint.findings if checkpoint else [])
    return described(found, mean, std, size, class_names, precision, batch_size, access).to(device)


def described(
    found: Classifier,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    size: int | tuple[int, int] | None,
    class_names: Sequence[str] | None,
    precision: Precision | None,
    batch_size: int | None,
    access: Access,
) -> Classifier:
    """The same network, with whatever is given in place of what came with it."""
    if (mean is not None or std is not None) and getattr(_file_model(found), "takes_levels", False):
        raise InputError(f"{found.name} takes uint8 levels and normalises them itself; leave out --mean and --std.")
    if mean is None and std is None and found.mean is not None and found.std is not None:
        mean, std = found.mean.flatten().tolist(), found.std.flatten().tolist()
    geometry = found.geometry
    if size is not None:
        size = height_and_width(size)
        geometry = Geometry(input_channels(found), size, size, geometry.interpolation if geometry else "bilinear")
    classifier = Classifier(
        found.model,
        mean=mean,
        std=std,
        class_names=found.class_names if class_names is None else class_names,
        geometry=geometry,
        precision=precision or found.precision,
        batch_size=batch_size or found.batch_size,
        access=least(access, found.named_access),
    )
    for name in ("most_access", "spec", "hub", "findings"):
        setattr(classifier, name, getattr(found, name))
    return classifier


def input_channels(classifier: Classifier) -> int | None:
    """1 or 3, if the model shows which it takes."""
    if classifier.geometry is not None and classifier.geometry.channels is not None:
        return classifier.geometry.channels
    if declared := getattr(_file_model(classifier), "channels", None):
        return declared
    first = next((module for module in classifier.modules() if isinstance(module, nn.Conv2d)), None)
    return first.in_channels if first is not None and first.in_channels in (1, 3) else None


def _file_model(classifier: Classifier) -> OnnxFunction | Exported | None:
    """The model, if it is from a file that declares its input."""
    model = getattr(classifier.model, "function", classifier.model)
    return model if isinstance(model, OnnxFunction | Exported) else None


def height_and_width(size: Any) -> tuple[int, int]:
    """From 224, (224, 160) or "224x160"."""
    with suppress(TypeError, ValueError):
        if isinstance(size, str):
            size = int(size) if size.isdecimal() else [*map(int, re.split("[x,]", size.lower()))]
        height, width = map(operator.index, size if isinstance(size, Iterable) else (size, size))
        if 0 < min(height, width) <= max(height, width) < 10_000:
            return height, width
    raise InputError(
        f"size must be a whole number above 0 and below 10,000, or a pair of them as HEIGHTxWIDTH, not {size!r}."
    )


def _load(spec: str, weights: WeightsFile | None, size: hubs.Size, device: torch.device, access: Access) -> Classifier:
    scheme, _, name = spec.partition(":")
    if scheme in HUBS:
        with tensors_only():
            return HUBS[scheme](name, weights, size)
    if scheme == "demo" and name in demo.MODELS:
        return load_trained(demo.MODELS[name], weights, device)
    if Path(spec).is_dir():
        return load_trained(Path(spec), weights, device)
    if spec.lower().endswith((".pt2", ".onnx")) and weights is not None:
        raise InputError(f"A {Path(spec).suffix} file carries its own weights; leave out --weights.")
    if spec.lower().endswith(".onnx"):
        function = OnnxFunction(_existing(spec), device, access == "labels")
        return Classifier(function, geometry=function.geometry)
    if spec.lower().endswith(".pt2"):
        graph = load_exported(_existing(spec), device)
        classifier = Classifier(graph, geometry=graph.geometry)
        classifier.most_access = "gradients" if graph.input_type.is_floating_point else "scores"
        return classifier
    file, _, factory = spec.rpartition(":")
    if file.endswith(".py"):
        classifier = _from_factory(_existing(file), factory)
        if weights is not None:
            weights.load_into(classifier.model)
        return classifier
    if Path(spec).suffix in (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".pkl", ".tar"):
        if Path(spec).is_file():
            read_states(Path(spec))  # says what else it holds, if not weights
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
