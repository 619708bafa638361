from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.target_classes import nearest_boundary
from feint.core.norms import usable
from feint.core.rows import per_row
from feint.core.settings import setting
from feint.search.attack import Attack
from feint.search.run import Run


@dataclass(frozen=True, kw_only=True)
class DeepFool(Attack):
    """DeepFool: step to the nearest linearised boundary until the label changes (Moosavi-Dezfooli et al., 2016).

    The paper weighs every candidate class at every step. Here the first step does, and later steps
    follow the highest wrong class. Points are clipped to [0, 1].
    """

    name = "deepfool"
    minimises = True

    steps: int = setting(50, "steps at most", least=1)
    overshoot: float = setting(0.02, "how far past the boundary to aim, as a share of the perturbation")
    candidates: int = setting(10, "classes considered, the predicted one included", least=2)

    def search(self, run: Run) -> None:
        ends, _ = self.cross(run, *nearest_boundary(run, self.candidates, refine=False))
        if run.bounded:
            run.scores(run.project(ends))

    def cross(self, parent: Run, margin: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The first point past the boundary, and the normal there. `margin` and `gradient` are those at the image."""
        run = parent.branch()
        ends, normals = parent.images.clone(), torch.zeros_like(parent.images)
        state = run.state(x=parent.images, total=torch.zeros_like(ends), margin=margin, gradient=gradient)
        for _ in run.steps(self.steps):
            step = to_boundary(run, state.x, state.margin.clamp(max=0), state.gradient)
            state.total = (run.images + state.total + step).clamp_(0, 1) - run.images
            state.x = (run.images + (1 + self.overshoot) * state.total).clamp_(0, 1)
            _, state.margin, state.gradient = run.probe(state.x)
            ends[run.origin], normals[run.origin] = state.x, state.gradient
            run.retire((state.margin > 0) | ~step.flatten(1).any(1))
        return ends, normals


def to_boundary(run: Run, x: Tensor, margin: Tensor, gradient: Tensor) -> Tensor:
    """The shortest step from x to just past the linearised boundary; none where there is no slope."""
    gradient = usable(x, gradient)
    length = (2 * run.slack + run.error / 4 - margin) / run.norm.dual(gradient)
    return per_row(length.nan_to_num(0, 0, 0).to(x.dtype), x) * run.norm.ascent(gradient)
