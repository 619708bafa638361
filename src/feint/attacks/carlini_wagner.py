from dataclasses import dataclass

import torch

from feint.attacks.deepfool import DeepFool
from feint.attacks.steps import adam, cosine
from feint.attacks.target_classes import nearest_boundary
from feint.core.rows import per_row
from feint.core.settings import setting
from feint.search.attack import Attack
from feint.search.run import Run


@dataclass(frozen=True, kw_only=True)
class CarliniWagner(Attack):
    """Carlini-Wagner: Adam on |r|^2 + c * max(0, -margin), with a search for c (Carlini and Wagner, 2017).

    The paper starts each search at the image, with one c and one learning rate for all. Here DeepFool's
    example sets the start, the first c and the learning rate; and clipping replaces the change of variables.
    """

    name = "cw"
    norms = ("l2",)
    minimises = True

    steps: int = setting(40, "Adam steps for each value of c", least=1)
    searches: int = setting(2, "values of c", least=1)
    rate: float = setting(0.5, "the first learning rate, as a share of a typical entry of DeepFool's perturbation")

    def search(self, run: Run) -> None:
        x, gradient = DeepFool().cross(run, *nearest_boundary(run, 10))
        length, slope = (per_row(run.norm.size(vector), x).clamp_min(1e-12) for vector in (x - run.images, gradient))
        # Measured in these units, c = 1 balances the two terms at DeepFool's example.
        state = run.state(x=x, length=length, slope=slope, c=torch.full_like(length, 1.5))
        for _ in run.steps(self.searches):
            state.mean = state.square = torch.zeros_like(state.x)
            state.successes = torch.zeros_like(state.c)
            for step in run.steps(self.steps):
                _, margin, gradient = run.probe(state.x)
                failing = per_row(margin <= 2 * run.slack, gradient)
                descent = gradient.mul_(failing * state.c / state.slope).sub_((state.x - run.images) / state.length)
                size = self.rate * cosine(step, self.steps) / x[0].numel() ** 0.5
                state.x = run.project(state.x.addcmul(size * state.length, adam(state, descent, step, decay=0.6)))
                state.successes = state.successes + ~failing / self.steps
            state.c = state.c * torch.where(state.successes > 0.4, 0.8, torch.where(state.successes > 0.1, 1.0, 2.0))
