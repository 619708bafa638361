from typing import Annotated

import typer

from feint.cli import options
from feint.cli.request import Request


def command(
    context: typer.Context,
    model: options.Model,
    data: options.Data,
    norm: options.Norm = "linf",
    eps: options.Eps = None,
    effort: Annotated[str, typer.Option(help="quick, standard or thorough.")] = "standard",
    access: options.Access = "gradients",
    queries: options.Queries = None,
    surrogate: options.Surrogates = None,
    out: options.Out = None,
    fail_under: options.FailUnder = None,
    save_images: options.SaveImages = False,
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
    """Find the worst case for each image, and report accuracy."""
    request = Request.of("audit", locals())
    from feint.auditing.audit import Audit
    from feint.cli.searching import run_search

    run_search(request, Audit(effort=effort))  # type: ignore[arg-type]
