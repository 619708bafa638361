"""The findings that follow from how a model behaved."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from feint.core.classifier import Classifier
from feint.core.findings import Finding
from feint.core.goal import HUGE_SPREAD, TINY_SPREAD
from feint.core.observations import Observations
from feint.core.result import Result, Status
from feint.engine.accuracy import CAUSES, chance_symptom, confusion
from feint.engine.evaluator import EOT_SAMPLES, VOTES
from feint.engine.model_info import BATCH_DEPENDENCE
from feint.search.job import Job

NOT_A_NUMBER = "the model returned NaN or infinity"
NO_ANSWER = "the model raised an exception or gave no valid answer"
UNMOVED = "the model's scores do not change with the image"
NO_GRADIENT = "the gradient is zero or missing, so use the audit or an attack that needs only scores"
NO_START = "no starting point with the wanted label was found"


FEWEST_QUERIES = 100  # a smaller budget describes no attacker; the searches by queries have hardly begun


def diagnosed(job: Job, classifier: Classifier, parts: Sequence[Result], allow_chance: bool = False) -> Result:
    """The result of all the blocks, with its warnings."""
    result = Result.join(parts)
    # However weak a search within a bound was, it has settled the images that it broke.
    unsettled = result.has(Status.SURVIVED, *[Status.BROKEN] * (not job.eps)) & (job.eps != (0,))
    seen, count = result.observed, int((unsettled & (result.radius <= max(job.eps, default=math.inf))).sum())
    findings = [
        *classifier.findings,
        *_of_the_search(job, result, count),
        *_of_the_model(seen, result.access == "gradients"),
    ]
    findings = [replace(finding, inconclusive=finding.inconclusive and count > 0) for finding in findings]
    findings += of_unjudged(result.errors, len(result), seen.down)
    if not seen.constant:
        labels = result.labels if seen.labelled else None
        findings += of_answers(result.clean_prediction, labels, seen.classes, allow_chance)
    return replace(result, warnings=findings)


def of_unjudged(errors: Iterable[str], images: int, down: bool = False) -> Iterator[Finding]:
    """Errors spoil a figure once they move it by more than sampling does."""
    causes = Counter(error.split(" (")[0] for error in errors if error)
    for cause, count in causes.items():
        yield Finding(
            "unjudged-images",
            f"{count} image{'s' * (count != 1)} could not be judged: {cause}.",
            "The result names them, and none counts as robust.",
            down or causes.total() >= math.sqrt(images),
        )


def of_answers(answers: Tensor, labels: Tensor | None, classes: int, allow_chance: bool) -> Iterator[Finding]:
    if labels is None:
        yield Finding(
            "no-labels",
            "The images came without labels.",
            "The model's own predictions stand in for them, so accuracy here means keeping the same answer.",
        )
    if symptom := chance_symptom(confusion(answers, labels), classes):
        yield Finding("chance-accuracy", f"{symptom}.", f"Check for {CAUSES}.", not allow_chance)


def _of_the_search(job: Job, result: Result, unsettled: int) -> Iterator[Finding]:
    seen, queries = result.observed, job.threats[-1].queries or 0
    if seen.unnamed_access or (result.access != "gradients" and job.attack.adapts):
        naming = f" If that is the attacker whom you fear, say so with --access {result.access}." * seen.unnamed_access
        yield Finding(
            "limited-access",
            f"The search saw only the model's {result.access}, so it shows what a limited number of queries can do.",
            f"An image that survived may well be fragile; to vouch for the model, audit it with gradients.{naming}",
            seen.unnamed_access,
        )
    # To an attacker without gradients a budget is part of the threat.
    is_by_queries = result.access != "gradients" or (job.attack.needs != "gradients" and not job.attack.adapts)
    if is_by_queries:
        queries = min(filter(None, [queries, getattr(job.attack, "steps", 0)]), default=0)
    if count := unsettled * (0 < queries < FEWEST_QUERIES) if is_by_queries else seen.cut_short:
        yield Finding(
            "search-cut-short",
            f"The query budget of {queries:,} per image ended the search early for {count:,} images.",
            "They may be more fragile than they seem; raise --queries, or leave it out.",
            True,
        )
    yield from job.attack.findings(result.stages)


def _of_the_model(seen: Observations, has_gradients: bool) -> Iterator[Finding]:
    typical_spread = seen.spread / max(1, seen.answered)
    if has_gradients and seen.squash is not None:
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
    if has_gradients and not seen.noisy and (typical_spread > HUGE_SPREAD or 0 < typical_spread < TINY_SPREAD):
        yield Finding(
            "rescaled-output",
            f"The logits span about {typical_spread:.3g} per image, a scale at which cross-entropy misleads.",
            "The attacks used margins, which ignore scale, or rescaled the logits first.",
        )
    if seen.blockers:
        how = "a linear map for all that precedes the first layer" if seen.linear_bpda else "the identity for that step"
        yield Finding(
            "blocked-gradient",
            f"A step in the model has no gradient ({seen.blockers}).",
            f"The search used BPDA, with {how}. Every example was checked on the real model.",
        )
    if seen.blind and not seen.constant:
        yield Finding(
            "no-gradient",
            f"No gradient could be had for {seen.blind} of the images, even by BPDA.",
            "They got thousands of queries instead, a weaker search; audit the bare network too.",
            True,
        )
    if seen.per_image:
        yield Finding(
            "batch-dependent",
            f"The model's answer for an image depends on the rest of its batch, as with {BATCH_DEPENDENCE}.",
            "Each image was judged on its own, which is slower.",
        )
    if seen.stateful:
        yield Finding(
            "stateful-model",
            "The model writes to its own tensors while it answers, as the observers of quantisation-aware training do.",
            "Every pass began from the state in which you gave it, and that state is unchanged.",
        )
    if seen.noisy:
        yield Finding(
            "noisy-model",
            "The model gives different scores for the same image.",
            f"Each step used EOT with {EOT_SAMPLES} samples, and each verdict is a vote of {VOTES} fresh answers.",
        )
    if failures := seen.failures:
        yield Finding(
            "failed-calls",
            f"{failures:,} call{'s' * (failures != 1)} to the model raised, the last with {seen.cause}.",
            "It then stopped answering, and the images that were left have the status `error`."
            if seen.down
            else "They were repeated, and each repeat was counted.",
        )
