"""The tables of Hayes and Danezis (2018): accuracy under UAN, a target class, transfer, GAP, NAG, and cat and mouse.

python reproductions/uan_tables.py DATA [--models MODEL ...] [--target "golf ball"]

Perturbations are fitted on the first half of DATA and judged on the second. The game is played with the first model.
"""

import argparse

from materials import load_images, table_row

import feint
from feint.training import CatAndMouse
from feint.universals import GAP, NAG, UAN

PAPER = [f"torchvision:{name}.IMAGENET1K_V1" for name in ("vgg19", "resnet152", "inception_v3")]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data")
parser.add_argument("--models", nargs="+", default=PAPER)
parser.add_argument("--target", default="golf ball", help="a class name or number")
parser.add_argument("--images", type=int, help="use only the first of DATA")
parser.add_argument("--steps", type=int, default=UAN().steps)
parser.add_argument("--turns", type=int, default=4, help="of the game; 0 leaves it out")
arguments = parser.parse_args()

models = {name: feint.load_model(name) for name in arguments.models}
table_row(
    "Fitted on", "Method", "Accuracy", "Fooled", "On target", *(f"Accuracy of {name}" for name in models), header=True
)
for name, model in models.items():
    x, y = load_images(arguments.data, model, arguments.images)
    half, names = len(x) // 2, [label.split(",")[0] for label in model.class_names or ()]
    target = names.index(arguments.target) if arguments.target in names else int(arguments.target)
    for kind, aim in ((UAN, None), (UAN, target), (GAP, None), (NAG, None)):
        method = kind(steps=arguments.steps, scouting=0)  # the papers aim at no class
        transfer = models if (kind, aim) == (UAN, None) else {}
        found = feint.universal(model, x[:half], None, method, target=aim, test=(x[half:], y[half:]), transfer=transfer)
        own, *others = found.verdicts
        accuracies = [f"{v.clean_accuracy:.1%} → {v.perturbed.accuracy:.1%}" for v in (own, *others)]
        on_target = "" if aim is None else f"{own.perturbed.target_rate:.1%}"
        table_row(
            name,
            kind.name,
            accuracies[0],
            f"{found.fooling_rate:.1%}",
            on_target,
            *(accuracies[1:] or [""] * len(models)),
        )

if arguments.turns:
    model = models[arguments.models[0]]
    x, y = load_images(arguments.data, model, arguments.images)
    game = feint.train(model, x, y, CatAndMouse(), eps=10 / 255, epochs=arguments.turns, test=(x[:2], y[:2]))
    print()
    table_row("After the move of", *(move.by for move in game.history), header=True)
    table_row("Clean accuracy", *(f"{move.accuracy:.0%}" for move in game.history))
    table_row("Under the newest perturbation", *(f"{move.attacked:.0%}" for move in game.history))
