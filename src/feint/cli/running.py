"""Carrying out `audit` or `attack`: load, stream, store, report."""

import dataclasses
import shlex
import time
from collections.abc import Iterator

import torch
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

import feint
from feint.cli import options
from feint.cli.request import Request
from feint.core.attack import Attack
from feint.core.batch import Batch
from feint.core.chance import guarded
from feint.core.classifier import Classifier
from feint.core.job import Job, Worker
from feint.errors import InputError
from feint.io import output
from feint.io.datasets import DataSet, open_source
from feint.io.models import load_model
from feint.io.recorder import Recorder
from feint.io.stored import Environment, Recipe
from feint.io.tables import read_text
from feint.report.page import write_report
from feint.report.terminal import plain, print_summary
from feint.report.wording import percent


def run(request: Request, attack: Attack) -> None:
    eps, threshold = options.numbers(request.eps, "--eps"), options.share(request.fail_under, "--fail-under")
    job = Job.of(attack, request.norm, eps, queries=request.queries, seed=request.seed, grid=request.save_images)
    attack.require(job.threats[0], request.target is not None)
    if threshold is not None and eps is None:
        raise InputError("--fail-under needs --eps, the bound at which accuracy is judged.")
    source = open_source(request.data, request.root)
    classifier = _classifier(request)
    data = DataSet(source, classifier, request.limit, request.seed)
    if request.target is not None:
        data.aim(request.target)
    recipe = _recipe(request, job, data)
    folder = request.out or output.default_folder(recipe)
    output.check_free(folder, recipe)

    worker, recorder, start = Worker(job, classifier), Recorder(folder, recipe, data), time.perf_counter()
    current: list[Batch] = []

    def batches() -> Iterator[Batch]:
        for batch in data.batches():
            current[:] = [batch]
            yield batch

    with progress_bar() as progress:
        task = progress.add_task(attack.name, total=len(data))
        for result in guarded(worker, batches(), data.spread, allow=request.allow_chance):
            recorder.add(current[0], result)
            progress.advance(task, len(result))
    stored = recorder.finish(_environment(request, worker), time.perf_counter() - start)

    console = Console(highlight=False)
    print_summary(console, stored)
    console.print(plain(f"Report: {write_report(folder)}"), soft_wrap=True)
    if threshold is not None and stored.robust_accuracy < threshold:
        console.print(
            f"Failed: {percent(stored.robust_accuracy)} is below the required {percent(threshold)}.", style="red"
        )
        raise typer.Exit(1)


def progress_bar() -> Progress:
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal)


def _classifier(request: Request) -> Classifier:
    names = (
        None if request.classes is None else [line.strip() for line in read_text(request.classes).strip().split("\n")]
    )
    return load_model(
        request.model,
        weights=request.weights,
        mean=options.numbers(request.mean, "--mean"),
        std=options.numbers(request.std, "--std"),
        size=options.height_and_width(request.size),
        class_names=names,
        device=request.device,
        precision=request.precision,
        batch_size=request.batch_size,
    )


def _recipe(request: Request, job: Job, data: DataSet) -> Recipe:
    as_given = ("command", "model", "data", "target", "queries", "limit", "seed", "precision", "save_images")
    return Recipe(
        **{name: getattr(request, name) for name in as_given},
        model_sha256=output.model_fingerprint(data.classifier, request.model),
        data_sha256=data.fingerprint(),
        norm=job.threats[0].norm.name,
        eps=list(job.eps),
        attack=job.attack.name,
        settings=dataclasses.asdict(job.attack),
        feint_version=feint.__version__,
    )


def _environment(request: Request, worker: Worker) -> Environment:
    classifier, evaluator = worker.classifier, worker.evaluator
    assert evaluator is not None
    device, own = classifier.device, str(classifier.dtype or torch.float32).removeprefix("torch.")
    return Environment(
        command_line=shlex.join(["feint", *request.arguments]),
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        search_precision="bfloat16" if evaluator.reduced else own,
        torch_version=torch.__version__,
        input_shape=list(evaluator.survey.images.shape[1:]),
        mean=None if classifier.mean is None else classifier.mean.flatten().tolist(),
        std=None if classifier.std is None else classifier.std.flatten().tolist(),
    )
