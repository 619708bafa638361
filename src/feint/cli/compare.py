from typing import Annotated

import typer

from feint.cli import options
from feint.cli.request import Request
from feint.errors import InputError


def command(
    context: typer.Context,
    inputs: Annotated[list[str], typer.Argument(metavar="MODEL... DATA", help="One or more models, then the data.")],
    attacks: Annotated[
        str,
        typer.Option("--attacks", "-a", help="Names from feint list, or audit, with any settings: fgsm,pgd:steps=10"),
    ] = "fgsm,pgd,apgd",
    norm: options.Norm = "linf",
    eps: Annotated[str | None, typer.Option(help="The bound, as 8/255. Without it: as small as possible.")] = None,
    target: options.Target = None,
    queries: options.Queries = None,
    access: options.Access = "gradients",
    transfer: Annotated[bool, typer.Option(help="Judge each model's examples on the others.")] = True,
    out: options.Out = None,
    limit: options.Limit = None,
    seed: options.Seed = 0,
    root: options.Root = None,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    classes: options.Classes = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
    ray_address: options.RayAddress = None,
    allow_chance: options.AllowChance = False,
) -> None:
    """Run several attacks on several models under one threat."""
    *models, data = inputs
    if not models:
        raise InputError("Give at least one MODEL, and then DATA.")
    if len(models) > 1 and weights is not None:
        raise InputError("--weights fits one model only; to compare several, load each one's weights in its factory.")
    request = Request.of("compare", locals() | {"model": " ".join(models)})
    from feint.cli.searching import run_compare

    run_compare(request, list(dict.fromkeys(models)), attacks.split(","), transfer)
