"""A result as a headline, a few figures and sections, from which both the page and the terminal are drawn."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Table as Grid

from feint.core.text import Table
from feint.report.html import inline, render
from feint.report.terminal import plain, print_warnings
from feint.runs.schema import StoredWork, Strip, Unjudged


@dataclass(frozen=True)
class Section:
    title: str
    note: str = ""
    table: Table | None = None
    charts: Sequence[bytes] = ()  # SVG
    strips: Sequence[Strip] = ()


@dataclass(frozen=True)
class Sheet:
    headline: str
    facts: list[tuple[str, str]]
    sections: list[Section]


def unjudged_sections(unjudged: list[Unjudged]) -> list[Section]:
    rows = [[image.name, image.cause] for image in unjudged[:100]]
    return [Section(f"Images left out: {len(unjudged):,}", table=[["image", "cause"], *rows])] if unjudged else []


def write_sheet(folder: Path, result: StoredWork, sheet: Sheet) -> None:
    render(folder, "sheet.html", result, sheet=sheet, chart=lambda svg: inline("image/svg+xml", svg))


def print_sheet(console: Console, result: StoredWork, sheet: Sheet) -> None:
    console.print(plain(sheet.headline, "bold"))
    if sheet.facts:
        console.print()
        console.print(_grid([["", ""], *map(list, sheet.facts)]))
    for section in sheet.sections:
        if section.table:
            console.print()
            console.print(plain(section.title, "bold"))
            (name, *headings), *rows = section.table
            for start in range(0, len(headings), 4):  # as many as fit a narrow terminal
                columns = slice(start, start + 4)
                console.print(_grid([[name, *headings[columns]], *([row[0], *row[1:][columns]] for row in rows)]))
    console.print()
    print_warnings(console, result.warnings)


def _grid(table: Table) -> Grid:
    grid = Grid(box=None, header_style="", show_header=any(table[0]))
    for column, heading in enumerate(table[0]):
        grid.add_column(plain(heading), justify="right" if column else "left", overflow="fold")
    for row in table[1:]:
        grid.add_row(*map(plain, row))
    return grid
