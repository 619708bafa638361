"""rho_adv as DeepFool, FGSM and L-BFGS measure it (Moosavi-Dezfooli et al., 2016).

python reproductions/deepfool_table.py SHARED
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import v2

import feint


def lenet() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10),
    )  # fmt: skip


def fully_connected() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 500), nn.ReLU(), nn.Linear(500, 150), nn.ReLU(), nn.Linear(150, 10)
    )


def mnist(split: str) -> tuple[Tensor, Tensor]:
    arrays = np.load(arguments.shared / f"data/mnist_{split}.npz")
    return torch.from_numpy(arrays["x"]).permute(0, 3, 1, 2) / 255, torch.from_numpy(arrays["y"]).long()


def trained(model: nn.Module, epochs: int = 3) -> nn.Module:
    x, y = mnist("train")
    optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.08, total_steps=epochs * len(x) // 100)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(100):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimiser.step()
            schedule.step()
    return model.eval()


def report(name: str, model: nn.Module, x: Tensor) -> None:
    """As in the paper: the class to leave is the prediction, and FGSM uses the least eps that fools 90%."""
    eps = feint.attack(model, x, None, "fgsm").distance.quantile(0.9, interpolation="higher").item()
    change = (feint.attack(model, x, None, "fgsm", eps=eps, stop="strongest").adversarial - x).flatten(1)
    fgsm = [(change.norm(order, 1) / x.flatten(1).norm(order, 1)).mean().item() for order in (2, torch.inf)]
    l2, lbfgs, linf = (
        feint.attack(model, x, None, attack, norm=norm).rho_adv
        for attack, norm in (("deepfool", "l2"), ("lbfgs", "l2"), ("deepfool", "linf"))
    )
    print(f"| {name} | {l2:.2g} / {fgsm[0]:.2g} / {lbfgs:.2g} | {linf:.2g} / {fgsm[1]:.2g} |", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shared", type=Path, help="the folder with data/; see docs/benchmarks.md")
parser.add_argument("--digits", type=int, default=500)
parser.add_argument("--photos", type=int, default=8)
arguments = parser.parse_args()

torch.manual_seed(0)
print("| Model | L2: DeepFool / FGSM / L-BFGS | Linf: DeepFool / FGSM |")
digits, answers = mnist("test")
for name, network in (("LeNet", trained(lenet())), ("500-150-10", trained(fully_connected()))):
    with torch.no_grad():
        error = (network(digits).argmax(1) != answers).double().mean()
    report(f"{name}, MNIST, {error:.1%} error", network, digits[: arguments.digits])

prepare = v2.Compose([v2.Resize(256), v2.CenterCrop(224), v2.PILToTensor()])
files = sorted((arguments.shared / "data/photos/images").iterdir())[: arguments.photos]
photos = torch.stack([prepare(Image.open(file).convert("RGB")) for file in files]) / 255
report("ResNet-50, photographs", feint.load_model("timm:resnet50.tv_in1k"), photos)
