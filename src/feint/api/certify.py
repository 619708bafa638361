"""`feint.certify`."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from feint.api.results import common_fields, given, of_inputs, opened, published
from feint.core.files import csv_text, write_whole
from feint.core.norms import L2
from feint.core.numbers import number, numbers, share
from feint.core.result import median
from feint.core.threat import Threat
from feint.engine.evaluator import Evaluator
from feint.lipschitz.certificates import Certificate, certify_batch
from feint.lipschitz.smoothing import Smoothing
from feint.runs.config import Config, refuse_unless
from feint.runs.progress import Progress
from feint.runs.schema import StoredCertificate
from feint.runs.summary import CURVE_POINTS
from feint.search.diagnosis import NOT_A_NUMBER, UNMOVED, of_answers


def certify(
    model: Any,
    images: Any,
    labels: Any = None,
    *,
    eps: Any = 36 / 255,
    sigma: float | str | None = None,
    samples: int | None = None,
    confidence: float | str | None = None,
    fail_under: float | str | None = None,
    **options: Any,
) -> Certificate:
    """A proven l2 radius per image: from the weights or, with `sigma`, for the model smoothed by that much noise.

    `eps` are the radii at which the report gives the certified accuracy.
    """
    config = Config.of("certify", options)
    bounds = sorted({Threat(L2, each).eps or 0 for each in numbers(eps, "eps")})
    threshold = None if fail_under is None else share(fail_under, "--fail-under")
    refuse_unless(sigma is not None, "sigma", samples=samples, confidence=confidence)
    settings = given(samples=samples, confidence=None if confidence is None else share(confidence, "confidence"))
    smoothing = None if sigma is None else Smoothing(number(sigma, "sigma"), **settings)
    source = config.source(images, labels)
    data = config.data_set(source, classifier := config.model(model))
    method = {"attack": "smoothing" if smoothing else "lipschitz", "settings": vars(smoothing) if smoothing else {}}
    recipe = cache(partial(config.recipe, "certify", data, norm=L2.name, eps=bounds, **method))

    def write(folder: Path) -> StoredCertificate:
        predictions = ["" if each < 0 else data.class_name(each) for each in found.prediction.tolist()]
        names, radii = map(data.name, data.indices), found.radius.clamp(max=1e30)
        rows = zip(data.indices, names, found.labels.tolist(), predictions, found.radius.tolist(), errors, strict=True)
        header = "index", "name", "label", "prediction", "radius", "error"
        write_whole(folder / "images.csv", csv_text([header, *rows]))
        places = torch.linspace(0, 1.01 * float(radii.max()) + 1e-9, CURVE_POINTS).tolist()
        stored = StoredCertificate(
            **common_fields(config, recipe(), data, unjudged, found.warnings),
            clean_accuracy=found.clean_accuracy,
            certified_accuracy=found.accuracy_at(bounds[-1]),
            median_radius=median(radii),
            labelled=data.labelled,
            slope=found.slope,
            smoothing=smoothing,
            accuracies=[(each, found.accuracy_at(each)) for each in bounds],
            curve=[(each, found.accuracy_at(each)) for each in places],
        )
        return stored.concluded(threshold, stored.certified_accuracy, len(unjudged) / len(data))

    with opened(config, recipe) as store:
        evaluator, parts, answers, errors = Evaluator(classifier, data.sample(), seed=config.seed), [], [], list[str]()
        check = config.accuracy_check(evaluator, data)
        with Progress("certify", len(data), config.progress) as progress:
            for batch in data.batches():
                part, answered = certify_batch(evaluator, batch, smoothing, config.seed, check, progress.ahead)
                causes = zip(batch.errors or [""] * len(batch), answered.tolist(), strict=True)
                usual = UNMOVED if evaluator.info.constant else ""
                errors += [error or (NOT_A_NUMBER if answer < 0 else usual) for error, answer in causes]
                parts.append(part)
                answers.append(answered)
                progress.advance(len(batch))
        found, unjudged = Certificate.join(parts), data.unjudged(errors)
        known = found.labels if data.labelled else None
        warnings = of_answers(torch.cat(answers), known, evaluator.classes, config.allow_chance)
        found = replace(found, warnings=[*of_inputs(data, unjudged), *warnings])
        return published(found, store, write)
