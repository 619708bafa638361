"""Adversarially trained models beside those of the zoo. docs/benchmarks.md says which the audit was tuned on.

python benchmarks/robust_models.py fashion_vgg_linf TRAIN.npz      # writes heldout/NAME.safetensors
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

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


# name: network, norm and eps of training, epochs, leading images kept out of training
RECIPES = {
    "fashion_vgg_linf": (fashion_vgg, "linf", 0.1, 15, 0),
    "fashion_strided_linf": (fashion_strided, "linf", 0.1, 5, 0),
    "cifar10_preact_l2": (cifar_preact, "l2", 0.5, 50, 1000),
}


def load(name: str) -> nn.Module:
    model = RECIPES[name][0]()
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


def train(name: str, data: Path) -> None:
    build, norm, eps, epochs, held_back = RECIPES[name]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    arrays = np.load(data)
    x = torch.from_numpy(arrays["x"][held_back:]).permute(0, 3, 1, 2).to(device) / 255
    y = torch.from_numpy(arrays["y"][held_back:]).long().to(device)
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
    weights = {key: value.cpu().contiguous() for key, value in model.state_dict().items()}
    save_file(weights, WEIGHTS / f"{name}.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("data", type=Path, help=".npz with uint8 NHWC `x` and `y`")
    arguments = parser.parse_args()
    train(arguments.name, arguments.data)
