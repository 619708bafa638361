"""Reading data and printing tables, for the scripts in this folder."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import feint
from feint.data.files import open_source
from feint.runs.config import data_set


def load_images(data: str, model: feint.Classifier, count: int | None = None, start: int = 0) -> tuple[Tensor, Tensor]:
    """Images of any DATA, as this model reads them, and their labels."""
    images = data_set(open_source(data), model)
    batches = list(images.batches(images.indices[start:][:count]))
    return torch.cat([batch.images for batch in batches]), torch.cat([batch.labels for batch in batches])


def table_row(*cells: object, header: bool = False) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    if header:
        print("|---" * len(cells) + "|")


def load_mnist(shared: Path, split: str) -> tuple[Tensor, Tensor]:
    arrays = np.load(shared / f"data/mnist_{split}.npz")
    return torch.from_numpy(arrays["x"]).permute(0, 3, 1, 2) / 255, torch.from_numpy(arrays["y"]).long()


def fgsm_change(model: torch.nn.Module, x: Tensor) -> Tensor:
    """As in DeepFool's paper: the class to leave is the prediction, and eps is the least that fools 90%."""
    eps = feint.attack(model, x, None, "fgsm").distance.quantile(0.9, interpolation="higher").item()
    return feint.attack(model, x, None, "fgsm", eps=min(1, eps), stop="strongest").adversarial - x


def relative_size(change: Tensor, x: Tensor, order: float) -> float:
    return (change.flatten(1).norm(order, 1) / x.flatten(1).norm(order, 1)).mean().item()
