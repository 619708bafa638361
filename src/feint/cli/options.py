"""The options that commands share. Each is None unless it is given, so that its default stands in the library alone."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer
from typer.core import TyperCommand
from typer.main import get_command

_MODEL = "timm:NAME, torchvision:NAME, hf:REPO, file.py:name, file.pt2 or file.onnx."
_DATA = (
    "Class folders, a labels CSV, a folder or image without labels, an .npz, Parquet files, "
    "or mnist, fashion-mnist, cifar10 or imagenet with --root."
)
Model = Annotated[str, Argument(metavar="MODEL", help=_MODEL)]
Data = Annotated[str, Argument(metavar="DATA", help=_DATA)]

THREAT = "norm", "eps", "queries", "access"
OUTPUT = "out", "overwrite"
DATA = "limit", "seed", "root", "split", "pixel_range"
MODEL = "device", "weights", "weights_key", "mean", "std", "size", "class_names"
EVALUATION = *OUTPUT, *DATA, *MODEL, "batch_size", "allow_chance"
SEARCH = *THREAT, *EVALUATION, "precision", "workers", "ray_address"

_template = Typer(add_completion=False)


def option(help: str, *names: str, metavar: str | None = None) -> Any:
    return Option(None, *names, help=help, metavar=metavar, show_default=False)


@_template.command()
def _shared(
    norm: str | None = option("linf (the default), l2, l1, or l0 (a count of pixels)."),
    eps: str | None = option(
        "The bound on pixels in [0, 1], as 8/255; several as 0,1/255,4/255. Without it: as small as possible."
    ),
    queries: int | None = option("The most queries per image, for each eps."),
    access: str | None = option("Hold the attacker to the model's scores, or to its labels."),
    out: Path | None = option("The output folder. Default: a new one, named after the run.", metavar="DIR"),
    overwrite: bool = option("Replace the result in --out, once the new one is whole.", "--overwrite"),
    limit: int | None = option("Use a seeded sample of this many images."),
    seed: int | None = option("For the sample and the attacks. Default: 0."),
    root: Path | None = option("Where a data set given by name is kept.", metavar="DIR"),
    split: str | None = option(
        "The split of DATA to judge on, as val or test. Default: the held-out one.", metavar="NAME"
    ),
    pixel_range: str | None = option("The stored values of black and white, as 0,4095 or -1,1.", metavar="LOW,HIGH"),
    device: str | None = option("auto (the default), cpu, cuda, cuda:1 or mps."),
    weights: Path | None = option("A state dict or .safetensors file for the model.", metavar="FILE"),
    weights_key: str | None = option("Which state dict to take from a checkpoint that holds several.", metavar="KEY"),
    mean: str | None = option("The model's normalisation, as 0.485,0.456,0.406."),
    std: str | None = option("Goes with --mean."),
    size: str | None = option("Resize images to this, as 224 or HEIGHTxWIDTH."),
    class_names: Path | None = option("The model's class names, one per line.", "--classes", metavar="FILE"),
    batch_size: int | None = option("Images per pass through the model. Default: measured."),
    allow_chance: bool = option("Go on even if clean accuracy is no better than guessing.", "--allow-chance"),
    precision: str | None = option(
        "auto (the default) searches in bfloat16 where that is faster and agrees; full never does."
    ),
    workers: int | None = option("Spread the images over this many processes."),
    ray_address: str | None = option(
        "A Ray cluster to work on; by default with one worker per GPU.", metavar="HOST:PORT"
    ),
    surrogate: list[str] | None = option("A model of your own to make examples on; may be repeated.", metavar="MODEL"),
    targets: str | None = option(
        "A class to aim at, by number or name; 'column' takes each image's from DATA.", "--target"
    ),
    transfer: bool = option("Judge each model's examples on the others, as by default.", "--transfer/--no-transfer"),
    fail_under: str | None = option(
        "A gate: pass only with a conclusive accuracy of at least this, as 0.4 or 40%.", metavar="SHARE"
    ),
    save_images: bool = option("Write the examples as PNGs, checked on the model.", "--save-images"),
    holdout: str | None = option(
        "How much of DATA is kept for judging. Default: 10% in training, otherwise 20%.", metavar="SHARE"
    ),
    test: str | None = option("Judge on this, and learn from all of the first DATA.", metavar="DATA"),
) -> None:
    """Never run: `sharing` takes its options."""


SHARED = {parameter.name: parameter for parameter in get_command(_template).params}


def sharing(*names: str) -> type[TyperCommand]:
    """For a command with these options after its own. It finds their values in its context's meta["shared"]."""

    class Command(TyperCommand):
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **settings)
            self.params += [SHARED[name] for name in names]

        def invoke(self, context: Any) -> Any:
            context.meta["shared"] = {name: context.params.pop(name) for name in names}
            return super().invoke(context)

    return Command
