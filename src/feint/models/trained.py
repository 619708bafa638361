"""The folder that `feint train` writes, as a MODEL."""

from pathlib import Path

import torch
from pydantic import BaseModel, ValidationError

from feint.core.classifier import Classifier
from feint.core.geometry import Geometry
from feint.errors import InputError
from feint.models import hubs
from feint.models.exported import load_exported
from feint.models.networks import Architecture, Network
from feint.models.weights import WeightsFile

FORMAT_VERSION = 1
CARD, WEIGHTS, PROGRAM = "model.json", "model.safetensors", "model.pt2"


class _Version(BaseModel):
    format_version: int


class Card(_Version):
    """model.json. The architecture is a built-in `network`, that of a `hub` model, or else in model.pt2."""

    network: Architecture | None
    hub: str | None
    mean: list[float] | None
    std: list[float] | None
    geometry: Geometry
    class_names: list[str] | None


def load_trained(folder: Path, weights: WeightsFile | None, device: torch.device) -> Classifier:
    if not (folder / CARD).is_file():
        raise InputError(f"{folder} has no {CARD}, so it is not the folder of a finished `feint train`.")
    try:
        content = (folder / CARD).read_bytes()
        if (version := _Version.model_validate_json(content).format_version) != FORMAT_VERSION:
            raise InputError(f"{folder / CARD} has format version {version}; this feint reads up to {FORMAT_VERSION}.")
        card = Card.model_validate_json(content)
    except ValidationError as error:
        raise InputError(f"{folder / CARD} is damaged: {error.errors()[0]['msg']}.") from error
    scheme, _, name = (card.hub or "").partition(":")
    if scheme == "torchvision" and "." not in name:
        name += ".DEFAULT"  # feint trains these as torchvision builds them for its own weights
    checkpoint = weights or WeightsFile(folder / WEIGHTS)
    model: torch.nn.Module
    if card.network is not None:
        checkpoint.load_into(model := Network(card.network))
    elif scheme in hubs.REBUILDERS:
        model = hubs.REBUILDERS[scheme](name, checkpoint, card.geometry.size).model
    elif (folder / PROGRAM).is_file() and weights is None:
        model = load_exported(folder / PROGRAM, device)
    else:
        raise InputError(f"{folder} cannot build its model; give the original MODEL with --weights {checkpoint.path}.")
    classifier = Classifier(model, mean=card.mean, std=card.std, class_names=card.class_names, geometry=card.geometry)
    classifier.hub = card.hub
    return classifier
