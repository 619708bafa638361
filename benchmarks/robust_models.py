"""Adversarially trained models beside those of the zoo. docs/benchmarks.md says which the audit was tuned on.

python benchmarks/robust_models.py fashion_vgg_linf TRAIN.npz      # writes heldout/NAME.safetensors
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import feint

WEIGHTS = Path(__file__).parent / "heldout"


def fashion_vgg() -> nn.Module:
    def unit(before: int, after: int) -> list[nn.Module]:
        return [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(inplace=True)]

    return nn.Sequential(
        *unit(1, 16), nn.MaxPool2d(2), *unit(16, 32), *unit(32, 32), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10),
    )  # fmt: skip


def fashion_strided() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 24, 5, 2, 2), nn.ReLU6(), nn.Conv2d(24, 48, 3, 2, 1), nn.GroupNorm(4, 48), nn.ReLU6(),
        nn.Conv2d(48, 48, 3, 1, 1), nn.ReLU6(), nn.AvgPool2d(3, 2), nn.Flatten(), nn.Linear(48 * 9, 10),
    )  # fmt: skip


class PreActivationBlock(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.BatchNorm2d(before), nn.LeakyReLU(0.1), nn.Conv2d(before, after, 3, stride, 1, bias=False),
            nn.BatchNorm2d(after), nn.LeakyReLU(0.1), nn.Conv2d(after, after, 3, 1, 1, bias=False),
        )  # fmt: skip
        self.shortcut = nn.Conv2d(before, after, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


def cifar_preact() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1), PreActivationBlock(16, 32, 2), PreActivationBlock(32, 64, 2),
        nn.BatchNorm2d(64), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10),
    )  # fmt: skip


class VisionTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, "gelu", batch_first=True, norm_first=True)
        self.patches, self.places = nn.Conv2d(1, 32, 7, 7), nn.Parameter(0.1 * torch.randn(16, 32))
        self.encoder, self.head = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(self.patches(x).flatten(2).mT + self.places).mean(1))


class SteepTanh(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.tanh(6 * x)


def saturating() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 128), SteepTanh(), nn.Linear(128, 64), SteepTanh(), nn.Linear(64, 10)
    )


# name: network, norm and eps of training, epochs, leading images kept out of training
RECIPES = {
    "fashion_vgg_linf": (fashion_vgg, "linf", 0.1, 15, 0),
    "fashion_strided_linf": (fashion_strided, "linf", 0.1, 5, 0),
    "cifar10_preact_l2": (cifar_preact, "l2", 0.5, 50, 1000),
}
# Trained on one-step attacks by feint, at linf 0.1. name: network, method, epochs, leading images
QUICK_RECIPES = {
    "fashion_vit_linf": (VisionTransformer, "fast", 3, 15_000),
    "fashion_tanh_linf": (saturating, "fgsm", 4, 30_000),
}
NETWORKS = {name: recipe[0] for name, recipe in (RECIPES | QUICK_RECIPES).items()}


def load(name: str) -> nn.Module:
    model = NETWORKS[name]()
    model.load_state_dict(load_file(WEIGHTS / f"{name}.safetensors"))
    return model.eval()


def perturb(model: nn.Module, x: Tensor, y: Tensor, norm: str, eps: float, steps: int = 7) -> Tensor:
    """Plain PGD, written apart from feint so that these models owe nothing to it."""
    delta = torch.empty_like(x).uniform_(-eps, eps) if norm == "linf" else torch.zeros_like(x)
    for _ in range(steps):
        delta.requires_grad_()
        (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(x + delta), y), delta)
        if norm == "linf":
            delta = (delta.detach() + eps / 3 * gradient.sign()).clamp(-eps, eps)
        else:
            direction = nn.functional.normalize(gradient.flatten(1)).view_as(x)
            delta = (delta.detach() + eps / 3 * direction).renorm(2, 0, eps)
        delta = (x + delta).clamp(0, 1) - x
    return x + delta


def train(name: str, x: Tensor, y: Tensor) -> nn.Module:
    build, norm, eps, epochs, held_back = RECIPES[name]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, y = x[held_back:].to(device), y[held_back:].to(device)
    torch.manual_seed(0)
    model = build().to(device)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=epochs * -(-len(x) // 256))
    for epoch in range(epochs):
        for rows in torch.randperm(len(x), device=device).split(256):
            batch = x[rows].flip(3) if epoch % 2 else x[rows]
            loss = nn.functional.cross_entropy(model(perturb(model, batch, y[rows], norm, eps)), y[rows])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
    return model


def train_quickly(name: str, x: Tensor, y: Tensor) -> nn.Module:
    build, method, epochs, count = QUICK_RECIPES[name]
    torch.manual_seed(0)
    return feint.train(
        build(), x[:count], y[:count], method, eps=0.1, epochs=epochs, rate=3e-3, holdout=0.001
    ).model.model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=NETWORKS)
    parser.add_argument("data", type=Path, help=".npz with uint8 NHWC `x` and `y`")
    arguments = parser.parse_args()
    arrays = np.load(arguments.data)
    images, labels = torch.from_numpy(arrays["x"]).permute(0, 3, 1, 2) / 255, torch.from_numpy(arrays["y"]).long()
    trained = (train if arguments.name in RECIPES else train_quickly)(arguments.name, images, labels)
    weights = {key: value.cpu().contiguous() for key, value in trained.state_dict().items()}
    save_file(weights, WEIGHTS / f"{arguments.name}.safetensors")
