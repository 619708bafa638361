"""`feint.universal`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feint.core.batch import Batch, block_size
from feint.core.checkpoint import Checkpoint
from feint.core.classifier import Classifier, Model, as_classifier
from feint.core.norms import L2, LINF, get_norm
from feint.core.settings import by_name
from feint.core.splits import held_out
from feint.core.threat import Threat
from feint.engine.accuracy import AccuracyCheck
from feint.engine.isolation import seeded
from feint.errors import InputError
from feint.generators.base import Purpose
from feint.generators.fitting import Advance, Pool
from feint.generators.perturbers import Pattern, Perturber
from feint.search.aids import Surrogate
from feint.universals import METHODS, Method
from feint.universals.aiming import fit_aimed
from feint.universals.judging import TransferEvaluation, Verdict


@dataclass(frozen=True)
class Universal:
    """`perturber` is what was judged: one fixed pattern, or a generator that works per image.

    `generator` is the network that a generative method fitted. The first verdict is the attacked model's.
    """

    perturber: Perturber
    generator: Perturber | None
    fitted_on: int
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


def universal_threat(norm: str, eps: float) -> Threat:
    threat = Threat(get_norm(norm), eps)
    if threat.norm not in (LINF, L2) or not threat.eps:
        raise InputError("A universal perturbation needs the norm linf or l2, and an eps above 0.")
    return threat


def fit_universal(
    classifier: Classifier,
    batches: Iterable[Batch],
    method: Method,
    threat: Threat,
    target: int | None,
    seed: int,
    advance: Advance | None = None,
    checkpoint: Checkpoint | None = None,
    watch: AccuracyCheck | None = None,
) -> Universal:
    """The class to leave is the model's own answer, so labels serve only the `watch`."""
    model = Surrogate(classifier)
    with seeded(seed, classifier.device), torch.inference_mode(False):
        pool = Pool.of(model.labelled(batch, watch) for batch in batches)
        model.require_class(pool.pixels(slice(2), classifier.device), target or 0)
        model.prepare_for_fitting()
        purpose = Purpose(method.name, pool.shape, threat.norm.name, threat.eps or 0, target)
        fitted = fit_aimed(method, model, pool, purpose, advance, checkpoint)
        judged = fitted if fitted.is_per_image else method.best_sample(model, pool, fitted)
    return Universal(judged, None if isinstance(fitted, Pattern) else fitted, len(pool))


def universal(
    model: Model,
    images: Any,
    labels: Any = None,
    method: str | Method = "sga",
    *,
    norm: str = "linf",
    eps: float = 10 / 255,
    target: int | None = None,
    test: Any = None,
    holdout: float = 0.2,
    transfer: Mapping[str, Model] | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> Universal:
    """Fit one perturbation, and judge it on other images. docs/universal.md describes each argument."""
    chosen = method if isinstance(method, Method) else by_name(method, METHODS, "method")
    if target is not None and (not isinstance(target, int) or target < 0):
        raise InputError(f"target must be one class number, counted from 0, not {target!r}.")
    threat, classifier = universal_threat(norm, eps), as_classifier(model, device)
    others = {name: as_classifier(other, device) for name, other in (transfer or {}).items()}
    learning, judging = held_out(Batch.of(images, labels), test, holdout, seed)
    size = block_size(learning.images[0].numel(), classifier.device)
    found = fit_universal(classifier, learning.blocks(size), chosen, threat, target, seed)
    jury = TransferEvaluation({"the model": classifier} | others, found.perturber.purpose, seed)
    for block in judging.blocks(size):
        jury.hear(block, found.perturber.perturb(block.images))
    return replace(found, perturber=found.perturber.to(learning.images.device), verdicts=tuple(jury.verdicts()))
