from typing import Annotated

from typer import Option

from feint.cli import options
from feint.cli.request import JUDGING, Request, takes


@takes("fail_under", *JUDGING)
def command(
    request: Request,
    model: options.Model,
    data: options.Data,
    eps: Annotated[str, Option(help="The l2 radii to report, as 36/255,0.5; the headline is the largest.")] = "36/255",
    sigma: Annotated[float | None, Option(help="Certify the model smoothed by this much Gaussian noise.")] = None,
    samples: Annotated[int, Option(help="Noisy copies per image, with --sigma.")] = 1000,
    confidence: Annotated[float, Option(help="For each image's radius, with --sigma.")] = 0.999,
) -> None:
    """Prove an l2 radius for each image within which the answer cannot change."""
    from feint.cli.certifying import run_certify
    from feint.lipschitz.smoothing import Smoothing

    run_certify(request, None if sigma is None else Smoothing(sigma, samples, confidence))
