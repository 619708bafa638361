"""Carrying out `feint audit`, `feint attack` and `feint compare`."""

import itertools
from pathlib import Path

import torch

from feint.attacks import ATTACKS
from feint.cli import loading, options
from feint.cli.campaign import Campaign
from feint.cli.ending import conclude, gate
from feint.cli.request import Request
from feint.cli.site import Order, Site
from feint.comparing.compare import Comparison, plan_jobs
from feint.core.access import checked_access
from feint.core.result import Result
from feint.data.files import DataSet
from feint.errors import InputError
from feint.io.recorder import Recorder
from feint.runs import store as output
from feint.runs.pool import crew_for
from feint.runs.schema import Environment, Finding, StoredComparison, StoredResult
from feint.search.attack import Attack
from feint.search.diagnosis import diagnosed
from feint.search.job import Job


def run_search(request: Request, attack: Attack, quiet: bool = False) -> tuple[Path, StoredResult]:
    threshold, eps = options.share(request.fail_under, "--fail-under"), options.numbers(request.eps, "--eps")
    if threshold is not None and eps is None:
        raise InputError("--fail-under needs --eps, the bound at which accuracy is judged.")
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
    site = Site(Order(request, [request.model], {attack.name: job}, attack.settings()))
    folder, data = loading.free_folder(request, site.recipe), site.sets[request.model]
    recorder = Recorder(folder, site.recipe, data)
    with crew_for(site) as crew:
        campaign = Campaign(site, crew, folder)
        result = diagnosed(
            job,
            data.classifier,
            [part.result for part in campaign.search((request.model, attack.name), recorder)],
            request.allow_chance,
        )
    stored = recorder.finish(result, _environment(request, data, result), campaign.seconds)
    conclude(folder, stored, quiet)
    campaign.close()
    gate(stored.robust_accuracy, threshold)
    return folder, stored


def run_compare(request: Request, models: list[str], attacks: list[str], transfer: bool) -> None:
    eps, targeted = options.numbers(request.eps, "--eps"), request.target is not None
    jobs = plan_jobs(attacks, request.norm, eps, queries=request.queries, seed=request.seed, targeted=targeted)
    site = Site(Order(request, models, jobs, {"transfer": int(transfer)}, transfer))
    folder, first, found = loading.free_folder(request, site.recipe), site.sets[models[0]], Comparison()
    with crew_for(site) as crew:
        campaign = Campaign(site, crew, folder)
        for model, attack in itertools.product(models, jobs):
            parts, classifier = campaign.search((model, attack)), site.sets[model].classifier
            result = diagnosed(jobs[attack], classifier, [part.result for part in parts], request.allow_chance)
            found.add(model, attack, result, parts, site.judges)
    warnings = {(model, finding): None for (model, _), result in found.results.items() for finding in result.warnings}
    stored = StoredComparison(
        recipe=site.recipe,
        images=len(first),
        scores=found.scores,
        transfers=found.transfers,
        warnings=[Finding(code=f.code, cause=f"{model}: {f.cause}", remedy=f.remedy) for model, f in warnings],
        unjudged=first.unjudged(next(iter(found.results.values())).errors),
        **loading.origin(request, first.classifier),
    )
    output.claim(folder, site.recipe)
    conclude(folder, stored)
    campaign.close()


def _environment(request: Request, data: DataSet, result: Result) -> Environment:
    classifier = data.classifier
    own = str(classifier.dtype or torch.float32).removeprefix("torch.")
    return Environment(
        **loading.origin(request, classifier),
        search_precision="bfloat16" if result.observed.reduced else own,
        torch_version=torch.__version__,
        input_shape=list(data.shape),
        mean=None if classifier.mean is None else classifier.mean.flatten().tolist(),
        std=None if classifier.std is None else classifier.std.flatten().tolist(),
    )
