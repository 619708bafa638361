import dataclasses
from typing import Annotated

import typer

from feint.cli.request import SEARCHING, Request, takes
from feint.errors import InputError


@takes(*SEARCHING, "target")
def command(
    request: Request,
    inputs: Annotated[list[str], typer.Argument(metavar="MODEL... DATA", help="One or more models, then the data.")],
    attacks: Annotated[
        str,
        typer.Option("--attacks", "-a", help="Names from feint list, or audit, with any settings: fgsm,pgd:steps=10"),
    ] = "fgsm,pgd,apgd",
    eps: Annotated[str | None, typer.Option(help="The bound, as 8/255. Without it: as small as possible.")] = None,
    transfer: Annotated[bool, typer.Option(help="Judge each model's examples on the others.")] = True,
) -> None:
    """Run several attacks on several models under one threat."""
    *models, data = inputs
    if not models:
        raise InputError("Give at least one MODEL, and then DATA.")
    if len(models) > 1 and request.weights is not None:
        raise InputError("--weights fits one model only; to compare several, load each one's weights in its factory.")
    request = dataclasses.replace(request, model=" ".join(models), data=data)
    from feint.cli.searching import run_compare

    run_compare(request, list(dict.fromkeys(models)), attacks.split(","), transfer)
