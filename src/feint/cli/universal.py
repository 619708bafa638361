from pathlib import Path
from typing import Annotated

from typer import Option

from feint.cli import options
from feint.cli.request import JUDGING, Request, takes


@takes("holdout", "test", *JUDGING, "precision")
def command(
    request: Request,
    model: options.Model,
    data: options.Data,
    method: Annotated[str, Option("--method", "-m", help="sga, uap, uan, gap or nag.")] = "sga",
    norm: options.DenseNorm = "linf",
    eps: options.OneEps = "10/255",
    target: Annotated[str | None, Option(help="A class to aim at, by number or name.")] = None,
    transfer: Annotated[list[str] | None, Option(metavar="MODEL", help="Judge on it too; may be repeated.")] = None,
    apply: Annotated[Path | None, Option(metavar="FILE", help="Judge a saved one on all of DATA; fit nothing.")] = None,
    save_images: Annotated[bool, Option("--save-images", help="Write the perturbed images as PNGs.")] = False,
) -> None:
    """Fit one perturbation for all images, and judge it on others. Its own settings follow, as in --steps 500."""
    from feint.cli.perturbing import run_apply, run_universal
    from feint.core.settings import by_name
    from feint.universals import METHODS

    chosen = by_name(method, METHODS, "method", request.settings)
    if apply is None:
        run_universal(request, chosen, transfer)
    else:
        run_apply(request, apply, transfer)
