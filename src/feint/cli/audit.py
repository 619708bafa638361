from typing import Annotated

import typer

from feint.cli import options
from feint.cli.request import SEARCHING, Request, takes


@takes(*SEARCHING, "surrogate", "fail_under", "save_images")
def command(
    request: Request,
    model: options.Model,
    data: options.Data,
    effort: Annotated[str, typer.Option(help="quick, standard or thorough.")] = "standard",
) -> None:
    """Find the worst case for each image, and report accuracy."""
    from feint.auditing.audit import Audit
    from feint.cli.searching import run_search

    run_search(request, Audit(effort=effort))  # type: ignore[arg-type]
