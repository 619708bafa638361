"""What is minimised. Each objective turns a batch into a loss."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional

from feint.attacks.api import attack
from feint.core.findings import Finding
from feint.core.settings import Settings, setting
from feint.generators.fitting import Pool
from feint.training.course import Course, Move, away_from


@dataclass(frozen=True, kw_only=True)
class Objective(Settings):
    usual_epochs: ClassVar[int] = 10
    rate_share: ClassVar[float] = 1.0
    """Of the usual learning rate."""

    def prepare(self, course: Course) -> None:
        """Once, on the model as it was given."""

    def loss(self, course: Course, x: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(course.forward(x), y)

    def review(self, course: Course, epoch: int) -> Move:
        """At the start and after each epoch."""
        return Move(epoch, "defender", None, course.accuracy(course.watched[0]), course.accuracy_under(10, 0.25))

    def respond(self, course: Course) -> Move | None:
        """The attacker's turn after each review, if it has one."""
        return None


def mixed_loss(course: Course, x: Tensor, perturbed: Tensor, y: Tensor, clean: float) -> Tensor:
    if not clean:
        return functional.cross_entropy(course.forward(perturbed), y)
    first, second = course.forward(torch.cat([x, perturbed])).chunk(2)
    return clean * functional.cross_entropy(first, y) + (1 - clean) * functional.cross_entropy(second, y)


@dataclass(frozen=True, kw_only=True)
class Standard(Objective):
    """Cross-entropy on the images as they are."""

    name = "standard"


@dataclass(frozen=True, kw_only=True)
class FGSM(Objective):
    """A mix of the clean loss and the loss after one gradient step (Goodfellow et al., 2015)."""

    name = "fgsm"

    clean: float = setting(0.5, "the weight of the clean loss", most=1)

    def loss(self, course: Course, x: Tensor, y: Tensor) -> Tensor:
        return mixed_loss(course, x, course.perturbed(x, away_from(y), 1, 1, start=0), y, self.clean)


@dataclass(frozen=True, kw_only=True)
class PGD(Objective):
    """The loss at the worst point that PGD finds (Madry et al., 2018)."""

    name = "pgd"

    steps: int = setting(3, "gradient steps", least=1)
    reach: float = setting(2.2, "the steps' total length, as a multiple of eps")
    clean: float = setting(0.0, "the weight of the clean loss", most=1)
    stretch: float = setting(1.0, "train at this multiple of eps; above 1 trades clean for robust accuracy")

    def loss(self, course: Course, x: Tensor, y: Tensor) -> Tensor:
        radius = self.stretch * course.radius
        perturbed = course.perturbed(x, away_from(y), self.steps, self.reach / self.steps, eps=radius)
        return mixed_loss(course, x, perturbed, y, self.clean)


@dataclass(frozen=True, kw_only=True)
class Fast(Objective):
    """One step from a random start (Wong et al., 2020), watched for catastrophic overfitting.

    When that sets in, the weights go back one epoch and training goes on with PGD.
    """

    name = "fast"

    step_size: float = setting(1.25, "as a share of eps")
    gap: float = setting(0.2, "how far accuracy under PGD may fall below that under one step")

    def loss(self, course: Course, x: Tensor, y: Tensor) -> Tensor:
        if "overfitted" in course.memory:
            return PGD().loss(course, x, y)
        return mixed_loss(course, x, course.perturbed(x, away_from(y), 1, self.step_size), y, 0)

    def review(self, course: Course, epoch: int) -> Move:
        move, weights = super().review(course, epoch), course.classifier.state_dict()
        if "overfitted" in course.memory:
            return move
        one_step = course.accuracy_under(1, self.step_size)
        # An undefended model shows the gap too, so there must also be no progress.
        if (
            epoch > 0
            and one_step - move.attacked > self.gap
            and move.attacked < max(0.05, 0.75 * course.history[-1].attacked)
        ):
            course.classifier.load_state_dict({name: course.memory[f"sound.{name}"] for name in weights})
            course.memory = {"overfitted": torch.tensor(epoch)}
            cause = f"After epoch {epoch}, one step left {one_step:.0%} right but PGD only {move.attacked:.0%}."
            remedy = "The weights went back one epoch, and any further epochs used PGD."
            course.findings.append(Finding("catastrophic-overfitting", cause, remedy))
        else:
            course.memory = {f"sound.{name}": value.clone() for name, value in weights.items()}
        return move


@dataclass(frozen=True, kw_only=True)
class TRADES(Objective):
    """The clean loss, plus how far the answer can be moved (Zhang et al., 2019)."""

    name = "trades"

    beta: float = setting(6.0, "the weight of the divergence")
    steps: int = setting(3, "gradient steps", least=1)
    reach: float = setting(2.2, "the steps' total length, as a multiple of eps")

    def loss(self, course: Course, x: Tensor, y: Tensor) -> Tensor:
        course.view.refresh()
        clean = course.view.scores(x)
        # The divergence has no slope at the image, and a start much closer than this is lost in bfloat16.
        perturbed = course.perturbed(
            x, lambda z, rows: divergence(clean[rows], z), self.steps, self.reach / self.steps, start=0.5
        )
        first, second = course.forward(torch.cat([x, perturbed])).chunk(2)
        return functional.cross_entropy(first, y) + self.beta * divergence(first, second).mean()


def divergence(clean: Tensor, moved: Tensor) -> Tensor:
    return functional.kl_div(moved.log_softmax(1), clean.log_softmax(1), reduction="none", log_target=True).sum(1)


@dataclass(frozen=True, kw_only=True)
class DeepFool(Objective):
    """Fine-tuning on the training set, perturbed once, at half the rate (Moosavi-Dezfooli et al., 2016)."""

    name = "deepfool"
    usual_epochs = 5
    rate_share = 0.5

    alpha: float = setting(1.0, "the factor on each perturbation; 0 is the control, with clean images")
    source: Literal["deepfool", "fgsm"] = setting("deepfool", "where they come from; fgsm takes a step of eps")

    def prepare(self, course: Course) -> None:
        pool, parts = course.pool, []
        for rows in torch.arange(len(pool)).split(max(1, 2**22 // pool.images[0].numel())) if self.alpha else ():
            x = pool.pixels(rows, course.classifier.device)
            if self.source == "fgsm":
                found = course.perturbed(x, away_from(pool.classes[rows].to(x.device)), 1, 1, start=0, eps=course.eps)
            else:
                result = attack(course.classifier, x, pool.classes[rows], "deepfool", norm=course.norm.name)
                found = x.lerp(result.adversarial, 1.02)  # the paper's overshoot, which `attack` takes back
            parts.append(x.lerp(found, self.alpha).clamp_(0, 1).cpu())
        course.pool = Pool(torch.cat(parts), pool.classes) if parts else pool

    def review(self, course: Course, epoch: int) -> Move:
        result = attack(course.classifier, course.watched[0], None, "deepfool", norm="l2")
        return replace(super().review(course, epoch), rho_adv=result.rho_adv if result.success.any() else None)
