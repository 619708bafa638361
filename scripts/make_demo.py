"""Train `demo:standard` and cut `demo:fashion` from the Fashion-MNIST files.

python scripts/make_demo.py /usr/share/datasets/fashion-mnist       # Debian's dataset-fashion-mnist
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from feint import demo

EPOCHS, BATCH = 6, 128


def read_split(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    images = np.frombuffer(gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes()), "u1", offset=16)
    labels = np.frombuffer(gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes()), "u1", offset=8)
    return images.reshape(-1, 28, 28, 1), labels.astype("int64")


def as_tensors(images: np.ndarray, labels: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.tensor(images).permute(0, 3, 1, 2) / 255, torch.tensor(labels)


def train(x: torch.Tensor, y: torch.Tensor) -> torch.nn.Module:
    torch.manual_seed(0)
    model = demo.network().to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=EPOCHS * -(-len(x) // BATCH))
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(BATCH):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimiser.step()
            schedule.step()
    return model.eval()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    model = train(*as_tensors(*read_split(folder, "train")))
    weights = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    save_file(weights, demo.MODELS["standard"], {"format_version": "1"})
    images, labels = read_split(folder, "t10k")
    np.savez_compressed(demo.DATA["fashion"], x=images[:500], y=labels[:500], class_names=demo.CLASSES)
    x, y = as_tensors(images, labels)
    print(f"Test accuracy: {(model(x).argmax(1) == y).float().mean():.2%}")
