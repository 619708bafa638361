"""From a request to its models, data, recipe and folder."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch

import feint
from feint.cli import options
from feint.cli.memory import bound_kernel_caches
from feint.cli.request import Request
from feint.core.classifier import Classifier, Precision
from feint.core.splits import split
from feint.data.classes import read_classes
from feint.data.files import DataSet, open_source
from feint.data.sources import Source
from feint.engine.isolation import seeded
from feint.errors import InputError
from feint.models.loading import load_model
from feint.runs import store as output
from feint.runs.schema import Recipe


def class_names(request: Request) -> list[str] | None:
    return None if request.classes is None else read_classes(request.classes)


def source(request: Request, data: str, split: str | None, train: bool = False) -> Source:
    return open_source(data, request.root, train, split, options.numbers(request.pixel_range, "--pixel-range"))


def data_set(request: Request, images: Source, model: Classifier) -> DataSet:
    data = DataSet(images, model, request.limit, request.seed)
    if request.classes is not None:
        data.require_named_classes()
    return data


def _load(request: Request, model: str, **options: Any) -> Classifier:
    with seeded(0, torch.device("cpu")):  # a factory that draws weights must draw the same in every process
        return load_model(model, device=request.device, precision=cast(Precision, request.precision), **options)


def classifier(request: Request, model: str) -> Classifier:
    return _load(
        request,
        model,
        weights=request.weights,
        weights_key=request.weights_key,
        mean=options.numbers(request.mean, "--mean"),
        std=options.numbers(request.std, "--std"),
        size=options.height_and_width(request.size),
        class_names=class_names(request),
        batch_size=request.batch_size,
        access=request.access,
    )


def other_models(request: Request, models: list[str] | None) -> dict[str, Classifier]:
    """Models that come as they are: the options that describe MODEL do not apply to them."""
    return {model: _load(request, model) for model in models or ()}


def data_sets(request: Request, models: Sequence[str]) -> dict[str, DataSet]:
    """The data as each model reads it."""
    images = source(request, request.data, request.split)
    loaded = {model: classifier(request, model) for model in models}
    bound_kernel_caches(loaded.values())
    found = {model: data_set(request, images, each) for model, each in loaded.items()}
    for data in found.values():
        if request.save_images and data.shape[0] not in (1, 3):
            raise InputError(f"--save-images needs images of 1 or 3 channels, not {data.shape[0]}.")
        if request.target is not None:
            data.aim(request.target)
    return found


def split_data(request: Request, data: DataSet, most: int | None = None) -> tuple[DataSet, DataSet]:
    """The images to learn from, and those to judge on."""
    if request.test is None:
        parts = split(len(data), options.share(request.holdout, "--holdout") or 0, request.seed, most)
        return data.subset(parts[0]), data.subset(parts[1])
    held_out = source(request, request.test, request.split if request.command == "train" else None)
    test = DataSet(held_out, data.classifier, most, request.seed)
    if request.test == request.data and held_out.split == data.source.split:
        raise InputError("--test is DATA itself; judge on other images, or leave it out to hold some back.")
    if data.shares_images(test):
        raise InputError("--test shares files with DATA; judge on other images, or leave it out to hold some back.")
    if test.shape != data.shape:
        raise InputError(f"--test has images of {tuple(test.shape)}, and DATA of {tuple(data.shape)}; give --size.")
    return data, test


def recipe(
    request: Request,
    sets: dict[str, DataSet],
    *,
    norm: str,
    eps: tuple[float, ...],
    attack: str,
    settings: dict,
    others: dict[str, Classifier] | None = None,
) -> Recipe:
    as_given = ("command", "model", "data", "target", "queries", "limit", "seed", "precision", "save_images", "access")
    return Recipe(
        **{name: getattr(request, name) for name in as_given},
        model_sha256=_fingerprints({model: data.classifier for model, data in sets.items()}),
        data_sha256=next(iter(sets.values())).fingerprint(),
        norm=norm,
        eps=list(eps),
        attack=attack,
        settings=settings,
        feint_version=feint.__version__,
        surrogates=list(others or ()),
        surrogates_sha256=_fingerprints(others or {}),
    )


def _fingerprints(models: dict[str, Classifier]) -> str:
    return " ".join(output.model_fingerprint(model, spec) for spec, model in models.items())


def free_folder(request: Request, recipe: Recipe) -> Path:
    folder = request.out or output.default_folder(recipe)
    output.check_free(folder, recipe)
    return folder


def origin(request: Request, model: Classifier) -> dict[str, Any]:
    """The stored fields that say how and where a result was made."""
    device = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else model.device.type
    return {"command_line": shlex.join(["feint", *request.arguments]), "device": device}
