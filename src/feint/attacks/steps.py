"""The steps of iterative attacks: their number, their size as a share of eps or as `alpha`, and their schedules."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from feint.core.access import Access
from feint.core.norms import LINF
from feint.core.settings import setting
from feint.core.threat import Threat
from feint.errors import InputError
from feint.search.attack import Attack
from feint.search.run import Run, State


class _Default(float):
    """Tells a `step_size` that was left out from one that was given with the same value."""


def share_of_eps(default: float, meaning: str = "as a share of eps; unless given, at least 1 / steps") -> Any:
    return setting(_Default(default), meaning, most=1000)


@dataclass(frozen=True, kw_only=True)
class Stepped(Attack):
    """Steps that cannot reach the bound would test a smaller one than is reported, so they are refused."""

    steps: int = setting(10, "gradient steps", least=1)
    step_size: float = share_of_eps(0.25)
    alpha: float | None = setting(None, "in place of step-size: the step in pixel units, such as 2/255", most=1000)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha is not None and not isinstance(self.step_size, _Default):
            raise InputError(f"{self.name}: give alpha (in pixel units) or step_size (a share of eps), not both.")

    @property
    def _share(self) -> float:
        is_default = isinstance(self.step_size, _Default)
        return float(max(self.step_size, 1 / max(1, self.steps)) if is_default else self.step_size)

    def step(self, run: Run) -> Tensor:
        """The step size of each row, in pixel units."""
        return self._share * run.eps if self.alpha is None else run.eps.new_full(run.eps.shape, self.alpha)

    def total_length(self, threat: Threat) -> float:
        """How far all the steps together lead, as a multiple of `step`."""
        return self.steps

    def settings(self) -> dict[str, int | float | str]:
        settings = super().settings() | {"step_size": self._share}
        del settings["alpha" if self.alpha is None else "step_size"]
        return settings

    def require(self, threat: Threat, targeted: bool, access: Access) -> None:
        super().require(threat, targeted, access)
        if self.alpha is None:
            if isinstance(self.step_size, _Default):
                return
            step, eps = self.step_size, 1.0
            remedy = "step_size is a share of eps; give a step in pixel units, as papers do, as alpha."
        elif threat.eps is None:
            raise InputError(f"{self.name}: alpha needs eps; without it the bound varies, so give step_size.")
        elif threat.norm is LINF and self.alpha >= 1 > threat.eps:
            raise InputError(f"{self.name}: pixels lie in [0, 1]; did you mean alpha {self.alpha:g}/255?")
        else:
            step, eps = self.alpha, threat.eps
            remedy = f"Raise alpha or steps, or lower eps from {eps:g}."
        if (length := step * self.total_length(threat)) < eps * (1 - 1e-6):
            raise InputError(
                f"{self.name}: steps of {step:g} together reach only {100 * length / eps:.5g}% of eps. {remedy}"
            )


def query_steps(usual: int) -> Any:
    return setting(0, f"queries per image; 0 takes the whole budget, or {usual:,} without one")


def cosine(step: int, steps: int) -> float:
    """The cosine schedule, from 1 at the first step towards 0."""
    return (1 + math.cos(math.pi * step / steps)) / 2


def decayed_width(width: Tensor, step: int, steps: int) -> Tensor | None:
    """A smoothing width that decays to 0, so that a run ends on the true gradient."""
    share = (1 - step / max(1, steps - 1)) ** 2
    return width * share if share > 0.01 and width.any() else None


def adam(state: State, gradient: Tensor, step: int, decay: float = 0.9) -> Tensor:
    """Adam's direction, from the running `state.mean` and `state.square`, which start at 0."""
    state.mean = state.mean.lerp(gradient, 1 - decay)
    state.square = state.square.lerp(gradient.square(), 0.001)
    spread = (state.square / (1 - 0.999 ** (step + 1))).sqrt_().add_(1e-8)
    return (state.mean / (1 - decay ** (step + 1))).div_(spread)
