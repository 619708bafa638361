"""The tables of Chen et al. (2022), from feint's reconstructions of their attacks.

python reproductions/explanation_attacks.py DATA [--models MODEL ...] [--generator FILE]

DATA is an .npz with `x` and `y`, or a table with `filename` and `label`, as for `feint audit`.
"""

import argparse
import time

from materials import load_images, table_row

import feint
from feint.attacks import DGA, TREMBA, GradCAM

PAPER = [f"torchvision:{name}.IMAGENET1K_V1" for name in ("alexnet", "vgg19", "resnet50", "squeezenet1_1")]
EPS = 0.09

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data")
parser.add_argument("--models", nargs="+", default=PAPER)
parser.add_argument("--images", type=int, default=50, help="attacked per model; the first that it has right")
parser.add_argument("--queries", type=int, default=3000)
parser.add_argument("--generator", help="for TREMBA, from `feint generator`; without it that row is left out")
arguments = parser.parse_args()

problems = []
for name in arguments.models:
    model = feint.load_model(name)
    x, y = load_images(arguments.data, model, 3 * arguments.images)
    right = feint.attack(model, x, y, "fgsm", eps=0).correct.nonzero()[: arguments.images, 0]
    problems.append((model, x[right], y[right]))
results: dict[tuple, list[str]] = {}


def report(label: str, attack: str | feint.Attack, norm: str = "linf") -> None:
    """Success and seconds per image. The l2 bound is that of 0.09 on 126 pixels of 1,024, as in dga's 7th round."""
    if (attack, norm) not in results:
        results[attack, norm] = []
        for model, x, y in problems:
            eps = {"linf": EPS, "l2": EPS * (x[0].numel() * 126 / 1024) ** 0.5, "l0": 1}[norm]
            start = time.perf_counter()
            result = feint.attack(model, x, y, attack, norm=norm, eps=eps, queries=arguments.queries)
            results[attack, norm].append(f"{result.success_rate:.0%}, {(time.perf_counter() - start) / len(x):.2g} s")
    table_row(label, *results[attack, norm])


table_row("Broken, and time per image", *arguments.models, header=True)
report("BIM", "bim")
report("DeepFool", "deepfool")
report("Grad-CAM attack, S = 1", GradCAM(sign=1))
report("Grad-CAM attack, S = -1", GradCAM(sign=-1))
report("One pixel", "one-pixel", "l0")
report("Boundary", "boundary", "l2")
report("Ada-FGSM", "ada-fgsm")
if arguments.generator:
    report("TREMBA", TREMBA(generator=arguments.generator))
report("PPBA", "ppba", "l2")
report("DGA", DGA())
for optimiser in ("grey-wolf", "cuckoo", "salp"):
    report(f"DGA with {optimiser}", DGA(optimiser=optimiser))
for decrement, increment in ((0.02, 18), (0.02, 15), (0.04, 18), (0.03, 17), (0.01, 19)):
    report(f"DGA, decrement {decrement}, increment {increment}", DGA(decrement=decrement, increment=increment))
