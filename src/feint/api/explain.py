"""`feint.explain`, and the three functions that run one part of it."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feint.api.results import common_fields, given, labels_and_method, of_inputs, opened, published
from feint.attacks import ATTACKS, DGA
from feint.core.batch import Batch, block_size
from feint.core.files import digest
from feint.core.norms import L0, LINF
from feint.core.numbers import number
from feint.core.result import Reported, Status
from feint.data.dataset import DataSet
from feint.engine.evaluator import Evaluator
from feint.errors import InputError
from feint.explaining.batch import blank_findings, explaining
from feint.explaining.leak import Gap, Leak
from feint.explaining.methods import ONE_PASS, Explainer, Method
from feint.explaining.metrics import Scale
from feint.explaining.scoring import USUAL, Scorecard, explainers_for
from feint.lipschitz.counterfactuals import Counterfactuals, transport
from feint.runs.config import Config, refuse_unless
from feint.runs.maps import MapWriter
from feint.runs.progress import Progress
from feint.runs.schema import StoredExplanation
from feint.search.block import search_block
from feint.search.diagnosis import NOT_A_NUMBER
from feint.search.job import Job

SLOW_BLOCK = 128
SETTINGS = {"samples": "smoothgrad", "noise": "smoothgrad", "steps": "integrated-gradients", "window": "occlusion"}


class Maps(Tensor, Reported):
    """A tensor that shows itself. Whatever is computed from it, or saved of it, is a plain one."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


@dataclass
class Explanation(Reported):
    """What `explain` gives when it is asked for more than one method's maps."""

    maps: dict[str, Tensor] = field(default_factory=dict)
    scores: Any = None  # a Scorecard
    leak: Any = None  # a Leak
    counterfactuals: Any = None  # Counterfactuals


def explain(
    model: Any,
    images: Any,
    method: Any = None,
    *,
    classes: Any = None,
    samples: int | None = None,
    noise: float | str | None = None,
    steps: int | None = None,
    window: int | None = None,
    layer: str | None = None,
    score: bool = False,
    metrics: Sequence[str] | str | None = None,
    neighbours: int | None = None,
    leak: bool = False,
    eps: float | str | None = None,
    queries: int | None = None,
    counterfactual: bool = False,
    **options: Any,
) -> Any:
    """A map (N, H, W) of what each image's class rests on, or an `Explanation` if more than that is asked for.

    docs/explanations.md describes each argument.
    """
    config, score = Config.of("explain", options), score or metrics is not None
    refuse_unless(score, "score", neighbours=neighbours)
    refuse_unless(leak, "leak", eps=eps, queries=queries)
    refuse_unless(not leak, "the maps, not with leak, which measures the layer that feint chooses", layer=layer)
    methods = _words(("all" if score else "auto") if method is None else method)
    noise = None if noise is None else number(noise, "noise")
    settings = given(samples=samples, noise=noise, steps=steps, window=window)
    for name in settings:
        if not score and not {"all", SETTINGS[name]} & {*methods}:
            warnings.warn(f"{name} has no effect here: it is a setting of {SETTINGS[name]}.", stacklevel=2)
    card = Scorecard(_words(metrics or USUAL), **given(neighbours=neighbours)) if score else None
    attack = _leak_job(config, "auto" if methods == ["all"] else methods[0], eps, queries) if leak else None
    explainer = Explainer(**settings, layer=layer)
    found = _run(config, model, config.source(images), classes, methods, explainer, card, attack, counterfactual)
    if len(methods) > 1 or methods == ["all"] or score or leak or counterfactual:
        return found
    return _reported(next(iter(found.maps.values())).as_subclass(Maps), found)


def score_explanations(
    model: Any,
    images: Any,
    methods: Sequence[str] | Mapping[str, Any] | None = None,
    *,
    metrics: Sequence[str] = USUAL,
    classes: Any = None,
    layer: str | None = None,
    neighbours: int = 5,
    scale: Scale = "probability",
    **options: Any,
) -> Scorecard:
    """Score methods by name, beside a random map, or maps (N, H, W) of your own, given by name in a dict."""
    config = Config.of("score_explanations", {"keep_images": False} | options)
    card = Scorecard(_words(metrics), neighbours, scale)
    chosen = methods if isinstance(methods, Mapping) else _words(methods or "all")
    return _reported(card, _run(config, model, config.source(images), classes, chosen, Explainer(layer=layer), card))


def leak(
    model: Any,
    images: Any,
    labels: Any = None,
    explanation: Method | None = None,
    *,
    eps: float | str | None = None,
    queries: int | None = None,
    **options: Any,
) -> Leak:
    """The dynamic genetic algorithm with the model's explanation and with none, on the same images and seeds."""
    config, (labels, method) = Config.of("leak", options), labels_and_method(labels, explanation, "auto")
    found = _run(config, model, config.source(images, labels), leak=_leak_job(config, method, eps, queries))
    return _reported(found.leak, found)


def counterfactuals(model: Any, images: Any, targets: Any = None, **options: Any) -> Counterfactuals:
    """For each image, the change along the gradient that makes the model answer `targets`, or its runner-up."""
    config = Config.of("counterfactuals", {"keep_images": True} | options)
    found = _run(config, model, config.source(images), targets, counterfactual=True)
    return _reported(found.counterfactuals, found)


def _words(names: Any) -> list[str]:
    words = names.split(",") if isinstance(names, str) else list(names)
    if not words or not all(isinstance(word, str) for word in words):
        raise InputError("Methods and metrics are given by name; to explain the labels, pass them as classes=.")
    return [word.strip().lower() for word in words]


def _reported(part: Any, whole: Explanation) -> Any:
    object.__setattr__(part, "report", whole.report)
    return part


def _leak_job(config: Config, method: Any, eps: Any, queries: int | None) -> Job:
    bound, budget = number(0.03 if eps is None else eps, "eps"), 1000 if queries is None else queries
    return Job.of(DGA(explanation=method), "linf", bound, queries=budget, seed=config.seed, others=ATTACKS.values())


def _run(
    config: Config,
    model: Any,
    source: Any,
    classes: Any = None,
    methods: Sequence[str] | Mapping[str, Any] = (),
    explainer: Explainer = Explainer(),  # noqa: B008
    card: Scorecard | None = None,
    leak: Job | None = None,
    counterfactual: bool = False,
) -> Explanation:
    data = config.data_set(source, classifier := config.model(model), classes)
    own = {name: _own_maps(maps, data) for name, maps in methods.items()} if isinstance(methods, Mapping) else {}

    @cache
    def recipe() -> Any:
        settings = {name: str(value) for name, value in vars(explainer).items()}
        settings |= {name: digest(maps) for name, maps in own.items()}
        settings.update(score=repr(card), leak=str(leak and leak.attack.spelling), counterfactual=str(counterfactual))
        threat = {"norm": LINF.name, "eps": leak.eps if leak else [], "queries": leak and leak.threats[0].queries}
        return config.recipe("explain", data, attack=",".join(methods), settings=settings, target=classes, **threat)

    def write(folder: Path) -> StoredExplanation:
        findings = [*of_inputs(data, writer.unjudged), *blank_findings(blank)]
        fields = common_fields(config, recipe(), data, writer.unjudged, findings) | writer.finish(folder)
        ranking = card.ranking if card else []
        return StoredExplanation(**fields, methods=list(found.maps), ranking=ranking, leak=found.leak)

    def kept(values: Tensor, batch: Batch) -> Tensor:
        return values[: None if keeps else 0].to(batch.images.device, copy=not keeps)

    def maps_of(batch: Batch) -> dict[str, Tensor]:
        with explaining(evaluator, batch, batch.targets, seed) as explained:
            names = None if methods == ["all"] else list(methods)
            explainers = explainers_for(explained, names, explainer, card is not None) if methods and not own else {}
            maps = {name: each[batch.indices].to(explained.images) for name, each in own.items()}
            maps |= {name: explained.maps(each) for name, each in explainers.items()}
            silent = explained.answers < 0
            blank.update(+explained.blank(maps))
            if check is not None:
                check(explained.answers, batch.labels)
            if card is not None:
                card.add(explained, maps, explainers)
            writer.add(batch, explained.classes.masked_fill(silent, -1), maps)
        return {name: kept(each.masked_fill(silent.view(-1, 1, 1), torch.nan), batch) for name, each in maps.items()}

    found, blank, seed, keeps = Explanation(scores=card), Counter[str](), config.seed, config.keeps_images(data)
    is_slow = card is not None or not {*methods} <= {"auto", "own", *ONE_PASS}  # the bar moves between blocks
    with opened(config, recipe) as store:
        writer, maps_by_block, paths = MapWriter(None if store is None or own else store.folder, data), [], []
        with writer, Progress("explain", len(data), config.progress) as progress:
            evaluator = Evaluator(classifier, data.sample(), seed=seed, judges=False)
            check = config.accuracy_check(evaluator, data) if data.labelled else None
            batches = data.readable(writer.unjudged, SLOW_BLOCK if is_slow else None)
            for batch in batches if methods or counterfactual else ():
                maps_by_block.append(maps_of(batch))
                if counterfactual:
                    with explaining(evaluator, batch, None, seed) as explained:
                        writer.add_counterfactuals(batch, path := transport(explained, batch.targets))
                    paths.append([kept(values, batch) for values in vars(path).values()])
                progress.advance(len(batch))
        found.maps = {name: torch.cat([maps[name] for maps in maps_by_block]) for name in (maps_by_block or [{}])[0]}
        found.counterfactuals = Counterfactuals(*map(torch.cat, zip(*paths, strict=True))) if paths else None
        found.leak = leak and _measure_leak(config, data, leak)
        unread = [image for image in writer.unjudged if image.cause != NOT_A_NUMBER]  # these have no row in the maps
        for finding in [*blank_findings(blank), *of_inputs(data, unread)] if store is None else ():
            warnings.warn(str(finding), stacklevel=3)
        return published(found, store, write)


def _own_maps(maps: Any, data: DataSet) -> Tensor:
    if (maps := torch.as_tensor(maps).detach()).shape[1:] != data.shape[1:] or len(maps) < data.count:
        raise InputError(f"Maps must have the shape (N, H, W) of the images, not {tuple(maps.shape)}.")
    return maps


def _measure_leak(config: Config, data: DataSet, guided: Job) -> Leak:
    classifier, (threat,), parts = data.classifier, guided.threats, []
    guided.require(data.targets is not None, classifier.access)
    evaluator = guided.evaluator(classifier, data.sample())
    with evaluator.active(config.seed):
        method = Explainer(guided.attack.explanation).resolved(evaluator)  # type: ignore[attr-defined]
    if classifier.opaque and not evaluator.info.explains:
        raise InputError("The model hands out no explanation; a function returns it after its scores.")
    with Progress("leak", 2 * len(data), config.progress) as progress:
        for batch in data.batches(size=block_size(data.shape.numel() * DGA.breadth, classifier.device)):
            costs, attacked = [], True
            for job in (guided, replace(guided, attack=DGA(explanation="none"))):
                side = search_block(job, evaluator, batch, None, progress.ahead)
                pixels = L0.size(side.adversarial - batch.images).where(side.success, batch.images[0, 0].numel())
                costs.append(torch.stack([side.success, side.queries.where(side.success, threat.queries or 0), pixels]))
                attacked = side.has(Status.BROKEN, Status.SURVIVED) & attacked  # type: ignore[assignment]
                progress.advance(len(batch))
            parts.append(torch.stack(costs, 1)[..., attacked].cpu())
    if (table := torch.cat(parts, 2)).shape[2] == 0:
        raise InputError("The model gets none of these images right, so there is nothing to attack.")
    return Leak(method, threat.eps or 0, threat.queries or 0, table.shape[2], *(Gap.of(*pair) for pair in table))
