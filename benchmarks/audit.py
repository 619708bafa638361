"""The audit beside pyautoattack: survivors, passes and time; then disguises, all of MNIST, and hard images.

python benchmarks/audit.py SHARED [--parts zoo tuned heldout disguises thorough mnist hard]
"""

import json
import statistics
from fractions import Fraction
from pathlib import Path

import peers
from common import Materials, geometric_mean, parser, row, timed
from torch import Tensor, nn

import feint

TUNED_ON = [
    ("fashion_vgg_linf", "linf", "0.1", 200),
    ("fashion_vgg_linf", "l2", "1.0", 200),
    ("fashion_vit_linf", "l2", "1.0", 150),
    ("fashion_tanh_linf", "linf", "0.1", 150),
]
HELD_OUT = [
    ("fashion_strided_linf", "linf", "0.1", 200),
    ("fashion_strided_linf", "l2", "1.0", 200),
    ("cifar10_preact_l2", "linf", "4/255", 200),
    ("cifar10_preact_l2", "l2", "0.5", 200),
]
# Images that an exact solver breaks on mnist_cnn_adv at linf 0.3, as listed by alpha-beta-CROWN.
HARD = [273, 1729, 2113, 2318, 2745, 2769, 3343, 3468, 4311, 4547]
HARD += [4868, 7071, 7799, 8049, 8258, 8374, 8578, 8702, 9697, 9711]
DISGUISES = {
    "times 1000": lambda model, x: model(x) * 1000,
    "times 0.0001": lambda model, x: model(x) * 1e-4,
    "softmax": lambda model, x: (20 * model(x)).softmax(1),
    "8-bit rounding": lambda model, x: model((x * 255).round() / 255),
    "detached": lambda model, x: model(x.detach()),
}
Case = tuple[str, str, str, int]


class Disguised(nn.Module):
    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self.model, self.name = model, name

    def forward(self, x: Tensor) -> Tensor:
        return DISGUISES[self.name](self.model, x)


def label(case: Case) -> str:
    return " ".join(case[:3])


def audit(case: Case, disguise: str | None = None, **options: object) -> tuple[int, int, float]:
    """Survivors, counted again here from the returned images; passes; seconds."""
    model, x, y = materials.problem(case[0], case[3])
    model = Disguised(model, disguise) if disguise else model
    result, seconds = timed(feint.audit, model, x, y, norm=case[1], eps=float(Fraction(case[2])), **options)
    return peers.count_correct(model, result.adversarial, y), result.forward_passes + result.backward_passes, seconds


def autoattack(case: Case) -> dict:
    known = json.loads(arguments.keep.read_text()) if arguments.keep and arguments.keep.exists() else {}
    if label(case) not in known:
        known[label(case)] = peers.autoattack(*materials.problem(case[0], case[3]), case[1], float(Fraction(case[2])))
        if arguments.keep:
            arguments.keep.write_text(json.dumps(known, indent=1))
    return known[label(case)]


def side_by_side(cases: list[Case]) -> None:
    columns = (
        "Images",
        "Survive AutoAttack",
        "Survive feint, seeds 0 to 2",
        "Passes",
        "Fewer by",
        "Seconds",
        "Faster by",
    )
    row("Case", *columns, header=True)
    savings = []
    for case in cases:
        peer = autoattack(case)
        survivors, passes, seconds = zip(*(audit(case, seed=seed) for seed in range(3)), strict=True)
        passes, seconds = statistics.mean(passes), statistics.mean(seconds)
        savings.append((peer["passes"] / passes, peer["seconds"] / seconds))
        costs = f"{passes:,.0f}", f"{savings[-1][0]:.0f}x", f"{seconds:.2f}", f"{savings[-1][1]:.0f}x"
        row(label(case), case[3], peer["survived"], ", ".join(map(str, survivors)), *costs)
    fewer, faster = (f"{geometric_mean(values):.0f}x" for values in zip(*savings, strict=True))
    row("Geometric mean", "", "", "", "", fewer, "", faster)


def disguises() -> None:
    row("Survivors", "plain", *DISGUISES, header=True)
    for case in zoo_cases:
        row(label(case), *(audit(case, disguise)[0] for disguise in (None, *DISGUISES)))


def thorough() -> None:
    row(
        "Case",
        "Survive quick",
        "standard",
        "thorough",
        "Thorough's share of AutoAttack's passes",
        "of its time",
        header=True,
    )
    for case in zoo_cases + HELD_OUT:
        peer, runs = autoattack(case), [audit(case, effort=effort) for effort in ("quick", "standard", "thorough")]
        _, passes, seconds = runs[-1]
        row(
            label(case), *(run[0] for run in runs), f"{passes / peer['passes']:.0%}", f"{seconds / peer['seconds']:.0%}"
        )


def mnist() -> None:
    survivors, passes, seconds = audit(("mnist_trades", "linf", "0.3", 10_000))
    print(f"mnist_trades linf 0.3, 10,000 images: {survivors / 10_000:.2%}, {passes:,} passes, {seconds:.0f} s")


def hard() -> None:
    model, x, y = materials.problem("mnist_cnn_adv", None)
    for effort in ("standard", "thorough"):
        broken = feint.audit(model, x[HARD], y[HARD], eps=0.3, effort=effort).has("broken").sum()
        print(f"{effort} breaks {broken} of the {len(HARD)} hard images")


if __name__ == "__main__":
    parts = {
        "zoo": lambda: side_by_side(zoo_cases),
        "tuned": lambda: side_by_side(TUNED_ON),
        "heldout": lambda: side_by_side(HELD_OUT),
    }
    parts |= {part.__name__: part for part in (disguises, thorough, mnist, hard)}
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options.add_argument("--keep", type=Path, help="a file that keeps AutoAttack's runs on this machine for reuse")
    options.add_argument("--only", default="", help="of the zoo's cases, those whose name contains this")
    arguments = options.parse_args()
    materials = Materials(arguments)
    published = json.loads((arguments.shared / "zoo/autoattack.json").read_text())
    zoo_cases = [(case["model"], case["norm"], str(case["eps"]), case["images"]) for case in published]
    zoo_cases = [case for case in zoo_cases if arguments.only in label(case)]
    for name in arguments.parts:
        parts[name]()
        print()
