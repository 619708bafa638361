"""What `audit`, `attack` and `compare` are asked to do, and that order as loaded in one process."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch

from feint.cli import loading
from feint.cli.request import Request
from feint.comparing.bout import Bout, Entrant, Part
from feint.comparing.compare import choose_judges
from feint.core.batch import block_size
from feint.engine.isolation import borrowed
from feint.search.aids import Aids, as_surrogates
from feint.search.job import Job

Pairing = tuple[str, str]
"""A model, and the name of a job."""

FEWEST_PER_BLOCK, MOST_PER_BLOCK, NOISY_BLOCK, MOST_BLOCKS = 16, 1024, 128, 32
BLOCK_SECONDS = 2.0  # a block gets one image for each pass on two images that fits into this time


@dataclass(frozen=True)
class Order:
    """Small, and all that a worker is sent. `settings` go into the recipe."""

    request: Request
    models: Sequence[str]
    jobs: dict[str, Job]
    settings: dict[str, int | float | str]
    transfer: bool = False


class Site:
    def __init__(self, order: Order) -> None:
        request, job = order.request, next(iter(order.jobs.values()))
        self.order, self.sets = order, loading.data_sets(request, order.models)
        surrogates = loading.other_models(request, request.surrogate)
        self.recipe = loading.recipe(
            request,
            self.sets,
            norm=job.threats[0].norm.name,
            eps=job.eps,
            attack=",".join(order.jobs),
            settings=order.settings,
            others=surrogates,
        )
        self._aids = Aids(surrogates=as_surrogates(list(surrogates.values())))
        self._entrants = {
            model: Entrant(data.classifier, data.sample(), data.labels, data.targets, data.donors)
            for model, data in self.sets.items()
        }
        self.judges = choose_judges(self._entrants, order.jobs, order.transfer)
        self.prepared = lru_cache(maxsize=1)(self._prepare)

    def _prepare(self, pairing: Pairing) -> tuple[Bout, int]:
        """The bout, and the block that suits the speed of its model."""
        model, job = pairing
        watch = self.sets[model].watch(self.order.request.allow_chance)
        bout = Bout(self._entrants[model], self.order.jobs[job].aided(self._aids), list(self.judges.values()), watch)
        if min(len(self.sets[model]), bout.worker.capacity) <= 2 * FEWEST_PER_BLOCK:  # there is little to choose
            return bout, 2 * FEWEST_PER_BLOCK
        evaluator, timings = bout.worker.evaluator, []
        with borrowed(evaluator.classifier, 0), evaluator.setting_up():
            for _ in range(2):
                start = time.perf_counter()
                evaluator.exact(evaluator.info.images).cpu()
                timings.append(time.perf_counter() - start)
        return bout, 2 ** round(math.log2(BLOCK_SECONDS / min(timings)))

    def block_size(self, pairing: Pairing, workers: int, on_gpu: bool) -> int:
        """A block is what a stop can lose, but each has a fixed cost: the slower the model, the smaller they are."""
        (bout, by_speed), count = self.prepared(pairing), len(self.sets[pairing[0]])
        values = self.sets[pairing[0]].shape.numel() * self.order.jobs[pairing[1]].attack.breadth
        most = block_size(values, torch.device("cuda")) if on_gpu else min(bout.worker.capacity, MOST_PER_BLOCK)
        size = NOISY_BLOCK  # a model's own noise is drawn block by block, so then nothing may move their borders
        if not bout.worker.evaluator.info.noisy:
            size = max(by_speed, FEWEST_PER_BLOCK, count // MOST_BLOCKS, self.order.request.batch_size or 0)
            size = min(most if on_gpu else size, math.ceil(count / workers))
        blocks = math.ceil(count / min(size, most))
        return math.ceil(count / blocks)

    def parts(self, pairing: Pairing, indices: Sequence[int], size: int) -> Iterator[Part]:
        return map(self.prepared(pairing)[0].process, self.sets[pairing[0]].batches(indices, size))
