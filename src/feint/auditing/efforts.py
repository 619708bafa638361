"""How hard the audit tries. Each effort does all that the one before it does, and then more."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

EffortName = Literal["quick", "standard", "thorough"]


class Entry(NamedTuple):
    """Which of an image's rivals get runs in a round.

    A rival's shortfall is the margin that it has left, as a share of the margin removed so far.
    Those with a shortfall below `reach`, and the closest `favourites`, get one run for each of the
    smoothing `widths`.
    """

    reach: float
    widths: tuple[float, ...]
    favourites: int = 0


@dataclass(frozen=True)
class Round:
    """Gradient runs from random starts, with an entry for each terrain.

    On an image where longer runs have kept gaining, rivals with less margin left than `trend` times
    that gain take part too. Where short runs gained more than their first gradient promised, as they
    do in a transformer, the shortfall says little, and the closest `surging` rivals take part whatever it is.
    """

    steps: int
    flat: Entry
    curved: Entry
    rugged: Entry
    trend: float = 0.0
    surging: int = 0
    precise: bool = False
    jitter: bool = False


@dataclass(frozen=True)
class Queries:
    """Square search, for images on which it has so far removed at least `rivalry` times as much as gradients.

    Its own shortfall must be below `reach`, unless gradients have been of no use at all.
    """

    steps: int
    rivalry: float
    reach: float = math.inf


Plan = tuple[Round | Queries, ...]
_MIXED = (0.6, 1.0, 0.3, 0.1)

QUICK: Plan = (
    Round(6, Entry(0.5, (0.0,)), Entry(0.9, (0.15,)), Entry(1.0, (0.6,), 1)),
    Queries(12, 0.0),
    Queries(100, 0.6),
    Queries(500, 1.0, reach=4),
)
STANDARD: Plan = (
    *QUICK,
    Round(12, Entry(0.2, (0.05,)), Entry(0.5, (0.3,)), Entry(0.5, (0.6,), 1), surging=4),
    Round(25, Entry(0.04, (0.0, 0.3)), Entry(0.2, (0.0, 0.15)), Entry(0.2, (0.6, 0.3, 1.0)), trend=2),
    Round(
        40,
        Entry(0.015, (0.0, 0.0, 0.1, 0.6)),
        Entry(0.08, (0.0, 0.0, 0.1, 0.6)),
        Entry(0.08, (0.6, 1.0, 0.6, 0.3, 0.6, 1.0, 0.6, 0.1)),
        precise=True,
    ),
    Round(120, Entry(0, ()), Entry(0, (0.15,)), Entry(0, (0.3,)), trend=1.2),
    Round(
        140,
        Entry(0, ()),
        Entry(0.05, (0.0, 0.0, 0.0, 0.0, 0.0, 0.15)),
        Entry(0.015, (0.0, 0.0, 0.3, 0.6)),
        trend=0.2,
        precise=True,
        jitter=True,
    ),
    Queries(2000, 1.0, reach=1),
    Queries(5000, 1.0, reach=0.4),
)
THOROUGH: Plan = (
    *STANDARD,
    Round(20, Entry(1.5, (0.1, 0.6), 3), Entry(2.0, (0.15, 0.6), 5), Entry(4.0, (0.6, 0.3), 9), surging=9),
    Round(60, Entry(0.2, _MIXED, 1), Entry(0.3, _MIXED, 1), Entry(0.4, _MIXED, 1)),
    Queries(1000, 0.0),
    Round(40, Entry(0.03, 4 * _MIXED), Entry(0.06, 2 * _MIXED), Entry(0.1, 12 * _MIXED), precise=True),
    Round(300, Entry(0.02, _MIXED), Entry(0.05, _MIXED), Entry(0.05, _MIXED), trend=0.5, precise=True, jitter=True),
    Queries(10000, 1.0, reach=0.4),
)
EFFORTS: dict[EffortName, Plan] = {"quick": QUICK, "standard": STANDARD, "thorough": THOROUGH}

# For a model without gradients: the budget where none is given, and the examples tried from surrogates.
QUERIES: dict[EffortName, int] = {"quick": 1000, "standard": 5000, "thorough": 20000}
TRANSFERS: dict[EffortName, int] = {"quick": 3, "standard": 7, "thorough": 19}


class Heat(NamedTuple):
    """Without a bound: FMN runs for an image's `most` closest candidates, up to `reach` times its best distance."""

    steps: int
    most: int
    reach: float = math.inf
    precise: bool = False


_QUICK_RACE = Heat(8, 8), Heat(25, 3, 1.25)
_STANDARD_RACE = (*_QUICK_RACE, Heat(80, 2, 1.02, precise=True))
RACES: dict[EffortName, tuple[Heat, ...]] = {
    "quick": _QUICK_RACE,
    "standard": _STANDARD_RACE,
    "thorough": (*_STANDARD_RACE, Heat(40, 18), Heat(300, 4, 1.1, precise=True)),
}
