"""Optimal transport between two snowflakes (Serrurier et al., 2022): the boundary, and where the gradient leads.

python reproductions/snowflake.py
"""

import argparse
import cmath
import itertools
import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import feint
from feint.training import HKR

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--plot", type=Path, default=Path("snowflake.png"))
arguments = parser.parse_args()


def snowflake(radius: float, depth: int = 4) -> Tensor:
    """The corners of Koch's curve round the middle of the unit square, as images of two pixels."""
    corners = [cmath.rect(radius, math.pi / 2 + 2 * math.pi * turn / 3) for turn in range(3)]
    for _ in range(depth):
        sides = ((a, (b - a) / 3) for a, b in itertools.pairwise([*corners, corners[0]]))
        corners = [p for a, d in sides for p in (a, a + d, a + d + d * cmath.rect(1, -math.pi / 3), a + 2 * d)]
    return 0.5 + torch.tensor([[corner.real, corner.imag] for corner in corners]).view(-1, 1, 1, 2)


x = torch.cat([snowflake(0.22), snowflake(0.48)])
y = (torch.arange(len(x)) >= len(x) // 2).long()
method = HKR(margin=0.02, hinge=10)
trained = feint.train(
    "new:lipschitz-mlp", x, y, method, norm="l2", eps=0.01, epochs=150, batch=256, rate=5e-3, device="cpu"
)
model = trained.model


def f(points: Tensor) -> Tensor:
    return model(points).diff()[:, 0] / 2


(gradient,) = torch.autograd.grad(f(x.requires_grad_()).sum(), x)
x, before = x.detach(), f(x).detach()
landed = x - before.view(-1, 1, 1, 1) * gradient
print(f"Accuracy: {((before > 0) == y).float().mean():.1%}")
print(f"Median length of the gradient: {gradient.flatten(1).norm(dim=1).median():.3f}")
print(f"Median |f| is {before.abs().median():.4f} at x, and {f(landed).abs().median():.4f} at x - f(x) grad f(x)")
for attack in ("fgsm", "pgd", "deepfool"):
    change = feint.attack(model, x, y, attack, norm="l2").adversarial - x
    angles = torch.cosine_similarity(change.flatten(1), (landed - x).flatten(1)).clamp(-1, 1).acos().rad2deg()
    print(f"Median angle between that step and {attack}'s: {angles.median():.1f} degrees")

figure, ticks = Figure(figsize=(5, 5), layout="constrained"), torch.linspace(0, 1, 300)
axes = figure.add_subplot(aspect=1, xticks=[], yticks=[])
heights = f(torch.cartesian_prod(ticks, ticks).view(-1, 1, 1, 2)).detach().view(300, 300).T
axes.contourf(ticks, ticks, heights, 20, cmap="RdBu", alpha=0.4)
axes.contour(ticks, ticks, heights, [0], colors="black", linewidths=1.2)
axes.scatter(*x.flatten(1).T, c=y, s=2, cmap="RdBu", vmin=-0.1, vmax=1.1)
for start, end in zip(x.flatten(1)[::12], landed.flatten(1)[::12], strict=True):
    axes.plot(*torch.stack([start, end]).T, color="#44505f", linewidth=0.6)
figure.savefig(arguments.plot, dpi=100)
