"""What the report says about each kind of result."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from feint.core.text import Table
from feint.explaining import scoring
from feint.report import charts
from feint.report.page import NORM_NAMES, Chart, Page, Pairs, Section, format_eps, percent
from feint.runs import schema, tables
from feint.runs.schema import Stored, StoredResult, Strip


def describe(result: Stored, folder: Path) -> Page:
    recipe, left_out = result.recipe, len(result.unjudged)
    if isinstance(result, StoredResult):
        companions = {name: schema.read_result(folder / Path(name).name) for name in result.companions}
        page = _audit(result, {name: other for name, other in companions.items() if isinstance(other, StoredResult)})
        left_out = max(left_out, result.not_judged)
    else:
        assert isinstance(result, schema.StoredWork)
        software = f"feint {recipe.feint_version} on {result.device}, seed {recipe.seed}"
        page = replace(PAGES[recipe.command](result), recipe=[("Software", software)])
    if not result.unjudged:
        return page
    rows = [["Image", "Cause"], *([image.name, image.cause] for image in result.unjudged[:100])]
    note = f"{'images.csv' if isinstance(result, StoredResult) else 'result.json'} lists all {left_out:,}."
    title = f"{_count(left_out, 'image')} could not be judged"
    unjudged = Section(title, note * (left_out >= len(rows)), rows, id="unjudged", text_columns=2)
    return replace(page, sections=[*page.sections, unjudged])


def reason(result: Stored, page: Page) -> str:
    """What follows the word PASSED, FAILED or INCONCLUSIVE."""
    if result.outcome == "INCONCLUSIVE":
        causes = " ".join(finding.cause for finding in result.warnings if finding.inconclusive)
        return causes or "The figures below cannot be relied on."
    if result.fail_under is None or page.gated is None:
        return ""
    name, share = page.gated
    finer = ((f"{share:.{digits}%}", f"{result.fail_under:.{digits}%}") for digits in range(2, 8))
    usual = percent(share), percent(result.fail_under)
    found, required = next((pair for pair in itertools.chain([usual], finer) if pair[0] != pair[1]), usual)
    return f"{name} is {found}, which {'meets' if result.outcome == 'PASSED' else 'is below'} the required {required}."


def _audit(result: StoredResult, companions: dict[str, StoredResult]) -> Page:
    bounded, is_audit = bool(result.recipe.eps), result.recipe.command == "audit"
    measure = "Accuracy" if result.labelled else "Answers kept"
    curve = Chart(partial(charts.accuracy, result), "curve")
    points = [
        [format_eps(p.eps), percent(p.accuracy), _interval(p.low, p.high), _percent_if_known(p.certified)]
        for p in result.curve
    ]
    stages = [[stage.name, f"{stage.broken:,}", f"{stage.passes:,}", f"{stage.seconds:.2f}"] for stage in result.stages]
    classes = [
        [c.name, f"{c.images:,}", percent(c.correct / c.images), percent(c.robust / c.images)]
        for c in sorted(result.classes, key=lambda c: (c.robust / c.images, -c.images, c.label))
    ]
    sections = [
        *(_side_by_side(result, companions) if companions else []),
        Section(
            f"{measure} against perturbation size",
            table=_filled([["eps", measure, "95% interval", "Certified"], *points]) if bounded else None,
            charts=[curve],
            style="half",
            printed=len(result.recipe.eps) > 1,
        ),
        Section(
            "What each attack added, and its cost",
            "If the curve ends flat, further attacks were finding little more." * (bounded and is_audit),
            [["Stage", "Broken" if bounded else "Closest for", "Passes", "Seconds"], *stages],
            [Chart(partial(charts.survivors, result), "survivors")] * bounded,
            id="stages",
            style="half",
            printed=False,
        ),
        Section(
            "Adversarial examples",
            "" if result.gallery else "No adversarial example was found.",
            strips=list(map(_example, result.gallery)),
            style="gallery" if result.environment.input_shape[-1] < 100 else "gallery smooth",
        ),
        Section(
            "Accuracy per class, weakest first",
            "" if bounded else "The last column is the accuracy under perturbations up to the median distance.",
            [["Class", "Images", "Clean", "Attacked"], *classes],
            id="classes",
            printed=False,
        ),
    ]
    note = (
        "Every adversarial example was checked on the unmodified model. "
        "Accuracy under attack is an upper bound, since a stronger attack may lower it."
    )
    if not is_audit:
        note += " A single attack can greatly overstate robustness, so feint audit combines many."
    name = "Robust accuracy" if is_audit else "Accuracy under attack"
    gated = name if result.labelled else "The share of answers kept", result.robust_accuracy
    facts = _audit_facts(result, name if result.labelled else measure)
    return Page(_verdict(result), facts, sections, [curve], note, _audit_recipe(result), gated)


def _verdict(result: StoredResult) -> str:
    recipe, images, threat = result.recipe, _count(result.images, "image"), _threat(result)
    clean, robust = percent(result.clean_accuracy), percent(result.robust_accuracy)
    if not recipe.eps:
        if result.median_distance is None:
            return f"No median distance was found in {threat}: {robust} of {images} kept their class."
        return (
            f"Half of the attacked images are fooled by a change of {result.median_distance:.3g} or less in {threat}; "
            f"clean accuracy is {clean} on {images}."
        )
    targeted = "" if recipe.target is None else "targeted "
    attacker = f"the worst {targeted}perturbation found" if recipe.command == "audit" else targeted + recipe.attack
    robust += f" (95% interval {_interval(*result.interval)})"
    if not result.labelled:
        return f"Under {attacker} at {threat}, the model keeps its own answer on {robust} of {images}."
    verb = "falls" if result.robust_accuracy < result.clean_accuracy else "goes"
    proof = f" At least {percent(proven)} is proven." if (proven := result.curve[-1].certified) else ""
    return f"Under {attacker} at {threat}, accuracy on {images} {verb} from {clean} to {robust}.{proof}"


def _audit_facts(result: StoredResult, robust_name: str) -> Pairs:
    broken, bounded, black_box = result.statuses["broken"], bool(result.recipe.eps), result.access != "gradients"
    attacked = broken + result.statuses["survived"] + result.not_judged
    facts = {
        "Clean accuracy": result.labelled and percent(result.clean_accuracy),
        robust_name: bounded and percent(result.robust_accuracy),
        "Certified": bounded and _percent_if_known(result.curve[-1].certified),
        f"Median {_threat(result)} distance": result.median_distance is not None and f"{result.median_distance:.4g}",
        "rho_adv": result.rho_adv is not None and f"{result.rho_adv:.3g}",
        "Broken" if result.recipe.target is None else "Sent to the target class": f"{broken:,} of {attacked:,}",
        "Not judged": result.not_judged and f"{result.not_judged:,}",
        "Access": black_box and f"{result.access} only",
        "Queries per example": black_box and result.mean_queries is not None and f"{result.mean_queries:,.0f}",
        "Saved as 8-bit PNG": result.saved_images is not None and f"{result.saved_images:,} of {broken:,}",
        "Passes": f"{result.forward_passes + result.backward_passes:,} in {result.seconds:.1f} s",
    }
    return _present(facts)


def _audit_recipe(result: StoredResult) -> Pairs:
    recipe, environment = result.recipe, result.environment
    mean, std = (", ".join(str(round(v, 4)) for v in values or []) for values in (environment.mean, environment.std))
    rows: dict[str, list[object]] = {
        "Threat": [
            _threat(result),
            not recipe.eps and "as small as possible",
            f"on pixels in [0, 1] at {' × '.join(map(str, environment.input_shape))}",
            recipe.target and f"target class {recipe.target}",
            recipe.queries and f"at most {recipe.queries:,} queries per image and eps",
        ],
        "Access": [
            "gradients" if result.access == "gradients" else f"{result.access} only",
            recipe.surrogates and f"with the surrogates {', '.join(recipe.surrogates)}",
        ],
        "Attack": [recipe.attack, *(f"{key} {value}" for key, value in recipe.settings.items()), f"seed {recipe.seed}"],
        "Normalisation": [mean and f"mean {mean}; std {std}"],
        "Passes": [
            f"{result.forward_passes:,} forward and {result.backward_passes:,} backward, on {environment.device}. "
            f"The search ran in {environment.search_precision}, and the final checks in the model's own precision."
        ],
        "Model": [f"sha256 {recipe.model_sha256[:16]}"],
        "Data": [f"sha256 {recipe.data_sha256[:16]}"],
        "Software": [f"feint {recipe.feint_version}, torch {environment.torch_version}"],
    }
    return _present({name: ", ".join(str(part) for part in parts if part) for name, parts in rows.items()})


def _example(exhibit: schema.Exhibit) -> Strip:
    captions = {
        "original": exhibit.label.split(",")[0],
        "perturbation": f"change × {exhibit.magnification:.3g}",
        "adversarial": exhibit.prediction.split(",")[0],
    }
    if method := exhibit.explanation:
        captions |= {"map-before": f"{method} of the answer before", "map-after": f"{method} of the answer after"}
    return Strip(
        caption=f"Image {exhibit.name} · distance {format_eps(exhibit.distance)} · {exhibit.found_by}",
        pictures=[(caption, f"{exhibit.index}-{kind}.png") for kind, caption in captions.items()],
    )


def _side_by_side(result: StoredResult, companions: dict[str, StoredResult]) -> list[Section]:
    audits, table = [result, *companions.values()], [["Model", *(format_eps(point.eps) for point in result.curve)]]
    for audit in audits:
        table.append([audit.recipe.model, *(percent(point.accuracy) for point in audit.curve)])
        if audit.curve[-1].certified is not None:
            table.append(["… of which proven", *(percent(point.certified or 0) for point in audit.curve)])
    note = f"The rest of this page is about {result.recipe.model}. Each of the other models has a report of its own."
    chart = Chart(partial(charts.accuracies, audits), "curves")
    links = [(name, f"{other.recipe.model}: {_verdict(other)}") for name, other in companions.items()]
    sections = [Section("Side by side", note, table, [chart], links=links, id="side-by-side", printed=False)]
    note = (
        "The pictures show each model's saliency map and its counterfactual, which is the image moved along the "
        "gradient three times as far as it takes to change the answer."
    )
    return sections + [Section("How each model explains itself", note, strips=result.strips)] * bool(result.strips)


def _comparison(result: schema.StoredComparison) -> Page:
    bounded, models = bool(result.recipe.eps), dict.fromkeys(score.model for score in result.scores)
    headline = (
        f"This compares {_count(len({score.attack for score in result.scores}), 'attack')} on "
        f"{_count(len(models), 'model')} and {_count(result.images, 'image')}, "
        f"{'at' if bounded else 'seeking the smallest perturbation in'} {_threat(result)}."
    )
    curves = [Chart(partial(charts.success, [s for s in result.scores if s.model == m]), caption=m) for m in models]
    note = "The figures count the images that a model had right. Every success was checked on the unmodified model."
    note += " Each attack stopped at its first success, and the medians are over the images that it broke." * bounded
    sections = [
        Section("Attacks", note, tables.score_table(result.scores), id="scores", text_columns=2),
        Section("Success against queries", charts=curves),
    ]
    if result.transfers:
        note = (
            "Each figure is the share of the images that both models had right on which an example made on the "
            "row's model fools the column's, after the column's own preprocessing."
        )
        note += " For this table, the attacks ran on past their first success." * bounded
        table = tables.transfer_table(result.transfers)
        sections.append(Section("Transfer", note, table, id="transfers", text_columns=2))
    return Page(headline, [], sections, curves)


def _explanation(result: schema.StoredExplanation) -> Page:
    images, sentences, sections = _count(result.images - len(result.unjudged), "image"), [], []
    if ranking := result.ranking:
        control = next((standing.rank for standing in ranking if standing.method == "random"), math.inf)
        sentences.append(f"On {images}, {ranking[0].method} ranks first.")
        if worse := [each.method for each in ranking if each.rank >= control and each.method != "random"]:
            sentences.append(f"A random map does at least as well as {', '.join(worse)}.")
        note = "The table gives means and their standard errors. The rank is the mean over the faithfulness metrics"
        note += ", and the random map is a control." if control < math.inf else "."
        ranks = [(standing.method, [standing.rank]) for standing in ranking]
        chart = Chart(partial(charts.bars, "Mean rank (lower is better)", [""], ranks))
        sections.append(Section("Ranking", note, scoring.table(ranking), [chart]))
    if leak := result.leak:
        sentences.append(leak.verdict)
        note = (
            f"The dynamic genetic algorithm ran twice at L∞ ≤ {format_eps(leak.eps)} with {leak.budget:,} queries, on "
            f"the same {_count(leak.images, 'image')} and seeds. "
            "An image that is not broken counts as the whole budget and all its pixels."
        )
        gaps = {"images broken": leak.broken, "queries": leak.queries, "pixels changed": leak.pixels}
        pairs = [(name, [v / (max(g.guided, g.blind) or 1) for v in (g.guided, g.blind)]) for name, g in gaps.items()]
        sides = "with the explanation", "without"
        chart = Chart(partial(charts.bars, "Share of the larger of the two", sides, pairs))
        sections.append(Section("What the explanation gives away, as means per image", note, leak.table(), [chart]))
    main = sections[0].charts if sections else []
    sections.append(Section("Pictures", "In a map, brighter means more evidence for the class.", strips=result.gallery))
    if result.counterfactuals:
        note = (
            "The pictures follow the path x - t f(x) grad f(x), where f is the answer's margin over the other class. "
            "In a network trained with hkr, this path follows the optimal transport between the classes."
        )
        sections.append(Section("What would have to change", note, strips=result.counterfactuals))
    return Page(" ".join(sentences) or f"This explains {images} with {', '.join(result.methods)}.", [], sections, main)


def _universal(result: schema.StoredUniversal) -> Page:
    own, names = result.verdicts[0], {number: name.split(",")[0] for number, name in result.class_names.items()}
    headline = (
        f"{'A generator of perturbations' if result.per_image else 'One perturbation'} at {_threat(result)} changes "
        f"the answer on {percent(own.perturbed.fooling_rate)} of "
        f"{_count(own.images, 'image' if result.fitted_on is None else 'held-out image')} (95% interval "
        f"{_interval(*own.interval)}); random noise of the same size does so on {percent(own.noise.fooling_rate)}."
    )
    facts = [("Method", result.recipe.attack)]
    if result.target is not None and own.perturbed.target_rate is not None:
        facts.append((f"Sent to {names[result.target]}", percent(own.perturbed.target_rate)))
    if result.fitted_on is not None:
        facts.append(("Fitted on", f"{_count(result.fitted_on, 'image')} in {result.seconds:.0f} s"))
    rates = [(v.model, [v.perturbed.fooling_rate, v.noise.fooling_rate]) for v in result.verdicts]
    chart = Chart(partial(charts.bars, "Fooling rate", ["perturbation", "random noise"], rates))
    accuracies = "Clean accuracy", "Perturbed", "With noise"
    table = [["Model", "Fooled", "Fooled by noise", *accuracies, "Sent to the target class"]]
    for v, (model, fooled) in zip(result.verdicts, rates, strict=True):
        shares = *fooled, v.clean_accuracy, v.perturbed.accuracy, v.noise.accuracy, v.perturbed.target_rate
        table.append([model, *map(_percent_if_known, shares)])
    changed = max(1, round(own.perturbed.fooling_rate * own.images))
    went = [[names[number], f"{count:,}", percent(count / changed)] for number, count in own.destinations]
    note = (
        "A model is fooled if its answer changes, whether or not that answer was right. "
        "Other models see the images after their own preprocessing."
    )
    sections = [
        Section("Fooling rate", note, _filled(table), [chart]),
        *[Section("Where the changed answers went", "", [["Class", "Images", "Share"], *went])] * bool(went),
        Section("Pictures", strips=result.gallery),
    ]
    return Page(headline, facts, sections, [chart])


def _training(result: schema.StoredTraining) -> Page:
    before, after, method = result.before, result.after, result.recipe.attack
    headline = (
        f"After {method} training, robust accuracy at {_threat(result)} on {_count(result.images, 'held-out image')} "
        f"goes from {percent(before.robust_accuracy)} to {percent(after.robust_accuracy)}, and clean accuracy from "
        f"{percent(before.clean_accuracy)} to {percent(after.clean_accuracy)}."
    )
    if collapse := next((finding for finding in result.warnings if finding.code == "collapse"), None):
        headline = f"The {method} training ended in a collapse. {collapse.cause} Its accuracy is no sign of robustness."
    facts = [("Trained on", _count(result.trained_on, "image")), ("Time", f"{result.seconds:,.0f} s")]
    table = [["", "Clean accuracy", "Robust accuracy", "95% interval"]] + [
        [name, percent(audit.clean_accuracy), percent(audit.robust_accuracy), _interval(*audit.interval)]
        for name, audit in (("before", before), ("after", after))
    ]
    is_game = any(metrics.by == "attacker" for metrics in result.history)
    attacker = "the newest perturbation" if is_game else "PGD-10"
    curves = [Chart(partial(charts.training, result, attacker))]
    if any(metrics.rho_adv is not None for metrics in result.history):
        curves.append(Chart(partial(charts.rho, result)))
    note = (
        "These curves are measured on a few validation images, which were neither trained nor audited on. "
        f"Accuracy under {attacker} is usually higher than the audit's."
    )
    sections = [
        Section("The audits", "Each audit ran new attacks, and its robust accuracy is an upper bound.", table),
        Section("After each move" if is_game else "After each epoch", note, charts=curves),
    ]
    return Page(headline, facts, sections, curves[:1], gated=("Robust accuracy", after.robust_accuracy))


def _certificate(result: schema.StoredCertificate) -> Page:
    claim = (
        f"proven {'right' if result.labelled else 'to keep its answer'} on {percent(result.certified_accuracy)} of "
        f"{_count(result.images, 'image')} at {_threat(result)}"
    )
    facts = [("Clean accuracy", percent(result.clean_accuracy))] if result.labelled else []
    facts.append(("Median radius", f"{result.median_radius:.3g}"))
    if smoothing := result.smoothing:
        headline = f"The smoothed model is {claim}, with {smoothing.confidence:.4g} confidence for each."
        note = (
            f"Randomised smoothing certifies the majority vote under Gaussian noise with sigma {smoothing.sigma:g}, "
            f"estimated from {smoothing.samples:,} samples. It proves nothing about the model run once, without noise."
        )
    else:
        headline = f"The model is {claim}."
        note = "This is a lower bound on robust accuracy, computed from the singular values of the weights."
        facts.append(("Lipschitz bound of the features", f"{result.slope:.4g}"))
    table = [["L2 radius", "Certified"], *([format_eps(eps), percent(share)] for eps, share in result.accuracies)]
    curve = [Chart(partial(charts.certified, result.curve))]
    sections = [Section("Certified accuracy", note, table, curve)]
    return Page(headline, facts, sections, curve, gated=("Certified accuracy", result.certified_accuracy))


PAGES: dict[str, Callable[[Any], Page]] = {
    "compare": _comparison,
    "explain": _explanation,
    "universal": _universal,
    "train": _training,
    "certify": _certificate,
}


def _threat(result: Stored) -> str:
    norm = NORM_NAMES.get(result.recipe.norm, result.recipe.norm)
    return f"{norm} ≤ {format_eps(result.recipe.eps[-1])}" if result.recipe.eps else norm


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _interval(low: float, high: float) -> str:
    return f"{percent(low)} to {percent(high)}"


def _percent_if_known(share: float | None) -> str:
    return "" if share is None else percent(share)


def _present(values: Mapping[str, object]) -> Pairs:
    return [(name, str(value)) for name, value in values.items() if value]


def _filled(table: Table) -> Table:
    """Without the columns that have only a heading."""
    return [list(row) for row in zip(*(column for column in zip(*table, strict=True) if any(column[1:])), strict=True)]
