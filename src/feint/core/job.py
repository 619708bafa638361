"""Running an attack on a stream of images, a block at a time, from the clean pass to the final check."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from feint.core import random
from feint.core.attack import Attack
from feint.core.batch import Batch, block_size
from feint.core.classifier import Classifier
from feint.core.diagnosis import UNLABELLED, model_findings
from feint.core.execution.evaluator import Evaluator
from feint.core.execution.isolation import borrowed
from feint.core.finishing import finish_on_grid, tighten
from feint.core.ledger import Ledger, Stop
from feint.core.losses import Goal, is_valid
from feint.core.norms import L0, Norm, get_norm
from feint.core.result import Result, Stage, Status
from feint.core.rows import choose, where_true
from feint.core.run import Run
from feint.core.threat import Threat
from feint.errors import InputError

NOT_A_NUMBER = "the model returned NaN or infinity"
UNMOVED = "the model's scores do not change with the image"
NO_GRADIENT = "the gradient is zero or missing, so use the audit or an attack that needs only scores"


@dataclass(frozen=True)
class Job:
    """An attack under one threat, or under several of growing eps. Each attacks the survivors of the last."""

    attack: Attack
    threats: tuple[Threat, ...]
    stop: Stop
    seed: int = 0
    grid: bool = False

    @classmethod
    def of(
        cls,
        attack: Attack,
        norm: str | Norm,
        eps: float | Sequence[float] | None,
        *,
        queries: int | None = None,
        stop: Stop | None = None,
        seed: int = 0,
        grid: bool = False,
    ) -> "Job":
        try:
            bounds = (
                [None] if eps is None else sorted(set(torch.as_tensor(eps, dtype=torch.float64).flatten().tolist()))
            )
        except (TypeError, ValueError):
            bounds = []
        if not bounds:
            raise InputError(f"eps must be a number or a list of numbers, not {eps!r}.")
        stop = stop or ("smallest" if eps is None else "first")
        if stop not in get_args(Stop):
            raise InputError(f"stop must be one of {', '.join(get_args(Stop))}, not {stop!r}.")
        if eps is None and stop == "strongest":
            raise InputError("The strongest example needs a bound: give eps.")
        return cls(attack, tuple(Threat(get_norm(norm), bound, queries) for bound in bounds), stop, seed, grid)

    def clean(self) -> "Job":
        """The same job at eps 0: the clean pass and nothing else."""
        return dataclasses.replace(self, threats=(Threat(self.threats[0].norm, 0.0),))

    @property
    def eps(self) -> tuple[float, ...]:
        return tuple(threat.eps for threat in self.threats if threat.eps is not None)


class Worker:
    """Carries out a job. Each block's result holds the totals and findings of all blocks so far."""

    def __init__(self, job: Job, classifier: Classifier) -> None:
        self.job, self.classifier = job, classifier
        self.evaluator: Evaluator | None = None
        self._stages: dict[str, Stage] = {}
        self._errors: Counter[str] = Counter()
        self._spread, self._judged, self._blind = 0.0, 0, 0

    def results(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Result]]:
        for batch in batches:
            for block in batch.blocks(block_size(batch.images[0].numel(), self.classifier.device)):
                yield block, self.process(block)

    def process(self, batch: Batch) -> Result:
        self.job.attack.require(self.job.threats[0], batch.targets is not None)
        with borrowed(self.classifier, self.job.seed * 1_000_003 + int(batch.indices[0])):
            images = batch.images.to(self.classifier.device, copy=True, memory_format=torch.contiguous_format)
            if self.evaluator is None:
                real = [row for row, error in enumerate(batch.errors or ["", ""][: len(batch)]) if not error]
                two_levels = self.job.threats[0].norm.size(torch.full_like(images[:1], 1.99 / 255)).item()
                fine = min(filter(None, self.job.eps), default=0) < two_levels and self.job.threats[0].norm is not L0
                self.evaluator = Evaluator(self.classifier, images[real[:2] or [0]], fine=fine)
            evaluator = self.evaluator
            block = _Block(self.job, evaluator, batch, images)
            for threat in self.job.threats:
                if threat.eps != 0:
                    self._add_stages(block.search(threat))
            result = block.result(batch.images.device)
        valid = is_valid(block.logits)
        self._spread += float((block.logits.amax(1) - block.logits.nan_to_num(neginf=0).amin(1))[valid].sum())
        self._judged += int(valid.sum())
        self._errors.update(error.split(" (")[0] for error in result.errors if error)
        self._blind += int(block.blind.sum())
        stages = list(self._stages.values())
        findings = model_findings(evaluator, self._spread / max(1, self._judged), self._blind, self._errors)
        return dataclasses.replace(
            result,
            eps=self.job.eps,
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


class _Block:
    """The per-image outcome of one block, as it fills in."""

    def __init__(self, job: Job, evaluator: Evaluator, batch: Batch, images: Tensor) -> None:
        self.job, self.evaluator, self.images = job, evaluator, images
        for name, classes in (("label", batch.labels), ("target", batch.targets)):
            if classes is not None and (highest := int(classes.max())) >= evaluator.classes:
                known = f"the model has only the classes 0 to {evaluator.classes - 1}"
                raise InputError(f"There is a {name} {highest}, but {known}; classes are counted from 0.")
        self.keys = random.image_keys(job.seed, batch.indices.to(images.device))
        self.logits = evaluator.exact(images)
        self.errors = list(batch.errors or [""] * len(images))
        self.failed = torch.tensor(list(map(bool, self.errors)), device=images.device)
        valid = is_valid(self.logits) & ~self.failed
        self.clean_prediction = torch.where(valid, self.logits.argmax(1), -1)
        self.labels = self.clean_prediction.clamp_min(0) if batch.labels is None else batch.labels.to(images.device)
        self.goal = Goal.of(
            self.logits, self.labels, None if batch.targets is None else batch.targets.to(images.device)
        )

        self._fail(where_true(~valid & ~self.failed), NOT_A_NUMBER)
        self._fail(where_true(valid & evaluator.survey.constant), UNMOVED)
        self.skipped = (self.goal.classes == self.labels) & self.goal.targeted
        self.at_goal = self.goal.reached(self.logits) & ~self.skipped & ~self.failed
        self.open = ~(self.at_goal | self.skipped | self.failed)
        self.broken, self.blind = torch.zeros_like(valid), torch.zeros_like(valid)

        self.adversarial, self.prediction = images.clone(), self.clean_prediction.clone()
        self.distance = torch.where(self.at_goal, 0, torch.inf).to(images.dtype)
        self.queries, self.gradients = torch.zeros_like(self.labels), torch.zeros_like(self.labels)
        self.checks = torch.full_like(self.labels, evaluator.verdict_draws)
        self.found_by = [""] * len(images)
        self.pixels = (images * 255).round().byte() if job.grid else images.new_empty(len(images), 0)
        self.grid_distance = torch.full_like(self.distance, torch.inf)

    def _fail(self, rows: Tensor, cause: str) -> None:
        self.failed[rows] = True
        for row in rows.tolist():
            self.errors[row] = cause

    def _ledger(self, rows: Tensor, threat: Threat, stop: Stop) -> Ledger:
        return Ledger(self.evaluator, self.images[rows], self.logits[rows], self.goal[rows], threat, stop)

    def search(self, threat: Threat) -> list[Stage]:
        """Attack the images that are still standing."""
        rows, attack = where_true(self.open & ~self.broken), self.job.attack
        if len(rows) == 0:
            return []
        ledger = self._ledger(rows, threat, self.job.stop)
        run = Run.start(ledger, self.keys[rows])
        with run.stage(attack.name):
            (attack.search if run.bounded else attack.search_smallest)(run.branch())
            if ledger.stop == "smallest":
                _settle(run, ledger)
            ledger.close()

        found = ledger.checked.held
        kept = found | ledger.likely.held if ledger.stop == "strongest" else found
        self.adversarial[rows[kept]] = choose(found, ledger.checked.points, ledger.likely.points)[kept]
        self.broken[rows], self.prediction[rows[found]] = found, ledger.prediction[found]
        self.distance[rows[found]] = threat.norm.size(ledger.checked.points[found] - ledger.images[found])
        self.queries[rows] += ledger.forward
        self.gradients[rows] += ledger.backward
        self.checks[rows] += ledger.checks
        finders = [ledger.stages[stage] for stage in ledger.checked.stage[found].tolist()]
        for row, name in zip(rows[found].tolist(), finders, strict=True):
            self.found_by[row] = name

        # A larger eps may yet move what a smaller one could not, so only the last word counts.
        if threat is self.job.threats[-1]:
            blind = (ledger.backward > 0) & ~ledger.sighted
            self.blind[rows] = blind & (attack.needs != "gradients")
            blind &= attack.needs == "gradients"
            unmoved = (ledger.highest_margin == ledger.lowest_margin) & (ledger.forward > 1)
            for mask, cause in ((unmoved, UNMOVED), (blind, NO_GRADIENT), (ledger.faulty, NOT_A_NUMBER)):
                self._fail(rows[mask & ~found], cause)
        if self.job.grid and found.any():
            self._round(rows[found], threat, ledger.forward[found])
        counts = Counter(finders)
        return [Stage(name, counts[name], *cost) for name, cost in ledger.stage_costs.items()]

    def _round(self, rows: Tensor, threat: Threat, spent: Tensor) -> None:
        ledger = self._ledger(rows, threat, "first")
        ledger.forward += spent
        run = Run.start(ledger, random.derive(self.keys[rows], 1)).branch(precise=threat.eps is None)
        finish_on_grid(run, self.adversarial[rows], gradients=self.evaluator.detour is not None)
        ledger.close()
        found, points = ledger.checked.held & ledger.firm, ledger.checked.points
        self.pixels[rows[found]] = (points[found] * 255).round().byte()
        self.grid_distance[rows[found]] = threat.norm.size(points[found] - ledger.images[found])
        self.checks[rows] += ledger.forward - spent + ledger.checks

    def result(self, device: torch.device) -> Result:
        order = (Status.ERROR, Status.SKIPPED, Status.MISCLASSIFIED, Status.BROKEN, Status.SURVIVED)
        flags = torch.stack([self.failed, self.skipped, self.at_goal, self.broken, torch.ones_like(self.broken)])
        tensors = (
            "adversarial distance labels clean_prediction prediction queries gradients checks pixels grid_distance"
        )
        return Result(
            **{name: getattr(self, name).to(device) for name in tensors.split()},
            image_size=self.job.threats[0].norm.size(self.images).to(device),
            status=[order[first] for first in flags.byte().argmax(0).tolist()],
            found_by=self.found_by,
            errors=self.errors,
        )


def _settle(run: Run, ledger: Ledger) -> None:
    """Move each image's closest candidate onto the boundary of the user's own model."""
    hopeful = ledger.doubtful.merit > ledger.checked.merit
    finders = ledger.doubtful.stage.clone()
    tighten(run.branch(hopeful), ledger.doubtful.points[hopeful])
    settled = hopeful & ledger.checked.held & (ledger.checked.stage == ledger.stage)
    ledger.checked.stage[settled] = finders[settled]
    ledger.doubtful.merit[settled] = -torch.inf
