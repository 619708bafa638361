import math
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.decision_based import DecisionBased, bisect, boundary_normal, probes_per_round, towards_image
from feint.attacks.frequencies import lowest
from feint.core.norms import L2, unit
from feint.core.rows import choose, dot, per_row
from feint.core.settings import setting
from feint.search.run import Run, State

BISECTIONS = 5


@dataclass(frozen=True, kw_only=True)
class CGBA(DecisionBased):
    """Curvature-aware geometric attack: bisection along a semicircle towards the normal (Reza et al., 2023).

    Every point of the semicircle whose diameter joins the image and the example is closer than the example.
    """

    name = "cgba"
    norms = ("l2",)

    probes: int = setting(20, "in the first estimate of the normal; later ones grow as a square root", least=1)
    radius: float = setting(0.3, "of the probes, as a share of the distance")
    memory: float = setting(0.5, "the weight of the earlier estimates of the normal; the paper has none")
    band: float = setting(0.25, "the share of the frequencies along each side that probes are made of, at least")

    def minimise(self, run: Run, state: State, steps: int) -> None:
        # A larger budget can afford to learn more frequencies.
        shape = lowest(run.images, self.band, round(math.sqrt(steps)))
        state.x = towards_image(run, state.x, 9)
        state.widest = torch.full_like(run.eps, math.pi / 2)
        state.normal = torch.zeros_like(state.x)
        run.propose(state.x)
        for probes in probes_per_round(run, self.probes, BISECTIONS):
            distance = L2.size(state.x - run.images)
            normal = boundary_normal(run, state.x, self.radius * distance, probes, shape, BISECTIONS)
            state.normal = normal.add_(state.normal, alpha=self.memory)
            self._turn(run, state, state.normal)
            run.propose(state.x)

    def _turn(self, run: Run, state: State, normal: Tensor) -> None:
        delta = state.x - run.images
        outwards = unit(delta, L2.size)
        across = unit(normal - per_row(dot(normal, outwards), delta) * outwards, L2.size)
        across *= per_row(L2.size(delta), delta)

        def path(t: Tensor) -> Tensor:
            angle = t * state.widest
            cosine = angle.cos()
            return run.images.addcmul(delta, cosine.square()).addcmul_(across, cosine * angle.sin()).clamp_(0, 1)

        t = bisect(run, path, BISECTIONS)
        state.x = choose(t > 0, path(t), state.x)
        state.widest = (state.widest * (2.5 * t).clamp(min=0.6)).clamp(0.1, math.pi / 2)
