"""rho_adv as DeepFool, FGSM and L-BFGS measure it (Moosavi-Dezfooli et al., 2016).

python reproductions/deepfool_table.py SHARED
"""

import argparse
from pathlib import Path

import torch
from materials import fgsm_change, load_images, load_mnist, relative_size, table_row
from torch import Tensor, nn

import feint


def report(name: str, model: nn.Module, x: Tensor) -> None:
    change = fgsm_change(model, x)
    fgsm = [relative_size(change, x, order) for order in (2, torch.inf)]
    l2, lbfgs, linf = (
        feint.attack(model, x, None, attack, norm=norm).rho_adv
        for attack, norm in (("deepfool", "l2"), ("lbfgs", "l2"), ("deepfool", "linf"))
    )
    table_row(name, f"{l2:.2g} / {fgsm[0]:.2g} / {lbfgs:.2g}", f"{linf:.2g} / {fgsm[1]:.2g}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shared", type=Path, help="the folder with data/; see docs/benchmarks.md")
parser.add_argument("--digits", type=int, default=500)
parser.add_argument("--photos", type=int, default=8)
arguments = parser.parse_args()

table_row("Model", "L2: DeepFool / FGSM / L-BFGS", "Linf: DeepFool / FGSM", header=True)
learning, (digits, answers) = (load_mnist(arguments.shared, split) for split in ("train", "test"))
for name, spec, epochs in (("LeNet", "new:lenet", 3), ("500-150-10", "new:mlp", 20)):
    network = feint.train(spec, *learning, "standard", epochs=epochs, test=(digits[:10], answers[:10])).model
    error = 1 - feint.audit(network, digits, answers, eps=0).clean_accuracy
    report(f"{name}, MNIST, {error:.1%} error", network, digits[: arguments.digits])

resnet = feint.load_model("timm:resnet50.tv_in1k")
report(
    "ResNet-50, photographs",
    resnet,
    load_images(str(arguments.shared / "data/photos/labels.csv"), resnet, arguments.photos)[0],
)
