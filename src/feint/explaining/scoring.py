"""Ranking the methods for a model."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch import Tensor

from feint.core import random
from feint.core.result import Reported
from feint.core.text import markdown_table
from feint.errors import InputError
from feint.explaining import metrics as measures
from feint.explaining.batch import ExplainedBatch, require_gradcam
from feint.explaining.methods import Explainer

FAITHFULNESS = "deletion", "insertion", "mufidelity", "mufidelity-uniform"
METRICS = *FAITHFULNESS, *measures.STABILITIES, "smoothgrad-distance", "smoothgrad-distance-unit", "complexity"
HIGHER_IS_BETTER = "insertion", "mufidelity", "mufidelity-uniform"
USUAL = tuple(metric for metric in METRICS if metric != "mufidelity-uniform")


@dataclass(frozen=True)
class MethodScore:
    """A method's means over the images, their standard errors, and its mean rank, from 1."""

    method: str
    rank: float
    means: dict[str, float]
    errors: dict[str, float]


@dataclass
class Scorecard(Reported):
    """Fills in a block at a time. `values[method][metric]` has one entry per image."""

    metrics: Sequence[str] = USUAL
    neighbours: int = 5
    scale: measures.Scale = "probability"
    values: dict[str, dict[str, Tensor]] = field(default_factory=lambda: defaultdict(dict), repr=False)

    def __post_init__(self) -> None:
        if unknown := [metric for metric in self.metrics if metric not in METRICS] or not self.metrics:
            raise InputError(f"Unknown metric {unknown}; choose from {', '.join(METRICS)}.")
        if self.neighbours < 1 or self.scale not in ("probability", "logit"):
            raise InputError("neighbours must be at least 1, and scale 'probability' or 'logit'.")

    def add(self, explained: ExplainedBatch, maps: Mapping[str, Tensor], explainers: Mapping[str, Explainer]) -> None:
        """Maps without an explainer get no stability. Images for which the model has no answer are left out."""
        if not (answered := explained.answers >= 0).any():
            return
        explained, maps = explained.only(answered), {name: own[answered] for name, own in maps.items()}
        curves = cache(lambda: measures.curve_areas(explained, self.scale))
        fidelity = cache(lambda baseline: measures.fidelity(explained, baseline))
        smoothgrad = replace(next(iter(explainers.values()), Explainer()), method="smoothgrad")
        smoothed = cache(lambda: maps["smoothgrad"] if "smoothgrad" in explainers else explained.maps(smoothgrad))
        for name, own in maps.items():
            found = self._stabilities(explained, own, explainers[name]) if name in explainers else {}
            for metric in self.metrics:
                if metric in ("deletion", "insertion"):
                    found[metric] = curves()(own, metric == "insertion")
                elif metric.startswith("mufidelity"):
                    found[metric] = fidelity("uniform" if metric.endswith("uniform") else "zero")(own)
                elif metric.startswith("smoothgrad") and name == "saliency":
                    found[metric] = measures.distance(own, smoothed(), unit=metric.endswith("unit"))
                elif metric == "complexity":
                    found[metric] = measures.complexity(own)
                if metric in found:
                    earlier = self.values[name].get(metric, torch.empty(0))
                    self.values[name][metric] = torch.cat([earlier, found[metric].cpu()])

    def _stabilities(self, explained: ExplainedBatch, maps: Tensor, explainer: Explainer) -> dict[str, Tensor]:
        totals = {name: maps.new_zeros(len(maps)) for name in measures.STABILITIES if name in self.metrics}
        for number, neighbour in enumerate(measures.neighbours(explained, self.neighbours if totals else 0)):
            # Fresh noise each time, or a random map would count as perfectly stable.
            other = replace(neighbour, keys=random.derive(neighbour.keys, -2 - number)).maps(explainer)
            for name in totals:
                totals[name] += measures.STABILITIES[name](maps, other) / self.neighbours
        return totals

    @property
    def ranking(self) -> list[MethodScore]:
        """Best first, by the mean rank on the faithfulness metrics; on the others if there is none of those."""
        means = {name: {m: float(v.nanmean()) for m, v in row.items()} for name, row in self.values.items()}
        shared = [metric for metric in self.metrics if all(metric in row for row in means.values())]
        counted = [metric for metric in shared if metric in FAITHFULNESS] or shared

        def rank(name: str, metric: str) -> int:
            sign = 1 if metric in HIGHER_IS_BETTER else -1
            return 1 + sum(sign * row[metric] > sign * means[name][metric] for row in means.values())

        scores = []
        for name, row in self.values.items():
            mean_rank = statistics.fmean([rank(name, metric) for metric in counted] or [1])
            errors = {m: float(v.std() / len(v) ** 0.5) if len(v) > 1 else 0.0 for m, v in row.items()}
            scores.append(MethodScore(name, mean_rank, means[name], errors))
        return sorted(scores, key=lambda score: score.rank)

    def __str__(self) -> str:
        return markdown_table(table(self.ranking))


def table(ranking: Sequence[MethodScore]) -> list[list[str]]:
    """A header, and a row per method."""
    shown = [metric for metric in METRICS if any(metric in score.means for score in ranking)]
    rows = [["method", "rank", *(f"{metric} {'↑' if metric in HIGHER_IS_BETTER else '↓'}" for metric in shown)]]
    for score in ranking:
        means, errors = score.means, score.errors
        cells = [f"{means[m]:.3g} ± {errors[m]:.1g}" if m in means else "" for m in shown]
        rows.append([score.method, f"{score.rank:.1f}", *cells])
    return rows


def explainers_for(
    explained: ExplainedBatch, methods: Sequence[str] | None, settings: Explainer, control: bool
) -> dict[str, Explainer]:
    """The explainers by name: every method that the model allows if none is named. The control is a random map."""
    names = [*(methods or settings.available(explained.evaluator)[:-1]), *["random"] * control]
    wanted = [replace(settings, method=name) for name in names]  # type: ignore[arg-type]
    explainers: dict[str, Explainer] = {explainer.resolved(explained.evaluator): explainer for explainer in wanted}
    require_gradcam(settings.layer, explainers)
    return explainers
