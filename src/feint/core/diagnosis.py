"""The findings that follow from how a model behaved."""

from collections import Counter
from collections.abc import Iterator

from feint.core.execution.evaluator import SEARCH_DRAWS, VERDICT_DRAWS, Evaluator
from feint.core.findings import Finding
from feint.core.losses import HUGE_SPREAD, TINY_SPREAD

UNLABELLED = Finding(
    "no-labels",
    "The images came without labels.",
    "The model's own predictions stand in for them, so accuracy here means keeping the same answer.",
)


def model_findings(evaluator: Evaluator, typical_spread: float, blind: int, errors: Counter[str]) -> Iterator[Finding]:
    """`typical_spread` is the mean range of an image's clean logits; `blind` images gave no gradient at all."""
    survey, detour = evaluator.survey, evaluator.detour
    if survey.squash is not None:
        yield Finding(
            "squashed-output",
            f"The model ends in a {survey.squash.replace('_', '-')}, which can flatten gradients.",
            "The logits from before that step were attacked.",
        )
    elif survey.reading.probabilities:
        yield Finding(
            "squashed-output",
            "The model returns probabilities, which can flatten gradients.",
            "Their logarithms were attacked; return logits if you can.",
        )
    if not survey.noisy and (typical_spread > HUGE_SPREAD or 0 < typical_spread < TINY_SPREAD):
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
            "In linf and l2 they got thousands of queries instead, a weaker search; audit the bare network too.",
        )
    if survey.noisy:
        yield Finding(
            "noisy-model",
            "The model gives different scores for the same image.",
            f"Gradients were averaged over {SEARCH_DRAWS} draws, and each verdict is the vote of {VERDICT_DRAWS} "
            "fresh ones.",
        )
    for cause, count in errors.items():
        yield Finding(
            "unjudged-images",
            f"{count} image{'s' * (count != 1)} could not be judged: {cause}.",
            "They have the status `error` and do not count as robust.",
        )
