"""report.html: one file that needs no other and runs no script."""

import base64
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from feint.io.output import write_whole
from feint.io.stored import read_result
from feint.report import plots, wording

CLASSES_SHOWN = 30


def write_report(folder: Path) -> Path:
    result = read_result(folder)
    pages = Environment(loader=PackageLoader("feint.report"), autoescape=True, undefined=StrictUndefined)
    pages.filters.update(percent=wording.percent, eps=wording.format_eps, thousands="{:,}".format)
    weakest_first = sorted(result.classes, key=lambda c: (c.robust / c.images, -c.images, c.label))
    html = pages.get_template("report.html").render(
        result=result,
        recipe=result.recipe,
        verdict=wording.verdict(result),
        threat=wording.threat(result),
        facts=wording.facts(result),
        classes=weakest_first[:CLASSES_SHOWN],
        other_classes=weakest_first[CLASSES_SHOWN:],
        accuracy_curve=_inline("image/svg+xml", plots.accuracy_curve(result)),
        survivors_curve=_inline("image/svg+xml", plots.survivors_curve(result)) if result.recipe.eps else None,
        picture=lambda index, kind: _inline("image/png", (folder / "gallery" / f"{index}-{kind}.png").read_bytes()),
    )
    write_whole(folder / "report.html", html)
    return folder / "report.html"


def _inline(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
