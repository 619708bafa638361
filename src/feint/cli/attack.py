from typing import Annotated

import typer

from feint.cli import options
from feint.cli.request import SEARCHING, Request, takes


@takes(*SEARCHING, "target", "fail_under", "save_images")
def command(
    request: Request,
    model: options.Model,
    data: options.Data,
    attack: Annotated[str, typer.Option("--attack", "-a", help="A name from: feint list")] = "pgd",
) -> None:
    """Run one attack. Its own settings follow MODEL and DATA, as in --steps 40."""
    from feint.attacks import get_attack
    from feint.cli.searching import run_search

    run_search(request, get_attack(attack, request.settings))
