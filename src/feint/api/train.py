"""`feint.train`."""

import copy
import time
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from feint.api.results import common_fields, labels_and_method, of_inputs, published
from feint.core.classifier import Classifier, choose_device
from feint.core.findings import Unjudged
from feint.core.geometry import Geometry
from feint.core.numbers import number
from feint.core.settings import by_name
from feint.data.classes import UNKNOWN, whole_number
from feint.data.memory import MemorySource
from feint.data.sources import Source
from feint.engine.evaluator import Evaluator
from feint.engine.signature import signature
from feint.errors import InputError
from feint.runs.config import Config, data_set, refuse_unless
from feint.runs.progress import Progress
from feint.runs.schema import Accuracies, StoredTraining
from feint.runs.store import Store
from feint.training import METHODS, Objective
from feint.training.fit import MOST_AUDITED, NEW, Plan, Trained, launched, new_network, train_copy

AUDITED_AT_ONCE = 256  # beside the training images


def train(
    model: Any,
    images: Any,
    labels: Any = None,
    method: str | Objective | None = None,
    *,
    norm: str = "linf",
    eps: float | str = 8 / 255,
    epochs: int | None = None,
    batch: int = 128,
    rate: float | str | None = None,
    augment: bool = False,
    test: Any = None,
    holdout: float | str | None = None,
    **options: Any,
) -> Trained:
    """Train a copy of the model, or a network such as "new:lenet", by default with PGD.

    `rate` is the highest learning rate. docs/training.md describes each argument.
    """
    config = Config.of("train", options)
    labels, method = labels_and_method(labels, method, "pgd")
    objective = method if isinstance(method, Objective) else by_name(method, METHODS, "method")
    rate, eps = None if rate is None else number(rate, "rate"), number(eps, "eps")
    plan = Plan.of(
        objective, norm, eps, model=model, epochs=epochs, batch=batch, rate=rate, augment=augment, seed=config.seed
    )
    unsplit = config.model_copy(update={"split": None}) if isinstance(images, str | Path) else config
    source = unsplit.source(images, labels, train=True, beside=test)
    if test is None and isinstance(source, Source) and (len(source.splits) > 1 or config.split is not None):
        test = images
    refuse_unless(test is None, "holding images back, which test or a held-out split of DATA replaces", holdout=holdout)
    is_new = isinstance(model, str) and model.startswith(NEW)
    classifier = _new(config, model, source) if is_new else config.model(model)
    data = config.data_set(source, classifier)
    if data.class_names is not None and classifier.class_names is None:
        data.classifier = classifier = copy.copy(classifier)
        classifier.class_names = list(data.class_names)
    learning, judging = config.held_out(data, test, 0.1 if holdout is None else holdout, MOST_AUDITED)
    for part in (data, judging):
        if not part.labelled:
            raise InputError(f"Training needs labels, and so does its test; {part.spec} has none.")

    @cache
    def recipe() -> Any:
        settings = objective.settings() | {name: float(value) for name, value in vars(plan.schedule).items()}
        settings |= {"judged_on": judging.fingerprint()[:16]}
        threat = {"norm": plan.threat.norm.name, "eps": [plan.threat.eps]}
        return config.recipe("train", data, attack=objective.name, settings=settings, **threat)

    def write(folder: Path) -> StoredTraining:
        assert trained.before is not None and trained.after is not None
        warnings = dict.fromkeys([*of_inputs(learning, unjudged), *trained.warnings, *trained.after.warnings])
        left_out = unjudged + judging.unjudged(trained.after.errors)
        return StoredTraining(
            **common_fields(config, recipe(), judging, left_out, warnings, **config.origin(trained.model)),
            trained_on=trained.trained_on,
            before=Accuracies.model_validate(trained.before, from_attributes=True),
            after=Accuracies.model_validate(trained.after, from_attributes=True),
            history=trained.history,
            seconds=seconds,
        )

    def held_out() -> Any:
        return (block for batch in judging.batches() for block in batch.blocks(AUDITED_AT_ONCE))

    with launched() as accelerator:
        store, is_main = None if config.out is None else Store.locate(config, recipe()), accelerator.is_main_process
        with store.claimed() if store and is_main else nullcontext():
            if store and is_main and classifier.access == "gradients":
                sample = data.sample()
                store.require_same_model(signature(Evaluator(classifier, sample, judges=False), sample))
            accelerator.wait_for_everyone()
            unjudged, start = list[Unjudged](), time.perf_counter()
            with Progress(objective.name, 1, config.progress and is_main) as progress:
                batches, checkpoint = learning.readable(unjudged), store.checkpoint() if store else None
                trained = train_copy(accelerator, classifier, batches, held_out, plan, checkpoint, progress.advance)
            seconds = time.perf_counter() - start
            return published(trained, store, write) if is_main else trained


def _new(config: Config, spec: str, source: Source | MemorySource) -> Classifier:
    """A network for the data's classes, at the size of its first image unless `size` says otherwise."""
    needed = "a trained MODEL; a new network starts from random weights"
    refuse_unless(False, needed, weights=config.weights, weights_key=config.weights_key)
    names = config.class_names
    if isinstance(source, MemorySource):
        labels = data_set(source, Classifier(nn.Identity())).labels
        count = len(names) if names else 2 if labels is None else max(2, int(labels.max()) + 1)
    else:
        texts, names = set(source.labels or "01"), list(names or source.class_names or ()) or None
        if names is None and None in map(whole_number, texts):
            names = sorted(texts)
        count = len(names) if names else 1 + max(whole_number(text) or 0 for text in texts)
    if not 2 <= count <= UNKNOWN:
        raise InputError(f"A new network can have from 2 to {UNKNOWN:,} classes, but the labels make {count:,}.")
    stand_in = Classifier(nn.Identity(), class_names=names or list(map(str, range(count))))
    channels, height, width = data_set(source, stand_in).shape
    size = config.size or (height, width)
    classifier = Classifier(
        new_network(spec, torch.Size([channels, *size]), count, config.seed),
        mean=config.mean,
        std=config.std,
        class_names=names,
        geometry=Geometry(channels, size, size),
        precision=config.precision or "auto",
    )
    classifier.spec = spec
    if config.on_load is not None:
        config.on_load([classifier])
    return classifier.to(choose_device(config.device or "auto"))
