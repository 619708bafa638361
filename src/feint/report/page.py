"""The one description of a result from which the HTML and the terminal summary are drawn, and its number formats."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes

from feint.core.text import Table
from feint.runs.schema import Strip

NORM_NAMES = {"linf": "L∞", "l2": "L2", "l1": "L1", "l0": "L0"}
Pairs = Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Chart:
    draw: Callable[[Axes], None]
    id: str = ""
    caption: str = ""


@dataclass(frozen=True)
class Section:
    title: str
    note: str = ""
    table: Table | None = None
    charts: Sequence[Chart] = ()
    strips: Sequence[Strip] = ()
    links: Pairs = ()  # a folder that has a report of its own, and a sentence about it
    id: str = ""  # of the table
    text_columns: int = 1  # the table's other columns hold numbers
    style: str = ""  # CSS classes of the template
    printed: bool = True  # whether the terminal shows the table too


@dataclass(frozen=True)
class Page:
    headline: str
    facts: Pairs
    sections: Sequence[Section]
    main: Sequence[Chart]  # what `plot` draws
    note: str = ""
    recipe: Pairs = ()
    gated: tuple[str, float] | None = None  # the name and value of the figure that `fail_under` applies to


def format_eps(eps: float) -> str:
    """0.03137... as 8/255, and 0.2 as 0.2."""
    levels = eps * 255
    is_fraction = abs(levels - round(levels, 1)) < 1e-5 and abs(eps - round(eps, 4)) > 1e-7 and round(levels, 1) > 0
    return f"{round(levels, 1):g}/255" if is_fraction else f"{eps:.4g}"


def percent(share: float) -> str:
    """With a second decimal where one would round to all or nothing."""
    return f"{share:.2%}" if 0 < min(share, 1 - share) < 0.001 else f"{share:.1%}"


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)
