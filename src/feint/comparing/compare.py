"""Running a comparison, and `feint.compare`."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from feint.attacks.catalogue import ATTACKS, get_attack
from feint.auditing.audit import Audit
from feint.comparing.tables import Score, Transfer, markdown
from feint.core.access import Access
from feint.core.aids import Aids, Donors
from feint.core.attack import Attack
from feint.core.batch import Batch
from feint.core.chance import guarded
from feint.core.classifier import Classifier, Model, as_classifier
from feint.core.job import Job
from feint.core.predictor import Predictor
from feint.core.result import UNJUDGED, Result, Status
from feint.core.worker import Worker
from feint.errors import InputError


@dataclass(frozen=True)
class Entrant:
    """A model with the data as it reads them. `labels` and `targets` are looked up by an image's index."""

    classifier: Classifier
    batches: Callable[[], Iterable[Batch]]
    spread: Callable[[], Iterable[Batch]]
    labels: Tensor | None
    targets: Tensor | None
    donors: Donors


@dataclass(frozen=True)
class Comparison:
    """`results` has the per-image figures by (model, attack), without the pixels. Prints as Markdown."""

    scores: list[Score]
    transfers: list[Transfer]
    results: dict[tuple[str, str], Result]

    def __str__(self) -> str:
        return markdown(self.scores, self.transfers)


def compare(
    models: Mapping[str, Model] | Sequence[Model] | Model,
    images: Any,
    labels: Any,
    attacks: Sequence[str | Attack],
    *,
    norm: str = "linf",
    eps: float | None = None,
    targets: Any = None,
    queries: int | None = None,
    access: Access = "gradients",
    seed: int = 0,
    transfer: bool = True,
    device: str | torch.device | None = None,
) -> Comparison:
    """Every attack on every model, and how well examples made on one model fool the others."""
    batch = Batch.of(images, labels, targets)
    if not isinstance(models, Mapping):
        listed = [models] if callable(models) else models
        models = {f"model {number}": model for number, model in enumerate(listed, 1)}

    def entrant(classifier: Classifier) -> Entrant:
        own = dataclasses.replace(batch, images=classifier.fitted(batch.images))
        return Entrant(classifier, lambda: [own], lambda: [own], batch.labels, batch.targets, Donors.among(own))

    entrants = {name: entrant(as_classifier(model, device, access)) for name, model in models.items()}
    jobs = plan_jobs(attacks, norm, eps, queries=queries, seed=seed, targeted=targets is not None)
    return run_comparison(entrants, jobs, transfer=transfer, allow_chance=True)


def plan_jobs(
    attacks: Sequence[str | Attack], norm: str, eps: Any, *, queries: int | None, seed: int, targeted: bool
) -> dict[str, Job]:
    """Jobs by name, all checked before any runs. Text may carry settings, as in pgd:steps=10:loss=ce."""
    jobs = {}
    for attack in [attacks] if isinstance(attacks, str | Attack) else attacks:
        if isinstance(attack, str):
            name, *settings = attack.strip().split(":")
            values = dict(setting.partition("=")[::2] for setting in settings)
            attack = get_attack(name, values, also=[Audit])
        job = Job.of(attack, norm, eps, queries=queries, seed=seed, others=ATTACKS.values())
        if len(job.threats) > 1:
            raise InputError("A comparison is made under one threat; give one eps.")
        job.require(targeted)
        changed = [
            f"{f.name}={getattr(attack, f.name)}"
            for f in dataclasses.fields(attack)
            if getattr(attack, f.name) != f.default
        ]
        jobs[":".join([attack.name, *changed])] = job
    if not jobs:
        raise InputError("Name at least one attack.")
    return jobs


def run_comparison(
    entrants: Mapping[str, Entrant],
    jobs: Mapping[str, Job],
    *,
    transfer: bool,
    allow_chance: bool,
    advance: Callable[[int], None] = lambda count: None,
) -> Comparison:
    for entrant, job in itertools.product(entrants.values(), jobs.values()):
        job.require(entrant.targets is not None, entrant.classifier.access)
    comparison = Comparison([], [], {})
    for model, entrant in entrants.items():
        for attack, job in jobs.items():
            judges = _Judges(entrants, job) if transfer and len(entrants) > 1 else None
            parts = []
            for batch, result in guarded(
                Worker(job.aided(Aids(entrant.donors)), entrant.classifier),
                entrant.batches(),
                entrant.spread,
                allow=allow_chance,
            ):
                parts.append(result.without_images())
                if judges is not None:
                    judges.judge(entrant, batch, result)
                advance(len(batch))
            result = comparison.results[model, attack] = Result.join(parts)
            comparison.scores.append(_score(model, attack, result, sum(stage.seconds for stage in result.stages)))
            if judges is not None:
                for judge, (fooled, images) in judges.counts.items():
                    comparison.transfers.append(
                        Transfer(attack, model, judge, images, fooled / images if images else None)
                    )
    return comparison


class _Judges:
    """Shows one model's examples to every model."""

    def __init__(self, entrants: Mapping[str, Entrant], job: Job) -> None:
        self.entrants, self.job = entrants, job
        self.counts = dict.fromkeys(entrants, (0, 0))
        self.readers = {name: Predictor(entrant.classifier, job.seed) for name, entrant in entrants.items()}
        self.maker: Worker | None = None

    def judge(self, source: Entrant, batch: Batch, result: Result) -> None:
        examples = result.adversarial
        if (
            self.job.eps and self.job.attack.sees != "labels"
        ):  # an example that only just works says little about transfer
            self.maker = self.maker or Worker(dataclasses.replace(self.job, stop="strongest"), source.classifier)
            examples = self.maker.process(batch).adversarial
        attacked = result.correct & result.has(Status.BROKEN, Status.SURVIVED)
        for name, entrant in self.entrants.items():
            clean, after = map(self.readers[name], (batch.images, examples))
            counted = (
                attacked if entrant.labels is None else attacked & (clean == entrant.labels[batch.indices].to(clean))
            )
            fooled = after != clean if entrant.targets is None else after == entrant.targets[batch.indices].to(clean)
            self.counts[name] = (
                self.counts[name][0] + int((fooled & counted).sum()),
                self.counts[name][1] + int(counted.sum()),
            )


def _score(model: str, attack: str, result: Result, seconds: float) -> Score:
    attacked = result.correct & result.has(Status.BROKEN, Status.SURVIVED, *UNJUDGED)
    broken, count = result.correct & result.has(Status.BROKEN), int(attacked.sum())
    distances = result.distance[broken if result.eps else attacked].tolist()
    distance = statistics.median(distances) if distances else math.inf
    spent, times = result.queries[broken].unique(return_counts=True)
    curve = [(queries, total / count) for queries, total in zip(spent.tolist(), times.cumsum(0).tolist(), strict=True)]
    return Score(
        model=model,
        attack=attack,
        clean_accuracy=result.clean_accuracy,
        attacked=count,
        success_rate=int(broken.sum()) / count if count else None,
        median_distance=distance if math.isfinite(distance) else None,
        median_queries=statistics.median(result.queries[broken].tolist()) if curve else None,
        mean_passes=int((result.queries + result.gradients)[attacked].sum()) / count if count else None,
        seconds=seconds,
        curve=curve[: -1 : len(curve) // 200 + 1] + curve[-1:],
    )
