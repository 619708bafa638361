"""The arguments that several commands take, and the reading of their values."""

import re
from fractions import Fraction
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from feint.errors import InputError

Model = Annotated[
    str, Argument(metavar="MODEL", help="timm:NAME, torchvision:NAME, hf:REPO, file.py:name, file.pt2 or file.onnx.")
]
Data = Annotated[
    str,
    Argument(
        metavar="DATA",
        help="Class folders, a labels CSV, a folder or image without labels, an .npz, Parquet files, "
        "or mnist, fashion-mnist, cifar10 or imagenet with --root.",
    ),
]
Norm = Annotated[str, Option(help="linf, l2, l1, or l0 (a count of pixels).")]
Eps = Annotated[
    str | None,
    Option(help="The bound on pixels in [0, 1], as 8/255; several as 0,1/255,4/255. Without it: as small as possible."),
]
DenseNorm = Annotated[str, Option(help="linf or l2.")]
OneEps = Annotated[str, Option(help="The bound on pixels in [0, 1].")]
Holdout = Annotated[str, Option(metavar="SHARE", help="How much of DATA is kept for judging.")]
Test = Annotated[str | None, Option(metavar="DATA", help="Judge on this, and learn from all of the first DATA.")]
Target = Annotated[
    str | None, Option(help="A class to aim at, by number or name; 'column' takes each image's from DATA.")
]
Queries = Annotated[int | None, Option(help="The most queries per image, for each eps.")]
Access = Annotated[str, Option(help="Hold the attacks to the model's scores, or to its labels.")]
Surrogates = Annotated[
    list[str] | None, Option(metavar="MODEL", help="A model of your own to make starting points on; may be repeated.")
]
Out = Annotated[Path | None, Option(metavar="DIR", help="The output folder. Default: one named after the run.")]
FailUnder = Annotated[
    str | None, Option(metavar="SHARE", help="Exit with status 1 if accuracy at the largest eps is below 0.4 or 40%.")
]
SaveImages = Annotated[bool, Option("--save-images", help="Write the examples as PNGs that still fool the model.")]
Limit = Annotated[int | None, Option(help="Use a seeded sample of this many images.")]
Seed = Annotated[int, Option(help="For the sample and the attacks.", min=0, max=2**32 - 1, metavar="INTEGER")]
Root = Annotated[Path | None, Option(metavar="DIR", help="Where a data set given by name is kept.")]
Split = Annotated[
    str | None, Option(metavar="NAME", help="The split of DATA to judge on, as val or test. Default: the held-out one.")
]
PixelRange = Annotated[
    str | None, Option(metavar="LOW,HIGH", help="The stored values of black and white, as 0,4095 or -1,1.")
]
Weights = Annotated[Path | None, Option(metavar="FILE", help="A state dict or .safetensors file for the model.")]
WeightsKey = Annotated[
    str | None, Option(metavar="KEY", help="Which state dict to take from a checkpoint that holds several.")
]
Mean = Annotated[str | None, Option(help="The model's normalisation, as 0.485,0.456,0.406.")]
Std = Annotated[str | None, Option(help="Goes with --mean.")]
Size = Annotated[str | None, Option(help="Resize images to this, as 224 or HEIGHTxWIDTH.")]
Classes = Annotated[Path | None, Option(metavar="FILE", help="The model's class names, one per line.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:1 or mps.")]
Precision = Annotated[str, Option(help="auto searches in bfloat16 where that is faster and agrees; full never does.")]
BatchSize = Annotated[int | None, Option(help="Images per pass through the model. Default: measured.")]
Workers = Annotated[
    int | None, Option(help="Spread the images over this many processes, on Ray.", min=1, metavar="INTEGER")
]
RayAddress = Annotated[
    str | None, Option(metavar="HOST:PORT", help="A Ray cluster to work on; by default with one worker per GPU.")
]
AllowChance = Annotated[bool, Option("--allow-chance", help="Go on even if clean accuracy is no better than guessing.")]


def numbers(text: str | None, option: str) -> list[float] | None:
    """Decimals or fractions, separated by commas."""
    if text is None:
        return None
    if option == "--eps" and re.fullmatch(r"0,0\d+", text.strip()):
        raise InputError(
            f"--eps {text} reads as two bounds; write a decimal with a point, as {text.replace(',', '.')}."
        )
    try:
        pairs = [part.partition("/") for part in text.strip("[]() ").split(",")]
        return [float(Fraction(float(top)) / Fraction(float(bottom) if slash else 1)) for top, slash, bottom in pairs]
    except (ValueError, ZeroDivisionError, OverflowError) as error:
        raise InputError(f"{option} takes numbers such as 0.5 or 8/255, separated by commas, not {text!r}.") from error


def number(text: str, option: str) -> float:
    values = numbers(text, option)
    if not values or len(values) > 1:
        raise InputError(f"{option} takes one number here, not {text!r}.")
    return values[0]


def words(text: str) -> list[str]:
    return [word.strip().lower() for word in text.split(",")]


def share(text: str | None, option: str) -> float | None:
    if text is None:
        return None
    try:
        value = float(Fraction(text.strip().removesuffix("%")) / (100 if text.strip().endswith("%") else 1))
    except (ValueError, ZeroDivisionError):
        value = -1
    if not 0 <= value <= 1:
        raise InputError(f"{option} takes a share from 0 to 1, or a percentage such as 40%, not {text!r}.")
    return value


def height_and_width(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([1-9]\d{0,3})(?:[x,]([1-9]\d{0,3}))?", text.strip().lower())):
        raise InputError(f"--size takes a side such as 224, or HEIGHTxWIDTH, below 10,000, not {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def own_settings(words: list[str], *arguments: str) -> dict[str, str]:
    """The options that the command does not know, which belong to the attack or method."""
    if any(argument.startswith("--") for argument in arguments):
        raise InputError("Give MODEL and DATA before the method's own settings.")
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    names, values = words[::2], words[1::2]
    if len(names) != len(values) or not all(name.startswith("--") for name in names):
        raise InputError(f"{' '.join(words)!r} is not understood; a method's settings are written as --steps 40.")
    return {name.removeprefix("--"): value for name, value in zip(names, values, strict=True)}
