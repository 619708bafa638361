"""How hard the audit tries. Each effort does all that the one before it does, and then more."""

from dataclasses import dataclass
from typing import Literal

EffortName = Literal["quick", "standard", "thorough"]


@dataclass(frozen=True)
class Round:
    """Gradient runs for the (image, rival) pairs that are within reach.

    A pair's shortfall is the margin it has left, as a share of the margin removed so far. It takes
    part if that is below `reach`: the first value on a smooth image, the second on a rugged one.
    The `favourites` closest pairs of an image take part whatever their shortfall.
    """

    steps: int
    reach: tuple[float, float]
    favourites: tuple[int, int] = (0, 0)
    widths: tuple[tuple[float, ...], tuple[float, ...]] = ((0.0,), (0.6,))  # one run from a random start for each
    precise: bool = False


@dataclass(frozen=True)
class Queries:
    """Square search, for images on which it has so far removed at least `rivalry` times as much as gradients."""

    steps: int
    rivalry: float


QUICK: tuple[Round | Queries, ...] = (
    Round(6, (0.5, 1.0), favourites=(0, 1)),
    Queries(12, 0.0),
    Queries(100, 0.6),
    Queries(500, 1.0),
)
STANDARD = (
    *QUICK,
    Round(12, (0.2, 0.5), favourites=(0, 1), widths=((0.0, 0.6), (0.6,))),
    Round(25, (0.04, 0.2), widths=((0.0, 0.3), (0.6, 0.3, 1.0))),
    Round(40, (0.012, 0.08), widths=((0.0, 0.0, 0.0, 0.3), (0.6, 1.0, 0.6, 0.3, 0.6, 1.0, 0.6, 0.0)), precise=True),
    Queries(2000, 1.0),
    Queries(5000, 1.0),
)
_VARIED = (0.0, 0.6, 0.3, 1.0)
THOROUGH = (
    *STANDARD,
    Round(20, (1.5, 4.0), favourites=(3, 9), widths=((0.0, 0.6), (0.6, 0.3))),
    Round(60, (0.3, 0.6), favourites=(1, 1), widths=(_VARIED, _VARIED)),
    Queries(1000, 0.0),
    Round(60, (0.05, 0.15), widths=(_VARIED * 4, _VARIED * 4), precise=True),
    Round(200, (0.02, 0.05), widths=(_VARIED * 4, _VARIED * 4), precise=True),
    Queries(10000, 1.0),
)
EFFORTS: dict[EffortName, tuple[Round | Queries, ...]] = {"quick": QUICK, "standard": STANDARD, "thorough": THOROUGH}
