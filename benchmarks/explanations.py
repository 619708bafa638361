"""Explanations beside plain Captum and Quantus, and the attacks that they guide.

python benchmarks/explanations.py SHARED [--parts speed methods gradcam dga leak]
"""

import statistics
import warnings

import numpy as np
import peers
import quantus
from common import Materials, parser, row, timed
from peer_methods import captum_maps
from torch import Tensor, nn

import feint
from feint.attacks import GradCAM
from feint.core.norms import L0
from feint.explaining.metrics import spearman

RESNET, SMALL_RESNET = "timm:resnet50.tv_in1k", "timm:resnet18.a1_in1k"


def compared(method: str, name: str, count: int) -> tuple[nn.Module, Tensor, Tensor, Tensor]:
    model, x, y = materials.problem(name, count, start=500)
    theirs, peer_seconds = timed(peers.in_batches, lambda x, y: captum_maps(method, model, x, y), x, y, 16)
    ours, seconds = timed(feint.explain, model, x, method, classes=y)
    agreement = spearman(ours, theirs)[theirs.flatten(1).any(1)].min()
    row(f"{name}, {count} photographs", method, f"{agreement:.4f}", *times(peer_seconds, seconds))
    return model, x, y, ours


def times(theirs: float, ours: float) -> tuple[str, str, str]:
    return f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.1f}x"


def speed() -> None:
    row("Model", "Work", "Lowest rank correlation", "Peer s", "feint s", "Faster by", header=True)
    compared("saliency", RESNET, 100)
    model, x, y, maps = compared("gradcam", RESNET, 100)
    flipping = quantus.PixelFlipping(features_in_step=x[0].numel() // 12, normalise=False, disable_warnings=True)

    def with_quantus() -> None:
        # It has no insertion; deleting from the least important pixel up scores the same images.
        for sign in (1, -1):
            arrays = x.cpu().numpy(), y.cpu().numpy(), sign * maps[:, None].cpu().numpy()
            flipping(model, *arrays, device=str(x.device), batch_size=16, softmax=True, channel_first=True)

    peer_seconds = timed(with_quantus)[1] * 10 / 12  # it cannot cut 224 pixels into ten steps, so it takes twelve
    seconds = timed(feint.score_explanations, model, x, {"map": maps}, metrics=["deletion", "insertion"], classes=y)[1]
    row(f"{RESNET}, 100 photographs", "deletion and insertion", "", *times(peer_seconds, seconds))


def methods() -> None:
    for method, count in (
        ("gradient-x-input", 32),
        ("guided-backprop", 32),
        ("integrated-gradients", 2),
        ("smoothgrad", 2),
        ("occlusion", 2),
    ):
        compared(method, SMALL_RESNET, count)


def gradcam() -> None:
    model, x, y = materials.correct(RESNET, 50, start=500)
    row("Broken of 50", "S = 1", "S = -1", "Random region", header=True)
    for eps in (0.09, 0.004):
        results = (feint.attack(model, x, y, GradCAM(sign=sign), eps=eps) for sign in (1, -1, 0))
        row(f"linf {eps}", *(len(x) - peers.count_correct(model, result.adversarial, y) for result in results))


def dga() -> None:
    row("Model", "Budget", "Broken", "Median pixels", "Mean queries", "Seconds", header=True)
    for name, count, start, budget in (
        ("cifar10_resnet20", 300, 0, 1000),
        ("imagenet_squeezenet", 50, 500, 3000),
        (RESNET, 50, 500, 3000),
    ):
        if arguments.only in name:
            model, x, y = materials.correct(name, count, start)
            result, seconds = timed(feint.attack, model, x, y, "dga", eps=0.09, queries=budget)
            broken = f"{len(x) - peers.count_correct(model, result.adversarial, y)} of {len(x)}"
            pixels = statistics.median(L0.size(result.adversarial - x).where(result.success, np.inf).tolist())
            row(
                name, f"{budget:,}", broken, f"{pixels:,.0f}", f"{result.queries.double().mean():.0f}", f"{seconds:.0f}"
            )


def leak() -> None:
    model, x, y = materials.correct("cifar10_resnet20", 60)
    for method in ("gradcam", "saliency"):
        print(feint.leak(model, x, y, method, eps=0.03, queries=1000))


PARTS = {part.__name__: part for part in (speed, methods, gradcam, dga, leak)}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options.add_argument("--only", default="", help="for dga: the models with this in their name")
    arguments = options.parse_args()
    materials = Materials(arguments)
    warnings.simplefilter("ignore", UserWarning)
    for part in arguments.parts:
        PARTS[part]()
        print()
