"""Attacks within a bound, and the audit of an ordinary ImageNet model, each beside its peer.

python benchmarks/first_success.py SHARED [--parts attacks audit]
"""

from functools import partial

import peers
from common import Materials, parser, peak_memory, python_memory, row, timed
from peer_methods import bounded

import feint
from feint.attacks import APGD, BIM, FGSM, PGD, Square

RESNET = "timm:resnet50.tv_in1k"
PAIRS = {
    "FGSM": (FGSM(), "torchattacks"),
    "BIM-10": (BIM(), "torchattacks"),
    "PGD-40": (PGD(), "torchattacks"),
    "APGD-100": (APGD(), "pyautoattack"),
    "Square-1000": (Square(steps=1000), "pyautoattack"),
}


def attacks() -> None:
    row(
        "Model and threat",
        "Attack",
        "Peer",
        "Survive peer",
        "Survive feint",
        "Peer s",
        "feint s",
        "Faster by",
        header=True,
    )
    for name, count, batch, norm, eps, threat, chosen in (
        (RESNET, 64, 32, "linf", 4 / 255, "4/255", ["FGSM", "BIM-10"]),
        ("cifar10_resnet20_adv", 500, 250, "linf", 8 / 255, "8/255", ["FGSM", "BIM-10", "PGD-40"]),
        ("cifar10_resnet20_adv", 100, 250, "linf", 8 / 255, "8/255", ["APGD-100", "Square-1000"]),
        ("cifar10_cnn_l2", 200, 250, "l2", 0.5, "0.5", ["APGD-100", "Square-1000"]),
    ):
        model, x, y = materials.problem(name, count)
        for label in chosen:
            ours, peer_name = PAIRS[label]
            peer = partial(bounded, ours.name, norm, eps, model)
            theirs, peer_seconds = timed(peers.in_batches, peer, x, y, batch)
            result, seconds = timed(feint.attack, model, x, y, ours, norm=norm, eps=eps)
            survivors = (peers.count_correct(model, points, y) for points in (theirs, result.adversarial))
            times = f"{peer_seconds:.2f}", f"{seconds:.2f}", f"{peer_seconds / seconds:.1f}x"
            row(f"{name}, {count} images, {norm} {threat}", label, peer_name, *survivors, *times)


def audit() -> None:
    table = str(arguments.shared / "data/photos/labels.csv")
    (memory, stored), seconds = timed(peak_memory, "audit", RESNET, table, "--eps", "4/255")
    model, x, y = materials.problem(RESNET, arguments.sample)
    peer = peers.autoattack(model, x, y, "linf", 4 / 255)
    ours, per_image = timed(feint.audit, model, x, y, eps=4 / 255)[1] / len(x), peer["seconds"] / len(x)
    row("Run", "Images", "Robust accuracy", "Seconds per image", "Faster by", header=True)
    row("pyautoattack", len(x), f"{peer['survived'] / len(x):.1%}", f"{per_image:.2f}", "")
    row("feint.audit", len(x), "", f"{ours:.3f}", f"{per_image / ours:.0f}x")
    seconds /= stored["images"]
    row(
        "feint audit",
        stored["images"],
        f"{stored['robust_accuracy']:.1%}",
        f"{seconds:.3f}",
        f"{per_image / seconds:.0f}x",
    )
    extra = memory - python_memory("-c", "import torch")
    print(f"\nThe command's peak memory is {extra:.2f} GB above that of importing torch.")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=["audit", "attacks"], default=["audit", "attacks"])
    options.add_argument("--sample", type=int, default=16, help="photographs for pyautoattack")
    arguments = options.parse_args()
    materials = Materials(arguments)
    for part in arguments.parts:
        {"attacks": attacks, "audit": audit}[part]()
        print()
