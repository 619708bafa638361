"""A stored result as report.html, as a summary in the terminal, or as a Matplotlib figure."""

import base64
import dataclasses
import itertools
from functools import partial
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from feint.core.files import csv_text, write_whole
from feint.core.findings import Finding
from feint.core.text import Table
from feint.errors import InputError
from feint.report import charts
from feint.report.describe import describe, reason
from feint.report.page import Section, printable
from feint.runs import tables
from feint.runs.schema import Stored, StoredComparison, read_result

COLOURS = {"PASSED": "green", "FAILED": "red", "INCONCLUSIVE": "yellow"}


def write_report(folder: Path) -> Path:
    """Writes report.html and, for a comparison, its CSV and Markdown files."""
    if isinstance(result := read_result(folder), StoredComparison):
        for name, records in (("comparison.csv", result.scores), ("transfer.csv", result.transfers)):
            if records:
                columns = [field.name for field in dataclasses.fields(records[0]) if field.name != "curve"]
                rows = ([getattr(record, column) for column in columns] for record in records)
                write_whole(folder / name, csv_text([columns, *rows]))
        write_whole(folder / "comparison.md", tables.markdown(result.scores, result.transfers))
    write_whole(folder / "report.html", report_html(folder))
    return folder / "report.html"


def report_html(folder: Path) -> str:
    """One page that needs no other file and runs no script."""
    page = describe(result := read_result(folder), folder)
    templates = Environment(
        loader=PackageLoader("feint.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return templates.get_template("report.html").render(
        page=page,
        result=result,
        reason=reason(result, page),
        warnings=_warnings(result),
        command_line=getattr(result, "environment", result).command_line,  # type: ignore[union-attr]
        svg=lambda chart: base64.b64encode(charts.svg(chart)).decode(),
        png=lambda name: base64.b64encode(_picture(folder, name)).decode(),
    )


def plot(folder: Path) -> Figure:
    """The result's main chart or, if it has none, its pictures."""
    page = describe(read_result(folder), folder)
    if page.main:
        return charts.figure(page.main)
    if strips := next((section.strips for section in page.sections if section.strips), None):
        return charts.pictures(strips, partial(_picture, folder))
    raise InputError(f"The result in {folder} has no chart and no pictures.")


def print_summary(folder: Path, console: Console) -> None:
    page = describe(result := read_result(folder), folder)
    if result.outcome:
        word = Text(result.outcome, f"bold {COLOURS[result.outcome]}")
        console.print(word, _plain(reason(result, page)), sep=": ", end="\n\n")
    console.print(_plain(page.headline, "bold"), end="\n\n")
    if page.facts:
        _print_table(console, "", [["", ""], *map(list, page.facts)])
    for section in page.sections:
        _print_section(console, section)
    for finding in _warnings(result):
        console.print(_plain(f"Warning ({finding.code}): {finding}", "yellow"))
    console.print(_plain(f"Report: {folder / 'report.html'}"), soft_wrap=True)


def _print_section(console: Console, section: Section) -> None:
    for _, sentence in section.links:
        console.print(_plain(sentence, "bold"), end="\n\n")
    if not (section.table and section.printed):
        return
    headings, *rows = section.table
    if section.text_columns == len(headings):
        console.print(_plain(section.title, "bold"))
        console.print(*(_plain("  " + ": ".join(row)) for row in rows[:5]), sep="\n", end="\n\n")
    elif section.text_columns == 2:  # models' names are too long for a column, so each heads a table of its own
        for model, group in itertools.groupby(rows, key=lambda row: row[0]):
            title = f"{section.title} ({headings[0].lower()} {model})"
            _print_table(console, title, [row[1:] for row in (headings, *group)])
    else:
        _print_table(console, section.title, section.table)


def _print_table(console: Console, title: str, table: Table) -> None:
    """In several parts if the terminal is too narrow, so that no number is cut."""
    if title:
        console.print(_plain(title, "bold"))
    headings, *rows = table
    first = min(console.width // 2, max(_plain(row[0]).cell_len for row in table))
    widest = max(map(len, [*" ".join(headings[1:]).split(), *(cell for row in rows for cell in row[1:])]))
    step = max(1, (console.width - first - 2) // (widest + 2))
    for start in range(1, len(headings), step):
        grid = Grid(box=None, header_style="", show_header=any(headings))
        grid.add_column(_plain(headings[0]), width=first, overflow="fold")
        for heading in headings[start : start + step]:
            grid.add_column(_plain(heading), justify="right", overflow="fold")
        for row in rows:
            grid.add_row(*map(_plain, [row[0], *row[start : start + step]]))
        console.print(grid, "")


def _plain(text: str, style: str = "") -> Text:
    """Users' text, with no markup read into it and no control characters left."""
    return Text(printable(text), style)


def _warnings(result: Stored) -> list[Finding]:
    return sorted(result.warnings, key=lambda finding: not finding.inconclusive)


def _picture(folder: Path, name: str) -> bytes:
    if Path(name).name != name:
        raise InputError(f"{folder / 'result.json'} is damaged: it names a picture outside gallery/.")
    return (folder / "gallery" / name).read_bytes()
