"""demo:lipschitz on the 10,000 Fashion-MNIST test images, and a short training beside plain deel-torchlip's.

python benchmarks/certificates.py SHARED [--parts demo race]
"""

import torch
from common import Materials, parser, row, timed
from deel import torchlip
from torch import Tensor, nn

import feint
from feint.training import HKR

EPS = 36 / 255


def scores(model: nn.Module) -> tuple[str, str]:
    proof = feint.certify(model, *test)
    return f"{proof.clean_accuracy:.2%}", f"{proof.accuracy_at(EPS):.2%}"


def demo() -> None:
    model, (x, y) = feint.load_model("demo:lipschitz", device=materials.device), (part[:500] for part in test)
    radius, closest = feint.certify(model, x, y).radius, feint.audit(model, x, y, norm="l2").distance
    ratios = (closest / radius)[radius > 0]
    row("Clean", "Certified", "Distance over radius: median", "lowest", header=True)
    row(*scores(model), f"{ratios.median():.2f}", f"{ratios.min():.2f}")


def plain_recipe(x: Tensor, y: Tensor) -> nn.Module:
    """The network of deel-torchlip's tutorial, for six epochs."""

    def unit(before: int, after: int) -> list[nn.Module]:
        convolution = torchlip.SpectralConv2d(before, after, (3, 3), padding=1)
        return [convolution, torchlip.GroupSort2(), torchlip.ScaledL2NormPool2d((2, 2))]

    torch.manual_seed(0)
    head = torchlip.SpectralLinear(1568, 64), torchlip.GroupSort2(), torchlip.FrobeniusLinear(64, 10)
    model = torchlip.Sequential(*unit(1, 16), *unit(16, 32), nn.Flatten(), *head).to(materials.device)
    optimiser, loss = (
        torch.optim.Adam(model.parameters(), 1e-3),
        torchlip.SoftHKRMulticlassLoss(0.98, 0.7, temperature=10),
    )
    for _ in range(6):
        for rows in torch.randperm(len(x)).split(100):
            optimiser.zero_grad()
            targets = nn.functional.one_hot(y[rows], 10).to(materials.device)
            loss(model(x[rows].to(materials.device)), targets).backward()
            optimiser.step()
    return model.eval()


def race() -> None:
    x, y = materials.fashion_images("train")
    row("Recipe", "Clean", "Certified", "Seconds", header=True)
    model, seconds = timed(plain_recipe, x, y)
    row("deel-torchlip, 6 epochs", *scores(model), f"{seconds:.0f}")
    options = {"norm": "l2", "eps": EPS, "epochs": arguments.epochs, "batch": 400, "test": (x[:2], y[:2])}
    trained, seconds = timed(feint.train, "new:lipschitz-cnn", x, y, HKR(), **options)
    row(f"feint, {arguments.epochs} epochs", *scores(trained.model), f"{seconds:.0f}")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=["demo", "race"], default=["demo", "race"])
    options.add_argument("--epochs", type=int, default=3)
    arguments = options.parse_args()
    materials = Materials(arguments)
    test = materials.fashion_images("t10k")
    for part in arguments.parts:
        {"demo": demo, "race": race}[part]()
        print()
