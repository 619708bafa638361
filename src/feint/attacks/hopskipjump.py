import math
from dataclasses import dataclass

import torch

from feint.attacks.decision_based import DecisionBased, boundary_normal, probes_per_round, towards_image
from feint.core.norms import L2
from feint.core.rows import choose, per_row
from feint.core.settings import setting
from feint.search.run import Run, State

HALVINGS, BISECTIONS = 4, 7


@dataclass(frozen=True, kw_only=True)
class HopSkipJump(DecisionBased):
    """HopSkipJump: estimate the boundary's normal, step along it, and bisect back (Chen et al., 2020)."""

    name = "hopskipjump"
    norms = ("l2", "linf")

    probes: int = setting(30, "in the first estimate of the normal; later ones grow as a square root", least=1)
    radius: float = setting(0.2, "of the probes, as a share of the l2 distance")

    def minimise(self, run: Run, state: State, steps: int) -> None:
        state.x = towards_image(run, state.x, 9)
        run.propose(state.x)
        for number, probes in enumerate(probes_per_round(run, self.probes, BISECTIONS + 1), 1):
            delta = state.x - run.images
            radius = self.radius * L2.size(delta)
            normal = boundary_normal(run, state.x, radius, probes, delta.shape[1:], BISECTIONS + 2)
            step = run.norm.ascent(normal) * per_row(run.norm.size(delta) / math.sqrt(number), delta)
            beyond, pending = state.x, torch.ones_like(radius, dtype=torch.bool)
            for halvings in range(HALVINGS):
                x = state.x.add(step, alpha=0.5**halvings).clamp_(0, 1)
                fooled = run.fools(x, pending)
                beyond, pending = choose(fooled, x, beyond), pending & ~fooled
            state.x = towards_image(run, beyond, BISECTIONS, share=0.7)
            run.propose(state.x)
