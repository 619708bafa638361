"""How every command ends: its result stored, its report drawn, and its exit status."""

from pathlib import Path

import typer
from rich.console import Console

from feint.core.files import write_whole
from feint.report.page import write_report
from feint.report.wording import percent
from feint.runs.schema import StoredResult, StoredWork


def conclude(folder: Path, stored: StoredWork | StoredResult, quiet: bool = False) -> None:
    write_whole(folder / "result.json", stored.model_dump_json(indent=2))
    write_report(folder, None if quiet else Console(highlight=False))


def gate(accuracy: float, threshold: float | None) -> None:
    if threshold is not None and accuracy < threshold:
        message = f"Failed: {percent(accuracy)} is below the required {percent(threshold)}."
        Console(highlight=False).print(message, style="red")
        raise typer.Exit(1)
