"""Each command's options. A command hands those that were given to the library's function of the same name."""

from importlib import import_module
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Typer

import feint
from feint.cli import listing, options
from feint.cli.calling import call, conclude, models_and_data, with_settings
from feint.cli.options import option

app = Typer(
    help="See how an image classifier can be fooled. Start with: feint demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
WITH_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}


@app.command()
def demo(
    context: Context,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    device: options.Device = None,
) -> None:
    """Audit three small bundled models on 500 Fashion-MNIST images, offline."""
    conclude(call(import_module("feint.api.demo").demo, locals(), keep_images=False))


@app.command()
def audit(
    context: Context,
    model: options.Model,
    images: options.Data,
    effort: options.Effort = None,
    norm: options.Norm = None,
    eps: options.Eps = None,
    queries: options.Queries = None,
    access: options.Access = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    limit: options.Limit = None,
    seed: options.Seed = None,
    root: options.Root = None,
    split: options.Split = None,
    pixel_range: options.PixelRange = None,
    device: options.Device = None,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    class_names: options.Classes = None,
    batch_size: options.BatchSize = None,
    allow_chance: options.AllowChance = False,
    precision: options.Precision = None,
    workers: options.Workers = None,
    ray_address: options.RayAddress = None,
    surrogate: options.Surrogates = None,
    fail_under: options.FailUnder = None,
    save_images: options.SaveImages = False,
) -> None:
    """Find the worst case for each image, and report accuracy."""
    conclude(call(feint.audit, locals(), keep_images=False).report)


@app.command(context_settings=WITH_SETTINGS)
def attack(
    context: Context,
    model: options.Model,
    images: options.Data,
    attack: options.Attack = "pgd",
    norm: options.Norm = None,
    eps: options.Eps = None,
    queries: options.Queries = None,
    access: options.Access = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    limit: options.Limit = None,
    seed: options.Seed = None,
    root: options.Root = None,
    split: options.Split = None,
    pixel_range: options.PixelRange = None,
    device: options.Device = None,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    class_names: options.Classes = None,
    batch_size: options.BatchSize = None,
    allow_chance: options.AllowChance = False,
    precision: options.Precision = None,
    workers: options.Workers = None,
    ray_address: options.RayAddress = None,
    targets: options.Targets = None,
    fail_under: options.FailUnder = None,
    save_images: options.SaveImages = False,
) -> None:
    """Run one attack. Its own settings follow MODEL and DATA, as in --steps 40."""
    conclude(call(feint.attack, locals(), attack=with_settings(attack, context), keep_images=False).report)


@app.command()
def compare(
    context: Context,
    inputs: options.Models,
    attacks: options.Attacks = None,
    norm: options.Norm = None,
    eps: options.Eps = None,
    queries: options.Queries = None,
    access: options.Access = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    limit: options.Limit = None,
    seed: options.Seed = None,
    root: options.Root = None,
    split: options.Split = None,
    pixel_range: options.PixelRange = None,
    device: options.Device = None,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    class_names: options.Classes = None,
    batch_size: options.BatchSize = None,
    allow_chance: options.AllowChance = False,
    precision: options.Precision = None,
    workers: options.Workers = None,
    ray_address: options.RayAddress = None,
    targets: options.Targets = None,
    transfer: options.Transfer = None,
) -> None:
    """Run several attacks on several models under one threat."""
    conclude(call(feint.compare, locals(), **models_and_data(inputs, "models")).report)


@app.command()
def explain(
    context: Context,
    model: options.Model,
    images: options.Data,
    method: options.Explainers = None,
    classes: options.ExplainedClass = None,
    layer: options.Layer = None,
    score: options.Score = False,
    metrics: options.Metrics = None,
    neighbours: Annotated[int | None, option("Noisy copies per image for the stability metrics. Default: 5.")] = None,
    leak: options.Leak = False,
    eps: Annotated[str | None, option("The linf bound for --leak. Default: 0.03.")] = None,
    queries: Annotated[int | None, option("The budget per image for --leak. Default: 1,000.")] = None,
    counterfactual: options.Counterfactual = False,
    samples: Annotated[int | None, option("SmoothGrad's noisy copies. Default: 50.")] = None,
    noise: Annotated[str | None, option("Their standard deviation. Default: 0.2.")] = None,
    steps: Annotated[int | None, option("Integrated Gradients' steps. Default: 50.")] = None,
    window: Annotated[int | None, option("Occlusion's side. Default: an eighth of the image's.")] = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    limit: options.Limit = None,
    seed: options.Seed = None,
    root: options.Root = None,
    split: options.Split = None,
    pixel_range: options.PixelRange = None,
    device: options.Device = None,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    class_names: options.Classes = None,
    batch_size: options.BatchSize = None,
    allow_chance: options.AllowChance = False,
    precision: options.Precision = None,
) -> None:
    """Show what each answer rests on, score the maps, or measure what they give away."""
    conclude(call(feint.explain, locals(), keep_images=False).report)


@app.command(context_settings=WITH_SETTINGS)
def universal(
    context: Context,
    model: options.Model,
    images: options.Data,
    method: options.UniversalMethod = None,
    norm: options.DenseNorm = None,
    eps: Annotated[str | None, option("The bound on pixels in [0, 1]. Default: 10/255.")] = None,
    target: options.Target = None,
    transfer: Annotated[list[str] | None, option("Judge on it too; may be repeated.", metavar="MODEL")] = None,
    apply: Annotated[Path | None, option("Judge a saved one on all of DATA; fit nothing.", metavar="FILE")] = None,
    save_images: options.SaveImages = False,
    holdout: options.Holdout = None,
    test: options.Test = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    limit: options.Limit = None,
    seed: options.Seed = None,
    root: options.Root = None,
    split: options.Split = None,
    pixel_range: options.PixelRange = None,
    device: options.Device = None,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    class_names: options.Classes = None,
    batch_size: options.BatchSize = None,
    allow_chance: options.AllowChance = False,
    precision: options.Precision = None,
) -> None:
    """Fit one perturbation for all images, and judge it on others. Its own settings follow, as in --steps 500."""
    conclude(call(feint.universal, locals(), method=with_settings(method, context, "sga")).report)


@app.command(context_settings=WITH_SETTINGS)
def train(
    context: Context,
    model: options.TrainedModel,
    images: options.Data,
    method: options.TrainingMethod = None,
    norm: options.DenseNorm = None,
    eps: Annotated[str | None, option("The bound on pixels in [0, 1]. Default: 8/255.")] = None,
    epochs: Annotated[int | None, option("Default: 10, or 5 for deepfool and cat-and-mouse.")] = None,
    batch: Annotated[int | None, option("Images per training step. Default: 128.")] = None,
    rate: Annotated[str | None, option("The highest learning rate. Default: 3e-4, or more for a new network.")] = None,
    augment: Annotated[bool, option("Shift and mirror the training images.", "--augment")] = False,
    holdout: options.Holdout = None,
    test: options.Test = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    limit: options.Limit = None,
    seed: options.Seed = None,
    root: options.Root = None,
    split: options.Split = None,
    pixel_range: options.PixelRange = None,
    device: options.Device = None,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    class_names: options.Classes = None,
    precision: options.Precision = None,
) -> None:
    """Train a model and audit it before and after. The method's own settings follow, as in --steps 7."""
    conclude(call(feint.train, locals(), method=with_settings(method, context, "pgd")).report)


@app.command()
def certify(
    context: Context,
    model: options.Model,
    images: options.Data,
    eps: Annotated[str | None, option("The l2 radii to report, as 0.25,0.5. Default: 36/255.")] = None,
    sigma: Annotated[str | None, option("Certify the model smoothed by this much Gaussian noise.")] = None,
    samples: Annotated[int | None, option("Noisy copies per image, with --sigma. Default: 1,000.")] = None,
    confidence: Annotated[str | None, option("For each image's radius, with --sigma. Default: 0.999.")] = None,
    fail_under: options.FailUnder = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    limit: options.Limit = None,
    seed: options.Seed = None,
    root: options.Root = None,
    split: options.Split = None,
    pixel_range: options.PixelRange = None,
    device: options.Device = None,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    class_names: options.Classes = None,
    batch_size: options.BatchSize = None,
    allow_chance: options.AllowChance = False,
) -> None:
    """Prove an l2 radius for each image within which the answer cannot change."""
    conclude(call(feint.certify, locals()).report)


@app.command()
def generator(
    context: Context,
    inputs: Annotated[list[str], Argument(metavar="SURROGATE... DATA", help="Models of your own, then the data.")],
    out: Annotated[Path, option("The .safetensors file to write.", metavar="FILE")],
    eps: Annotated[str | None, option("The linf bound to train for. Default: 0.03125.")] = None,
    target: options.Target = None,
    steps: Annotated[int | None, option("Training steps, of four images each. Default: 1,000.")] = None,
    limit: options.Limit = None,
    seed: options.Seed = None,
    root: options.Root = None,
    split: options.Split = None,
    pixel_range: options.PixelRange = None,
    device: options.Device = None,
    precision: options.Precision = None,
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
