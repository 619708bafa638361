"""The findings that follow from how a model behaved."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence

from feint.core.attack import Attack
from feint.core.chance import CAUSES, is_near_chance
from feint.core.execution.evaluator import SEARCH_DRAWS, VERDICT_DRAWS
from feint.core.findings import Finding
from feint.core.losses import HUGE_SPREAD, TINY_SPREAD
from feint.core.observations import Observations
from feint.core.result import Result

NO_START = "no starting point with the wanted label was found"


def diagnosed(attack: Attack, parts: Sequence[Result]) -> Result:
    """The result of all the blocks, with its warnings."""
    result = Result.join(parts)
    return dataclasses.replace(result, warnings=list(_findings(attack, result)))


def _findings(attack: Attack, result: Result) -> Iterator[Finding]:
    seen = result.observed
    if result.access != "gradients" and attack.adapts:
        yield Finding(
            "limited-access",
            f"The audit saw only the model's {result.access}, so it shows what a limited number of queries can do.",
            "An image that survived may well be fragile; to vouch for the model, audit it with gradients.",
        )
    yield from _of_the_model(seen, result.access == "gradients")
    for cause, count in Counter(error.split(" (")[0] for error in result.errors if error).items():
        yield Finding(
            "unjudged-images",
            f"{count} image{'s' * (count != 1)} could not be judged: {cause}.",
            f"They have the status `{'no-start' if cause == NO_START else 'error'}` and do not count as robust.",
        )
    yield from attack.findings(result.stages)
    if not seen.labelled:
        yield Finding(
            "no-labels",
            "The images came without labels.",
            "The model's own predictions stand in for them, so accuracy here means keeping the same answer.",
        )
    correct, count = int(result.correct.sum()), int((result.clean_prediction >= 0).sum())
    if is_near_chance(correct, count, seen.classes) and not seen.constant:
        cause = f"Clean accuracy is {correct / count:.1%}, no better than guessing among {seen.classes} classes."
        yield Finding("chance-accuracy", cause, f"Check for {CAUSES}.")


def _of_the_model(seen: Observations, is_open: bool) -> Iterator[Finding]:
    typical_spread = seen.spread / max(1, seen.answered)
    if is_open and seen.squash is not None:
        yield Finding(
            "squashed-output",
            f"The model ends in a {seen.squash.replace('_', '-')}, which can flatten gradients.",
            "The logits from before that step were attacked.",
        )
    elif seen.probabilities:
        yield Finding(
            "squashed-output",
            "The model returns probabilities, which can flatten gradients.",
            "Their logarithms were attacked; return logits if you can.",
        )
    if is_open and not seen.noisy and (typical_spread > HUGE_SPREAD or 0 < typical_spread < TINY_SPREAD):
        yield Finding(
            "rescaled-output",
            f"The logits span about {typical_spread:.3g} per image, a scale at which cross-entropy misleads.",
            "The attacks used margins, which ignore scale, or rescaled the logits first.",
        )
    if seen.blockers:
        how = "from the first layer straight to the image" if seen.bridged else "through those calls"
        yield Finding(
            "blocked-gradient",
            f"A step in the model has no gradient ({seen.blockers}).",
            f"Gradients were passed {how}; every example was checked on the real model.",
        )
    if seen.blind and not seen.constant:
        yield Finding(
            "no-gradient",
            f"No gradient could be had for {seen.blind} of the images, even by passing it round the model's steps.",
            "They got thousands of queries instead, a weaker search; audit the bare network too.",
        )
    if seen.noisy:
        yield Finding(
            "noisy-model",
            "The model gives different scores for the same image.",
            f"Each step was averaged over {SEARCH_DRAWS} draws, and each verdict is the vote of {VERDICT_DRAWS} "
            "fresh ones.",
        )
    if failures := seen.failures:
        yield Finding(
            "failed-calls",
            f"{failures:,} call{'s' * (failures != 1)} to the model raised, the last with {seen.cause}.",
            "It then stopped answering, and the images that were left have the status `error`."
            if seen.down
            else "They were repeated, and each repeat was counted.",
        )
