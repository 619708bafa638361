from typing import Annotated

import typer
from typer import Option

from feint.cli import options
from feint.cli.request import LOADING, Request, takes


@takes("test", *LOADING, "precision")
def command(
    request: Request,
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="Any MODEL to fine-tune, or new:lenet, new:mlp, new:cnn, new:nin, new:resnet, "
            "new:lipschitz-mlp or new:lipschitz-cnn.",
        ),
    ],
    data: options.Data,
    method: Annotated[
        str,
        Option(
            "--method", "-m", help="standard, fgsm, fast, pgd, trades, deepfool, cat-and-mouse, hkr, hkr-auto or noise."
        ),
    ] = "pgd",
    norm: options.DenseNorm = "linf",
    eps: options.OneEps = "8/255",
    epochs: Annotated[int | None, Option(help="Default: 10, or 5 for deepfool and cat-and-mouse.")] = None,
    batch: Annotated[int, Option(help="Images per training step.")] = 128,
    rate: Annotated[
        float | None, Option(help="The highest learning rate. Default: 3e-4, or more for a new network.")
    ] = None,
    augment: Annotated[bool, Option("--augment", help="Shift and mirror the training images.")] = False,
    holdout: options.Holdout = "10%",
) -> None:
    """Train a model and audit it before and after. The method's own settings follow, as in --steps 7."""
    from feint.cli.training import run_train
    from feint.core.settings import by_name
    from feint.training import METHODS
    from feint.training.api import Plan

    objective = by_name(method, METHODS, "method", request.settings)
    bound = options.number(eps, "--eps")
    plan = Plan.of(
        objective, norm, bound, model=model, epochs=epochs, batch=batch, rate=rate, augment=augment, seed=request.seed
    )
    run_train(request, plan)
