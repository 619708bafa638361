import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from feint.cli import options
from feint.cli.request import READING, Request, takes
from feint.errors import InputError


@takes(*READING, "precision")
def command(
    request: Request,
    inputs: Annotated[
        list[str], typer.Argument(metavar="SURROGATE... DATA", help="One or more models of your own, then the data.")
    ],
    file: Annotated[Path, typer.Option("--out", metavar="FILE", help="The .safetensors file to write.")],
    eps: Annotated[str, typer.Option(help="The linf bound to train for.")] = "0.03125",
    target: Annotated[str | None, typer.Option(help="A class to aim at, by number or name.")] = None,
    steps: Annotated[int, typer.Option(help="Training steps, of four images each.", min=1, metavar="INTEGER")] = 1000,
) -> None:
    """Train a generator for the tremba attack. The first model's preprocessing sets the image size."""
    *models, data = inputs
    if not models:
        raise InputError("Give at least one SURROGATE, and then DATA.")
    if file.exists() or not file.parent.is_dir():
        raise InputError(f"{file} {'exists already' if file.exists() else 'is in no folder'}; choose another --out.")
    request = dataclasses.replace(request, model=models[0], data=data)
    from feint.cli import loading
    from feint.generators.transferable import train_on
    from feint.runs.progress import advancing
    from feint.search.aids import as_surrogates

    bound, data_set = options.number(eps, "--eps"), loading.data_sets(request, models[:1])[models[0]]
    surrogates = as_surrogates([data_set.classifier, *loading.other_models(request, models[1:]).values()])
    with advancing("generator") as advance:
        aim = data_set.one_target()
        generator = train_on(
            surrogates, data_set.batches(), eps=bound, target=aim, steps=steps, seed=request.seed, advance=advance
        )
    generator.save(file)
    print(f"Generator: {file}")
