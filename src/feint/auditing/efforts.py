"""How hard the audit tries. Each effort does all that the one before it does, and then more."""

import math
from typing import Literal, NamedTuple

EffortName = Literal["quick", "standard", "thorough"]


class Targets(NamedTuple):
    """Which of an image's target classes are attacked in a round.

    A class's gap is the margin that it has left, as a share of the margin removed so far. The classes with a gap
    below `max_gap`, and the `closest` few in any case, get one run for each of the smoothing `widths`.
    """

    max_gap: float
    widths: tuple[float, ...]
    closest: int = 0


class PGDRound(NamedTuple):
    """Targeted PGD from random starts, with a choice of targets for images of low, medium and high curvature.

    On an image where longer runs have kept gaining, classes with less margin left than `trend` times that gain are
    attacked too. Where short runs gained more than their first gradient predicted, as they do in a transformer, the
    gap says little, and the closest `superlinear` classes are attacked whatever it is.
    """

    steps: int
    low: Targets
    medium: Targets
    high: Targets
    trend: float = 0.0
    superlinear: int = 0
    precise: bool = False
    noisy: bool = False


class QueryRound(NamedTuple):
    """Square attack, for images on which it has so far removed at least `min_ratio` times as much margin as PGD.

    Its own gap must be below `max_gap`, unless gradients have been of no use at all.
    """

    queries: int
    min_ratio: float
    max_gap: float = math.inf


Rounds = tuple[PGDRound | QueryRound, ...]
_MIXED = (0.6, 1.0, 0.3, 0.1)

QUICK: Rounds = (
    PGDRound(6, Targets(0.5, (0.0,)), Targets(0.9, (0.15,)), Targets(1.0, (0.6,), 1)),
    QueryRound(12, 0.0),
    QueryRound(100, 0.6),
    QueryRound(500, 1.0, max_gap=4),
)
STANDARD: Rounds = (
    *QUICK,
    PGDRound(12, Targets(0.2, (0.05,)), Targets(0.5, (0.3,)), Targets(0.5, (0.6,), 1), superlinear=4),
    PGDRound(25, Targets(0.04, (0.0, 0.3)), Targets(0.2, (0.0, 0.15)), Targets(0.2, (0.6, 0.3, 1.0)), trend=2),
    PGDRound(
        40,
        Targets(0.015, (0.0, 0.0, 0.1, 0.6)),
        Targets(0.08, (0.0, 0.0, 0.1, 0.6)),
        Targets(0.08, (0.6, 1.0, 0.6, 0.3, 0.6, 1.0, 0.6, 0.1)),
        precise=True,
    ),
    PGDRound(120, Targets(0, ()), Targets(0, (0.15,)), Targets(0, (0.3,)), trend=1.2),
    PGDRound(
        140,
        Targets(0, ()),
        Targets(0.05, (0.0, 0.0, 0.0, 0.0, 0.0, 0.15)),
        Targets(0.015, (0.0, 0.0, 0.3, 0.6)),
        trend=0.2,
        precise=True,
        noisy=True,
    ),
    QueryRound(2000, 1.0, max_gap=1),
    QueryRound(5000, 1.0, max_gap=0.4),
)
THOROUGH: Rounds = (
    *STANDARD,
    PGDRound(20, Targets(1.5, (0.1, 0.6), 3), Targets(2.0, (0.15, 0.6), 5), Targets(4.0, (0.6, 0.3), 9), superlinear=9),
    PGDRound(60, Targets(0.2, _MIXED, 1), Targets(0.3, _MIXED, 1), Targets(0.4, _MIXED, 1)),
    QueryRound(1000, 0.0),
    PGDRound(40, Targets(0.03, 4 * _MIXED), Targets(0.06, 2 * _MIXED), Targets(0.1, 12 * _MIXED), precise=True),
    PGDRound(
        300, Targets(0.02, _MIXED), Targets(0.05, _MIXED), Targets(0.05, _MIXED), trend=0.5, precise=True, noisy=True
    ),
    QueryRound(10000, 1.0, max_gap=0.4),
)
EFFORTS: dict[EffortName, Rounds] = {"quick": QUICK, "standard": STANDARD, "thorough": THOROUGH}

# For a model without gradients: the default query budget, and the number of examples tried from surrogates.
QUERIES: dict[EffortName, int] = {"quick": 1000, "standard": 5000, "thorough": 20000}
TRANSFERS: dict[EffortName, int] = {"quick": 3, "standard": 7, "thorough": 19}


class FMNRound(NamedTuple):
    """Without a bound: FMN runs for an image's `most` closest candidates, up to `max_ratio` times its best distance."""

    steps: int
    most: int
    max_ratio: float = math.inf
    precise: bool = False


_QUICK_FMN = FMNRound(8, 8), FMNRound(25, 3, 1.25)
_STANDARD_FMN = (*_QUICK_FMN, FMNRound(80, 2, 1.02, precise=True))
FMN_ROUNDS: dict[EffortName, tuple[FMNRound, ...]] = {
    "quick": _QUICK_FMN,
    "standard": _STANDARD_FMN,
    "thorough": (*_STANDARD_FMN, FMNRound(40, 18), FMNRound(300, 4, 1.1, precise=True)),
}
