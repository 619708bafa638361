"""The figures of a result, in the form in which they are stored."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from feint.core.findings import Unjudged
from feint.core.result import UNJUDGED, Result, Status, median, wilson_interval
from feint.data.dataset import DataSet
from feint.runs.schema import ClassScore, CurvePoint
from feint.runs.tables import Score

CURVE_POINTS = 200


def figures(result: Result, unjudged: list[Unjudged], class_name: Callable[[int], str]) -> dict[str, Any]:
    statuses = Counter(result.status)
    return {
        "images": len(result),
        "clean_accuracy": result.clean_accuracy,
        "robust_accuracy": result.robust_accuracy,
        "interval": result.interval,
        "success_rate": _finite(result.success_rate),
        "median_distance": None if result.eps else _finite(result.median_distance),
        "rho_adv": None if result.eps else _finite(result.rho_adv),
        "statuses": {status.value: statuses[status] for status in Status},
        "curve": list(_curve(result)),
        "classes": list(_classes(result, class_name)),
        "stages": [stage for stage in result.stages if stage.passes],
        "warnings": result.warnings,
        "unjudged": unjudged[:100],
        "access": result.access,
        "mean_queries": _finite(float(result.queries[result.has(Status.BROKEN)].cpu().double().mean())),
        "forward_passes": result.forward_passes,
        "backward_passes": result.backward_passes,
    }


def table(result: Result, data: DataSet) -> Iterator[list]:
    """The rows of images.csv."""

    def named(classes: torch.Tensor) -> list[str]:
        return [data.class_name(number) if number >= 0 else "" for number in classes.tolist()]

    def sizes(distances: torch.Tensor) -> list[object]:
        return [float(f"{value:.7g}") if math.isfinite(value) else None for value in distances.tolist()]

    columns: dict[str, Sequence[object]] = {
        "index": data.indices,
        "name": list(map(data.name, data.indices)),
        "status": [status.value for status in result.status],
        "label": result.labels.tolist(),
        "label_name": named(result.labels),
        "clean_prediction": named(result.clean_prediction),
        "prediction": named(result.prediction),
        "distance": sizes(result.distance),
        "saved_distance": sizes(result.grid_distance),
        "found_by": result.found_by,
        "queries": result.queries.tolist(),
        "gradients": result.gradients.tolist(),
        "checks": result.checks.tolist(),
        "error": result.errors,
    }
    yield list(columns)
    yield from map(list, zip(*columns.values(), strict=True))


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _curve(result: Result) -> Iterator[CurvePoint]:
    bounds = list(result.eps)
    if not bounds:
        found = result.distance[result.has(Status.BROKEN)].unique().tolist()
        bounds = found[:: -(-len(found) // CURVE_POINTS) or 1] + found[-1:]
    is_proven = result.certified_at(min(filter(None, bounds), default=0)) > 0
    for eps in sorted({0.0, *bounds}):
        low, high = wilson_interval(accuracy := result.accuracy_at(eps), len(result))
        certified = result.certified_at(eps) if is_proven else None
        yield CurvePoint(eps=eps, accuracy=accuracy, low=low, high=high, certified=certified)


def _classes(result: Result, class_name: Callable[[int], str]) -> Iterator[ClassScore]:
    standing = result.standing(result.eps[-1] if result.eps else result.median_distance)
    images, correct, robust = (Counter(result.labels[rows].tolist()) for rows in (..., result.correct, standing))
    for label, count in sorted(images.items()):
        name = class_name(label)
        yield ClassScore(label=label, name=name, images=count, correct=correct[label], robust=robust[label])


def score(model: str, attack: str, result: Result) -> Score:
    """One line of a comparison."""
    attacked = result.correct & result.has(Status.BROKEN, Status.SURVIVED, *UNJUDGED)
    broken, count = result.correct & result.has(Status.BROKEN), int(attacked.sum())
    spent, times = result.queries[broken].unique(return_counts=True)
    curve = [(queries, total / count) for queries, total in zip(spent.tolist(), times.cumsum(0).tolist(), strict=True)]
    return Score(
        model=model,
        attack=attack,
        clean_accuracy=result.clean_accuracy,
        attacked=count,
        success_rate=int(broken.sum()) / count if count else None,
        median_distance=_finite(median(result.distance[broken]) if result.eps else result.median_distance),
        median_queries=_finite(median(result.queries[broken])),
        mean_passes=int((result.queries + result.gradients)[attacked].sum()) / count if count else None,
        seconds=sum(stage.seconds for stage in result.stages),
        curve=curve[: -1 : len(curve) // 200 + 1] + curve[-1:],
    )
