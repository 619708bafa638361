"""Carrying out a command: load, stream, store, report."""

import dataclasses
import shlex
import time
from functools import partial
from pathlib import Path

import torch
import typer
from rich.console import Console

import feint
from feint.cli import options
from feint.cli.progress import progress_bar
from feint.cli.request import Request
from feint.comparing.compare import Entrant, plan_jobs, run_comparison
from feint.core.attack import Attack
from feint.core.chance import guarded
from feint.core.classifier import Classifier
from feint.core.job import Job
from feint.core.worker import Worker
from feint.errors import InputError
from feint.io import output
from feint.io.datasets import DataSet, open_source
from feint.io.models import load_model
from feint.io.recorder import Recorder
from feint.io.stored import Environment, Recipe, StoredComparison, StoredFinding
from feint.io.tables import read_text
from feint.report.comparison import print_comparison
from feint.report.page import write_report
from feint.report.terminal import plain, print_summary
from feint.report.wording import percent


def run(request: Request, attack: Attack) -> None:
    eps, threshold = options.numbers(request.eps, "--eps"), options.share(request.fail_under, "--fail-under")
    job = Job.of(attack, request.norm, eps, queries=request.queries, seed=request.seed, grid=request.save_images)
    attack.require(job.threats[0], request.target is not None)
    if threshold is not None and eps is None:
        raise InputError("--fail-under needs --eps, the bound at which accuracy is judged.")
    data = _data_sets(request, [request.model])[request.model]
    recipe = _recipe(request, job, {request.model: data}, attack.name, dataclasses.asdict(attack))
    folder = _folder(request, recipe)

    worker, recorder, start = Worker(job, data.classifier), Recorder(folder, recipe, data), time.perf_counter()
    with progress_bar(worker) as progress:
        task = progress.add_task(attack.name, total=len(data))
        for batch, result in guarded(worker, data.batches(), data.spread, allow=request.allow_chance):
            recorder.add(batch, result)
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


def run_compare(request: Request, models: list[str], attacks: list[str], transfer: bool) -> None:
    eps, targeted = options.numbers(request.eps, "--eps"), request.target is not None
    jobs = plan_jobs(attacks, request.norm, eps, queries=request.queries, seed=request.seed, targeted=targeted)
    data_sets = _data_sets(request, models)
    recipe = _recipe(request, next(iter(jobs.values())), data_sets, ",".join(jobs), {"transfer": int(transfer)})
    folder, first = _folder(request, recipe), data_sets[models[0]]
    entrants = {
        model: Entrant(data.classifier, data.batches, data.spread, data.labels, data.targets)
        for model, data in data_sets.items()
    }
    with progress_bar() as progress:
        advance = partial(progress.advance, progress.add_task("compare", total=len(first) * len(models) * len(jobs)))
        found = run_comparison(entrants, jobs, transfer=transfer, allow_chance=request.allow_chance, advance=advance)
    warnings = {(model, finding): None for (model, _), result in found.results.items() for finding in result.warnings}
    stored = StoredComparison(
        recipe=recipe,
        images=len(first),
        scores=found.scores,
        transfers=found.transfers,
        warnings=[StoredFinding(code=f.code, cause=f"{model}: {f.cause}", remedy=f.remedy) for model, f in warnings],
        command_line=shlex.join(["feint", *request.arguments]),
        device=_device_name(first.classifier.device),
    )
    output.claim(folder, recipe)
    output.write_whole(folder / "result.json", stored.model_dump_json(indent=2))
    console = Console(highlight=False)
    print_comparison(console, stored)
    console.print(plain(f"Report: {write_report(folder)}"), soft_wrap=True)


def _data_sets(request: Request, models: list[str]) -> dict[str, DataSet]:
    """The data as each model reads it."""
    source = open_source(request.data, request.root)
    data_sets = {model: DataSet(source, _classifier(request, model), request.limit, request.seed) for model in models}
    if request.target is not None:
        for data in data_sets.values():
            data.aim(request.target)
    return data_sets


def _folder(request: Request, recipe: Recipe) -> Path:
    folder = request.out or output.default_folder(recipe)
    output.check_free(folder, recipe)
    return folder


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _classifier(request: Request, model: str) -> Classifier:
    names = (
        None if request.classes is None else [line.strip() for line in read_text(request.classes).strip().split("\n")]
    )
    return load_model(
        model,
        weights=request.weights,
        mean=options.numbers(request.mean, "--mean"),
        std=options.numbers(request.std, "--std"),
        size=options.height_and_width(request.size),
        class_names=names,
        device=request.device,
        precision=request.precision,
        batch_size=request.batch_size,
    )


def _recipe(request: Request, job: Job, data_sets: dict[str, DataSet], attack: str, settings: dict) -> Recipe:
    as_given = ("command", "model", "data", "target", "queries", "limit", "seed", "precision", "save_images")
    return Recipe(
        **{name: getattr(request, name) for name in as_given},
        model_sha256=" ".join(output.model_fingerprint(data.classifier, model) for model, data in data_sets.items()),
        data_sha256=next(iter(data_sets.values())).fingerprint(),
        norm=job.threats[0].norm.name,
        eps=list(job.eps),
        attack=attack,
        settings=settings,
        feint_version=feint.__version__,
    )


def _environment(request: Request, worker: Worker) -> Environment:
    classifier, evaluator = worker.classifier, worker.evaluator
    assert evaluator is not None
    own = str(classifier.dtype or torch.float32).removeprefix("torch.")
    return Environment(
        command_line=shlex.join(["feint", *request.arguments]),
        device=_device_name(classifier.device),
        search_precision="bfloat16" if evaluator.reduced else own,
        torch_version=torch.__version__,
        input_shape=list(evaluator.survey.images.shape[1:]),
        mean=None if classifier.mean is None else classifier.mean.flatten().tolist(),
        std=None if classifier.std is None else classifier.std.flatten().tolist(),
    )
