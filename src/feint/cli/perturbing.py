"""Carrying out `feint universal`."""

import time
from pathlib import Path

import torch
from torch import Tensor

from feint.cli import loading, options
from feint.cli.ending import conclude
from feint.cli.request import Request
from feint.core.checkpoint import CHECKPOINT
from feint.core.classifier import Classifier
from feint.core.digests import digest
from feint.core.files import write_whole
from feint.core.norms import get_norm
from feint.data.files import DataSet
from feint.engine.accuracy import FEWEST_TO_STOP
from feint.errors import InputError
from feint.generators.base import Purpose
from feint.generators.perturbers import Perturber, load_perturbation
from feint.runs import store as output
from feint.runs.pictures import add_strip, magnified, save_picture
from feint.runs.progress import advancing, counting
from feint.runs.schema import Recipe, StoredUniversal, Strip, Unjudged
from feint.search.block import NOT_A_NUMBER
from feint.search.predictor import Predictor
from feint.universals import Method
from feint.universals.api import fit_universal, universal_threat
from feint.universals.judging import TransferEvaluation

SHOWN = 12


def run_universal(request: Request, method: Method, transfer: list[str] | None) -> None:
    threat = universal_threat(request.norm, options.number(request.eps or "", "--eps"))
    sets, others = loading.data_sets(request, [request.model]), loading.other_models(request, transfer)
    data = sets[request.model]
    learning, judging = loading.split_data(request, data)
    settings = method.settings() | {"judged_on": judging.fingerprint()[:16]}
    recipe = loading.recipe(
        request,
        sets,
        norm=threat.norm.name,
        eps=(threat.eps or 0,),
        attack=method.name,
        settings=settings,
        others=others,
    )
    folder, start, target = loading.free_folder(request, recipe), time.perf_counter(), data.one_target()
    unjudged: list[Unjudged] = []
    checkpoint, watch = output.checkpoint(folder, recipe, CHECKPOINT), data.watch(request.allow_chance)
    with advancing(method.name) as advance:
        batches = learning.readable(unjudged)
        found = fit_universal(
            data.classifier, batches, method, threat, target, request.seed, advance, checkpoint, watch
        )
    found.save(folder)
    seconds = time.perf_counter() - start
    _judge(request, recipe, folder, found.perturber, judging, others, unjudged, found.fitted_on, seconds)
    checkpoint.path.unlink()


def run_apply(request: Request, file: Path, transfer: list[str] | None) -> None:
    perturber = load_perturbation(file)
    sets, others = loading.data_sets(request, [request.model]), loading.other_models(request, transfer)
    data, purpose = sets[request.model], perturber.purpose
    perturber.perturb(torch.zeros(1, *data.shape))  # refuses another size before the folder is made
    first = next(data.batches(size=FEWEST_TO_STOP))
    Predictor(data.classifier, request.seed).check(first, data.watch(request.allow_chance))
    settings = {"applied": digest(file.read_bytes())[:16]}
    recipe = loading.recipe(
        request, sets, norm=purpose.norm, eps=(purpose.eps,), attack=purpose.method, settings=settings, others=others
    )
    output.claim(folder := loading.free_folder(request, recipe), recipe)
    _judge(request, recipe, folder, perturber, data, others, [], None, None)


def _judge(
    request: Request,
    recipe: Recipe,
    folder: Path,
    perturber: Perturber,
    data: DataSet,
    others: dict[str, Classifier],
    unjudged: list[Unjudged],
    fitted_on: int | None,
    seconds: float | None,
) -> None:
    jury = TransferEvaluation({request.model: data.classifier} | others, perturber.purpose, request.seed)
    gallery, target = list[Strip](), perturber.purpose.target
    if not perturber.is_per_image:
        picture, factor = magnified(perturber.sample(1, request.seed)[0])
        add_strip(folder, gallery, f"The perturbation × {factor:.3g}", {"": picture})
        save_picture(picture, folder / "perturbation.png", None)
    rows: list[list[object]] = [["index", "name", "label", "clean_prediction", "prediction"]]
    with counting("judging", len(data)) as advance:
        for batch in data.readable(unjudged):
            perturbed = perturber.perturb(batch.images, request.seed)
            if request.save_images:  # what is judged is what is saved
                perturbed = _on_grid(batch.images, perturbed, perturber.purpose)
            before, after, _ = answers = jury.hear(batch, perturbed).tolist()
            for row, index in enumerate(batch.indices.tolist()):
                if any(column[row] < 0 for column in answers):
                    unjudged.append(Unjudged(name=data.name(index), cause=NOT_A_NUMBER))
                    continue
                was, now = data.class_name(before[row]), data.class_name(after[row])
                label = None if batch.labels is None else int(batch.labels[row])
                rows.append([index, data.name(index), label, was, now])
                if request.save_images:
                    is_fooled = after[row] not in (before[row], label) and target in (None, after[row])
                    kind = "adversarial" if is_fooled else "unfooled"
                    save_picture(perturbed[row], folder / kind / f"{data.file_stem(index)}.png", None)
                if len(gallery) <= SHOWN and was != now:
                    pictures = {was.split(",")[0]: batch.images[row], f"→ {now.split(',')[0]}": perturbed[row]}
                    add_strip(folder, gallery, f"Image {data.name(index)}", pictures)
            advance(len(batch))
    write_whole(folder / "images.csv", output.csv_text(rows))
    verdicts = jury.verdicts()
    named = {number for verdict in verdicts for number, _ in verdict.destinations} | {target or 0}
    stored = StoredUniversal(
        recipe=recipe,
        images=verdicts[0].images,
        fitted_on=fitted_on,
        seconds=seconds,
        per_image=perturber.is_per_image,
        target=target,
        verdicts=verdicts,
        class_names={number: data.class_name(number) for number in named},
        gallery=gallery,
        unjudged=unjudged,
        **loading.origin(request, data.classifier),
    )
    conclude(folder, stored)


def _on_grid(images: Tensor, perturbed: Tensor, purpose: Purpose) -> Tensor:
    """Each value is rounded towards the image."""
    rounded = (255 * perturbed - 0.499 * (perturbed - images).sign()).round().clamp(0, 255) / 255
    if (get_norm(purpose.norm).size(rounded - images) > 1.001 * purpose.eps).any():
        raise InputError(
            "These images lie between the 256 levels of a PNG, and rounding alone takes them past eps; "
            "leave out --save-images, or round the images first."
        )
    return rounded
