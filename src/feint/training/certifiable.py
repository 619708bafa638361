"""The objectives that go with a certificate."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from feint.core.settings import setting
from feint.generators.fitting import warmup_cosine
from feint.lipschitz import losses
from feint.training.objectives import Objective, mixed_loss
from feint.training.state import TrainState

MARGIN_LEARNING_RATE, LEAST_MARGIN = 0.05, 0.01
Form = Literal["softmax", "one-versus-all"]


@dataclass(frozen=True, kw_only=True)
class HKRObjective(Objective):
    form: Form = setting("softmax", "for more than two classes; two get the binary loss")
    temperature: float = setting(5.0, "of the softmax over the wrong classes")

    def terms(self, logits: Tensor, labels: Tensor, margin: Tensor) -> tuple[Tensor, Tensor, float]:
        """The transport and hinge terms, and the hinge's slope in the margin for an image that is wholly inside it."""
        if (classes := logits.shape[1]) == 2:
            return *losses.binary((logits[:, 1] - logits[:, 0]) / 2, labels == 1, margin), 1
        if self.form == "softmax":
            return *losses.softmax(logits, labels, margin, self.temperature), 2
        return *losses.one_versus_all(logits, labels, margin), 2 * (classes - 1) / classes


@dataclass(frozen=True, kw_only=True)
class HKR(HKRObjective):
    """The hKR loss, for a 1-Lipschitz network (Serrurier et al., 2022)."""

    name = "hkr"

    margin: float = setting(0.3, "m: how far from 0 each score should be")
    hinge: float = setting(100.0, "lambda: the weight of the hinge")

    def loss(self, state: TrainState, x: Tensor, y: Tensor) -> Tensor:
        transport, hinge, _ = self.terms(state.forward(x), y, x.new_full((len(x),), self.margin))
        return (transport + self.hinge * hinge).mean() / (1 + self.hinge)


@dataclass(frozen=True, kw_only=True)
class AutoHKR(HKRObjective):
    """The hKR loss with margins that are learnt, so that a share alpha of the images ends inside them."""

    name = "hkr-auto"

    alpha: float = setting(0.2, "about the error that is tolerated; lambda is 1 / alpha", least=1e-3, most=1)

    def loss(self, state: TrainState, x: Tensor, y: Tensor) -> Tensor:
        logits = state.forward(x)
        count = 1 if logits.shape[1] == 2 else logits.shape[1]
        margins = state.memory.get("margins", x.new_full((count,), LEAST_MARGIN)).to(x).requires_grad_()
        own = margins[y % count]
        transport, hinge, slope = self.terms(logits, y, own)
        margin_loss = (hinge - self.alpha * slope * own).mean()
        (gradient,) = torch.autograd.grad(margin_loss, margins, retain_graph=True)
        learning_rate = MARGIN_LEARNING_RATE * count * math.sqrt(warmup_cosine(state.done))
        margins = margins.detach() - learning_rate * state.all_reduce(gradient)
        state.memory["margins"] = margins.clamp_min(LEAST_MARGIN)
        return (self.alpha * transport.mean() + margin_loss) / (1 + self.alpha)


@dataclass(frozen=True, kw_only=True)
class Noise(Objective):
    """Cross-entropy under Gaussian noise, for randomized smoothing (Cohen et al., 2019)."""

    name = "noise"

    sigma: float = setting(0.25, "the noise's standard deviation; certify with the same")

    def loss(self, state: TrainState, x: Tensor, y: Tensor) -> Tensor:
        return mixed_loss(state, x, x + self.sigma * torch.randn_like(x), y, 0)
