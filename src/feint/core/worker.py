"""Carrying out a job on a stream of images, a block at a time."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator

import torch

from feint.core.batch import Batch, block_size
from feint.core.block import Block
from feint.core.classifier import Classifier
from feint.core.diagnosis import UNLABELLED, limited_access, model_findings
from feint.core.execution.evaluator import Evaluator
from feint.core.execution.isolation import borrowed
from feint.core.job import Job
from feint.core.losses import is_valid, logit_range
from feint.core.norms import L0
from feint.core.result import Result, Stage


class Worker:
    """Each block's result holds the totals and findings of all blocks so far."""

    def __init__(self, job: Job, classifier: Classifier) -> None:
        self.job, self.classifier = job, classifier
        self.evaluator: Evaluator | None = None
        self._stages: dict[str, Stage] = {}
        self._errors: Counter[str] = Counter()
        self._spread, self._judged, self._blind = 0.0, 0, 0

    def results(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Result]]:
        for batch in batches:
            values = batch.images[0].numel() * self.job.attack.breadth
            for block in batch.blocks(block_size(values, self.classifier.device)):
                yield block, self.process(block)

    def process(self, batch: Batch) -> Result:
        self.job.require(batch.targets is not None, self.classifier.access)
        with borrowed(self.classifier, batch.noise_seed(self.job.seed)):
            images = batch.images.to(self.classifier.device, copy=True, memory_format=torch.contiguous_format)
            if self.evaluator is None:
                real = [row for row, error in enumerate(batch.errors or ["", ""][: len(batch)]) if not error]
                two_levels = self.job.threats[0].norm.size(torch.full_like(images[:1], 1.99 / 255)).item()
                fine = min(filter(None, self.job.eps), default=0) < two_levels and self.job.threats[0].norm is not L0
                sample, access = images[real[:2] or [0]], self.job.attack.sees
                self.evaluator = Evaluator(self.classifier, sample, fine=fine, access=access)
                self.job.require(batch.targets is not None, self.evaluator.access)
            evaluator = self.evaluator
            block = Block(self.job, evaluator, batch, images)
            for threat in self.job.threats:
                if threat.eps != 0:
                    self._add_stages(block.search(threat))
            result = block.result(batch.images.device)
        valid = is_valid(block.logits)
        self._spread += float(logit_range(block.logits)[valid].sum())
        self._judged += int(valid.sum())
        self._errors.update(error.split(" (")[0] for error in result.errors if error)
        self._blind += int(block.blind.sum())
        stages = list(self._stages.values())
        findings = list(model_findings(evaluator, self._spread / max(1, self._judged), self._blind, self._errors))
        if evaluator.access != "gradients" and self.job.attack.adapts:
            findings.insert(0, limited_access(evaluator.access))
        return dataclasses.replace(
            result,
            eps=self.job.eps,
            access=evaluator.access,
            stages=stages,
            warnings=[*findings, *self.job.attack.findings(stages), *([UNLABELLED] if batch.labels is None else [])],
            forward_passes=evaluator.forward_passes,
            backward_passes=evaluator.backward_passes,
        )

    def _add_stages(self, stages: list[Stage]) -> None:
        for new in stages:
            old = self._stages.get(new.name, Stage(new.name, 0, 0, 0.0))
            totals = old.broken + new.broken, old.passes + new.passes, old.seconds + new.seconds
            self._stages[new.name] = Stage(new.name, *totals)
