"""Ranking the methods for a model, and `feint.score_explanations`."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from feint.core import random
from feint.core.classifier import Model, as_classifier
from feint.core.text import markdown_table
from feint.errors import InputError
from feint.explaining import metrics as measures
from feint.explaining.batch import ExplainedBatch, Lens, require_gradcam, warn_of
from feint.explaining.methods import Explainer, Method

# Each metric, and whether higher is better.
METRICS = {
    "deletion": False,
    "insertion": True,
    "mufidelity": True,
    "mufidelity-uniform": True,
    "stability-l2": False,
    "stability-unit": False,
    "stability-spearman": False,
    "smoothgrad-distance": False,
    "smoothgrad-distance-unit": False,
    "complexity": False,
}
USUAL = tuple(metric for metric in METRICS if metric != "mufidelity-uniform")
FAITHFULNESS = "deletion", "insertion", "mufidelity", "mufidelity-uniform"


@dataclass(frozen=True)
class Standing:
    """A method's means over the images, their standard errors, and its mean rank, from 1."""

    method: str
    rank: float
    means: dict[str, float]
    errors: dict[str, float]


@dataclass
class Scorecard:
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

    def add(self, question: ExplainedBatch, maps: Mapping[str, Tensor], explainers: Mapping[str, Explainer]) -> None:
        """Maps without an explainer get no stability. Images for which the model has no answer are left out."""
        if not (answered := question.answers >= 0).any():
            return
        question, maps = question.only(answered), {name: own[answered] for name, own in maps.items()}
        curves = cache(lambda: measures.Curves(question, self.scale))
        fidelity = cache(lambda baseline: measures.Fidelity(question, baseline))
        settings = next(iter(explainers.values()), Explainer())

        @cache
        def named(method: Method) -> Tensor:
            return maps[method] if method in explainers else question.maps(replace(settings, method=method))

        for name, own in maps.items():
            found = self._stabilities(question, own, explainers[name]) if name in explainers else {}
            for metric in self.metrics:
                if metric in ("deletion", "insertion"):
                    found[metric] = curves().area(own, inserting=metric == "insertion")
                elif metric.startswith("mufidelity"):
                    found[metric] = fidelity("uniform" if metric.endswith("uniform") else "zero").of(own)
                elif metric.startswith("smoothgrad") and name == "saliency":
                    found[metric] = measures.distance(own, named("smoothgrad"), unit=metric.endswith("unit"))
                elif metric == "complexity":
                    found[metric] = measures.complexity(own)
                if metric in found:
                    earlier = self.values[name].get(metric, torch.empty(0))
                    self.values[name][metric] = torch.cat([earlier, found[metric].cpu()])

    def _stabilities(self, question: ExplainedBatch, maps: Tensor, explainer: Explainer) -> dict[str, Tensor]:
        totals = {name: maps.new_zeros(len(maps)) for name in measures.STABILITIES if name in self.metrics}
        for number, neighbour in enumerate(measures.neighbours(question, self.neighbours if totals else 0)):
            # Fresh noise each time, or a random map would count as perfectly stable.
            other = replace(neighbour, keys=random.derive(neighbour.keys, -2 - number)).maps(explainer)
            for name in totals:
                totals[name] += measures.STABILITIES[name](maps, other) / self.neighbours
        return totals

    @property
    def ranking(self) -> list[Standing]:
        """Best first, by the mean rank on the faithfulness metrics; on the others if there is none of those."""
        means = {name: {m: float(v.nanmean()) for m, v in row.items()} for name, row in self.values.items()}
        shared = [metric for metric in self.metrics if all(metric in row for row in means.values())]
        counted = [metric for metric in shared if metric in FAITHFULNESS] or shared

        def rank(name: str, metric: str) -> int:
            sign = 1 if METRICS[metric] else -1
            return 1 + sum(sign * row[metric] > sign * means[name][metric] for row in means.values())

        standings = [
            Standing(
                name,
                statistics.fmean([rank(name, metric) for metric in counted] or [1]),
                means[name],
                {m: float(v.std() / len(v) ** 0.5) if len(v) > 1 else 0.0 for m, v in row.items()},
            )
            for name, row in self.values.items()
        ]
        return sorted(standings, key=lambda standing: standing.rank)

    def __str__(self) -> str:
        return markdown_table(table(self.ranking))


def table(ranking: Sequence[Standing]) -> list[list[str]]:
    """A header, and a row per method."""
    shown = [metric for metric in METRICS if any(metric in standing.means for standing in ranking)]
    rows = [["method", "rank", *(f"{metric} {'↑' if METRICS[metric] else '↓'}" for metric in shown)]]
    for standing in ranking:
        means, errors = standing.means, standing.errors
        cells = [f"{means[m]:.3g} ± {errors[m]:.1g}" if m in means else "" for m in shown]
        rows.append([standing.method, f"{standing.rank:.1f}", *cells])
    return rows


def explainers_for(
    question: ExplainedBatch, methods: Sequence[str] | None, settings: Explainer, control: bool
) -> dict[str, Explainer]:
    """By name; every method that the model allows if none is named. The control is a random map."""
    names = [*(methods or settings.available(question.evaluator)[:-1]), *["random"] * control]
    wanted = [replace(settings, method=name) for name in names]  # type: ignore[arg-type]
    explainers: dict[str, Explainer] = {explainer.resolved(question.evaluator): explainer for explainer in wanted}
    require_gradcam(settings.layer, explainers)
    return explainers


def score_explanations(
    model: Model,
    images: Any,
    methods: Sequence[str] | Mapping[str, Any] | None = None,
    *,
    metrics: Sequence[str] = USUAL,
    classes: Any = None,
    layer: str | None = None,
    neighbours: int = 5,
    scale: measures.Scale = "probability",
    seed: int = 0,
    device: str | torch.device | None = None,
) -> Scorecard:
    """Score methods by name, beside a random map, or maps (N, H, W) of your own, given by name in a dict."""
    card, lens = Scorecard(metrics, neighbours, scale), Lens(as_classifier(model, device), seed)
    names, blank = [methods] if isinstance(methods, str) else methods, Counter[str]()
    for block in lens.blocks(images, classes):
        with lens.on(block) as question:
            if isinstance(names, Mapping):
                explainers, maps = {}, {name: _given(own, block.indices, question) for name, own in names.items()}
            else:
                explainers = explainers_for(question, names, Explainer(layer=layer), control=True)
                maps = {name: question.maps(explainer) for name, explainer in explainers.items()}
            card.add(question, maps, explainers)
            blank += question.blank(maps)
    warn_of(blank)
    return card


def _given(maps: Any, indices: Tensor, question: ExplainedBatch) -> Tensor:
    maps = torch.as_tensor(maps).detach()
    if maps.shape[1:] != question.images.shape[2:] or len(maps) <= indices.max():
        raise InputError(f"Maps must have the shape (N, H, W) of the images, not {tuple(maps.shape)}.")
    return maps[indices].to(question.images)
