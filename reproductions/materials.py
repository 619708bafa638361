"""Reading data and printing tables, for the scripts in this folder."""

import torch
from torch import Tensor

import feint
from feint.io.datasets import DataSet, open_source


def load_images(data: str, model: feint.Classifier, count: int | None = None, start: int = 0) -> tuple[Tensor, Tensor]:
    """Images of any DATA, as this model reads them, and their labels."""
    data_set = DataSet(open_source(data), model)
    batches = list(data_set.batches(data_set.indices[start:][:count]))
    return torch.cat([batch.images for batch in batches]), torch.cat([batch.labels for batch in batches])


def table_row(*cells: object, header: bool = False) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    if header:
        print("|---" * len(cells) + "|")
