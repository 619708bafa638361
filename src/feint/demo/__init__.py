"""A small model and 500 Fashion-MNIST test images, shipped so that `feint demo` needs no network."""

from pathlib import Path

from torch import nn

FILES = Path(__file__).parent / "files"
MODELS = {"standard": FILES / "standard.safetensors"}
DATA = {"fashion": FILES / "fashion.npz"}
CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


def network() -> nn.Module:
    def unit(before: int, after: int) -> list[nn.Module]:
        return [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]

    head = [nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, len(CLASSES))]
    return nn.Sequential(*unit(1, 16), *unit(16, 32), *head)
