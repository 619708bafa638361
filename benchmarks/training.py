"""Adversarial training on Fashion-MNIST at linf 0.1: an epoch beside ART's, and what ten minutes give.

python benchmarks/training.py SHARED [--parts epoch sturdy]
"""

from common import Materials, parser, row, timed
from peer_methods import pgd_epoch

import feint
from feint.models.networks import Architecture, Network
from feint.training import PGD

EPS = 0.1


def epoch() -> None:
    x, y = materials.fashion_images("train", 6400)
    row("Network", "ART s", "feint s", "Faster by", header=True)
    for name in ("lenet", "resnet"):
        network = Network(Architecture(name, (1, 28, 28), 10)).to(materials.device)
        # feint keeps 256 of the images back to watch, and the time to attack them is in its epoch.
        peer_seconds = timed(pgd_epoch, EPS, network, x[256:], y[256:])[1]
        trained = feint.train(network, x, y, PGD(steps=7, reach=7 / 4), eps=EPS, epochs=1, test=(x[:2], y[:2]))
        seconds = trained.history[-1].seconds
        row(name, f"{peer_seconds:.1f}", f"{seconds:.1f}", f"{peer_seconds / seconds:.1f}x")


def sturdy() -> None:
    x, y = materials.fashion_images("train")
    test, method = materials.fashion_images("t10k", 1000), PGD(steps=4, reach=2, stretch=1.1)
    trained, seconds = timed(feint.train, "new:resnet", x, y, method, eps=EPS, epochs=arguments.epochs, test=test)
    print("Under PGD-10, by epoch:", *(f"{move.attacked:.2f}" for move in trained.history), end="\n\n")
    row("Epochs", "Seconds, with the audits", "Clean", "Audited", header=True)
    row(
        arguments.epochs,
        f"{seconds:.0f}",
        f"{trained.after.clean_accuracy:.1%}",
        f"{trained.after.robust_accuracy:.1%}",
    )


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=["epoch", "sturdy"], default=["epoch", "sturdy"])
    options.add_argument("--epochs", type=int, default=18)
    arguments = options.parse_args()
    materials = Materials(arguments)
    for part in arguments.parts:
        {"epoch": epoch, "sturdy": sturdy}[part]()
        print()
