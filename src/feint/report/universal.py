"""The sheet of `feint universal`."""

from feint.report.sheet import Section, Sheet, unjudged_sections
from feint.report.wording import percent, threat
from feint.runs.schema import StoredUniversal
from feint.universals.judging import Verdict


def universal_sheet(result: StoredUniversal) -> Sheet:
    own, names = result.verdicts[0], {number: name.split(",")[0] for number, name in result.class_names.items()}
    subject = "A generator of perturbations" if result.per_image else "One perturbation"
    images = f"{own.images:,} {'images' if result.fitted_on is None else 'held-out images'}"
    low, high = map(percent, own.interval)
    headline = (
        f"{subject} at {threat(result.recipe)} changes the answer on {percent(own.perturbed.fooling_rate)} of {images} "
        f"(95% interval {low} to {high}); random noise of the same size, on {percent(own.noise.fooling_rate)}."
    )
    facts = [("Method", result.recipe.attack)]
    if result.target is not None and own.perturbed.target_rate is not None:
        facts.append((f"Sent to {names[result.target]}", percent(own.perturbed.target_rate)))
    if result.fitted_on is not None:
        facts.append(("Fitted on", f"{result.fitted_on:,} images in {result.seconds:.0f} s"))
    header = ["model", "fooled", "fooled by noise", "clean accuracy", "perturbed", "with noise", "sent to the target"]
    rows = [header, *map(_row, result.verdicts)]
    filled = [column for column, cell in enumerate(rows[1]) if cell]
    changed = max(1, round(own.perturbed.fooling_rate * own.images))
    destinations = [[names[number], f"{count:,}", percent(count / changed)] for number, count in own.destinations]
    note = "Fooled: the answer changed, right or wrong. Other models see the images after their own preprocessing."
    sections = [
        Section("Effect", note, [[row[column] for column in filled] for row in rows]),
        Section("Where the changed answers went", table=[["class", "images", "share"], *destinations]),
        Section("Pictures", strips=result.gallery),
    ]
    return Sheet(headline, facts, sections + unjudged_sections(result.unjudged))


def _row(verdict: Verdict) -> list[str]:
    perturbed, noise = verdict.perturbed, verdict.noise
    shares = perturbed.fooling_rate, noise.fooling_rate, verdict.clean_accuracy, perturbed.accuracy, noise.accuracy
    return [verdict.model, *("" if share is None else percent(share) for share in (*shares, perturbed.target_rate))]
