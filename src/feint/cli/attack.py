from typing import Annotated

import typer

from feint.cli import options
from feint.cli.request import Request


def command(
    context: typer.Context,
    model: options.Model,
    data: options.Data,
    attack: Annotated[str, typer.Option("--attack", "-a", help="A name from: feint list")] = "pgd",
    norm: options.Norm = "linf",
    eps: options.Eps = None,
    target: options.Target = None,
    queries: options.Queries = None,
    access: options.Access = "gradients",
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
    """Run one attack. Its own settings follow MODEL and DATA, as in --steps 40."""
    request = Request.of("attack", locals())
    from feint.attacks import get_attack
    from feint.cli.searching import run_search

    run_search(request, get_attack(attack, options.own_settings(context.args, model, data)))
