"""Attacks that seek the smallest perturbation, and the audit without eps, beside Foolbox and adv-lib.

python benchmarks/smallest.py SHARED [--parts deepfool attacks jsma]
"""

import statistics
import sys
import types
from collections.abc import Callable
from functools import partial

import foolbox
import torch
from common import Materials, parser, peak_memory, row, timed
from torch import Tensor, nn

import feint
from feint.core.norms import NORMS

sys.modules["visdom"] = types.ModuleType("visdom")  # adv-lib imports it for a logger that is not used here
from adv_lib import attacks as adv_lib  # noqa: E402

Peer = Callable[[nn.Module, Tensor, Tensor], Tensor]


def from_foolbox(attack: foolbox.Attack) -> Peer:
    return lambda model, x, y: attack(foolbox.PyTorchModel(model, (0, 1), device=x.device), x, y, epsilons=None)[0]


# Norm, then feint's name of the attack, then its versions elsewhere. Iterative attacks get 100 steps,
# and Carlini-Wagner 100 for each value of c; first steps are the FMN paper's for each norm.
PEERS: dict[str, dict[str, dict[str, Peer]]] = {
    "l2": {
        "deepfool": {"Foolbox": from_foolbox(foolbox.attacks.L2DeepFoolAttack())},
        "superdeepfool": {"adv-lib": adv_lib.sdf},
        "cw": {
            "Foolbox": from_foolbox(foolbox.attacks.L2CarliniWagnerAttack(6, steps=100, initial_const=0.1)),
            "adv-lib": partial(adv_lib.carlini_wagner_l2, binary_search_steps=6, max_iterations=100, initial_const=0.1),
        },
        "fmn": {
            "Foolbox": from_foolbox(foolbox.attacks.L2FMNAttack(steps=100)),
            "adv-lib": partial(adv_lib.fmn, norm=2, steps=100),
        },
        "ddn": {"adv-lib": partial(adv_lib.ddn, steps=100, levels=None)},
    },
    "linf": {
        "deepfool": {"Foolbox": from_foolbox(foolbox.attacks.LinfDeepFoolAttack())},
        "fmn": {
            "Foolbox": from_foolbox(foolbox.attacks.LInfFMNAttack(steps=100, max_stepsize=10)),
            "adv-lib": partial(adv_lib.fmn, norm=float("inf"), steps=100, α_init=10),
        },
    },
    "l1": {
        "fmn": {
            "Foolbox": from_foolbox(foolbox.attacks.L1FMNAttack(steps=100)),
            "adv-lib": partial(adv_lib.fmn, norm=1, steps=100),
        },
    },
    "l0": {
        "fmn": {
            "Foolbox": from_foolbox(foolbox.attacks.L0FMNAttack(steps=100, max_stepsize=5)),
            "adv-lib": partial(adv_lib.fmn, norm=0, steps=100, α_init=5, γ_init=0.3),
        },
        "sigma-zero": {"adv-lib": partial(adv_lib.sigma_zero, num_steps=100)},
    },
}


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
    for tool, peer in PEERS[norm][name].items():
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
            for name in PEERS[norm]:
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
    options.add_argument("--norms", nargs="+", choices=PEERS, default=list(PEERS))
    arguments = options.parse_args()
    materials = Materials(arguments)
    for name in arguments.parts:
        parts[name]()
        print()
