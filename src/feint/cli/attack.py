from typing import Annotated

import typer

from feint.cli import options
from feint.cli.request import Request
from feint.errors import InputError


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
    allow_chance: options.AllowChance = False,
) -> None:
    """Run one attack. Its own settings follow MODEL and DATA, as in --steps 40."""
    request = Request.of("attack", locals())
    from feint.attacks import get_attack
    from feint.cli.running import run

    if model.startswith("--") or data.startswith("--"):
        raise InputError("Give MODEL and DATA before the attack's own settings.")
    run(request, get_attack(attack, _settings(context.args)))


def _settings(words: list[str]) -> dict[str, str]:
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    names, values = words[::2], words[1::2]
    if len(names) != len(values) or not all(name.startswith("--") for name in names):
        raise InputError(f"{' '.join(words)!r} is not understood; an attack's settings are written as --steps 40.")
    return {name.removeprefix("--"): value for name, value in zip(names, values, strict=True)}
