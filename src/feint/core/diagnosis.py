"""The findings that follow from how a model behaved."""

from collections import Counter
from collections.abc import Iterator

from feint.core.access import Access
from feint.core.execution.evaluator import SEARCH_DRAWS, VERDICT_DRAWS, Evaluator
from feint.core.findings import Finding
from feint.core.losses import HUGE_SPREAD, TINY_SPREAD

NO_START = "no starting point with the wanted label was found"
UNLABELLED = Finding(
    "no-labels",
    "The images came without labels.",
    "The model's own predictions stand in for them, so accuracy here means keeping the same answer.",
)


def limited_access(access: Access) -> Finding:
    return Finding(
        "limited-access",
        f"The audit saw only the model's {access}, so it shows what a limited number of queries can do.",
        "An image that survived may well be fragile; to vouch for the model, audit it with gradients.",
    )


def model_findings(evaluator: Evaluator, typical_spread: float, blind: int, errors: Counter[str]) -> Iterator[Finding]:
    """`typical_spread` is the mean range of an image's clean logits; `blind` images gave no gradient at all."""
    survey, detour = evaluator.survey, evaluator.detour
    is_open = evaluator.access == "gradients"
    if is_open and survey.squash is not None:
        yield Finding(
            "squashed-output",
            f"The model ends in a {survey.squash.replace('_', '-')}, which can flatten gradients.",
            "The logits from before that step were attacked.",
        )
    elif is_open and survey.reading.probabilities:
        yield Finding(
            "squashed-output",
            "The model returns probabilities, which can flatten gradients.",
            "Their logarithms were attacked; return logits if you can.",
        )
    if is_open and not survey.noisy and (typical_spread > HUGE_SPREAD or 0 < typical_spread < TINY_SPREAD):
        yield Finding(
            "rescaled-output",
            f"The logits span about {typical_spread:.3g} per image, a scale at which cross-entropy misleads.",
            "The attacks used margins, which ignore scale, or rescaled the logits first.",
        )
    if detour is not None and (detour.straight_through or detour.bridge is not None):
        steps = ", ".join(sorted(survey.anatomy.blockers)) or "a call outside PyTorch"
        how = "through those calls" if detour.bridge is None else "from the first layer straight to the image"
        yield Finding(
            "blocked-gradient",
            f"A step in the model has no gradient ({steps}).",
            f"Gradients were passed {how}; every example was checked on the real model.",
        )
    if blind and not survey.constant:
        yield Finding(
            "no-gradient",
            f"No gradient could be had for {blind} of the images, even by passing it round the model's steps.",
            "They got thousands of queries instead, a weaker search; audit the bare network too.",
        )
    if survey.noisy:
        yield Finding(
            "noisy-model",
            "The model gives different scores for the same image.",
            f"Each step was averaged over {SEARCH_DRAWS} draws, and each verdict is the vote of {VERDICT_DRAWS} "
            "fresh ones.",
        )
    if failures := evaluator.patience.failures:
        yield Finding(
            "failed-calls",
            f"{failures:,} call{'s' * (failures != 1)} to the model raised, the last with {evaluator.patience.cause}.",
            "It then stopped answering, and the images that were left have the status `error`."
            if evaluator.patience.down
            else "They were repeated, and each repeat was counted.",
        )
    for cause, count in errors.items():
        yield Finding(
            "unjudged-images",
            f"{count} image{'s' * (count != 1)} could not be judged: {cause}.",
            f"They have the status `{'no-start' if cause == NO_START else 'error'}` and do not count as robust.",
        )
