"""The short summary that ends a run."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from feint.report import wording
from feint.runs.schema import Finding, StoredResult


def plain(text: str, style: str = "") -> Text:
    """Users' text, with no markup read into it and no control characters left."""
    return Text("".join(character if character.isprintable() else "?" for character in text), style)


def print_warnings(console: Console, warnings: list[Finding]) -> None:
    for finding in warnings:
        console.print(plain(f"Warning ({finding.code}): {finding.cause} {finding.remedy}", "yellow"))


def print_summary(console: Console, result: StoredResult, companions: list[StoredResult]) -> None:
    console.print(plain(wording.verdict(result), "bold"))
    console.print()
    facts = Table(box=None, show_header=False, padding=(0, 2))
    facts.add_column()
    facts.add_column(justify="right")
    for row in wording.facts(result):
        facts.add_row(*row)
    console.print(facts)
    if len(result.recipe.eps) > 1:
        curve = Table("eps", box=None, padding=(0, 2))
        for heading in ("accuracy", "95% interval"):
            curve.add_column(heading, justify="right")
        for point in result.curve:
            interval = f"{wording.percent(point.low)} to {wording.percent(point.high)}"
            curve.add_row(wording.format_eps(point.eps), wording.percent(point.accuracy), interval)
        console.print()
        console.print(curve)
    for other in companions:
        console.print()
        console.print(plain(f"{other.recipe.model}: {wording.verdict(other)}", "bold"))
    console.print()
    print_warnings(console, result.warnings)
    for image in result.unjudged[:5]:
        console.print(plain(f"  {image.name}: {image.cause}"))
