"""Targeted FGSM over eps 0 to 0.3 on SqueezeNet (Goodfellow et al., 2015), with its plot.

python reproductions/fgsm_sweep.py SHARED
"""

import argparse
import csv
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from PIL import Image
from torchvision.transforms import v2

import feint

SWEEP = [0, 0.005, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shared", type=Path, help="the folder with zoo/ and data/; see docs/benchmarks.md")
parser.add_argument("--images", type=int, default=100)
parser.add_argument("--plot", type=Path, default=Path("docs/images/fgsm-sweep.png"))
arguments = parser.parse_args()
sys.dont_write_bytecode = True
sys.path.insert(0, str(arguments.shared / "zoo"))
import zoo  # noqa: E402

photos = arguments.shared / "data/photos"
rows = list(csv.DictReader((photos / "labels.csv").read_text().splitlines()))[: arguments.images]
prepare = v2.Compose([v2.Resize(256), v2.CenterCrop(227), v2.PILToTensor()])
images = torch.stack([prepare(Image.open(photos / row["filename"]).convert("RGB")) for row in rows])
labels, targets = (torch.tensor([int(row[column]) for row in rows]) for column in ("label", "target"))
model = zoo.load_model("imagenet_squeezenet")

untargeted = feint.attack(model, images, labels, "fgsm", eps=SWEEP)
fgsm, bim = (feint.attack(model, images, labels, name, eps=SWEEP, targets=targets) for name in ("fgsm", "bim"))
curves = {
    "Accuracy under untargeted FGSM": [untargeted.accuracy_at(eps) for eps in SWEEP],
    "Sent to the target by FGSM": [(fgsm.distance <= eps + 1e-6).double().mean().item() for eps in SWEEP],
    "Sent to the target by BIM-10": [(bim.distance <= eps + 1e-6).double().mean().item() for eps in SWEEP],
}

figure = Figure(figsize=(6.4, 3.6), layout="tight")
axes = figure.add_subplot(xlabel="eps (linf)", ylabel="Share of the images")
print("| eps |", " | ".join(map(str, SWEEP)), "|")
for name, shares in curves.items():
    print(f"| {name} |", " | ".join(f"{share:.1%}" for share in shares), "|")
    axes.plot(SWEEP, shares, marker="o", markersize=4, label=name)
axes.legend(frameon=False)
arguments.plot.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(arguments.plot)
