"""Running a comparison, and `feint.compare`."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from feint.attacks.catalogue import ATTACKS, get_attack
from feint.auditing.audit import Audit
from feint.comparing.bout import Bout, Entrant, Part
from feint.core.access import Access
from feint.core.batch import Batch
from feint.core.classifier import Classifier, Model, as_classifier
from feint.core.result import UNJUDGED, Result, Status
from feint.errors import InputError
from feint.runs.tables import Score, Transfer, markdown
from feint.search.aids import Donors
from feint.search.attack import Attack
from feint.search.diagnosis import diagnosed
from feint.search.job import Job


@dataclass(frozen=True)
class Comparison:
    """`results` has the per-image figures by (model, attack), without the pixels. Prints as Markdown."""

    scores: list[Score] = dataclasses.field(default_factory=list)
    transfers: list[Transfer] = dataclasses.field(default_factory=list)
    results: dict[tuple[str, str], Result] = dataclasses.field(default_factory=dict)

    def add(self, model: str, attack: str, result: Result, parts: Sequence[Part], judges: Iterable[str]) -> None:
        self.results[model, attack] = result
        self.scores.append(_score(model, attack, result))
        crossings = torch.stack([part.crossings for part in parts]).sum(0).tolist()
        for judge, (fooled, images) in zip(judges, crossings, strict=True):
            self.transfers.append(Transfer(attack, model, judge, images, fooled / images if images else None))

    @property
    def conclusive(self) -> bool:
        return all(result.conclusive for result in self.results.values())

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
        return Entrant(classifier, own, batch.labels, batch.targets, Donors.among(own))

    entrants = {name: entrant(as_classifier(model, device, access)) for name, model in models.items()}
    jobs = plan_jobs(attacks, norm, eps, queries=queries, seed=seed, targeted=targets is not None)
    comparison, judges = Comparison(), choose_judges(entrants, jobs, transfer)
    for (model, source), (attack, job) in itertools.product(entrants.items(), jobs.items()):
        bout = Bout(source, job, list(judges.values()))
        parts = [bout.process(block).without_images() for block in bout.worker.blocks([source.sample])]
        comparison.add(model, attack, diagnosed(job, source.classifier, [part.result for part in parts]), parts, judges)
    return comparison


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


def choose_judges(entrants: Mapping[str, Entrant], jobs: Mapping[str, Job], transfer: bool) -> Mapping[str, Entrant]:
    """The models that are shown each example, once it is clear that every attack suits every model."""
    for entrant, job in itertools.product(entrants.values(), jobs.values()):
        job.require(entrant.targets is not None, entrant.classifier.access)
    return entrants if transfer and len(entrants) > 1 else {}


def _score(model: str, attack: str, result: Result) -> Score:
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
        seconds=sum(stage.seconds for stage in result.stages),
        curve=curve[: -1 : len(curve) // 200 + 1] + curve[-1:],
    )
