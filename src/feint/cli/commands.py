"""Each command's options. A command hands those that were given to the library's function of the same name."""

from importlib import import_module
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

import feint
from feint.cli import listing
from feint.cli.calling import call, conclude, models_and_data, with_settings
from feint.cli.options import DATA, EVALUATION, MODEL, OUTPUT, SEARCH, Data, Model, option, sharing

app = Typer(
    help="See how an image classifier can be fooled. Start with: feint demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
WITH_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}
DENSE_NORM, TARGET = "linf (the default) or l2.", "A class to aim at, by number or name."
TRAINED_MODEL = (
    "Any MODEL to fine-tune, or new:lenet, new:mlp, new:cnn, new:nin, new:resnet, new:lipschitz-mlp or "
    "new:lipschitz-cnn."
)


@app.command(cls=sharing(*OUTPUT, "device"))
def demo(context: Context) -> None:
    """Audit three small bundled models on 500 Fashion-MNIST images, offline."""
    conclude(call(import_module("feint.api.demo").demo, locals(), keep_images=False))


@app.command(cls=sharing(*SEARCH, "surrogate", "fail_under", "save_images"))
def audit(
    context: Context,
    model: Model,
    images: Data,
    effort: str | None = option("quick, standard (the default) or thorough."),
) -> None:
    """Find the worst case for each image, and report accuracy."""
    conclude(call(feint.audit, locals(), keep_images=False).report)


@app.command(cls=sharing(*SEARCH, "targets", "fail_under", "save_images"), context_settings=WITH_SETTINGS)
def attack(
    context: Context,
    model: Model,
    images: Data,
    attack: str = Option("pgd", "--attack", "-a", help="A name from `feint list`, with any settings: pgd:steps=20"),
) -> None:
    """Run one attack. Its own settings follow MODEL and DATA, as in --steps 40."""
    conclude(call(feint.attack, locals(), attack=with_settings(attack, context), keep_images=False).report)


@app.command(cls=sharing(*SEARCH, "targets", "transfer"))
def compare(
    context: Context,
    inputs: Annotated[list[str], Argument(metavar="MODEL... DATA", help="One or more models, then the data.")],
    attacks: str | None = option(
        "Names from `feint list`, or audit, with any settings. Default: fgsm,pgd,apgd.", "--attacks", "-a"
    ),
) -> None:
    """Run several attacks on several models under one threat."""
    conclude(call(feint.compare, locals(), **models_and_data(inputs, "models")).report)


@app.command(cls=sharing(*EVALUATION, "precision"))
def explain(
    context: Context,
    model: Model,
    images: Data,
    method: str | None = option(
        "Any of gradcam, saliency, smoothgrad, integrated-gradients, gradient-x-input, guided-backprop, occlusion and "
        "own, with commas, or all. Default: gradcam if possible; all with --score.",
        "--method",
        "-m",
    ),
    classes: str | None = option("The class to explain, by number or name. Default: the predicted one.", "--target"),
    layer: str | None = option("The module whose output Grad-CAM reads. Default: chosen by trial.", metavar="NAME"),
    score: bool = option("Rank the methods, beside a random map.", "--score"),
    metrics: str | None = option("For --score, as deletion,insertion. Default: nearly all."),
    neighbours: int | None = option("Noisy copies per image for the stability metrics. Default: 5."),
    leak: bool = option("Measure how much the first method helps an attacker.", "--leak"),
    eps: str | None = option("The linf bound for --leak. Default: 0.03."),
    queries: int | None = option("The budget per image for --leak. Default: 1,000."),
    counterfactual: bool = option(
        "Show what would have to change for --target, or for the runner-up.", "--counterfactual"
    ),
    samples: int | None = option("SmoothGrad's noisy copies. Default: 50."),
    noise: str | None = option("Their standard deviation. Default: 0.2."),
    steps: int | None = option("Integrated Gradients' steps. Default: 50."),
    window: int | None = option("Occlusion's side. Default: an eighth of the image's."),
) -> None:
    """Show what each answer rests on, score the maps, or measure what they give away."""
    conclude(call(feint.explain, locals(), keep_images=False).report)


@app.command(cls=sharing("save_images", "holdout", "test", *EVALUATION, "precision"), context_settings=WITH_SETTINGS)
def universal(
    context: Context,
    model: Model,
    images: Data,
    method: str | None = option("sga (the default), uap, uan, gap or nag.", "--method", "-m"),
    norm: str | None = option(DENSE_NORM),
    eps: str | None = option("The bound on pixels in [0, 1]. Default: 10/255."),
    target: str | None = option(TARGET),
    transfer: list[str] | None = option("Judge on it too; may be repeated.", metavar="MODEL"),
    apply: Path | None = option("Judge a saved one on all of DATA; fit nothing.", metavar="FILE"),
) -> None:
    """Fit one perturbation for all images, and judge it on others. Its own settings follow, as in --steps 500."""
    conclude(call(feint.universal, locals(), method=with_settings(method, context, "sga")).report)


@app.command(cls=sharing("holdout", "test", *OUTPUT, *DATA, *MODEL, "precision"), context_settings=WITH_SETTINGS)
def train(
    context: Context,
    model: Annotated[str, Argument(metavar="MODEL", help=TRAINED_MODEL)],
    images: Data,
    method: str | None = option(
        "pgd (the default), standard, fgsm, fast, trades, deepfool, cat-and-mouse, hkr, hkr-auto or noise.",
        "--method",
        "-m",
    ),
    norm: str | None = option(DENSE_NORM),
    eps: str | None = option("The bound on pixels in [0, 1]. Default: 8/255."),
    epochs: int | None = option("Default: 10, or 5 for deepfool and cat-and-mouse."),
    batch: int | None = option("Images per training step. Default: 128."),
    rate: str | None = option("The highest learning rate. Default: 3e-4, or more for a new network."),
    augment: bool = option("Shift and mirror the training images.", "--augment"),
) -> None:
    """Train a model and audit it before and after. The method's own settings follow, as in --steps 7."""
    conclude(call(feint.train, locals(), method=with_settings(method, context, "pgd")).report)


@app.command(cls=sharing("fail_under", *EVALUATION))
def certify(
    context: Context,
    model: Model,
    images: Data,
    eps: str | None = option("The l2 radii to report, as 0.25,0.5. Default: 36/255."),
    sigma: str | None = option("Certify the model smoothed by this much Gaussian noise."),
    samples: int | None = option("Noisy copies per image, with --sigma. Default: 1,000."),
    confidence: str | None = option("For each image's radius, with --sigma. Default: 0.999."),
) -> None:
    """Prove an l2 radius for each image within which the answer cannot change."""
    conclude(call(feint.certify, locals()).report)


@app.command(cls=sharing(*DATA, "device", "precision"))
def generator(
    context: Context,
    inputs: Annotated[list[str], Argument(metavar="SURROGATE... DATA", help="Models of your own, then the data.")],
    out: Annotated[Path, Option(help="The .safetensors file to write.", metavar="FILE", show_default=False)],
    eps: str | None = option("The linf bound to train for. Default: 0.03125."),
    target: str | None = option(TARGET),
    steps: int | None = option("Training steps, of four images each. Default: 1,000."),
) -> None:
    """Train a generator for the tremba attack. The first model's preprocessing sets the image size."""
    call(feint.train_generator, locals(), **models_and_data(inputs, "surrogates"))
    print(f"Generator: {out}")


@app.command()
def report(folder: Annotated[Path, Argument(metavar="DIR", help="The output folder of a run.")]) -> None:
    """Draw report.html again from a stored result."""
    from feint.report.render import write_report

    print(f"Report: {write_report(feint.load(folder).folder)}")


app.command("list")(listing.command)
