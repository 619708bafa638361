from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.target_classes import nearest_rival
from feint.core.norms import usable
from feint.core.rows import per_row
from feint.core.settings import setting
from feint.search.attack import Attack
from feint.search.run import Run


@dataclass(frozen=True, kw_only=True)
class DeepFool(Attack):
    """DeepFool: step to the nearest linearised boundary until the label changes (Moosavi-Dezfooli et al., 2016).

    The paper weighs every candidate class at every step. Here the first step does, and later steps
    follow the class in the lead. Points are clipped to [0, 1].
    """

    name = "deepfool"
    minimises = True

    steps: int = setting(50, "steps at most", least=1)
    overshoot: float = setting(0.02, "how far past the boundary to aim, as a share of the perturbation")
    candidates: int = setting(10, "classes considered, the predicted one included", least=2)

    def search(self, run: Run) -> None:
        ends, _ = self.cross(run, *nearest_rival(run, self.candidates, second_look=False))
        if run.bounded:
            run.scores(run.project(ends))

    def cross(self, run: Run, lead: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """From the image, whose `lead` and `gradient` are given: the first point past the boundary, and its normal."""
        ends, normals, walk = run.images.clone(), torch.zeros_like(run.images), run.branch()
        state = walk.state(x=run.images, total=torch.zeros_like(run.images), margin=lead, gradient=gradient)
        for _ in walk.steps(self.steps):
            step = to_boundary(walk, state.x, state.margin.clamp(max=0), state.gradient)
            state.total = (walk.images + state.total + step).clamp_(0, 1) - walk.images
            state.x = (walk.images + (1 + self.overshoot) * state.total).clamp_(0, 1)
            _, state.margin, state.gradient = walk.probe(state.x)
            ends[walk.origin], normals[walk.origin] = state.x, state.gradient
            walk.retire((state.margin > 0) | ~step.flatten(1).any(1))
        return ends, normals


def to_boundary(run: Run, x: Tensor, margin: Tensor, gradient: Tensor) -> Tensor:
    """The shortest step from x to just past the linearised boundary; none where there is no slope."""
    gradient = usable(x, gradient)
    length = (2 * run.slack + run.error / 4 - margin) / run.norm.dual(gradient)
    return per_row(length.nan_to_num(0, 0, 0).to(x.dtype), x) * run.norm.ascent(gradient)
