"""Choosing the class that an untargeted perturbation pushes every image towards.

Images of different classes pull it opposite ways. On a robust model, or one with few classes, the pulls cancel,
and an untargeted fit can end weaker than random noise.
"""

from dataclasses import replace

from torch import Tensor

from feint.core.checkpoint import Checkpoint
from feint.engine.evaluator import Evaluator
from feint.generators.base import PerturbationSpec
from feint.generators.fitting import Advance, TrainingSet
from feint.generators.perturbers import Perturber
from feint.universals.direct import SGA
from feint.universals.method import TARGET, Method

FEW_CLASSES, LIKELIEST = 10, 3
FEWEST_STEPS, MOST_STEPS = 3, 30


def fit_perturbation(
    method: Method,
    model: Evaluator,
    train_set: TrainingSet,
    spec: PerturbationSpec,
    advance: Advance | None = None,
    checkpoint: Checkpoint | None = None,
) -> Perturber:
    target = spec.target
    if checkpoint is not None and (stored := checkpoint.read()) is not None:
        memory = stored[0]["memory"]  # a close choice might come out otherwise if it were made again
        target = int(memory[TARGET]) if TARGET in memory else None
    elif target is None and method.scouting and not method.is_per_image:
        target = _best_target(method, model, train_set, spec)
    fitted = method.fit(model, train_set, replace(spec, target=target), advance, checkpoint)
    fitted.spec = spec
    return fitted


def _best_target(method: Method, model: Evaluator, train_set: TrainingSet, spec: PerturbationSpec) -> int | None:
    """The target class, if any, whose short fit changes the most answers."""
    classes = model.classes
    count = classes if classes <= FEW_CLASSES else LIKELIEST
    steps = min(MOST_STEPS, int(method.scouting * method.steps / (count + 1)))
    if steps < FEWEST_STEPS:
        return None
    short_fit = SGA(steps=steps, batch=method.batch, inner=1, step_size=0.6, momentum=0.5)
    images, answers = method.trial(train_set, model.device)

    def outcome(target: int | None) -> Tensor:
        delta = short_fit.fit(model, train_set, replace(spec, target=target)).sample()
        return model.scores((images + delta).clamp_(0, 1))

    logits = {None: outcome(None)}
    likeliest = logits[None].softmax(1).nansum(0).topk(count).indices.tolist()
    logits |= {target: outcome(target) for target in likeliest}
    return max(logits, key=lambda target: int((logits[target].argmax(1) != answers).sum()))
