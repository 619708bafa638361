"""Attacks from scores and from labels: what they break, with how many queries, and how fast beside their peers.

python benchmarks/black_box.py SHARED [--parts cifar square tremba ppba]
"""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import peers
import torch
from common import Materials, parser, row, timed
from peer_methods import QUERIES, boundary, bounded, hopskipjump, one_pixel
from torch import Tensor, nn

import feint
from feint.engine.evaluator import Evaluator

RESNET = "timm:resnet50.tv_in1k"
SURROGATES = "timm:resnet18.a1_in1k", "imagenet_squeezenet", "timm:inception_v3.tv_in1k"


@contextmanager
def model_clock() -> Iterator[list[float]]:
    """The seconds spent inside passes through the model."""
    seconds, original = [0.0], Evaluator.logits

    def clocked(*arguments: object) -> Tensor:
        start = time.perf_counter()
        logits = original(*arguments)
        seconds[0] += time.perf_counter() - start
        return logits

    Evaluator.logits = clocked
    try:
        yield seconds
    finally:
        Evaluator.logits = original


def cifar() -> None:
    # Where an attack has no peer, the nearest one stands in.
    square = partial(bounded, "square")
    cases: list[tuple[str, Callable, str, float | None, int, list[str]]] = [
        ("Foolbox Boundary", boundary, "l2", None, 30, ["boundary"]),
        ("Foolbox HopSkipJump", hopskipjump, "l2", None, 30, ["hopskipjump", "cgba"]),
        ("torchattacks OnePixel", one_pixel, "l0", 1, 30, ["one-pixel", "sparse-rs"]),
        ("pyautoattack Square", partial(square, "linf", 8 / 255), "linf", 8 / 255, 200, ["square"]),
        ("pyautoattack Square", partial(square, "linf", 8 / 255), "linf", 8 / 255, 1000, ["square"]),
        ("pyautoattack Square", partial(square, "l2", 1.0), "l2", 1.0, 200, ["square", "ppba"]),
    ]
    row("Attack", "Threat", "Broken", "Median l2", "Queries", "ms per query", "Faster by", "Overhead", header=True)
    for peer_name, peer, norm, eps, count, names in cases:
        model, x, y = materials.correct("cifar10_resnet20", count)
        threat, counted = f"{norm} {eps:.3g}" if eps else norm, peers.Counted(model).eval()

        def outcome(points: Tensor, model: nn.Module = model, x: Tensor = x, y: Tensor = y, eps: float | None = eps):
            median = statistics.median((points - x).flatten(1).norm(dim=1).tolist())
            return f"{len(x) - peers.count_correct(model, points, y)} of {len(x)}", "" if eps else f"{median:.3f}"

        torch.manual_seed(0)
        points, seconds = timed(peer, counted, x, y)
        theirs = seconds / counted.forwards
        row(peer_name, threat, *outcome(points), f"{counted.forwards / count:.0f}", f"{1e3 * theirs:.3f}", "", "")
        for name in names:
            with model_clock() as inside:
                result, seconds = timed(feint.attack, model, x, y, name, norm=norm, eps=eps, queries=QUERIES)
            ours = seconds / result.forward_passes
            speed = f"{1e3 * ours:.3f}", f"{theirs / ours:.1f}x", f"{1 - inside[0] / seconds:.0%}"
            row(name, threat, *outcome(result.adversarial), f"{result.forward_passes / count:.0f}", *speed)


def on_photographs(name: str, function: Callable, *arguments: object, **options: object) -> None:
    model, x, y = materials.correct(RESNET, 50, start=500)
    result, seconds = timed(function, model, x, y, *arguments, **options)
    broken, queries = len(x) - peers.count_correct(model, result.adversarial, y), result.queries.tolist()
    threat = f"{options['norm']} {options['eps']}"
    spent = f"{statistics.mean(queries):.1f}", f"{statistics.median(queries):g}"
    row(name, threat, f"{options['queries']:,}", f"{broken} of {len(x)}", *spent, f"{seconds:.0f}")


def tremba() -> None:
    surrogates = [materials.imagenet_model(name) for name in SURROGATES]
    surrogates[-1].geometry = None  # Inception takes 224 pixels too, at half the cost
    _, x, y = materials.problem(RESNET, 500)
    generator, seconds = timed(feint.train_generator, surrogates, x, y)
    threat = {"norm": "linf", "eps": 0.03125, "queries": 10_000}
    on_photographs(
        f"tremba, after {seconds:.0f} s of training", feint.attack, feint.attacks.TREMBA(generator=generator), **threat
    )
    on_photographs("square", feint.attack, "square", **threat)
    on_photographs("audit, with a ResNet-18", feint.audit, access="scores", surrogate=surrogates[0], **threat)


PARTS = {
    "cifar": cifar,
    "square": lambda: on_photographs("square", feint.attack, "square", norm="linf", eps=0.05, queries=10_000),
    "tremba": tremba,
    "ppba": lambda: on_photographs("ppba", feint.attack, "ppba", norm="l2", eps=5, queries=2000),
}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = options.parse_args()
    materials = Materials(arguments)
    for part in arguments.parts:
        if part == next((name for name in arguments.parts if name != "cifar"), None):
            print()
            row("Attack", "Threat", "Budget", "Broken", "Mean queries", "Median", "Seconds", header=True)
        PARTS[part]()
