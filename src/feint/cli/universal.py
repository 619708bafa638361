from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from feint.cli import options
from feint.cli.request import Request


def command(
    context: typer.Context,
    model: options.Model,
    data: options.Data,
    method: Annotated[str, Option("--method", "-m", help="sga, uap, uan, gap or nag.")] = "sga",
    norm: options.DenseNorm = "linf",
    eps: options.OneEps = "10/255",
    target: Annotated[str | None, Option(help="A class to aim at, by number or name.")] = None,
    holdout: options.Holdout = "20%",
    test: options.Test = None,
    transfer: Annotated[list[str] | None, Option(metavar="MODEL", help="Judge on it too; may be repeated.")] = None,
    apply: Annotated[Path | None, Option(metavar="FILE", help="Judge a saved one on all of DATA; fit nothing.")] = None,
    save_images: Annotated[bool, Option("--save-images", help="Write the perturbed images as PNGs.")] = False,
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
    allow_chance: options.AllowChance = False,
) -> None:
    """Fit one perturbation for all images, and judge it on others. Its own settings follow, as in --steps 500."""
    request = Request.of("universal", locals())
    from feint.cli.perturbing import run_apply, run_universal
    from feint.core.settings import by_name
    from feint.universals import METHODS

    chosen = by_name(method, METHODS, "method", options.own_settings(context.args, model, data))
    if apply is None:
        run_universal(request, chosen, transfer)
    else:
        run_apply(request, apply, transfer)
