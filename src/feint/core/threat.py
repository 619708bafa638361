"""What the attacker may do."""

import math
from dataclasses import dataclass
from numbers import Integral

from feint.core.norms import L0, LINF, Norm
from feint.errors import InputError


@dataclass(frozen=True)
class Threat:
    """A norm, a bound in pixel units (None: as small as possible), and a query budget per image."""

    norm: Norm
    eps: float | None = None
    queries: int | None = None

    def __post_init__(self) -> None:
        if self.queries is not None and not (isinstance(self.queries, Integral) and 1 <= self.queries <= 10**9):
            raise InputError(
                f"The query budget must be a whole number, at least 1 and at most 10^9, not {self.queries!r}."
            )
        if self.eps is None:
            return
        if not math.isfinite(self.eps) or self.eps < 0:
            raise InputError(f"eps must be a finite number of at least 0, not {self.eps}.")
        if self.norm is LINF and self.eps > 1:
            raise InputError(f"Pixels lie in [0, 1], so a linf eps cannot exceed 1; did you mean {self.eps:g}/255?")
        if self.norm is L0 and self.eps != int(self.eps):
            raise InputError(f"l0 counts pixels, so eps must be a whole number, not {self.eps:g}.")
