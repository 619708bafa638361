"""A trained model as a folder: model.json, model.safetensors and, for an architecture of the user's, model.pt2."""

import dataclasses
import io
import json
import warnings
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn.utils import parametrize

from feint.core.classifier import Classifier
from feint.core.files import write_whole
from feint.core.findings import Finding
from feint.core.geometry import Geometry
from feint.core.modules import copied, has_hooks
from feint.engine.isolation import isolated
from feint.errors import first_line
from feint.models.networks import Network
from feint.models.trained import CARD, FORMAT_VERSION, PROGRAM, WEIGHTS
from feint.training.state import weights_of


def is_altered(model: nn.Module) -> bool:
    """Whether it has a hook or a parametrisation, as from pruning, which the architecture's name would not rebuild."""
    return any(parametrize.is_parametrized(module) or has_hooks(module) for module in model.modules())


def answer_alike(first: nn.Module, second: nn.Module, images: Tensor) -> bool:
    scores = []
    for classifier in map(Classifier, (first, second)):
        with isolated(classifier, 0):
            scores.append(classifier(images.clone()))
    size = float(scores[0].nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(scores[0], scores[1], rtol=1e-3, atol=1e-4 * size, equal_nan=True)


def write_model(folder: Path, classifier: Classifier, sample: Tensor) -> list[Finding]:
    """`sample` is two images. The findings say if the folder cannot build the model by itself."""
    model, (channels, height, width) = classifier.model, sample.shape[1:]
    geometry = classifier.geometry or Geometry(channels, (height, width), (height, width))
    is_named = not is_altered(model)
    card = {
        "format_version": FORMAT_VERSION,
        "network": dataclasses.asdict(model.architecture) if is_named and isinstance(model, Network) else None,
        "hub": classifier.hub if is_named else None,
        "mean": None if classifier.mean is None else classifier.mean.flatten().tolist(),
        "std": None if classifier.std is None else classifier.std.flatten().tolist(),
        "geometry": dataclasses.asdict(geometry),
        "class_names": classifier.class_names,
    }
    write_whole(folder / CARD, json.dumps(card, indent=2))
    weights = {name: value.cpu().contiguous().clone() for name, value in weights_of(model).items()}
    write_whole(folder / WEIGHTS, save(weights, {"format_version": str(FORMAT_VERSION)}))
    if card["network"] or card["hub"]:
        return []
    try:
        bare, sample = copied(Classifier(model)).cpu().to(memory_format=torch.contiguous_format), sample.cpu()
        with isolated(bare, 0):
            bare(sample.clone())  # a cache that is filled while tracing would hold no values
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The tensor attribute")  # a pruned layer sets its weight in each pass
            any_batch = [{0: torch.export.Dim.AUTO}]
            program = torch.export.export(bare, (torch.zeros(sample.shape),), dynamic_shapes=any_batch)
        if not answer_alike(bare, program.module(), sample.float()):
            raise ValueError("the exported graph gives other scores than the model")
        torch.export.save(program, stream := io.BytesIO())
    except Exception as error:  # torch.export raises many kinds, and the weights are safe by now
        cause = f"torch.export cannot store this architecture: {first_line(error)[:200]}."
        return [Finding("weights-only", cause, f"Give the original MODEL with this folder's {WEIGHTS} as --weights.")]
    write_whole(folder / PROGRAM, stream.getvalue())
    return []
