from typing import Annotated

from typer import Option

from feint.cli import options
from feint.cli.request import JUDGING, Request, takes


@takes(*JUDGING, "precision")
def command(
    request: Request,
    model: options.Model,
    data: options.Data,
    method: Annotated[
        str | None,
        Option(
            "--method",
            "-m",
            help="Any of gradcam, saliency, smoothgrad, integrated-gradients, gradient-x-input, guided-backprop, "
            "occlusion and own, with commas, or all. Default: gradcam if possible; all with --score.",
        ),
    ] = None,
    target: Annotated[
        str | None, Option(help="The class to explain, by number or name. Default: the predicted.")
    ] = None,
    layer: Annotated[
        str | None, Option(help="Grad-CAM's layer, named as in named_modules(). Default: the last with a gradient.")
    ] = None,
    score: Annotated[bool, Option("--score", help="Rank the methods, beside a random map.")] = False,
    metrics: Annotated[str | None, Option(help="For --score, as deletion,insertion. Default: nearly all.")] = None,
    neighbours: Annotated[int, Option(help="Noisy copies per image for the stability metrics.")] = 5,
    leak: Annotated[bool, Option("--leak", help="Measure how much the first method helps an attacker.")] = False,
    eps: Annotated[str, Option(help="The linf bound for --leak.")] = "0.03",
    queries: Annotated[int, Option(help="The budget per image for --leak.")] = 1000,
    counterfactual: Annotated[
        bool, Option("--counterfactual", help="Show what would have to change for --target, or for the runner-up.")
    ] = False,
    samples: Annotated[int, Option(help="SmoothGrad's noisy copies.")] = 50,
    noise: Annotated[float, Option(help="Their standard deviation.")] = 0.2,
    steps: Annotated[int, Option(help="Integrated Gradients' steps.")] = 50,
    window: Annotated[int | None, Option(help="Occlusion's side in pixels. Default: an eighth of the image's.")] = None,
) -> None:
    """Show what each answer rests on, score the maps, or measure what they give away."""
    from feint.cli.explaining import run_explain
    from feint.explaining.methods import Explainer
    from feint.explaining.scoring import USUAL, Scorecard

    is_scored = score or metrics is not None
    names = options.words(method or ("all" if is_scored else "auto"))
    card = Scorecard(options.words(metrics) if metrics else USUAL, neighbours) if is_scored else None
    settings = Explainer("auto", samples, noise, steps, window, layer=layer)
    run_explain(request, names, settings, card, leak, counterfactual)
