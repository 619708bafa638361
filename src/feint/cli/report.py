from pathlib import Path
from typing import Annotated

import typer


def command(folder: Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of a run.")]) -> None:
    """Draw report.html again from a stored result."""
    from feint.report.page import write_report

    print(f"Report: {write_report(folder.parent if folder.name == 'result.json' else folder)}")
