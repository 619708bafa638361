"""`feint.audit`, `feint.attack` and `feint.compare`."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from feint.api.results import common_fields, given, labels_and_method, listed, named, opened, published
from feint.attacks import ATTACKS, get_attack
from feint.auditing.audit import Audit
from feint.auditing.efforts import EffortName
from feint.core.files import csv_text, write_whole
from feint.core.numbers import share
from feint.core.result import UNJUDGED, Reported, Result
from feint.core.settings import spellings
from feint.errors import InputError
from feint.runs import summary
from feint.runs.config import Config, refuse_unless
from feint.runs.gallery import Gallery
from feint.runs.runner import Runner
from feint.runs.schema import Environment, StoredComparison, StoredResult
from feint.runs.tables import Score, Transfer, markdown
from feint.search.attack import Attack
from feint.search.job import Job
from feint.search.tracker import Stop


def audit(
    model: Any,
    images: Any,
    labels: Any = None,
    *,
    norm: str = "linf",
    eps: Any = None,
    effort: EffortName = "standard",
    queries: int | None = None,
    surrogate: Any = None,
    grid: bool = False,
    save_images: bool = False,
    fail_under: float | str | None = None,
    indices: Any = None,
    **options: Any,
) -> Result:
    """Accuracy under the worst perturbation that feint can find for each image.

    Without `eps` it looks for the smallest one instead. docs/python.md describes each argument.
    """
    config = Config.of("audit", options)
    job = Job.of(Audit(effort=effort), norm, eps, queries=queries, seed=config.seed, grid=grid or save_images)
    data = _data(config, images, labels, indices=indices)
    return _search("audit", config, model, data, job, save_images, fail_under, surrogates=listed(surrogate))


def attack(
    model: Any,
    images: Any,
    labels: Any = None,
    attack: str | Attack | None = None,
    *,
    norm: str = "linf",
    eps: Any = None,
    targets: Any = None,
    queries: int | None = None,
    starts: Any = None,
    stop: Stop | None = None,
    grid: bool = False,
    save_images: bool = False,
    fail_under: float | str | None = None,
    indices: Any = None,
    **options: Any,
) -> Result:
    """Run one attack, PGD by default, and check every example on the unmodified model.

    Without `eps` it looks for the smallest perturbation. docs/python.md describes each argument.
    """
    config, (labels, chosen) = Config.of("attack", options), labels_and_method(labels, attack, "pgd")
    method, grid = get_attack(chosen), grid or save_images
    job = Job.of(method, norm, eps, queries=queries, stop=stop, seed=config.seed, grid=grid, others=ATTACKS.values())
    job.require(targets is not None, config.access)
    data = _data(config, images, labels, indices=indices, starts=starts)
    return _search("attack", config, model, data, job, save_images, fail_under, given(stop=stop), target=targets)


def _data(config: Config, images: Any, labels: Any, **more: Any) -> Any:
    """In a form that workers can open too."""
    if not isinstance(images, str | Path):
        return config.source(images, labels, **more)
    refuse_unless(False, "a tensor of images, not DATA", labels=labels, **more)
    return images


def _search(
    command: str,
    config: Config,
    model: Any,
    source: Any,
    job: Job,
    save_images: bool,
    fail_under: Any,
    settings: Mapping[str, Any] = {},
    **more: Any,
) -> Result:
    refuse_unless(config.out is not None, "out", save_images=save_images)
    if (threshold := None if fail_under is None else share(fail_under, "--fail-under")) is not None and not job.eps:
        raise InputError("--fail-under needs --eps, the bound at which accuracy is judged.")
    settings = {**job.attack.settings(), **settings, **({"grid": 1} if job.grid and not save_images else {})}
    jobs = {job.attack.name: job}
    runner = Runner(command, config, {"": model}, source, jobs, settings=settings, save_images=save_images, **more)
    ((name, data),) = runner.sets.items()
    if save_images and data.shape[0] not in (1, 3):
        raise InputError(f"--save-images needs images of 1 or 3 channels, not {data.shape[0]}.")

    def write(folder: Path) -> StoredResult:
        classifier = data.classifier
        write_whole(folder / "images.csv", csv_text(summary.table(result, data)))
        environment = Environment(
            **config.origin(classifier),
            search_precision=str(torch.bfloat16 if result.observed.reduced else classifier.dtype or torch.float32)[6:],
            torch_version=torch.__version__,
            input_shape=list(data.shape),
            mean=None if classifier.mean is None else classifier.mean.flatten().tolist(),
            std=None if classifier.std is None else classifier.std.flatten().tolist(),
        )
        stored = StoredResult(
            **summary.figures(result, data.unjudged(result.errors), data.class_name),
            recipe=runner.recipe,
            labelled=data.labelled,
            saved_images=gallery.list_saved(result),
            gallery=gallery.draw(folder, result, command == "audit" and result.access == "gradients", config.seed),
            seconds=runner.seconds,
            environment=environment,
        )
        return stored.concluded(threshold, result.robust_accuracy, int(result.has(*UNJUDGED).sum()) / len(result))

    with opened(config, lambda: runner.recipe) as store:
        gallery = Gallery(data, store.folder if store and save_images else None)
        with runner:
            result = runner.search(name, job.attack.name, store, gallery)
        return published(replace(result), store, write, runner.can_go_on)


@dataclass(frozen=True)
class Comparison(Reported):
    """`results` has the per-image figures by (model, attack), without the pixels. Prints as Markdown."""

    scores: list[Score]
    transfers: list[Transfer]
    results: dict[tuple[str, str], Result]

    @property
    def conclusive(self) -> bool:
        return all(result.conclusive for result in self.results.values())

    def __str__(self) -> str:
        return markdown(self.scores, self.transfers)


def compare(
    models: Any,
    images: Any,
    labels: Any = None,
    attacks: Sequence[str | Attack] | str | None = None,
    *,
    norm: str = "linf",
    eps: Any = None,
    targets: Any = None,
    queries: int | None = None,
    transfer: bool = True,
    **options: Any,
) -> Comparison:
    """Every attack on every model, and how well examples made on one model fool the others."""
    config, (labels, chosen) = Config.of("compare", options), labels_and_method(labels, attacks, "fgsm,pgd,apgd")
    models = named(models, 1)
    if len(models) > 1 and config.weights is not None:
        raise InputError("--weights fits one model only; to compare several, load each one's weights in its factory.")
    jobs = {}
    for each in spellings(chosen) if isinstance(chosen, str) else listed(chosen):
        job = Job.of(get_attack(each, Audit), norm, eps, queries=queries, seed=config.seed, others=ATTACKS.values())
        if len(job.threats) > 1:
            raise InputError("A comparison is made under one threat; give one eps.")
        job.require(targets is not None)
        jobs[job.attack.spelling] = job
    if not jobs or not models:
        raise InputError("Name at least one attack and one model.")
    source, settings = _data(config, images, labels), {"transfer": int(transfer)}
    runner = Runner("compare", config, models, source, jobs, target=targets, transfer=transfer, settings=settings)

    def write(folder: Path) -> StoredComparison:
        data, first = next(iter(runner.sets.values())), next(iter(results.values()))
        findings = ((model, each) for (model, _), result in results.items() for each in result.warnings)
        warnings = dict.fromkeys(replace(each, cause=f"{model}: {each.cause}") for model, each in findings)
        common = common_fields(config, runner.recipe, data, data.unjudged(first.errors), warnings)
        return StoredComparison(**common, scores=scores, transfers=transfers)

    with opened(config, lambda: runner.recipe) as store:
        with runner:
            results = {key: runner.search(*key, store) for key in itertools.product(runner.sets, jobs)}
        scores, transfers = [summary.score(*key, result) for key, result in results.items()], []
        for (model, name), result in results.items():
            for judge, column in zip(runner.judges, result.transferred.T, strict=True):
                count, fooled = int((column >= 0).sum()), int((column > 0).sum())
                transfers.append(Transfer(name, model, judge, count, fooled / count if count else None))
        return published(Comparison(scores, transfers, results), store, write, runner.can_go_on)
