"""The methods that train a network to make the perturbation."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from feint.core.goal import Goal, cross_entropy, margin
from feint.core.settings import setting
from feint.engine.evaluator import Evaluator, Objective
from feint.generators.base import PerturbationSpec
from feint.generators.fitting import FitState, descend, diverse_gradients, warmup_cosine
from feint.generators.perturbers import FULL_GAIN, GapNetwork, GapPerImage, NagNetwork, Perturber, UanNetwork
from feint.universals.method import Method, capped

FIRST_GAIN = 0.7


@dataclass(frozen=True, kw_only=True)
class Generative(Method):
    rate: float = setting(2e-3, "Adam's peak learning rate")

    def network(self, spec: PerturbationSpec) -> Perturber:
        raise NotImplementedError

    def loss(self, logits: Tensor, goal: Goal) -> Tensor:
        """Per image; higher is better for the attacker."""
        raise NotImplementedError

    def ascent(
        self, model: Evaluator, network: Perturber, images: Tensor, objective: Objective, width: float
    ) -> tuple[Tensor, Tensor]:
        """Perturbed images, and the gradient at them."""
        x = (images + network(images)).clamp(0, 1)
        return x, model.gradients(x, objective, width)[2]

    def begin(self, model: Evaluator, spec: PerturbationSpec) -> FitState:
        network = self.network(spec).to(model.device)
        optimiser = torch.optim.Adam(network.parameters(), betas=(0.5, 0.999), fused=True)

        def step(images: Tensor, classes: Tensor, done: float) -> None:
            goal = Goal.plain(classes, spec.target)
            network.gain = FIRST_GAIN + (FULL_GAIN - FIRST_GAIN) * done
            width = self.width(done)
            x, gradient = self.ascent(model, network, images, lambda z, rows: self.loss(z, goal[rows]), width)
            descend(optimiser, self.rate * warmup_cosine(done), x, gradient)
            network.gain = FULL_GAIN

        return FitState(network, step, optimiser)


@dataclass(frozen=True, kw_only=True)
class UAN(Generative):
    """Universal adversarial network: a generator from noise, scaled and clipped (Hayes and Danezis, 2018).

    The paper penalises the size and stops when it passes the bound. Here every output is inside it.
    """

    name = "uan"

    reach: float = setting(5.0, "kappa, the confidence: the cap on the margin of an image")

    def network(self, spec: PerturbationSpec) -> Perturber:
        return UanNetwork(spec)

    def loss(self, logits: Tensor, goal: Goal) -> Tensor:
        return capped(margin(logits, goal), self.reach)


@dataclass(frozen=True, kw_only=True)
class GAP(Generative):
    """Generative adversarial perturbations, from a fixed picture or from each image (Poursaeed et al., 2018)."""

    name = "gap"

    source: Literal["noise", "image"] = setting("noise", "one perturbation for all, or one for each image")
    reach: float = setting(5.0, "the cap on the cross-entropy of an image")

    @property
    def is_per_image(self) -> bool:
        return self.source == "image"

    def network(self, spec: PerturbationSpec) -> Perturber:
        return GapPerImage(spec) if self.is_per_image else GapNetwork(spec)

    def loss(self, logits: Tensor, goal: Goal) -> Tensor:
        return capped(cross_entropy(logits, goal), self.reach)


@dataclass(frozen=True, kw_only=True)
class NAG(Generative):
    """Network for adversary generation: a distribution of perturbations, kept diverse (Mopuri et al., 2018).

    Diversity is measured on the logits, since no hidden layer is known to suit every model.
    """

    name = "nag"

    diversity: float = setting(0.3, "the weight of the difference between two samples' effects")

    def network(self, spec: PerturbationSpec) -> Perturber:
        return NagNetwork(spec)

    def loss(self, logits: Tensor, goal: Goal) -> Tensor:
        return capped(cross_entropy(logits, goal), 0)  # log(1 - the probability of the clean answer)

    def ascent(
        self, model: Evaluator, network: Perturber, images: Tensor, objective: Objective, width: float
    ) -> tuple[Tensor, Tensor]:
        half = images[: (len(images) + 1) // 2]
        pairs = (half + network(half.repeat(2, 1, 1, 1)).unflatten(0, (2, -1))).clamp(0, 1)
        return pairs, diverse_gradients(model, pairs, objective, self.diversity, width)
