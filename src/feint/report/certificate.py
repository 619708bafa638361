"""The sheet of `feint certify`."""

from feint.report import plots
from feint.report.sheet import Section, Sheet, unjudged_sections
from feint.report.wording import format_eps, percent, threat
from feint.runs.schema import StoredCertificate


def certificate_sheet(result: StoredCertificate) -> Sheet:
    kept = "right" if result.labelled else "to keep its answer"
    claim = (
        f"proven {kept} on {percent(result.certified_accuracy)} of {result.images:,} images at {threat(result.recipe)}"
    )
    facts = [("Clean accuracy", percent(result.clean_accuracy))] if result.labelled else []
    facts.append(("Median radius", f"{result.median_radius:.3g}"))
    if smoothing := result.smoothing:
        headline = f"The smoothed model is {claim}, with {smoothing.confidence:.4g} confidence for each."
        note = (
            f"This is about the majority vote under Gaussian noise with sigma {smoothing.sigma:g}, estimated "
            f"from {smoothing.samples:,} samples. It proves nothing about the model run once, without noise."
        )
    else:
        headline, note = f"The model is {claim}.", "A lower bound, from the singular values of the weights as they are."
        facts.append(("Lipschitz bound of the features", f"{result.slope:.4g}"))
    table = [["L2 radius", "certified"], *([format_eps(eps), percent(share)] for eps, share in result.accuracies)]
    section = Section("Certified accuracy", note, table, [plots.certified_curve(result.curve)])
    return Sheet(headline, facts, [section, *unjudged_sections(result.unjudged)])
