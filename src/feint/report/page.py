"""The report of whatever a folder holds."""

from pathlib import Path

from feint.io.stored import StoredComparison, StoredResult, read_result
from feint.report import plots, wording
from feint.report.comparison import write_comparison
from feint.report.html import inline, render

CLASSES_SHOWN = 30


def write_report(folder: Path) -> Path:
    result = read_result(folder)
    if isinstance(result, StoredComparison):
        write_comparison(folder, result)
    else:
        _write_run(folder, result)
    return folder / "report.html"


def _write_run(folder: Path, result: StoredResult) -> None:
    weakest_first = sorted(result.classes, key=lambda c: (c.robust / c.images, -c.images, c.label))
    render(
        folder,
        "report.html",
        result,
        verdict=wording.verdict(result),
        threat=wording.threat(result.recipe),
        facts=wording.facts(result),
        classes=weakest_first[:CLASSES_SHOWN],
        other_classes=weakest_first[CLASSES_SHOWN:],
        accuracy_curve=inline("image/svg+xml", plots.accuracy_curve(result)),
        survivors_curve=inline("image/svg+xml", plots.survivors_curve(result)) if result.recipe.eps else None,
        picture=lambda index, kind: inline("image/png", (folder / "gallery" / f"{index}-{kind}.png").read_bytes()),
    )
