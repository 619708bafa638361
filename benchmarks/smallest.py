"""Attacks that seek the smallest perturbation, and the audit without eps, beside Foolbox and adv-lib.

python benchmarks/smallest.py SHARED [--parts deepfool attacks jsma]
"""

import statistics

import torch
from common import Materials, parser, peak_memory, row, timed
from peer_methods import SMALLEST
from torch import Tensor, nn

import feint
from feint.core.norms import NORMS


def judged(model: nn.Module, x: Tensor, y: Tensor, adversarial: Tensor, norm: str) -> tuple[float, int]:
    """The median distance, a failure counting as infinite, and the number broken."""
    with torch.no_grad():
        broken = model(adversarial).argmax(1) != y
    return statistics.median(torch.where(broken, NORMS[norm].size(adversarial - x), torch.inf).tolist()), int(
        broken.sum()
    )


def contest(problem: tuple[nn.Module, Tensor, Tensor], model: str, norm: str, name: str) -> None:
    """A row for the peer with the smallest median, the faster if they tie, and feint's attack of the same name."""
    runs = []
    for tool, peer in SMALLEST[norm][name].items():
        adversarial, seconds = timed(peer, *problem)
        runs.append((*judged(*problem, adversarial.detach(), norm), seconds, tool))
    median, broken, peer_seconds, tool = min(runs, key=lambda run: (run[0], run[2]))
    ours = ["", "", "", ""]
    if name in feint.attacks.ATTACKS:
        result, seconds = timed(feint.attack, *problem, name, norm=norm)
        ours = [*figures(problem, result, norm), f"{seconds:.2f}", f"{peer_seconds / seconds:.1f}x"]
    row(model, norm, name, tool, f"{median:.4g}", broken, f"{peer_seconds:.2f}", *ours)


def figures(problem: tuple[nn.Module, Tensor, Tensor], result: feint.Result, norm: str) -> tuple[str, int]:
    median, broken = judged(*problem, result.adversarial, norm)
    return f"{median:.4g}", broken


def heading() -> None:
    row(
        "Model",
        "Norm",
        "Attack",
        "Best peer",
        "Median",
        "Broken",
        "Seconds",
        "feint median",
        "Broken",
        "Seconds",
        "Faster by",
        header=True,
    )


def deepfool() -> None:
    heading()
    contest(materials.correct("timm:resnet50.tv_in1k", 16), "resnet50.tv_in1k", "l2", "deepfool")


def attacks() -> None:
    heading()
    for model in ("cifar10_resnet20", "cifar10_resnet20_adv"):
        problem = materials.correct(model, 100)
        for norm in arguments.norms:
            for name in SMALLEST[norm]:
                contest(problem, model, norm, name)
            result, seconds = timed(feint.audit, *problem, norm=norm)
            row(model, norm, "audit", "", "", "", "", *figures(problem, result, norm), f"{seconds:.2f}", "")


def jsma() -> None:
    data = str(arguments.shared / "data/photos/labels.csv")
    words = "attack", "timm:resnet50.tv_in1k", data, "--attack", "jsma", "--norm", "l0", "--limit", "1", "--seed", "1"
    memory, stored = peak_memory(*words)
    print(f"JSMA on one 224-pixel photograph: {stored['median_distance']:.0f} pixels, a peak of {memory:.2f} GB in all")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (deepfool, attacks, jsma)}
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options.add_argument("--norms", nargs="+", choices=SMALLEST, default=list(SMALLEST))
    arguments = options.parse_args()
    materials = Materials(arguments)
    for name in arguments.parts:
        parts[name]()
        print()
