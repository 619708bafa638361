"""`feint.universal` and `feint.train_generator`."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feint.api.results import common_fields, labels_and_method, listed, named, of_inputs, opened, published
from feint.core.batch import from_levels
from feint.core.classifier import as_classifier
from feint.core.files import csv_text, digest, write_whole
from feint.core.findings import Unjudged
from feint.core.norms import L2, LINF, get_norm
from feint.core.numbers import number
from feint.core.result import Reported
from feint.core.settings import by_name
from feint.core.threat import Threat
from feint.data.dataset import DataSet
from feint.engine.evaluator import Evaluator
from feint.engine.isolation import isolated
from feint.engine.signature import signature
from feint.engine.surrogates import labelled_by, prepare_for_fitting, require_agreement, surrogate
from feint.errors import InputError
from feint.generators.autoencoder import Autoencoder, fit_generator
from feint.generators.base import PerturbationSpec
from feint.generators.fitting import TrainingSet
from feint.generators.perturbers import Pattern, Perturber, load_perturbation
from feint.runs.config import Config, refuse_unless
from feint.runs.pictures import magnified, save_picture, save_strips
from feint.runs.progress import Progress
from feint.runs.schema import StoredUniversal
from feint.runs.store import Store
from feint.search.diagnosis import NOT_A_NUMBER
from feint.universals import METHODS, Method
from feint.universals.evaluation import TransferEvaluation, Verdict
from feint.universals.target_class import fit_perturbation

SHOWN, COLUMNS = 12, ("index", "name", "label", "clean_prediction", "prediction")


@dataclass(frozen=True)
class Universal(Reported):
    """`perturber` is what was judged: one fixed pattern, or a generator that works per image.

    `generator` is the network that a generative method fitted. The first verdict is the attacked model's.
    """

    perturber: Perturber
    generator: Perturber | None
    fitted_on: int | None  # None for one that was applied
    verdicts: tuple[Verdict, ...] = ()

    @property
    def perturbation(self) -> Tensor:
        """(C, H, W)."""
        return self.perturber.sample()[0]

    @property
    def fooling_rate(self) -> float:
        return self.verdicts[0].perturbed.fooling_rate

    def save(self, folder: str | Path) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        if isinstance(self.perturber, Pattern):
            self.perturber.save(Path(folder, "perturbation.safetensors"))
        if self.generator is not None:
            self.generator.save(Path(folder, "generator.safetensors"))


def universal(
    model: Any,
    images: Any,
    labels: Any = None,
    method: str | Method | None = None,
    *,
    norm: str | None = None,
    eps: float | str | None = None,
    target: int | str | None = None,
    test: Any = None,
    holdout: float | str | None = None,
    transfer: Any = None,
    apply: str | Path | Perturber | None = None,
    save_images: bool = False,
    **options: Any,
) -> Universal:
    """Fit one perturbation, by default with SGA at a linf eps of 10/255, and judge it on other images.

    With `apply` it judges that one on all the images instead. docs/universal.md describes each argument.
    """
    config = Config.of("universal", options)
    labels, method = labels_and_method(labels, method, None)
    fitting = {"method": method, "norm": norm, "eps": eps, "target": target, "test": test, "holdout": holdout}
    refuse_unless(apply is None, "fitting a perturbation, and apply takes one as it is", **fitting)
    refuse_unless(test is None, "holding images back from DATA, which test replaces", holdout=holdout)
    refuse_unless(config.out is not None, "out", save_images=save_images)
    if not isinstance(target, str | None) and (not isinstance(target, Integral) or target < 0):
        raise InputError(f"target must be one class, by name or by number from 0, not {target!r}.")
    chosen = method if isinstance(method, Method) else by_name(method or "sga", METHODS, "method")
    threat = Threat(get_norm(norm or "linf"), 10 / 255 if eps is None else number(eps, "eps"))
    if threat.norm not in (LINF, L2) or not threat.eps:
        raise InputError("A universal perturbation needs the norm linf or l2, and an eps above 0.")
    applied = _to_apply(apply, config.out)

    source = config.source(images, labels, beside=test)
    data = config.data_set(source, classifier := config.model(model), target)
    others = {name: config.other_model(each) for name, each in named(transfer, 2).items()}
    if applied is None:
        learning, judging = config.held_out(data, test, 0.2 if holdout is None else holdout)
        purpose = PerturbationSpec(chosen.name, tuple(data.shape), threat.norm.name, threat.eps, data.one_target())  # type: ignore[arg-type]
    else:
        applied.perturb(torch.zeros(1, *data.shape))  # refuses another size before any work
        judging, purpose = data, applied.spec

    @cache
    def recipe() -> Any:
        if applied is None:
            settings = chosen.settings() | {"judged_on": judging.fingerprint()[:16]}
        else:
            settings = {"applied": digest(*applied.state_dict().values())[:16]}
        fields = {"norm": purpose.norm, "eps": [purpose.eps], "attack": purpose.method, "settings": settings}
        return config.recipe("universal", data, [*others.values()], target=target, save_images=save_images, **fields)

    def write(folder: Path) -> StoredUniversal:
        classes = {each for verdict in found.verdicts for each, _ in verdict.destinations} | {purpose.target or 0}
        shown = []
        if not found.perturber.is_per_image:
            picture, factor = magnified(found.perturber.sample(1, config.seed)[0])
            shown.append((f"The perturbation × {factor:.3g}", {"": picture}))
            save_picture(picture, folder / "perturbation.png", None)
        write_whole(folder / "images.csv", csv_text([COLUMNS, *rows]))
        warnings = of_inputs(data, unjudged, len(data) + len(judging) * (test is not None))
        return StoredUniversal(
            **common_fields(config, recipe(), data, unjudged, warnings, images=found.verdicts[0].images),
            fitted_on=found.fitted_on,
            seconds=None if applied else seconds,
            per_image=found.perturber.is_per_image,
            target=purpose.target,
            verdicts=list(found.verdicts),
            class_names={each: data.class_name(each) for each in classes},
            gallery=save_strips(folder, shown + strips),
        )

    with opened(config, recipe) as store:
        unjudged, start = list[Unjudged](), time.perf_counter()
        if applied is None:
            found = _fit(config, chosen, purpose, data, learning, unjudged, store)
        else:
            found = Universal(applied, None, None)
        seconds, sample = time.perf_counter() - start, judging.sample()
        if store is not None and applied is None:
            found.save(store.folder)
        models = {classifier.spec or "the model": classifier} | others
        evaluators = {name: Evaluator(each, each.fitted(sample), seed=config.seed) for name, each in models.items()}
        evaluation = TransferEvaluation(evaluators, purpose, config.seed)
        check = config.accuracy_check(next(iter(evaluators.values())), data) if applied and data.labelled else None
        save_in = store if save_images else None
        rows, strips = _judge(config, found.perturber, evaluation, judging, unjudged, save_in, check)
        perturber = found.perturber if applied else found.perturber.to(sample.device)
        found = replace(found, perturber=perturber, verdicts=tuple(evaluation.verdicts()))
        return published(found, store, write)


def _to_apply(apply: Any, out: object) -> Perturber | None:
    if isinstance(apply, Perturber | None):
        return apply
    if not isinstance(apply, str | Path):
        raise InputError(f"apply takes a .safetensors file or a result's perturber, not a {type(apply).__name__}.")
    if isinstance(out, Path) and Path(apply).resolve().parent == out.resolve():
        raise InputError(f"{out} holds the perturbation that is applied; choose another --out.")
    return load_perturbation(apply)


def _fit(
    config: Config,
    method: Method,
    purpose: PerturbationSpec,
    data: DataSet,
    learning: DataSet,
    unjudged: list[Unjudged],
    store: Store | None,
) -> Universal:
    """The class to leave is the model's own answer, so labels serve only to check its accuracy."""
    with isolated(data.classifier, config.seed), Progress(method.name, 1, config.progress) as progress:
        model = surrogate(data.classifier, sample := learning.sample())
        if store is not None:
            store.require_same_model(signature(model, sample))
        check = config.accuracy_check(model, data)
        pool = TrainingSet.of(labelled_by(model, batch, check) for batch in learning.readable(unjudged))
        model.require_class(purpose.target or 0)
        prepare_for_fitting(model)
        fitted = fit_perturbation(method, model, pool, purpose, progress.advance, store.checkpoint() if store else None)
        judged = fitted if fitted.is_per_image else method.best_sample(model, pool, fitted)
    return Universal(judged, None if isinstance(fitted, Pattern) else fitted, len(pool))


def _judge(
    config: Config,
    perturber: Perturber,
    evaluation: TransferEvaluation,
    data: DataSet,
    unjudged: list[Unjudged],
    save_in: Store | None,
    check: Callable[[Tensor, Tensor | None], None] | None,
) -> tuple[list[list[object]], list[tuple[str, dict[str, Tensor]]]]:
    """The rows of images.csv, and the report's pictures."""
    rows, strips, target = list[list[object]](), list[tuple[str, dict[str, Tensor]]](), perturber.spec.target
    with Progress("judging", len(data), config.progress) as progress:
        for batch in data.readable(unjudged):
            perturbed = perturber.perturb(batch.images, config.seed)
            if save_in is not None:  # what is judged is what is saved
                perturbed = _on_grid(batch.images, perturbed, perturber.spec)
            answers = evaluation.add(batch, perturbed)
            if check is not None:
                check(answers[0], batch.labels)
            for row, (before, after, noisy) in enumerate(answers.T.tolist()):
                index, label = int(batch.indices[row]), None if batch.labels is None else int(batch.labels[row])
                if min(before, after, noisy) < 0:
                    unjudged.append(Unjudged(data.name(index), NOT_A_NUMBER))
                    continue
                was, now = data.class_name(before), data.class_name(after)
                rows.append([index, data.name(index), label, was, now])
                if save_in is not None:
                    kind = "adversarial" if after not in (before, label) and target in (None, after) else "unfooled"
                    save_picture(perturbed[row], save_in.folder / kind / f"{data.file_stem(index)}.png", None)
                if len(strips) < SHOWN and was != now:
                    pictures = {was.split(",")[0]: batch.images[row].clone()}
                    pictures[f"→ {now.split(',')[0]}"] = perturbed[row].clone()
                    strips.append((f"Image {data.name(index)}", pictures))
            progress.advance(len(batch))
    return rows, strips


def _on_grid(images: Tensor, perturbed: Tensor, purpose: PerturbationSpec) -> Tensor:
    """Each value is rounded towards the image."""
    rounded = from_levels((255 * perturbed - 0.499 * (perturbed - images).sign()).round().clamp(0, 255))
    if (get_norm(purpose.norm).size(rounded - images) > 1.001 * purpose.eps).any():
        raise InputError(
            "These images lie between the 256 levels of a PNG, and rounding alone takes them past eps; "
            "leave out --save-images, or round the images first."
        )
    return rounded


def train_generator(
    surrogates: Any,
    images: Any,
    labels: Any = None,
    *,
    eps: float | str = 0.03125,
    target: int | str | None = None,
    steps: int = 1000,
    out: str | Path | None = None,
    **options: Any,
) -> Autoencoder:
    """A generator for TREMBA, fitted to fool the surrogates within a linf `eps`. `out` is the file to save it in."""
    config = Config.of("train_generator", options)
    if not listed(surrogates) or steps < 1 or not (bound := Threat(LINF, number(eps, "eps")).eps):
        raise InputError("A generator needs at least one surrogate model, one step, and an eps above 0.")
    if out is not None and (Path(out).exists() or not Path(out).parent.is_dir()):
        problem = "exists already" if Path(out).exists() else "is in no folder"
        raise InputError(f"{out} {problem}; choose another --out.")
    source, first = config.source(images, labels), config.model(listed(surrogates)[0])
    others = [as_classifier(config.other_model(each), first.device) for each in listed(surrogates)[1:]]
    data = config.data_set(source, first, target)
    with ExitStack() as stack, Progress("generator", 1, config.progress) as progress:
        for classifier in (*others, first):
            stack.enter_context(isolated(classifier, config.seed))
        models = [surrogate(classifier, data.sample()) for classifier in (first, *others)]
        if others and len(trial := labelled_by(models[0], data.spread(48))):
            for other in models[1:]:
                require_agreement(other, trial.images, trial.labels)  # type: ignore[arg-type]
        pool = TrainingSet.of(batch if data.labelled else labelled_by(models[0], batch) for batch in data.readable([]))
        generator = fit_generator(models, pool, bound, data.one_target(), steps, progress.advance)
    if out is not None:
        generator.save(out)
    return generator
