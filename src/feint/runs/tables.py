"""The figures of a comparison, and their layout as tables of text."""

from collections.abc import Sequence
from dataclasses import dataclass

from feint.core.text import Table, markdown_table


@dataclass(frozen=True)
class Score:
    """One attack on one model. Rates and distances count the images that the model had right."""

    model: str
    attack: str
    clean_accuracy: float
    attacked: int
    success_rate: float | None
    median_distance: float | None  # with a bound: over the images that were broken
    median_queries: float | None  # over the images that were broken
    mean_passes: float | None
    seconds: float
    curve: list[tuple[int, float]]  # (queries, the share broken within so many)


@dataclass(frozen=True)
class Transfer:
    """Of the `images` that both models had right, the share on which the example made on `source` fools `judge`."""

    attack: str
    source: str
    judge: str
    images: int
    rate: float | None


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def score_table(scores: Sequence[Score]) -> Table:
    headings = ["Model", "Attack", "Attacked", "Success", "Median distance", "Median queries", "Mean passes", "Seconds"]
    forms = {"attacked": ",", "success_rate": ".1%", "median_distance": ".4g"}
    forms |= {"median_queries": ",.0f", "mean_passes": ",.0f", "seconds": ".2f"}
    rows = ([s.model, s.attack, *(_shown(getattr(s, name), form) for name, form in forms.items())] for s in scores)
    return [headings, *rows]


def transfer_table(transfers: Sequence[Transfer]) -> Table:
    """A row for each model that made examples and each attack; a column for each model that judged them."""
    rows: dict[tuple[str, str], list[str]] = {}
    for transfer in transfers:
        rows.setdefault((transfer.source, transfer.attack), []).append(_shown(transfer.rate, ".1%"))
    judges = dict.fromkeys(transfer.judge for transfer in transfers)
    return [["Made on", "Attack", *judges], *([*key, *rates] for key, rates in rows.items())]


def markdown(scores: Sequence[Score], transfers: Sequence[Transfer]) -> str:
    tables = [score_table(scores), transfer_table(transfers)] if transfers else [score_table(scores)]
    return "\n".join(markdown_table(table, 2) for table in tables)
