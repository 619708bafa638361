"""Stopping a run whose clean accuracy shows that the labels or the preprocessing are wrong."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator

from feint.core.batch import Batch
from feint.core.findings import Finding
from feint.core.result import Result
from feint.core.worker import Worker
from feint.errors import InputError

FEWEST_TO_STOP = 32
CAUSES = "labels counted from 1 or in another order, the wrong mean, std or size, or weights that were not loaded"


def is_near_chance(correct: int, count: int, classes: int) -> bool:
    chance = 1 / classes
    return correct / count <= chance + 0.02 + min(0.1, 2.5 * math.sqrt(chance * (1 - chance) / count))


def guarded(
    worker: Worker, batches: Iterable[Batch], spread: Callable[[], Iterable[Batch]], *, allow: bool
) -> Iterator[tuple[Batch, Result]]:
    """The worker's results, unless the model does no better than guessing.

    Data sorted by class may merely begin with a hard class, so `spread()`, a sample from all over
    the data set, has the last word.
    """
    correct = count = 0
    for batch, result in worker.results(batches):
        assert worker.evaluator is not None
        classes = worker.evaluator.classes
        correct, count = correct + int(result.correct.sum()), count + int((result.clean_prediction >= 0).sum())
        if count and is_near_chance(correct, count, classes) and not worker.evaluator.survey.constant:
            if count >= FEWEST_TO_STOP and not allow:
                _stop_if_confirmed(worker, spread(), classes)
                allow = True
            cause = f"Clean accuracy is {correct / count:.1%}, no better than guessing among {classes} classes."
            finding = Finding("chance-accuracy", cause, f"Check for {CAUSES}.")
            result = dataclasses.replace(result, warnings=[*result.warnings, finding])
        yield batch, result


def _stop_if_confirmed(worker: Worker, sample: Iterable[Batch], classes: int) -> None:
    clean = Worker(worker.job.clean(), worker.classifier)
    clean.evaluator = worker.evaluator
    result = Result.join([part.without_images() for _, part in clean.results(sample)])
    correct, count = int(result.correct.sum()), max(1, int((result.clean_prediction >= 0).sum()))
    if is_near_chance(correct, count, classes):
        raise InputError(
            f"Clean accuracy is {correct / count:.1%} on {count} images, no better than guessing among {classes} "
            f"classes; the likely causes are {CAUSES} (--allow-chance, or allow_chance=True, goes on regardless)."
        )
