"""Stopping a run whose clean accuracy shows that the labels or the preprocessing are wrong."""

import math
from collections.abc import Callable, Iterable

from torch import Tensor

from feint.core.batch import Batch
from feint.core.execution.evaluator import Evaluator
from feint.core.execution.isolation import borrowed
from feint.errors import InputError

FEWEST_TO_STOP, SAMPLE = 32, 128
CAUSES = "labels counted from 1 or in another order, the wrong mean, std or size, or weights that were not loaded"


def is_near_chance(correct: int, count: int, classes: int) -> bool:
    chance = 1 / classes
    return count > 0 and correct / count <= chance + 0.02 + min(0.1, 2.5 * math.sqrt(chance * (1 - chance) / count))


class Watch:
    """Is shown the clean answers as they come, and raises if they are no better than guesses.

    Data sorted by class may merely begin with a hard class, so a sample from all over the `count` images
    has the last word. `every(n)` gives each n-th of them.
    """

    def __init__(self, count: int, every: Callable[[int], Iterable[Batch]], allow: bool) -> None:
        self._every, self._stride = every, max(1, count // SAMPLE)
        self._is_off = allow or count < FEWEST_TO_STOP
        self._correct = self._count = 0

    def see(self, evaluator: Evaluator, answers: Tensor, labels: Tensor | None) -> None:
        if self._is_off or evaluator.survey.constant:
            return
        self._count_in(answers, labels)
        if not is_near_chance(self._correct, self._count, evaluator.classes):
            return
        self._correct, self._count, self._is_off = 0, 0, True
        with borrowed(evaluator.classifier, 0), evaluator.setting_up():
            for batch in filter(len, map(Batch.readable, self._every(self._stride))):
                self._count_in(evaluator.answers(batch.images.to(evaluator.device)), batch.labels)
        if self._count >= FEWEST_TO_STOP and is_near_chance(self._correct, self._count, evaluator.classes):
            raise InputError(
                f"Clean accuracy is {self._correct / self._count:.1%} on {self._count} images, no better than guessing "
                f"among {evaluator.classes} classes; the likely causes are {CAUSES} "
                "(--allow-chance, or allow_chance=True, goes on regardless)."
            )

    def _count_in(self, answers: Tensor, labels: Tensor | None) -> None:
        if labels is not None:
            self._correct += int((answers.cpu() == labels.cpu()).sum())
            self._count += int((answers >= 0).sum())
