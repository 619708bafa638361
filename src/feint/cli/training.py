"""Carrying out `feint train`."""

import dataclasses
import time
from collections.abc import Iterator
from typing import cast

import torch
from torch import nn

from feint.cli import loading, options
from feint.cli.ending import conclude
from feint.cli.memory import bound_kernel_caches
from feint.cli.request import Request
from feint.core.batch import Batch
from feint.core.checkpoint import CHECKPOINT
from feint.core.classifier import Classifier, Precision, choose_device
from feint.core.geometry import Geometry
from feint.core.result import Result
from feint.data.classes import UNKNOWN, whole_number
from feint.data.files import DataSet
from feint.data.sources import Source
from feint.errors import InputError
from feint.runs import store as output
from feint.runs.progress import advancing
from feint.runs.schema import Accuracies, Finding, StoredTraining, Unjudged
from feint.training.api import MOST_AUDITED, NEW, Plan, carry_out, launch, new_network

AUDITED_AT_ONCE = 256  # beside the training images


def run_train(request: Request, plan: Plan) -> None:
    source = loading.source(request, request.data, None, train=True)
    if request.test is None and (len(source.splits) > 1 or request.split is not None):
        request = dataclasses.replace(request, test=request.data)
    if source.labels is None:
        raise InputError(f"Training needs labels, and {request.data} has none.")
    model = _new(request, source) if request.model.startswith(NEW) else loading.classifier(request, request.model)
    bound_kernel_caches([model])
    data = loading.data_set(request, source, model)
    model.class_names = None if data.class_names is None else list(data.class_names)
    learning, judging = loading.split_data(request, data, MOST_AUDITED)
    if judging.labels is None:
        raise InputError(f"The held-out images of {request.test} have no labels; give the training images alone.")
    settings = plan.objective.settings() | {name: float(value) for name, value in vars(plan.schedule).items()}
    settings |= {"judged_on": judging.fingerprint()[:16]}
    threat = {"norm": plan.threat.norm.name, "eps": (plan.threat.eps or 0,)}
    recipe = loading.recipe(request, {request.model: data}, **threat, attack=plan.objective.name, settings=settings)  # type: ignore[arg-type]
    folder, start = loading.free_folder(request, recipe), time.perf_counter()
    if (state := launch()).is_main_process:
        output.claim(folder, recipe)
    state.wait_for_everyone()

    unjudged: list[Unjudged] = []

    def held_out() -> Iterator[Batch]:
        return (block for batch in judging.batches() for block in batch.blocks(AUDITED_AT_ONCE))

    with advancing(plan.objective.name) as advance:
        trained = carry_out(model, learning.readable(unjudged), held_out, plan, folder, advance)
    if trained.before is None or trained.after is None:
        return
    stored = StoredTraining(
        recipe=recipe,
        images=len(trained.after),
        trained_on=trained.trained_on,
        before=_accuracies(trained.before),
        after=_accuracies(trained.after),
        history=trained.history,
        seconds=time.perf_counter() - start,
        unjudged=unjudged + judging.unjudged(trained.after.errors),
        warnings=[Finding(**vars(finding)) for finding in (*trained.warnings, *trained.after.warnings)],
        **loading.origin(request, trained.model),
    )
    conclude(folder, stored)
    (folder / CHECKPOINT).unlink()


def _accuracies(audit: Result) -> Accuracies:
    return Accuracies(
        clean_accuracy=audit.clean_accuracy, robust_accuracy=audit.robust_accuracy, interval=audit.interval
    )


def _new(request: Request, source: Source) -> Classifier:
    """A network for the data's classes, at the size of its first image unless --size says otherwise."""
    if request.weights is not None:
        raise InputError("A new network starts from random weights; leave out --weights.")
    labels, names = set(source.labels or ()), loading.class_names(request) or source.class_names
    if names is None and None in map(whole_number, labels):
        names = sorted(labels)
    count = len(names) if names else 1 + max(whole_number(label) or 0 for label in labels)
    if not 2 <= count <= UNKNOWN:
        raise InputError(f"A new network can have from 2 to {UNKNOWN:,} classes, but the labels make {count:,}.")
    stand_in = Classifier(nn.Identity(), class_names=names or list(map(str, range(count))))
    channels, height, width = DataSet(source, stand_in).shape
    size = options.height_and_width(request.size) or (height, width)
    return Classifier(
        new_network(request.model, torch.Size([channels, *size]), count, request.seed),
        mean=options.numbers(request.mean, "--mean"),
        std=options.numbers(request.std, "--std"),
        class_names=names,
        geometry=Geometry(channels, size, size),
        precision=cast(Precision, request.precision),
    ).to(choose_device(request.device))
