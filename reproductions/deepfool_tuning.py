"""Fine-tuning on DeepFool's examples (Moosavi-Dezfooli et al., 2016): rho_adv of LeNet on MNIST after each epoch.

python reproductions/deepfool_tuning.py SHARED
"""

import argparse
from pathlib import Path

from materials import fgsm_change, load_mnist, relative_size, table_row
from matplotlib.figure import Figure

import feint
from feint.training import DeepFool

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shared", type=Path, help="the folder with data/; see docs/benchmarks.md")
parser.add_argument("--images", type=int, default=15_000, help="to fine-tune on")
parser.add_argument("--plot", type=Path, default=Path("deepfool-tuning.png"))
arguments = parser.parse_args()

(x, y), (digits, answers) = load_mnist(arguments.shared, "train"), load_mnist(arguments.shared, "test")
test = digits[:2], answers[:2]  # the audits that end a training are not needed here
start = feint.train("new:lenet", x, y, "standard", epochs=3, test=test).model
eps = fgsm_change(start, digits[:500]).abs().max().item()
tunings = {
    "DeepFool": DeepFool(),
    "DeepFool, alpha 2": DeepFool(alpha=2),
    "DeepFool, alpha 3": DeepFool(alpha=3),
    "DeepFool, anew each epoch": DeepFool(timing="each-epoch"),
    "FGSM": DeepFool(source="fgsm"),
    "clean": DeepFool(alpha=0),
}


def measures(model: feint.Classifier) -> tuple[float, float, float]:
    error = 1 - feint.attack(model, digits, answers, "fgsm", eps=0).clean_accuracy
    by_deepfool = feint.attack(model, digits[:500], None, "deepfool", norm="l2").rho_adv
    return error, by_deepfool, relative_size(fgsm_change(model, digits[:500]), digits[:500], 2)


figure, before = Figure(figsize=(6, 3.6), layout="constrained"), measures(start)
axes = figure.add_subplot(xlabel="Epochs of fine-tuning", ylabel="rho_adv by DeepFool")
table_row("Tuned on", "Error", "rho_adv by DeepFool", "by FGSM", header=True)
table_row("nothing", f"{before[0]:.1%}", f"{before[1]:.3f}", f"{before[2]:.3f}")
for name, method in tunings.items():
    chosen = slice(arguments.images)
    norm, bound = ("linf", eps) if method.source == "fgsm" else ("l2", 1.0)
    tuned = feint.train(
        start, x[chosen], y[chosen], method, norm=norm, eps=bound, rate=5e-4, test=test
    )  # half the first rate
    error, *after = measures(tuned.model)
    table_row(
        name, f"{error:.1%}", *(f"{new:.3f} ({new / old - 1:+.0%})" for old, new in zip(before[1:], after, strict=True))
    )
    axes.plot([move.rho_adv for move in tuned.history], marker="o", label=name)
axes.legend(frameon=False)
figure.savefig(arguments.plot, dpi=110)
