"""A comparison as HTML, CSV, Markdown and terminal text."""

import dataclasses
import itertools
from pathlib import Path

from rich.console import Console
from rich.table import Table

from feint.comparing import tables
from feint.core.files import write_whole
from feint.report import plots, wording
from feint.report.html import inline, render
from feint.report.sheet import unjudged_sections
from feint.report.terminal import plain, print_warnings
from feint.runs.schema import StoredComparison
from feint.runs.store import csv_text


def headline(result: StoredComparison) -> str:
    counts = [len({getattr(score, part) for score in result.scores}) for part in ("attack", "model")] + [result.images]
    attacks, models, images = (
        f"{count:,} {noun}{'s' * (count != 1)}"
        for count, noun in zip(counts, ("attack", "model", "image"), strict=True)
    )
    aim = "at" if result.recipe.eps else "seeking the smallest change in"
    return f"{attacks} on {models} and {images}, {aim} {wording.threat(result.recipe)}."


def write_comparison(folder: Path, result: StoredComparison) -> None:
    for name, records in (("comparison.csv", result.scores), ("transfer.csv", result.transfers)):
        if records:
            columns = [field.name for field in dataclasses.fields(records[0]) if field.name != "curve"]
            rows = ([getattr(record, column) for column in columns] for record in records)
            write_whole(folder / name, csv_text([columns, *rows]))
    write_whole(folder / "comparison.md", tables.markdown(result.scores, result.transfers))
    charts = {
        model: inline("image/svg+xml", plots.success_curves([score for score in result.scores if score.model == model]))
        for model in dict.fromkeys(score.model for score in result.scores)
    }
    scores, transfers = tables.score_table(result.scores), tables.transfer_table(result.transfers)
    render(
        folder,
        "comparison.html",
        result,
        headline=headline(result),
        scores=scores,
        transfers=transfers,
        charts=charts,
        left_out=unjudged_sections(result.unjudged),
    )


def print_comparison(console: Console, result: StoredComparison) -> None:
    console.print(plain(headline(result), "bold"))
    _print_by_model(console, "", tables.score_table(result.scores))
    if result.transfers:
        _print_by_model(console, "Transfer from ", tables.transfer_table(result.transfers))
    console.print()
    print_warnings(console, result.warnings)


def _print_by_model(console: Console, title: str, grid: tables.Table) -> None:
    """Models' names are too long for a column of a narrow terminal, so each heads a table of its own."""
    (_, *headings), *rows = grid
    for model, group in itertools.groupby(rows, key=lambda row: row[0]):
        table = Table(box=None, header_style="")
        for column, heading in enumerate(headings):
            table.add_column(plain(heading), justify="right" if column else "left", overflow="fold", no_wrap=not column)
        for _, *cells in group:
            table.add_row(*map(plain, cells))
        console.print()
        console.print(plain(title + model, "bold"))
        console.print(table)
