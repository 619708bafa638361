"""Stopping a run whose clean answers show that the labels, the preprocessing or the weights are wrong."""

import math
from collections import Counter
from collections.abc import Callable, Iterable

from torch import Tensor

from feint.core.batch import Batch
from feint.engine.evaluator import Evaluator
from feint.engine.isolation import borrowed
from feint.errors import InputError

FEWEST_TO_STOP, SAMPLE = 32, 128
FEWEST_TO_TELL, NEARLY_ALL = 5, 0.9
CAUSES = "labels counted from 1 or in another order, the wrong mean, std or size, or weights that were not loaded"

Confusion = Counter[tuple[int | None, int]]
"""How often each pair of a label and an answer came up."""


def confusion(answers: Tensor, labels: Tensor | None) -> Confusion:
    pairs = zip([None] * len(answers) if labels is None else labels.tolist(), answers.tolist(), strict=True)
    return Counter(pair for pair in pairs if pair[1] >= 0)


def chance_symptom(pairs: Confusion, classes: int) -> str | None:
    """A sentence, if a model that never looked at the images would do as well."""
    labels, answers, count = Counter[int | None](), Counter[int](), pairs.total()
    for (label, answer), times in pairs.items():
        labels[label] += times
        answers[answer] += times
    if count == 0:
        return None
    if None in labels:
        answer, times = answers.most_common(1)[0]
        is_one_answer = count >= FEWEST_TO_TELL and times >= NEARLY_ALL * count
        return f"The model answers class {answer} for {times} of {count} images" if is_one_answer else None

    accuracy = sum(pairs[label, label] for label in answers) / count
    figure = f"Clean accuracy is {accuracy:.1%} on {count} images, no better than"
    if _is_near(accuracy, 1 / classes, count):
        return f"{figure} guessing among {classes} classes"
    # A model may miss the majority's share and still tell the classes apart, which Cohen's kappa shows.
    majority = max(labels.values()) / count
    by_luck = sum(labels[answer] * times for answer, times in answers.items()) / count**2
    is_mixed = (1 - majority) * count >= 2.5
    if is_mixed and _is_near(accuracy, majority, count) and accuracy - by_luck < 0.15 * (1 - by_luck):
        return f"{figure} always answering the commonest class, which has {majority:.1%} of them"
    return None


def _is_near(accuracy: float, chance: float, count: int) -> bool:
    return accuracy <= chance + 0.02 + min(0.1, 2.5 * math.sqrt(chance * (1 - chance) / count))


class AccuracyCheck:
    """Is shown the clean answers as they come, and raises if they are no better than guesses.

    Data sorted by class may merely begin with a hard class, so a sample from all over the `count` images
    has the last word. `every(n)` gives each n-th of them.
    """

    def __init__(self, count: int, every: Callable[[int], Iterable[Batch]], allow: bool) -> None:
        self._every, self._stride = every, max(1, count // SAMPLE)
        self.allow, self._is_off = allow, allow or count < FEWEST_TO_STOP
        self._pairs: Confusion = Counter()

    def see(self, evaluator: Evaluator, answers: Tensor, labels: Tensor | None) -> None:
        if self._is_off or evaluator.info.constant:
            return
        self._pairs += confusion(answers, labels)
        if chance_symptom(self._pairs, evaluator.classes) is None:
            return
        sample: Confusion = Counter()
        self._is_off = True
        with borrowed(evaluator.classifier, 0), evaluator.setting_up():
            for batch in filter(len, map(Batch.readable, self._every(self._stride))):
                sample += confusion(evaluator.answers(batch.images.to(evaluator.device)), batch.labels)
        if sample.total() >= FEWEST_TO_STOP and (symptom := chance_symptom(sample, evaluator.classes)):
            raise InputError(
                f"{symptom}; the likely causes are {CAUSES} (--allow-chance, or allow_chance=True, goes on regardless)."
            )
