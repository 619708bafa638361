"""The methods that change the perturbation's pixels directly."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from feint.core.goal import Goal, cross_entropy, margin
from feint.core.norms import L2, get_norm
from feint.core.rows import per_row
from feint.core.settings import setting
from feint.engine.evaluator import Evaluator
from feint.errors import InputError
from feint.generators.base import PerturbationSpec
from feint.generators.fitting import FitState, warmup_cosine
from feint.generators.perturbers import Pattern, tile_of, tiled
from feint.universals.method import Method, capped


def _moved(pattern: Pattern, delta: Tensor, change: Tensor) -> Tensor:
    """`delta + change`, brought back inside the bound."""
    return Pattern(pattern.spec, delta + change)(delta)[0]


@dataclass(frozen=True, kw_only=True)
class UAP(Method):
    """Add up DeepFool's steps for the images that are not yet fooled (Moosavi-Dezfooli et al., 2017).

    The paper takes one image at a time to the boundary. This takes one step for each image of a batch.
    """

    name = "uap"

    smoothing: float = setting(0.0, "the width of the smoothed backward pass at first; it decays to 0")
    overshoot: float = setting(0.02, "how far past the boundary to aim, as a share of the step")

    def begin(self, model: Evaluator, spec: PerturbationSpec) -> FitState:
        pattern = Pattern(spec).to(model.device)

        def step(images: Tensor, classes: Tensor, done: float) -> None:
            goal, x = Goal.plain(classes, spec.target), (images + pattern.perturbation).clamp_(0, 1)
            _, margins, gradient = model.gradients(x, lambda z, rows: margin(z, goal[rows]), self.width(done))
            lengths = (margins.clamp(max=0).neg() / L2.size(gradient).square()).nan_to_num(0, 0, 0)
            change = (per_row(lengths, x) * gradient).sum(0).float() * (1 + self.overshoot)
            pattern.perturbation = _moved(pattern, pattern.perturbation, change)

        return FitState(pattern, step)


@dataclass(frozen=True, kw_only=True)
class SGA(Method):
    """Stochastic gradient aggregation: one step along the summed gradients of several small ones (Liu et al., 2023)."""

    name = "sga"

    inner: int = setting(3, "small steps per large one", least=1)
    step_size: float = setting(0.3, "at first, as a share of eps")
    momentum: float = setting(0.8, "how much of the earlier sums is kept")
    reach: float = setting(9.0, "the cap on the cross-entropy of an image")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_size < 0.1 and self.step_size * self.steps < 20 * self.inner:  # gradients of images disagree
            raise InputError(
                f"sga: steps of {self.step_size:g} are too short; step_size is a share of eps, not in pixels."
            )

    def begin(self, model: Evaluator, spec: PerturbationSpec) -> FitState:
        pattern, norm = Pattern(spec).to(model.device), get_norm(spec.norm)
        memory = {name: torch.zeros_like(pattern.perturbation) for name in ("inner", "total")}

        def step(images: Tensor, classes: Tensor, done: float) -> None:
            goal, size = Goal.plain(classes, spec.target), self.step_size * spec.eps * warmup_cosine(done)

            def objective(logits: Tensor, rows: slice) -> Tensor:
                return capped(cross_entropy(logits, goal[rows]), self.reach)

            gradients = model.gradients((images + memory["inner"]).clamp_(0, 1), objective, self.width(done))[2]
            gradient = _shared_by_tiles(gradients.sum(0).float(), spec)
            total, count = memory["total"] + gradient, round(done * self.steps) + 1
            inner = _moved(pattern, memory["inner"], size * norm.ascent(gradient[None])[0])
            if count % self.inner == 0 or count == self.steps:
                inner = pattern.perturbation = _moved(pattern, pattern.perturbation, size * norm.ascent(total[None])[0])
                total = self.momentum * total
            memory.update(inner=inner, total=total)

        return FitState(pattern, step, memory=memory)


def _shared_by_tiles(gradient: Tensor, spec: PerturbationSpec) -> Tensor:
    """Each pixel gets the sum over its places in all the tiles."""
    (_, rows, columns), (_, height, width) = tile_of(spec.shape), spec.shape
    padded = functional.pad(gradient, (0, -width % columns, 0, -height % rows))
    return tiled(padded.unflatten(2, (-1, columns)).unflatten(1, (-1, rows)).sum((1, 3))[None], spec.shape)[0]
