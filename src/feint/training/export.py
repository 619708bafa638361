"""A trained model as a folder: model.json, model.safetensors and, for an architecture of the user's, model.pt2."""

import copy
import dataclasses
import io
import json
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from feint.core.classifier import Classifier
from feint.core.files import write_whole
from feint.core.findings import Finding
from feint.core.geometry import Geometry
from feint.errors import InputError, first_line
from feint.networks import Network

FORMAT_VERSION = 1
CARD, WEIGHTS, PROGRAM = "model.json", "model.safetensors", "model.pt2"


def check_free(folder: Path, identity: str) -> None:
    """Refuse to write over another model."""
    if (folder / CARD).is_file() and identity in (folder / CARD).read_text(errors="replace"):
        return
    if any((folder / name).exists() for name in (CARD, WEIGHTS, PROGRAM)):
        raise InputError(f"{folder} holds another model; choose another folder.")


def write_model(folder: Path, classifier: Classifier, sample: Tensor, identity: str) -> list[Finding]:
    """`sample` is two images. The findings say if the folder cannot build the model by itself."""
    model, (channels, height, width) = classifier.model, sample.shape[1:]
    geometry = classifier.geometry or Geometry(channels, (height, width), (height, width))
    card = {
        "format_version": FORMAT_VERSION,
        "identity": identity,
        "network": dataclasses.asdict(model.blueprint) if isinstance(model, Network) else None,
        "hub": classifier.hub,
        "mean": None if classifier.mean is None else classifier.mean.flatten().tolist(),
        "std": None if classifier.std is None else classifier.std.flatten().tolist(),
        "geometry": dataclasses.asdict(geometry),
        "class_names": classifier.class_names,
    }
    write_whole(folder / CARD, json.dumps(card, indent=2))
    weights = {name: value.cpu().contiguous().clone() for name, value in model.state_dict().items()}
    write_whole(folder / WEIGHTS, save(weights, {"format_version": str(FORMAT_VERSION)}))
    if card["network"] or card["hub"]:
        return []
    try:
        bare = copy.deepcopy(Classifier(model)).cpu().to(memory_format=torch.contiguous_format)
        program = torch.export.export(bare, (torch.zeros(sample.shape),), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
        torch.export.save(program, stream := io.BytesIO())
    except Exception as error:  # torch.export raises many kinds, and the weights are safe by now
        cause = f"torch.export cannot store this architecture: {first_line(error)[:200]}."
        return [Finding("weights-only", cause, f"Give the original MODEL with --weights {folder / WEIGHTS}.")]
    write_whole(folder / PROGRAM, stream.getvalue())
    return []
