"""What would have to change: the path x - t f(x) grad f(x)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.goal import Goal, margin
from feint.core.norms import L2, usable
from feint.core.result import Reported
from feint.core.rows import per_row, pick, where_true
from feint.explaining.batch import ExplainedBatch

SCANS, GROWTH, BISECTIONS = 24, 1.3, 10


@dataclass(frozen=True)
class Counterfactuals(Reported):
    """f is the predicted class's margin over the target, over the root of 2. `step` is -f grad f."""

    images: Tensor
    prediction: Tensor
    targets: Tensor
    step: Tensor
    flip: Tensor  # the first t at which the target is predicted; inf if none was found

    def at(self, t: Tensor | float) -> Tensor:
        t = torch.as_tensor(t).to(self.images).expand(len(self.images))
        return (self.images + per_row(t, self.images) * self.step).clamp_(0, 1)

    @property
    def flipped(self) -> Tensor:
        """At the first flip; the image itself where there is none."""
        return self.at(self.flip.nan_to_num(posinf=0))


def transport(explained: ExplainedBatch, targets: Tensor | None) -> Counterfactuals:
    """`explained` is about the predicted classes. Without `targets`, each image's is the runner-up."""
    evaluator, images, classes = explained.evaluator, explained.images, explained.classes
    goal = Goal.plain(classes)
    if targets is not None:
        evaluator.require_class(int(targets.max()))
    wanted = goal.top_others(evaluator.scores(images, True), 1)[:, 0] if targets is None else targets.to(classes)

    def scaled_margin(logits: Tensor, rows: slice) -> Tensor:
        return (pick(logits, classes[rows]) - pick(logits, wanted[rows])) / math.sqrt(2)

    _, f, gradient = evaluator.gradients(images, scaled_margin, None, True)
    path = Counterfactuals(images, classes, wanted, -per_row(f, images).to(images) * gradient, f)
    # A linear model would flip at this t, whatever its scale.
    t = 0.5 / L2.size(usable(images, -gradient)).square().clamp_min(1e-30)
    low, high = torch.zeros_like(t), torch.where(wanted == classes, 0, torch.inf).to(t)
    for turn in range(SCANS + BISECTIONS):
        if len(rows := where_true(high.isinf() if turn < SCANS else high.isfinite() & (high > 0))) == 0:
            continue
        trial = t * GROWTH**turn if turn < SCANS else (low + high.nan_to_num(posinf=0)) / 2
        logits = evaluator.exact(path.at(trial)[rows])
        reached = margin(logits, Goal(wanted[rows], True, goal.temperature[rows])) > evaluator.slack(logits)
        high[rows[reached]], low[rows[~reached]] = trial[rows[reached]], trial[rows[~reached]]
    return Counterfactuals(images, classes, wanted, path.step, high)
