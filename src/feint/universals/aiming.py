"""Choosing the class that an untargeted perturbation pushes every image towards.

Images of different classes pull it opposite ways. On a robust model, or one with few classes, the pulls cancel,
and a fit with no aim can end weaker than random noise.
"""

from dataclasses import replace

from torch import Tensor

from feint.core.checkpoint import Checkpoint
from feint.engine.evaluator import Evaluator
from feint.generators.base import Purpose
from feint.generators.fitting import Advance, Pool
from feint.generators.perturbers import Perturber
from feint.universals.direct import SGA
from feint.universals.method import AIM, Method

FEW_CLASSES, LIKELIEST = 10, 3
FEWEST_STEPS, MOST_STEPS = 3, 30


def fit_aimed(
    method: Method,
    model: Evaluator,
    pool: Pool,
    purpose: Purpose,
    advance: Advance | None = None,
    checkpoint: Checkpoint | None = None,
) -> Perturber:
    aim = purpose.target
    if checkpoint is not None and (stored := checkpoint.read()) is not None:
        memory = stored[0]["memory"]  # a close contest might end otherwise if it were held again
        aim = int(memory[AIM]) if AIM in memory else None
    elif aim is None and method.scouting and not method.is_per_image:
        aim = _scouted(method, model, pool, purpose)
    fitted = method.fit(model, pool, replace(purpose, target=aim), advance, checkpoint)
    fitted.purpose = purpose
    return fitted


def _scouted(method: Method, model: Evaluator, pool: Pool, purpose: Purpose) -> int | None:
    """The aim, if any, whose short fit changes the most answers."""
    classes = model.classes
    count = classes if classes <= FEW_CLASSES else LIKELIEST
    steps = min(MOST_STEPS, int(method.scouting * method.steps / (count + 1)))
    if steps < FEWEST_STEPS:
        return None
    scout = SGA(steps=steps, batch=method.batch, inner=1, step_size=0.6, momentum=0.5)
    images, answers = method.trial(pool, model.device)

    def outcome(aim: int | None) -> Tensor:
        delta = scout.fit(model, pool, replace(purpose, target=aim)).sample()
        return model.scores((images + delta).clamp_(0, 1))

    logits = {None: outcome(None)}
    likeliest = logits[None].softmax(1).nansum(0).topk(count).indices.tolist()
    logits |= {aim: outcome(aim) for aim in likeliest}
    return max(logits, key=lambda aim: int((logits[aim].argmax(1) != answers).sum()))
