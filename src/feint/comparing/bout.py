"""One attack on one model, with the other models judging its examples."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.batch import Batch
from feint.core.classifier import Classifier
from feint.core.result import Result, Status
from feint.engine.accuracy import AccuracyCheck
from feint.search.aids import Aids, Donors
from feint.search.job import Job
from feint.search.predictor import Predictor
from feint.search.worker import Worker


@dataclass(frozen=True)
class Entrant:
    """A model with the data as it reads them. `labels` and `targets` are looked up by an image's index."""

    classifier: Classifier
    sample: Batch
    labels: Tensor | None
    targets: Tensor | None
    donors: Donors


@dataclass(frozen=True)
class Part:
    """One block. `crossings` has a row per judge: the examples that fooled it, and those that count."""

    indices: Tensor
    result: Result
    crossings: Tensor

    def without_images(self) -> "Part":
        return dataclasses.replace(self, result=self.result.without_images())


class Bout:
    def __init__(
        self, entrant: Entrant, job: Job, judges: Sequence[Entrant], watch: AccuracyCheck | None = None
    ) -> None:
        self._watch = watch
        job = job.aided(Aids(entrant.donors, job.aids.surrogates))
        self.worker = Worker(job, entrant.classifier, entrant.sample)
        self._judges = [(judge, Predictor(judge.classifier, job.seed)) for judge in judges]
        self._maker = None
        if judges and job.eps and job.attack.sees != "labels":  # one that only just works says little about transfer
            self._maker = Worker(dataclasses.replace(job, stop="strongest"), entrant.classifier, entrant.sample)

    def process(self, batch: Batch) -> Part:
        result = self.worker.process(batch, self._watch)
        examples = (result if self._maker is None else self._maker.process(batch)).adversarial
        attacked = result.correct & result.has(Status.BROKEN, Status.SURVIVED)
        crossings = torch.zeros(len(self._judges), 2, dtype=torch.long)
        for row, (judge, predict) in zip(crossings, self._judges, strict=True):
            clean, after = predict(batch.images), predict(examples)
            counted = attacked & (clean >= 0) & (after >= 0)
            if judge.labels is not None:
                counted &= clean == judge.labels[batch.indices].to(clean)
            fooled = after != clean if judge.targets is None else after == judge.targets[batch.indices].to(clean)
            row[0], row[1] = int((fooled & counted).sum()), int(counted.sum())
        return Part(batch.indices, result, crossings)
