"""Carrying out a command: load, stream, store, report."""

import time
from functools import partial
from pathlib import Path

import torch
import typer
from rich.console import Console

from feint.attacks import ATTACKS
from feint.cli import loading, options
from feint.cli.progress import progress_bar
from feint.cli.request import Request
from feint.comparing.compare import Entrant, plan_jobs, run_comparison
from feint.core.access import checked_access
from feint.core.aids import Aids, as_surrogates
from feint.core.attack import Attack
from feint.core.chance import guarded
from feint.core.files import write_whole
from feint.core.job import Job
from feint.core.worker import Worker
from feint.errors import InputError
from feint.io import output
from feint.io.recorder import Recorder
from feint.io.stored import Environment, StoredComparison, StoredFinding, StoredResult, StoredWork
from feint.report.page import write_report
from feint.report.wording import percent


def run(request: Request, attack: Attack) -> None:
    threshold = options.share(request.fail_under, "--fail-under")
    if threshold is not None and request.eps is None:
        raise InputError("--fail-under needs --eps, the bound at which accuracy is judged.")
    folder, stored = search(request, attack)
    write_report(folder, Console(highlight=False))
    gate(stored.robust_accuracy, threshold)


def gate(accuracy: float, threshold: float | None) -> None:
    if threshold is not None and accuracy < threshold:
        Console(highlight=False).print(
            f"Failed: {percent(accuracy)} is below the required {percent(threshold)}.", style="red"
        )
        raise typer.Exit(1)


def search(request: Request, attack: Attack) -> tuple[Path, StoredResult]:
    eps = options.numbers(request.eps, "--eps")
    job = Job.of(
        attack,
        request.norm,
        eps,
        queries=request.queries,
        seed=request.seed,
        grid=request.save_images,
        others=ATTACKS.values(),
    )
    job.require(request.target is not None, checked_access(request.access))
    sets, surrogates = loading.data_sets(request, [request.model]), loading.other_models(request, request.surrogate)
    data, norm = sets[request.model], job.threats[0].norm.name
    job = job.aided(Aids(data.donors, as_surrogates(list(surrogates.values()))))
    recipe = loading.recipe(
        request, sets, norm=norm, eps=job.eps, attack=attack.name, settings=attack.settings(), others=surrogates
    )
    folder = loading.free_folder(request, recipe)

    worker, recorder, start = Worker(job, data.classifier), Recorder(folder, recipe, data), time.perf_counter()
    with progress_bar(worker) as progress:
        task = progress.add_task(attack.name, total=len(data))
        for batch, result in guarded(worker, data.batches(), data.spread, allow=request.allow_chance):
            recorder.add(batch, result)
            progress.advance(task, len(result))
    return folder, recorder.finish(_environment(request, worker), time.perf_counter() - start)


def run_compare(request: Request, models: list[str], attacks: list[str], transfer: bool) -> None:
    eps, targeted = options.numbers(request.eps, "--eps"), request.target is not None
    jobs = plan_jobs(attacks, request.norm, eps, queries=request.queries, seed=request.seed, targeted=targeted)
    data_sets, job = loading.data_sets(request, models), next(iter(jobs.values()))
    norm, settings = job.threats[0].norm.name, {"transfer": int(transfer)}
    recipe = loading.recipe(request, data_sets, norm=norm, eps=job.eps, attack=",".join(jobs), settings=settings)
    folder, first = loading.free_folder(request, recipe), data_sets[models[0]]
    entrants = {
        model: Entrant(data.classifier, data.batches, data.spread, data.labels, data.targets, data.donors)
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
        **loading.origin(request, first.classifier),
    )
    output.claim(folder, recipe)
    conclude(folder, stored)


def conclude(folder: Path, stored: StoredWork | StoredResult) -> None:
    write_whole(folder / "result.json", stored.model_dump_json(indent=2))
    write_report(folder, Console(highlight=False))


def _environment(request: Request, worker: Worker) -> Environment:
    classifier, evaluator = worker.classifier, worker.evaluator
    assert evaluator is not None
    own = str(classifier.dtype or torch.float32).removeprefix("torch.")
    return Environment(
        **loading.origin(request, classifier),
        search_precision="bfloat16" if evaluator.reduced else own,
        torch_version=torch.__version__,
        input_shape=list(evaluator.survey.images.shape[1:]),
        mean=None if classifier.mean is None else classifier.mean.flatten().tolist(),
        std=None if classifier.std is None else classifier.std.flatten().tolist(),
    )
