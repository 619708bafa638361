from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.steps import cosine, decayed_width
from feint.attacks.target_classes import linear_distances, nearest_boundary
from feint.core.norms import L0
from feint.core.rows import per_row
from feint.core.settings import setting
from feint.search.attack import Attack
from feint.search.run import Run


@dataclass(frozen=True, kw_only=True)
class FMN(Attack):
    """Fast minimum-norm attack: steps on a ball that shrinks on success and grows on failure (Pintor et al., 2021).

    Unlike the paper's, it starts at the nearest linearised boundary, sizes its steps by the radius,
    and changes the radius in proportion to the margin, by at most the paper's gamma.
    """

    name = "fmn"
    norms = ("linf", "l2", "l1", "l0")
    minimises = True

    steps: int = setting(50, "gradient steps", least=1)
    step_size: float = setting(1.0, "the first step, as a share of the radius")
    gamma: float = setting(0.3, "the most that the radius changes in the first step, as a share")
    candidates: int = setting(10, "classes considered, the predicted one included", least=2)

    def search(self, run: Run) -> None:
        self.shrink(run, *nearest_boundary(run, self.candidates))

    def shrink(
        self, parent: Run, margin: Tensor, gradient: Tensor, targets: Tensor | None = None, width: Tensor | None = None
    ) -> Tensor:
        """Each row's least successful radius. `margin` and `gradient` are those at the image.

        `targets` fixes the target class of each row; `width` smooths its early backward passes.
        """
        run = parent.branch()
        least = torch.full_like(run.eps.flatten(), torch.inf)
        widest = torch.minimum(run.norm.size(torch.ones_like(run.images)), run.eps.flatten())
        radius = linear_distances(run, margin[:, None], gradient[:, None])[:, 0].nan_to_num(0, 0)
        state = run.state(x=run.images, velocity=gradient, gap=-margin.to(least.dtype), widest=widest)
        state.radius = torch.minimum(torch.where(radius > 0, 1.02 * radius, widest / 100), widest)
        # A narrow miss is mended later by scaling the perturbation, which saturated pixels do not allow.
        sure = run.error if run.norm is L0 else 0.0
        state.aim = 2 * run.slack + run.error / 4 + sure
        for step in run.steps(self.steps):
            radius = state.radius.round().clamp_min(1) if run.norm is L0 else state.radius
            move = run.norm.full_step(run.images, state.x, state.velocity, per_row(radius, state.x))
            # Until a row has a success, its steps and its radius must stay free to find one.
            has_no_success, decay = least[run.origin].isinf(), cosine(step, self.steps)
            size = self.step_size * torch.where(has_no_success, max(0.3, decay), decay)
            state.x = run.project(move.mul_(per_row(size, move) if step else 2).add_(state.x), radius)
            smoothing = None if width is None else decayed_width(width[run.origin], step, self.steps)
            classes = None if targets is None else targets[run.origin]
            _, margin, gradient = run.probe(state.x, targets=classes, smoothing=smoothing)
            state.velocity = gradient.add_(state.velocity, alpha=0.2)
            least[run.origin] = torch.minimum(least[run.origin], torch.where(margin > sure, radius, torch.inf))
            gamma = 0.005 + self.gamma * decay
            change = (0.7 * (state.aim - margin) / state.gap.clamp_min(1e-30)).nan_to_num(0).to(least.dtype)
            growing = change.clamp(0.1 * step / self.steps, 0.6)
            change = torch.where(least[run.origin].isinf(), growing, change.clamp(-gamma, gamma))
            state.radius = torch.minimum((state.radius * (1 + change)).clamp_min(run.norm is L0), state.widest)
        return least
