"""Stopping a run whose clean answers show that the labels, the preprocessing or the weights are wrong."""

import math
from collections import Counter
from collections.abc import Callable, Iterable

from torch import Tensor

from feint.core.batch import Batch
from feint.core.modules import moved
from feint.engine.evaluator import Evaluator
from feint.errors import InputError

FEWEST_TO_STOP, SAMPLE = 32, 128
FEWEST_TO_TELL, NEARLY_ALL = 5, 0.9
CAUSES = "labels counted from 1 or in another order, the wrong mean, std or size, or weights that were not loaded"

Confusion = Counter[tuple[int | None, int]]
"""How often each pair of a label and an answer came up."""
AccuracyCheck = Callable[[Tensor, Tensor | None], None]
"""Is shown the clean answers and the labels as they come, and raises if the answers are no better than guesses."""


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


def require_above_chance(evaluator: Evaluator, sample: Iterable[Batch]) -> None:
    """`sample` comes from all over the data, which may be sorted by class."""
    pairs: Confusion = Counter()
    with evaluator.active(0), evaluator.setting_up():
        for batch in filter(len, map(Batch.readable, sample)):
            pairs += confusion(evaluator.answers(moved(batch.images, evaluator.device)), batch.labels)
    if pairs.total() >= FEWEST_TO_STOP and (symptom := chance_symptom(pairs, evaluator.classes)):
        raise InputError(
            f"{symptom}; the likely causes are {CAUSES} (--allow-chance, or allow_chance=True, goes on regardless)."
        )


def accuracy_check(evaluator: Evaluator, count: int, every: Callable[[int], Iterable[Batch]]) -> AccuracyCheck:
    """It costs nothing until the answers so far look like guesses. `every(n)` gives each n-th of `count` images."""
    pairs: Confusion = Counter()
    is_settled = count < FEWEST_TO_STOP or evaluator.info.constant

    def check(answers: Tensor, labels: Tensor | None) -> None:
        nonlocal is_settled
        if not is_settled:
            pairs.update(confusion(answers, labels))
            if is_settled := chance_symptom(pairs, evaluator.classes) is not None:
                require_above_chance(evaluator, every(max(1, count // SAMPLE)))

    return check
