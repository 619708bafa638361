"""Every command and every attack, through Python and the command line, on a small and a large input.

python benchmarks/everything.py SHARED [--only fgsm explain] [--sizes small large]
"""

import contextlib
import io
import shlex
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import peer_methods as peer
import peers
import torch
from common import Materials, parser, row, timed
from torch import Tensor, nn

import feint
from feint.core.norms import NORMS

CIFAR, PHOTOS = "cifar10_preact_l2", "timm:resnet50.a1_in1k"
EPS, SMALL, SIGMA = 4 / 255, 16, 0.12
MODULES = {
    "pyautoattack": "pyautoattack",
    "torchattacks": "torchattacks",
    "Foolbox": "foolbox",
    "adv-lib": "adv_lib",
    "Captum": "captum.attr",
    "ART": "art.estimators.classification",
}
Work = Callable[[nn.Module, Tensor, Tensor], Any]


@dataclass(frozen=True)
class Case:
    """`ours` and `theirs` give the same kind of value, which `outcome` sums up. `large` is a model and a count."""

    words: str
    large: tuple[str, int]
    ours: Work
    outcome: Callable[[nn.Module, Tensor, Tensor, Any], str]
    tool: str = ""
    theirs: Work | None = None
    small: int = SMALL


def standing(model: nn.Module, x: Tensor, y: Tensor, points: Tensor) -> str:
    return f"{peers.count_correct(model, points, y[-len(points) :])} stand"


def median(norm: str, model: nn.Module, x: Tensor, y: Tensor, points: Tensor) -> str:
    with torch.no_grad():
        was_right, is_right = (model(images).argmax(1) == y for images in (x, points))
    return f"{statistics.median(NORMS[norm].size(points - x).where(~is_right, torch.inf)[was_right].tolist()):.3g}"


def batched(work: Work) -> Work:
    return lambda model, x, y: peers.in_batches(partial(work, model), x, y, 250 if x.shape[-1] < 100 else 16)


def attack(name: str, large: tuple[str, int], tool: str = "", theirs: Work | None = None, **threat: Any) -> Case:
    words = f"attack -a {name}" + "".join(
        f" --{option} {value:.6g}" for option, value in threat.items() if option != "norm"
    )
    return Case(
        f"{words} --norm {threat['norm']}",
        large,
        lambda *problem: feint.attack(*problem, tremba(*problem) if name == "tremba" else name, **threat).adversarial,
        standing if "eps" in threat else partial(median, threat["norm"]),
        tool,
        theirs and batched(theirs),
        2 if name == "jsma" else SMALL,
    )


def bounded(
    name: str, large: tuple[str, int], tool: str = "", norm: str = "linf", eps: float = EPS, **more: int
) -> Case:
    return attack(
        name, large, tool, partial(peer.bounded, name, norm, eps) if tool else None, norm=norm, eps=eps, **more
    )


def smallest(name: str, count: int, tool: str = "", norm: str = "l2") -> Case:
    return attack(name, (CIFAR, count), tool, peer.SMALLEST[norm][name][tool] if tool else None, norm=norm)


def explanation(method: str, count: int) -> Case:
    return Case(
        f"explain -m {method}",
        (PHOTOS, count),
        lambda model, x, y: feint.explain(model, x, method, classes=y),
        lambda *_: "",
        "Captum",
        batched(partial(peer.captum_maps, method)),
    )


def tremba(model: nn.Module, x: Tensor, y: Tensor) -> feint.Attack:
    return feint.attacks.TREMBA(generator=generator_file())


@cache
def generator_file() -> Path:
    surrogate, x, y = materials.problem("cifar10_resnet20", 200, start=2000)
    feint.train_generator(surrogate, x, y, eps=EPS, steps=100).save(path := scratch / "generator.safetensors")
    return path


def autoattack(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    from pyautoattack import AutoAttack

    return AutoAttack(model, eps=EPS, seed=0, device=x.device).run_standard_evaluation(x, y, batch_size=250)[0]


def three_attacks(model: nn.Module, x: Tensor, y: Tensor) -> None:
    for name in ("fgsm", "pgd", "apgd"):
        peers.count_correct(model, batched(partial(peer.bounded, name, "linf", EPS))(model, x, y), y)


def universal(method: str, steps: int, tool: str = "") -> Case:
    def ours(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        learning, judging = x.tensor_split([len(x) * 4 // 5])
        chosen = feint.universals.METHODS[method](steps=steps)
        return feint.universal(model, learning, None, chosen, test=judging).perturber.perturb(judging)

    def theirs(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        learning, judging = x.tensor_split([len(x) * 4 // 5])
        return (judging + peer.uap(10 / 255, model, learning)).clamp(0, 1)

    words = f"universal -m {method} --steps {steps}"
    return Case(words, (CIFAR, 1000), ours, standing, tool, theirs if tool else None, 100)


def train(model: nn.Module, x: Tensor, y: Tensor) -> nn.Module:
    method = feint.training.PGD(steps=7, reach=7 / 4)
    return feint.train(model, x, y, method, eps=EPS, epochs=1, holdout=0.005).model


def cases() -> list[Case]:
    budget = {"queries": peer.QUERIES}
    return [
        Case(
            f"audit --eps {EPS:.6g}",
            (CIFAR, 100),
            lambda *problem: feint.audit(*problem, eps=EPS).adversarial,
            standing,
            "pyautoattack",
            autoattack,
        ),
        bounded("fgsm", (PHOTOS, 128), "torchattacks"),
        bounded("bim", (PHOTOS, 16), "torchattacks"),
        bounded("mi-fgsm", (PHOTOS, 16), "torchattacks"),
        bounded("ada-fgsm", (PHOTOS, 16)),
        bounded("gradcam", (PHOTOS, 16)),
        bounded("pgd", (CIFAR, 1000), "torchattacks"),
        bounded("apgd", (CIFAR, 1000), "pyautoattack"),
        smallest("deepfool", 1000, "Foolbox"),
        smallest("superdeepfool", 1000, "adv-lib"),
        smallest("lbfgs", 50),
        smallest("cw", 200, "adv-lib"),
        smallest("fmn", 1000, "adv-lib"),
        smallest("sigma-zero", 1000, "adv-lib", "l0"),
        attack("jsma", (CIFAR, 8), "torchattacks", peer.jsma, norm="l0"),
        bounded("square", (CIFAR, 400), "pyautoattack", **budget),
        attack("one-pixel", (CIFAR, 200), "torchattacks", peer.one_pixel, norm="l0", eps=1, **budget),
        bounded("sparse-rs", (CIFAR, 100), norm="l0", eps=1, **budget),
        bounded("ppba", (CIFAR, 100), norm="l2", eps=0.5, **budget),
        bounded("tremba", (CIFAR, 100), **budget),
        bounded("dga", (CIFAR, 100), **budget),
        attack("boundary", (CIFAR, 200), "Foolbox", peer.boundary, norm="l2", **budget),
        attack("hopskipjump", (CIFAR, 200), "Foolbox", peer.hopskipjump, norm="l2", **budget),
        attack("cgba", (CIFAR, 100), norm="l2", **budget),
        attack("rays", (CIFAR, 100), norm="linf", **budget),
        Case(
            f"compare --eps {EPS:.6g}",
            (CIFAR, 1000),
            lambda *problem: feint.compare(*problem, ["fgsm", "pgd", "apgd"], eps=EPS),
            lambda *_: "",
            "torchattacks",
            three_attacks,
        ),
        explanation("saliency", 128),
        explanation("gradient-x-input", 128),
        explanation("guided-backprop", 128),
        explanation("gradcam", 256),
        explanation("integrated-gradients", 4),
        explanation("smoothgrad", 4),
        explanation("occlusion", 4),
        universal("uap", 50, "ART"),
        *(universal(method, 100) for method in ("sga", "uan", "gap", "nag")),
        Case(
            f"train --eps {EPS:.6g} --epochs 1 --holdout 0.005 --steps 7 --reach 1.75",
            (CIFAR, 10_000),
            train,
            lambda *_: "",
            "ART",
            partial(peer.pgd_epoch, EPS),
            1000,
        ),
        Case(
            f"certify --sigma {SIGMA}",
            (CIFAR, 100),
            lambda *problem: feint.certify(*problem, sigma=SIGMA).radius,
            lambda model, x, y, radii: f"{float(radii.mean()):.3f}",
            "ART",
            partial(peer.smoothed_radii, SIGMA),
        ),
    ]


def inputs(name: str, count: int) -> list[str]:
    """MODEL and DATA for the command line."""
    if name == PHOTOS:
        photos = materials.shared.resolve() / "data/photos"
        header, *lines = (photos / "labels.csv").read_text().splitlines()
        (scratch / "photos.csv").write_text("\n".join([header, *(f"{photos}/{line}" for line in lines[:count])]))
        return [name, str(scratch / "photos.csv")]
    x, y = materials.zoo.load_images("cifar10", count)
    np.savez(scratch / "cifar.npz", x=(x * 255).round().byte().numpy(), y=y.numpy())
    here = Path(__file__).resolve().parent
    return [
        f"{here}/robust_models.py:cifar_preact",
        f"{scratch}/cifar.npz",
        "--weights",
        f"{here}/heldout/{name}.safetensors",
    ]


def python(*words: str) -> float:
    return timed(subprocess.run, [sys.executable, *words], check=True, capture_output=True)[1]


@cache
def start_up(tool: str, name: str) -> float:
    """What a script for the peer spends on imports. Loading the model and the images is added to it."""
    return min(python("-c", f"import torch, {MODULES[tool]}" + ", timm" * (name == PHOTOS)) for _ in range(2))


def quietly(work: Work, *problem: Any) -> tuple[Any, float]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return timed(work, *problem)


def measure(case: Case, name: str, count: int) -> None:
    problem, loading = timed(materials.problem, name, count)
    command, *options = shlex.split(case.words)
    options += ["--generator", str(generator_file())] if "tremba" in options else []
    value, seconds = quietly(case.ours, *problem)
    with tempfile.TemporaryDirectory() as out:
        words = command, *inputs(name, count), *options, "--out", out, "--device", str(materials.device)
        whole = python("-m", "feint", *words)
    cells = [case.outcome(*problem, value), "", f"{seconds:.2f}", "", f"{whole:.1f}", ""]
    if case.theirs is not None:
        value, theirs = quietly(case.theirs, *problem)
        cells[0] += f" / {case.outcome(*problem, value)}" if cells[0] else ""
        script = start_up(case.tool, name) + loading + theirs
        cells[1], cells[3], cells[5] = f"{theirs:.2f}", f"{theirs / seconds:.1f}x", f"{script / whole:.1f}x"
    row(label(case), f"{count:,}" + " photographs" * (name == PHOTOS), case.tool, *cells)


def label(case: Case) -> str:
    command, option, value, *_ = case.words.split()
    return value if option == "-a" else f"{command} {value}" if option == "-m" else command


def other_commands() -> None:
    row("Command", "Seconds", header=True)
    demo, cifar = str(scratch / "demo"), ["demo:standard", "demo:fashion"]
    for words in (
        ["--help"],
        ["list"],
        ["demo", "--out", demo],
        ["report", demo],
        ["certify", "demo:lipschitz", "demo:fashion", "--out", str(scratch / "certify")],
        ["generator", *cifar, "--out", str(scratch / "demo.safetensors")],
    ):
        row(words[0], f"{python('-m', 'feint', *words):.1f}")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", default=[""], help="the cases whose name begins with one of these")
    options.add_argument("--sizes", nargs="+", default=["small", "large", "other"], choices=["small", "large", "other"])
    arguments = options.parse_args()
    materials, folder = Materials(arguments), tempfile.TemporaryDirectory()
    scratch = Path(folder.name)
    warnings.simplefilter("ignore")
    chosen = [case for case in cases() if label(case).startswith(tuple(arguments.only))]
    for size in arguments.sizes:
        if size == "other":
            other_commands()
            continue
        row(
            "Work",
            "Images",
            "Peer",
            "Outcome",
            "Peer s",
            "Python s",
            "Faster by",
            "Command s",
            "Faster by",
            header=True,
        )
        for case in chosen:
            measure(case, *(case.large if size == "large" else (CIFAR, case.small)))
        print()
