"""The settings for steps that attacks share: their number, and their size as a share of eps or as `alpha`."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from feint.core.access import Access
from feint.core.norms import LINF
from feint.core.settings import setting
from feint.core.threat import Threat
from feint.errors import InputError
from feint.search.attack import Attack
from feint.search.run import Run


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
        """Per row, in pixel units."""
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
