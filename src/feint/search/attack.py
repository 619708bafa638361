"""What every attack is: settings, and a search that uses a Run."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from feint.core.access import Access
from feint.core.findings import Finding
from feint.core.result import Stage
from feint.core.settings import Settings
from feint.core.threat import Threat
from feint.engine.evaluator import Evaluator
from feint.errors import InputError
from feint.search.bisection import seek_smallest
from feint.search.run import Run


@dataclass(frozen=True, kw_only=True)
class Attack(Settings):
    """Subclass it as a frozen dataclass. It holds no model, so one instance serves any number of runs."""

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")
    needs: ClassVar[Access] = "gradients"
    minimises: ClassVar[bool] = False
    """Whether it seeks the smallest perturbation by itself."""
    can_target: ClassVar[bool] = True
    breadth: ClassVar[int] = 1
    """How many points per image it shows to the model at once."""
    adapts: ClassVar[bool] = False
    """Whether it makes use of more access than it needs."""

    @property
    def sees(self) -> Access:
        """The most access that it is given."""
        return "labels" if self.needs == "labels" and not self.adapts else "gradients"

    def search(self, run: Run) -> None:
        raise NotImplementedError

    def search_smallest(self, run: Run) -> None:
        """The search without a bound. For an attack that needs one, a bisection of eps."""
        if self.minimises:
            self.search(run)
        else:
            seek_smallest(run, lambda trial, _: self.search(trial))

    def proven(self, evaluator: Evaluator, images: Tensor, labels: Tensor, threat: Threat) -> Tensor | None:
        """Per image, a distance in the threat's norm within which there is no example. Those need no search."""
        return None

    def findings(self, stages: list[Stage]) -> list[Finding]:
        """What the course of the search says about the model."""
        return []

    def require(self, threat: Threat, targeted: bool, access: Access) -> None:
        """Refuse a job that this attack is not made for."""
        if threat.norm.name not in self.norms:
            raise InputError(f"{self.name} works in {' and '.join(self.norms)}, not in {threat.norm.name}.")
        if targeted and not self.can_target:
            raise InputError(f"{self.name} has no targeted form.")
