"""The sheet of `feint explain`."""

from feint.explaining.scoring import table
from feint.report import wording
from feint.report.sheet import Section, Sheet, unjudged_sections
from feint.runs.schema import StoredExplanation


def explanation_sheet(result: StoredExplanation) -> Sheet:
    count = result.images - len(result.unjudged)
    images = f"{count:,} image{'s' * (count != 1)}"
    headline, sections = f"{images} explained by {', '.join(result.methods)}.", []
    if ranking := result.ranking:
        control = next(standing.rank for standing in ranking if standing.method == "random")
        worse = [standing.method for standing in ranking if standing.rank >= control and standing.method != "random"]
        headline = f"On {images}, {ranking[0].method} ranks first."
        headline += f" No better than a random map: {', '.join(worse)}." if worse else ""
        note = (
            "Means and their standard errors. The rank is the mean over the faithfulness metrics; random is a control."
        )
        sections.append(Section("Ranking", note, table(ranking)))
    if leak := result.leak:
        headline = leak.verdict if not ranking else f"{headline} {leak.verdict}"
        note = (
            f"The dynamic genetic algorithm at L∞ ≤ {wording.format_eps(leak.eps)} with {leak.budget:,} queries, "
            f"on the same {leak.images:,} images and seeds. "
            "One that is not broken counts as the whole budget and all its pixels."
        )
        sections.append(Section("What the explanation gives away, as means per image", note, leak.table()))
    sections.append(Section("Pictures", "In a map, brighter is more evidence for the class.", strips=result.gallery))
    if result.counterfactuals:
        note = "The path x - t f(x) grad f(x), where f is the answer's lead over the other class. In a network trained "
        note += "with hkr it follows the transport between the classes."
        sections.append(Section("What would have to change", note, strips=result.counterfactuals))
    return Sheet(headline, [], sections + unjudged_sections(result.unjudged))
