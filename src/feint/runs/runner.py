"""Searches over a whole data set: a block at a time, taken up where they stopped, and spread over workers."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from feint.core.batch import Batch, block_size
from feint.core.checkpoint import Checkpoint
from feint.core.observations import Observations, Passes
from feint.core.result import Result, Stage, Status
from feint.engine import signature, surrogates
from feint.engine.accuracy import AccuracyCheck
from feint.engine.evaluator import Evaluator
from feint.errors import InputError
from feint.runs.config import Config
from feint.runs.gallery import Gallery
from feint.runs.progress import Progress
from feint.runs.schema import Recipe
from feint.runs.store import PROGRESS, Store
from feint.search.block import search_block
from feint.search.diagnosis import diagnosed
from feint.search.job import Job
from feint.search.starting_points import StartingPoints

FEWEST_PER_BLOCK, MOST_PER_BLOCK, NOISY_BLOCK, MOST_BLOCKS = 16, 1024, 128, 32
BLOCK_SECONDS = 2.0  # a block gets one image for each pass on two images that fits into this time
SURROGATE_TRIAL = 48
Key = tuple[str, str]  # the names of a model and an attack
Ahead = Callable[[float], None]
"""Is told how many images of the unfinished blocks are done."""


@dataclass(frozen=True)
class _Prepared:
    """One job on one model."""

    key: Key
    job: Job
    evaluator: Evaluator
    check: AccuracyCheck | None
    signature: Tensor
    block_by_speed: int


class Runner(ExitStack):
    """For each of `jobs` on each of `models`, by name. With `transfer`, every model judges every example.

    A model without a name gets its own. `seconds` includes those of the runs that were stopped.
    """

    def __init__(
        self,
        command: str,
        config: Config,
        models: Mapping[str, Any],
        data: Any,
        jobs: Mapping[str, Job],
        *,
        target: Any = None,
        surrogates: Sequence[Any] = (),
        transfer: bool = False,
        **recipe: Any,
    ) -> None:
        super().__init__()

        def again(device: str | None) -> Runner:
            """In a worker, which may have a device of its own."""
            own = config.model_copy(update={"device": device or config.device})
            return Runner(
                command, own, models, data, jobs, target=target, surrogates=surrogates, transfer=transfer, **recipe
            )

        self.command, self.config, self.jobs, self._recipe = command, config, jobs, recipe | {"target": target}
        source, classifiers = config.source(data), dict(zip(models, config.models(models.values()), strict=True))
        for classifier, job in itertools.product(classifiers.values(), jobs.values()):
            job.require(target is not None, classifier.access)
        self.sets = {
            name or classifier.name: config.data_set(source, classifier, target, resize=command == "compare")
            for name, classifier in classifiers.items()
        }
        self._surrogates = list(map(config.other_model, surrogates))
        self.judges = list(self.sets) if transfer and len(self.sets) > 1 else []
        self._is_spread = config.ray_address is not None or (config.workers or 1) > 1
        self._latest: _Prepared | None = None
        self._again, self.seconds, self.can_go_on = again, 0.0, False

    @cached_property
    def recipe(self) -> Recipe:
        job, attacks = next(iter(self.jobs.values())), ",".join(self.jobs)
        threat = {"norm": job.threats[0].norm.name, "eps": job.eps, "queries": job.threats[0].queries}
        return self.config.recipe(self.command, self.sets, self._surrogates, attack=attacks, **threat, **self._recipe)

    def search(self, model: str, attack: str, store: Store | None, gallery: Gallery | None = None) -> Result:
        data, prepared = self.sets[model], self._prepare(model, attack)
        number = list(itertools.product(self.sets, self.jobs)).index(prepared.key)
        keeps_images = gallery is not None and self.config.keeps_images(data, self.command == "attack")
        parts, done = list[Result](), 0

        def checkpoint() -> Checkpoint | None:
            return None if store is None else store.checkpoint(f"{PROGRESS}/{number}-{done}.safetensors")

        if store is not None:
            store.require_same_model(prepared.signature, number)
        with Progress(attack, len(data), self.config.progress) as progress:
            fresh, start = None, time.perf_counter()
            while done < len(data):
                if fresh is None and (stored := _read_block(checkpoint())) is not None:
                    part, examples, seconds = stored
                else:
                    fresh = fresh or self._blocks(prepared, data.indices[done:], progress.ahead)
                    part = next(fresh)
                    examples = {} if gallery is None else gallery.take(data.indices[done : done + len(part)], part)
                    part, seconds = part if keeps_images else part.without_images(), time.perf_counter() - start
                    # From where the model stopped answering nothing is kept, so that the next run tries again.
                    self.can_go_on |= part.observed.down
                    if not part.observed.down:
                        _write_block(checkpoint(), part, examples, seconds)
                if gallery is not None:
                    gallery.keep(data.indices[done : done + len(part)], part, examples)
                parts.append(part)
                done, self.seconds, start = done + len(part), self.seconds + seconds, time.perf_counter()
                progress.advance(len(part))
        if not keeps_images or any(part.adversarial.dim() < 4 for part in parts):
            parts = [part.without_images() for part in parts]
        return diagnosed(prepared.job, data.classifier, parts, self.config.allow_chance)

    def work(
        self, key: Key, indices: Sequence[int], recipe: Recipe, expected: Tensor, progress: Ahead | None = None
    ) -> Result:
        """One block, in a worker."""
        from feint.runs.pool import SAME_FILES

        if self.recipe != recipe:
            raise InputError(f"A worker found another model, data set or release; {SAME_FILES}.")
        if not signature.are_alike((prepared := self._prepare(*key)).signature, expected):
            raise InputError(f"A worker's model gives other scores; {SAME_FILES}.")
        return next(self._search_here(prepared, indices, len(indices), progress))

    @cached_property
    def _pool(self) -> Any:
        from feint.runs.pool import WorkerPool  # most runs have no workers

        config, first = self.config, next(iter(self.sets.values())).classifier
        device = str(config.device or ("auto" if first.spec else first.device.type))
        return self.enter_context(WorkerPool(self._again, config.workers, config.ray_address, device))

    @cached_property
    def _judges(self) -> list[Evaluator]:
        sets = (self.sets[name] for name in self.judges)
        return [Evaluator(data.classifier, data.sample(), seed=self.config.seed) for data in sets]

    def _prepare(self, model: str, attack: str) -> _Prepared:
        if self._latest is not None and self._latest.key == (model, attack):
            return self._latest
        data, job, self._latest = self.sets[model], self.jobs[attack], None
        evaluator = job.evaluator(data.classifier, sample := data.sample())
        job.require(data.targets is not None, evaluator.access)
        job = replace(
            job,
            surrogates=tuple(surrogates.surrogate(each, sample) for each in self._surrogates),
            starting_points=StartingPoints(
                lambda: torch.full((data.count,), -1) if data.labels is None else data.labels, data.pixels
            ),
        )
        if job.surrogates:
            _try_surrogates(job, evaluator, data.spread(SURROGATE_TRIAL))
        values, by_speed = torch.empty(0), 2**30
        if self.config.out is not None or self._is_spread:
            spread = data.spread(signature.IMAGES).images
            values = signature.signature(evaluator, spread if len(spread) else sample)
            by_speed = _block_by_speed(evaluator) if len(data) > 2 * FEWEST_PER_BLOCK else len(data)
        check = self.config.accuracy_check(evaluator, data, always=self.command == "audit")
        self._latest = _Prepared((model, attack), job, evaluator, check, values, by_speed)
        return self._latest

    def _blocks(self, prepared: _Prepared, indices: Sequence[int], progress: Ahead) -> Iterator[Result]:
        size = self._block_size(prepared)
        if not self._is_spread:
            return self._search_here(prepared, indices, size, progress)
        blocks = (indices[start : start + size] for start in range(0, len(indices), size))
        return self._pool.map([(prepared.key, block, self.recipe, prepared.signature) for block in blocks], progress)

    def _block_size(self, prepared: _Prepared) -> int:
        """A block is what a stop can lose, but each has a fixed cost: the slower the model, the smaller they are."""
        data, workers = self.sets[prepared.key[0]], self._pool.size if self._is_spread else 1
        on_gpu = self._pool.on_gpu if self._is_spread else data.classifier.device.type != "cpu"
        most = block_size(data.shape.numel() * prepared.job.attack.breadth, torch.device("cuda" if on_gpu else "cpu"))
        if prepared.evaluator.info.noisy:  # its noise is drawn block by block, so nothing may move their borders
            most = min(most, NOISY_BLOCK)
        else:
            if not on_gpu and len(prepared.signature) > 0:
                fewest = max(FEWEST_PER_BLOCK, len(data) // MOST_BLOCKS, self.config.batch_size or 0)
                most = min(most, MOST_PER_BLOCK, max(fewest, prepared.block_by_speed))
            most = min(most, math.ceil(len(data) / workers))
        return math.ceil(len(data) / math.ceil(len(data) / most))

    def _search_here(
        self, prepared: _Prepared, indices: Sequence[int], size: int, progress: Ahead | None
    ) -> Iterator[Result]:
        for batch in self.sets[prepared.key[0]].batches(indices, size):
            result = search_block(prepared.job, prepared.evaluator, batch, prepared.check, progress)
            yield self._with_transfer(prepared.job, prepared.evaluator, batch, result) if self.judges else result

    def _with_transfer(self, job: Job, evaluator: Evaluator, batch: Batch, result: Result) -> Result:
        examples, columns = result.adversarial, []
        if job.eps and job.attack.sees != "labels":  # an example that only just works says little about transfer
            examples = search_block(replace(job, stop="strongest"), evaluator, batch).adversarial
        for name, judge in zip(self.judges, self._judges, strict=True):
            theirs, (clean, after) = self.sets[name], (judge.predict(x, job.seed) for x in (batch.images, examples))
            counted = result.correct & result.has(Status.BROKEN, Status.SURVIVED) & (clean >= 0) & (after >= 0)
            if theirs.labels is not None:
                counted &= clean == theirs.labels[batch.indices].to(clean)
            fooled = after != clean if theirs.targets is None else after == theirs.targets[batch.indices].to(clean)
            columns.append(fooled.long().where(counted, -1))
        return replace(result, transferred=torch.stack(columns, 1))


def _try_surrogates(job: Job, evaluator: Evaluator, batch: Batch) -> None:
    """On the images that the model gets right."""
    with evaluator.setting_up():
        answers = evaluator.predict(batch.images, job.seed).cpu() if len(batch) else batch.indices
    if (right := answers >= 0 if batch.labels is None else answers == batch.labels).any():
        for surrogate in job.surrogates:
            surrogates.require_agreement(surrogate, batch.images[right], answers[right])


def _block_by_speed(evaluator: Evaluator) -> int:
    timings = []
    with evaluator.active(0), evaluator.setting_up():
        for _ in range(2):
            start = time.perf_counter()
            evaluator.exact(evaluator.info.images).cpu()
            timings.append(time.perf_counter() - start)
    return 2 ** max(0, round(math.log2(BLOCK_SECONDS / min(timings))))


def _write_block(checkpoint: Checkpoint | None, part: Result, examples: dict[int, Tensor], seconds: float) -> None:
    if checkpoint is not None:
        tensors = {name: value for name, value in vars(part).items() if isinstance(value, Tensor)}
        others = {each.name: getattr(part, each.name) for each in fields(part) if each.name not in tensors}
        groups = {"result": tensors, "examples": {str(index): pixels for index, pixels in examples.items()}}
        checkpoint.write(groups, {"result": others, "seconds": seconds})


def _read_block(checkpoint: Checkpoint | None) -> tuple[Result, dict[int, Tensor], float] | None:
    if checkpoint is None or (stored := checkpoint.read()) is None:
        return None
    (groups, notes), others = stored, stored[1]["result"]
    counts = {name: Passes(**others["observed"][name]) for name in ("passes", "setup")}
    others |= {"status": list(map(Status, others["status"])), "stages": [Stage(**stage) for stage in others["stages"]]}
    others |= {"eps": tuple(others["eps"]), "observed": Observations(**others["observed"] | counts)}
    examples = {int(index): pixels for index, pixels in groups["examples"].items()}
    return Result(**groups["result"], **others), examples, notes["seconds"]  # type: ignore[arg-type]
