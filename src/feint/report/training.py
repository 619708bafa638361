"""The sheet of `feint train`."""

from feint.report import plots
from feint.report.sheet import Section, Sheet, unjudged_sections
from feint.report.wording import percent, threat
from feint.runs.schema import StoredTraining


def training_sheet(result: StoredTraining) -> Sheet:
    before, after, method = result.before, result.after, result.recipe.attack
    headline = (
        f"After {method} training, audited accuracy at {threat(result.recipe)} on {result.images:,} held-out images is "
        f"{percent(after.robust_accuracy)}, from {percent(before.robust_accuracy)}; clean accuracy is "
        f"{percent(after.clean_accuracy)}, from {percent(before.clean_accuracy)}."
    )
    if collapse := next((finding for finding in result.warnings if finding.code == "collapse"), None):
        headline = f"The {method} training ended in a collapse. {collapse.cause} Its accuracy is no sign of robustness."
    facts = [("Trained on", f"{result.trained_on:,} images"), ("Time", f"{result.seconds:,.0f} s")]
    audits = [
        [name, percent(audit.clean_accuracy), percent(audit.robust_accuracy), " to ".join(map(percent, audit.interval))]
        for name, audit in (("before", before), ("after", after))
    ]
    is_game = any(move.by == "attacker" for move in result.history)
    attacker = "the newest perturbation" if is_game else "PGD-10"
    charts = [plots.training_curves(result.history, attacker)]
    if any(move.rho_adv is not None for move in result.history):
        charts.append(plots.rho_curve(result.history))
    note = (
        f"On a few images that were neither trained nor audited on. Accuracy under {attacker} is kinder than the audit."
    )
    sections = [
        Section("The audits", "By fresh attacks. Upper bounds.", [["", "clean", "audited", "95% interval"], *audits]),
        Section("After each move" if is_game else "After each epoch", note, charts=charts),
    ]
    return Sheet(headline, facts, sections + unjudged_sections(result.unjudged))
