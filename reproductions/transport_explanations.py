"""Saliency of a 1-Lipschitz network against an unconstrained twin, on Fashion-MNIST (Serrurier et al., 2022).

python reproductions/transport_explanations.py TRAINING_DATA

The twin has demo:lipschitz's layers, and is trained on TRAINING_DATA with cross-entropy and no constraint.
"""

import argparse

import torch
from materials import load_images, table_row

import feint
from feint.models.networks import Network

METRICS = [
    "mufidelity-uniform",
    "mufidelity",
    "stability-spearman",
    "smoothgrad-distance",
    "smoothgrad-distance-unit",
    "complexity",
]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", help="an .npz with the training images as `x` and their labels as `y`")
parser.add_argument("--epochs", type=int, default=6)
arguments = parser.parse_args()

constrained = feint.load_model("demo:lipschitz")
x, y = load_images("demo:fashion", constrained)
torch.manual_seed(0)
layers = torch.nn.Sequential(*Network(constrained.model.architecture))
training = load_images(arguments.data, constrained)
twin = feint.train(layers, *training, "standard", epochs=arguments.epochs, rate=2e-3, test=(x[:2], y[:2])).model

table_row("Network", "Accuracy", *METRICS, header=True)
models = {"demo:lipschitz": constrained, "its twin": twin, "demo:standard": feint.load_model("demo:standard")}
for name, model in models.items():
    means = feint.score_explanations(model, x, "saliency", metrics=METRICS, neighbours=20).values["saliency"]
    accuracy = feint.attack(model, x, y, "fgsm", eps=0).clean_accuracy
    table_row(name, f"{accuracy:.1%}", *(f"{means[metric].mean():.3g}" for metric in METRICS))
