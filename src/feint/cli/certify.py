from typing import Annotated

import typer
from typer import Option

from feint.cli import options
from feint.cli.request import Request


def command(
    context: typer.Context,
    model: options.Model,
    data: options.Data,
    eps: Annotated[str, Option(help="The l2 radii to report, as 36/255,0.5; the headline is the largest.")] = "36/255",
    sigma: Annotated[float | None, Option(help="Certify the model smoothed by this much Gaussian noise.")] = None,
    samples: Annotated[int, Option(help="Noisy copies per image, with --sigma.")] = 1000,
    confidence: Annotated[float, Option(help="For each image's radius, with --sigma.")] = 0.999,
    out: options.Out = None,
    fail_under: options.FailUnder = None,
    limit: options.Limit = None,
    seed: options.Seed = 0,
    root: options.Root = None,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    classes: options.Classes = None,
    device: options.Device = "auto",
    batch_size: options.BatchSize = None,
    allow_chance: options.AllowChance = False,
) -> None:
    """Prove an l2 radius for each image within which the answer cannot change."""
    request = Request.of("certify", locals())
    from feint.cli.certifying import run_certify
    from feint.lipschitz.smoothing import Smoothing

    run_certify(request, None if sigma is None else Smoothing(sigma, samples, confidence))
