"""The report of whatever a folder holds."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from feint.report import plots, wording
from feint.report.certificate import certificate_sheet
from feint.report.comparison import print_comparison, write_comparison
from feint.report.explanation import explanation_sheet
from feint.report.html import inline, render
from feint.report.sheet import Sheet, print_sheet, write_sheet
from feint.report.terminal import plain, print_summary
from feint.report.training import training_sheet
from feint.report.universal import universal_sheet
from feint.runs.schema import (
    StoredCertificate,
    StoredComparison,
    StoredExplanation,
    StoredResult,
    StoredTraining,
    StoredUniversal,
    read_result,
)

CLASSES_SHOWN = 30
SHEETS: dict[type, Callable[[Any], Sheet]] = {
    StoredExplanation: explanation_sheet,
    StoredUniversal: universal_sheet,
    StoredTraining: training_sheet,
    StoredCertificate: certificate_sheet,
}


def write_report(folder: Path, console: Console | None = None) -> Path:
    """Draws report.html and, on a console, the summary."""
    result = read_result(folder)
    if isinstance(result, StoredResult):
        _write_run(folder, result)
        summarise = partial(print_summary, result=result, companions=_companions(folder, result))
    elif isinstance(result, StoredComparison):
        write_comparison(folder, result)
        summarise = partial(print_comparison, result=result)
    else:
        write_sheet(folder, result, sheet := SHEETS[type(result)](result))
        summarise = partial(print_sheet, result=result, sheet=sheet)
    if console is not None:
        summarise(console)
        console.print(plain(f"Report: {folder / 'report.html'}"), soft_wrap=True)
    return folder / "report.html"


def _companions(folder: Path, result: StoredResult) -> list[StoredResult]:
    found = (read_result(folder / Path(name).name) for name in result.companions)
    return [other for other in found if isinstance(other, StoredResult)]


def _write_run(folder: Path, result: StoredResult) -> None:
    weakest_first = sorted(result.classes, key=lambda c: (c.robust / c.images, -c.images, c.label))
    beside = [result, *_companions(folder, result)]
    render(
        folder,
        "report.html",
        result,
        verdict=wording.verdict(result),
        threat=wording.threat(result.recipe),
        facts=wording.facts(result),
        side_by_side=wording.side_by_side(beside) if result.companions else None,
        curves=inline("image/svg+xml", plots.accuracy_curves(beside)) if result.companions else None,
        classes=weakest_first[:CLASSES_SHOWN],
        other_classes=weakest_first[CLASSES_SHOWN:],
        accuracy_curve=inline("image/svg+xml", plots.accuracy_curve(result)),
        survivors_curve=inline("image/svg+xml", plots.survivors_curve(result)) if result.recipe.eps else None,
        picture=lambda index, kind: inline("image/png", (folder / "gallery" / f"{index}-{kind}.png").read_bytes()),
    )
