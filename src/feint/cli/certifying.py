"""Carrying out `feint certify`."""

import torch

from feint.cli import loading, options
from feint.cli.ending import conclude, gate
from feint.cli.request import Request
from feint.core.files import write_whole
from feint.core.norms import L2
from feint.core.threat import Threat
from feint.lipschitz.certificates import Certificate, certificates
from feint.lipschitz.smoothing import Smoothing
from feint.runs import store as output
from feint.runs.progress import counting
from feint.runs.schema import StoredCertificate

CURVE_POINTS = 200


def run_certify(request: Request, smoothing: Smoothing | None) -> None:
    bounds = sorted({Threat(L2, eps).eps or 0 for eps in options.numbers(request.eps, "--eps") or ()})
    threshold, sets = options.share(request.fail_under, "--fail-under"), loading.data_sets(request, [request.model])
    data, method = sets[request.model], "smoothing" if smoothing else "lipschitz"
    settings = vars(smoothing) if smoothing else {}
    recipe = loading.recipe(request, sets, norm=L2.name, eps=tuple(bounds), attack=method, settings=settings)
    folder, parts = loading.free_folder(request, recipe), []
    errors: list[str] = []
    with counting("certify", len(data)) as advance:
        for batch, part in certificates(
            data.classifier, data.batches(), smoothing, request.seed, data.watch(request.allow_chance)
        ):
            parts.append(part)
            errors += batch.errors or ()
            advance(len(batch))
    found, names = Certificate.join(parts), list(map(data.name, data.indices))
    output.claim(folder, recipe)
    predictions = ["" if number < 0 else data.class_name(number) for number in found.prediction.tolist()]
    rows = zip(data.indices, names, found.labels.tolist(), predictions, found.radius.tolist(), errors, strict=True)
    header = "index", "name", "label", "prediction", "radius", "error"
    write_whole(folder / "images.csv", output.csv_text([header, *rows]))
    radii = found.radius.clamp(max=1e30)
    stored = StoredCertificate(
        recipe=recipe,
        images=len(data),
        clean_accuracy=found.clean_accuracy,
        certified_accuracy=found.accuracy_at(bounds[-1]),
        median_radius=float(radii.median()),
        labelled=data.labels is not None,
        slope=found.slope,
        smoothing=smoothing,
        accuracies=[(eps, found.accuracy_at(eps)) for eps in bounds],
        curve=[
            (eps, found.accuracy_at(eps))
            for eps in torch.linspace(0, 1.01 * float(radii.max()) + 1e-9, CURVE_POINTS).tolist()
        ],
        unjudged=data.unjudged(errors),
        **loading.origin(request, data.classifier),
    )
    conclude(folder, stored)
    gate(stored.certified_accuracy, threshold)
