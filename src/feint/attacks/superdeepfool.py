from dataclasses import dataclass

import torch

from feint.attacks.deepfool import DeepFool, to_boundary
from feint.attacks.target_classes import nearest_boundary
from feint.core.norms import usable
from feint.core.rows import dot, per_row
from feint.core.settings import setting
from feint.search.attack import Attack
from feint.search.refinement import tighten
from feint.search.run import Run


@dataclass(frozen=True, kw_only=True)
class SuperDeepFool(Attack):
    """SuperDeepFool: DeepFool, then turn the perturbation to the boundary's normal (Abdollahpoorrostam et al., 2024).

    The paper turns all the way and stops at the first turned point that succeeds. Here the turn
    shrinks from round to round, which settles on a curved boundary, and one step leads back to it.
    """

    name = "superdeepfool"
    norms = ("l2",)
    minimises = True

    steps: int = setting(10, "turns", least=1)
    candidates: int = setting(10, "classes considered, the predicted one included", least=2)

    def search(self, run: Run) -> None:
        state = run.state()
        state.x, state.normal = DeepFool().cross(run, *nearest_boundary(run, self.candidates))
        for step in run.steps(self.steps):
            delta, normal = state.x - run.images, run.norm.ascent(usable(run.images, state.normal))
            turned = torch.lerp(delta, per_row(dot(delta, normal), delta) * normal, 1 - step / self.steps)
            turned = turned.add_(run.images).clamp_(0, 1)
            _, margin, state.normal = run.probe(turned)
            state.x = to_boundary(run, turned, margin, state.normal).add_(turned).clamp_(0, 1)
        if run.bounded:
            run.scores(run.project(state.x))
        else:
            tighten(run.branch(), state.x)
