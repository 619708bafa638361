"""Carrying out a job, a block of images at a time."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from feint.core.batch import Batch, block_size
from feint.core.classifier import Classifier
from feint.core.goal import is_valid, logit_range
from feint.core.modules import moved
from feint.core.norms import L0
from feint.core.observations import Observations
from feint.core.result import Result, Stage
from feint.engine.accuracy import AccuracyCheck
from feint.engine.evaluator import Evaluator
from feint.engine.isolation import borrowed
from feint.search.aids import Donors, Surrogate
from feint.search.block import Block
from feint.search.diagnosis import diagnosed
from feint.search.job import Job

SURROGATE_TRIAL = 48


class Worker:
    """It sizes the model up on the first two images of `sample`. After that, no block depends on another."""

    def __init__(self, job: Job, classifier: Classifier, sample: Batch) -> None:
        self.job, self.classifier = job, classifier
        job.require(sample.targets is not None, classifier.access)
        with borrowed(classifier, job.seed):
            images, norm = self._on_device((sample.readable() or sample).images[:2]), job.threats[0].norm
            two_levels = norm.size(torch.full_like(images[:1], 1.99 / 255)).item()
            fine = min(filter(None, job.eps), default=0) < two_levels and norm is not L0
            self.evaluator = Evaluator(classifier, images, fine=fine, access=job.attack.sees)
            job.require(sample.targets is not None, self.evaluator.access)
            if job.aids.surrogates and job.aids.donors is not None:
                self._try_surrogates(job.aids.surrogates, job.aids.donors)
        self.capacity = block_size(images[0].numel() * job.attack.breadth, classifier.device)

    def _try_surrogates(self, surrogates: Sequence[Surrogate], data: Donors) -> None:
        """On a sample of the images that the model gets right."""
        rows = torch.arange(0, len(data.labels), -(-len(data.labels) // SURROGATE_TRIAL))
        images, labels = self._on_device(data.load(rows)), data.labels[rows].to(self.classifier.device)
        with self.evaluator.setting_up():
            answers = self.evaluator.answers(images)
        if (right := (answers >= 0) & ((answers == labels) | (labels < 0))).any():
            for surrogate in surrogates:
                surrogate.require_class(images, int(answers.max()))
                surrogate.require_agreement(images[right], answers[right])

    def blocks(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        return (block for batch in batches for block in batch.blocks(self.capacity))

    def process(self, batch: Batch, watch: AccuracyCheck | None = None) -> Result:
        """This block's result alone, without warnings."""
        evaluator = self.evaluator
        passes, failures = dataclasses.replace(evaluator.passes), evaluator.patience.failures
        with borrowed(self.classifier, batch.noise_seed(self.job.seed)):
            block = Block(self.job, evaluator, batch, self._on_device(batch.images))
            if watch is not None:
                watch.see(evaluator, block.clean_prediction, batch.labels)
            searches = [block.search(threat) for threat in self.job.threats if threat.eps != 0]
            result = block.result(batch.images.device)
        valid, stages = is_valid(block.logits), Stage.totals(itertools.chain(*searches))
        observed = dataclasses.replace(
            Observations.of(evaluator),
            labelled=batch.labels is not None,
            spread=float(logit_range(block.logits)[valid].sum()),
            answered=int(valid.sum()),
            blind=int(block.blind.sum()),
            cut_short=int(block.cut_short.sum()),
            failures=evaluator.patience.failures - failures,
            passes=evaluator.passes - passes,
        )
        return dataclasses.replace(result, eps=self.job.eps, access=evaluator.access, stages=stages, observed=observed)

    def _on_device(self, images: Tensor) -> Tensor:
        return moved(images, self.classifier.device)


def run_job(
    job: Job,
    classifier: Classifier,
    batches: Iterable[Batch],
    *,
    watch: AccuracyCheck | None = None,
    pixels: bool = True,
) -> Result:
    """All of it, in this process. Without `pixels`, the examples are let go as they come."""
    first = next(batches := iter(batches))
    worker = Worker(job, classifier, first)
    parts = (worker.process(block, watch) for block in worker.blocks(itertools.chain([first], batches)))
    return diagnosed(
        job, classifier, [part if pixels else part.without_images() for part in parts], bool(watch and watch.allow)
    )
