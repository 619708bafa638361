"""The commands' arguments. Each is None unless it is given, so that its default stands in the library alone."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def option(help: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=help, metavar=metavar, show_default=False)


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
Norm = Annotated[str | None, option("linf (the default), l2, l1, or l0 (a count of pixels).")]
DenseNorm = Annotated[str | None, option("linf (the default) or l2.")]
Eps = Annotated[
    str | None,
    option("The bound on pixels in [0, 1], as 8/255; several as 0,1/255,4/255. Without it: as small as possible."),
]
Holdout = Annotated[
    str | None,
    option("How much of DATA is kept for judging. Default: 10% in training, otherwise 20%.", metavar="SHARE"),
]
Test = Annotated[str | None, option("Judge on this, and learn from all of the first DATA.", metavar="DATA")]
Target = Annotated[str | None, option("A class to aim at, by number or name.")]
Targets = Annotated[
    str | None, option("A class to aim at, by number or name; 'column' takes each image's from DATA.", "--target")
]
Queries = Annotated[int | None, option("The most queries per image, for each eps.")]
Access = Annotated[str | None, option("Hold the attacker to the model's scores, or to its labels.")]
Out = Annotated[Path | None, option("The output folder. Default: a new one, named after the run.", metavar="DIR")]
Overwrite = Annotated[bool, option("Replace the result in --out, once the new one is whole.", "--overwrite")]
FailUnder = Annotated[
    str | None, option("A gate: pass only with a conclusive accuracy of at least this, as 0.4 or 40%.", metavar="SHARE")
]
SaveImages = Annotated[bool, option("Write the examples as PNGs, checked on the model.", "--save-images")]
Limit = Annotated[int | None, option("Use a seeded sample of this many images.")]
Seed = Annotated[int | None, option("For the sample and the attacks. Default: 0.")]
Root = Annotated[Path | None, option("Where a data set given by name is kept.", metavar="DIR")]
Split = Annotated[
    str | None, option("The split of DATA to judge on, as val or test. Default: the held-out one.", metavar="NAME")
]
PixelRange = Annotated[
    str | None, option("The stored values of black and white, as 0,4095 or -1,1.", metavar="LOW,HIGH")
]
Weights = Annotated[Path | None, option("A state dict or .safetensors file for the model.", metavar="FILE")]
WeightsKey = Annotated[
    str | None, option("Which state dict to take from a checkpoint that holds several.", metavar="KEY")
]
Mean = Annotated[str | None, option("The model's normalisation, as 0.485,0.456,0.406.")]
Std = Annotated[str | None, option("Goes with --mean.")]
Size = Annotated[str | None, option("Resize images to this, as 224 or HEIGHTxWIDTH.")]
Classes = Annotated[Path | None, option("The model's class names, one per line.", "--classes", metavar="FILE")]
Device = Annotated[str | None, option("auto (the default), cpu, cuda, cuda:1 or mps.")]
Precision = Annotated[
    str | None, option("auto (the default) searches in bfloat16 where that is faster and agrees; full never does.")
]
BatchSize = Annotated[int | None, option("Images per pass through the model. Default: measured.")]
Workers = Annotated[int | None, option("Spread the images over this many processes.")]
RayAddress = Annotated[
    str | None, option("A Ray cluster to work on; by default with one worker per GPU.", metavar="HOST:PORT")
]
AllowChance = Annotated[bool, option("Go on even if clean accuracy is no better than guessing.", "--allow-chance")]

Effort = Annotated[str | None, option("quick, standard (the default) or thorough.")]
Surrogates = Annotated[
    list[str] | None, option("A model of your own to make examples on; may be repeated.", metavar="MODEL")
]
Attack = Annotated[str, Option("--attack", "-a", help="A name from `feint list`, with any settings: pgd:steps=20")]
Attacks = Annotated[
    str | None,
    option("Names from `feint list`, or audit, with any settings. Default: fgsm,pgd,apgd.", "--attacks", "-a"),
]
Models = Annotated[list[str], Argument(metavar="MODEL... DATA", help="One or more models, then the data.")]
Transfer = Annotated[
    bool | None, option("Judge each model's examples on the others, as by default.", "--transfer/--no-transfer")
]

Explainers = Annotated[
    str | None,
    option(
        "Any of gradcam, saliency, smoothgrad, integrated-gradients, gradient-x-input, guided-backprop, occlusion and "
        "own, with commas, or all. Default: gradcam if possible; all with --score.",
        "--method",
        "-m",
    ),
]
ExplainedClass = Annotated[
    str | None, option("The class to explain, by number or name. Default: the predicted one.", "--target")
]
Layer = Annotated[
    str | None, option("The module whose output Grad-CAM reads. Default: chosen by trial.", metavar="NAME")
]
Score = Annotated[bool, option("Rank the methods, beside a random map.", "--score")]
Metrics = Annotated[str | None, option("For --score, as deletion,insertion. Default: nearly all.")]
Leak = Annotated[bool, option("Measure how much the first method helps an attacker.", "--leak")]
Counterfactual = Annotated[
    bool, option("Show what would have to change for --target, or for the runner-up.", "--counterfactual")
]

UniversalMethod = Annotated[str | None, option("sga (the default), uap, uan, gap or nag.", "--method", "-m")]
TrainingMethod = Annotated[
    str | None,
    option(
        "pgd (the default), standard, fgsm, fast, trades, deepfool, cat-and-mouse, hkr, hkr-auto or noise.",
        "--method",
        "-m",
    ),
]
TrainedModel = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="Any MODEL to fine-tune, or new:lenet, new:mlp, new:cnn, new:nin, new:resnet, new:lipschitz-mlp or "
        "new:lipschitz-cnn.",
    ),
]
