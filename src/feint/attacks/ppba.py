import math
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.frequencies import lowest, to_pixels
from feint.attacks.random_search import RandomSearch
from feint.attacks.steps import Stepped, query_steps, share_of_eps
from feint.core.settings import setting
from feint.core.threat import Threat
from feint.search.run import Run


@dataclass(frozen=True, kw_only=True)
class PPBA(Stepped):
    """Projection and probability-driven attack: random search in a few low frequencies (Li et al., 2020).

    Each coefficient moves down, up or not at all, in proportion to how often that move has been part of a gain.
    """

    name = "ppba"
    norms = ("l2",)
    needs = "scores"

    steps: int = query_steps(2000)
    step_size: float = share_of_eps(
        1.7, "a move's length, as a share of eps, is this over the root of the query's number"
    )
    dimensions: int = setting(1500, "coefficients searched", least=1)
    band: float = setting(0.125, "the share of the frequencies along each side that they come from")

    def total_length(self, threat: Threat) -> float:
        """Random moves are nearly orthogonal, so their squared lengths add up."""
        return math.sqrt(math.log1p((self.steps or threat.queries or 2000) / 16))

    def search(self, run: Run) -> None:
        run = run.branch()
        shape = lowest(run.images, self.band, 16)
        count = min(self.dimensions, math.prod(shape))
        state = run.state(places=run.uniform(math.prod(shape)).topk(count).indices)
        # Per coefficient: how often moving down, staying and moving up were tried, and how often that gained.
        state.tried = run.images.new_full((len(run), 3, count), 2.0)
        state.gained = state.tried / 2
        options = torch.tensor([-1.0, 0.0, 1.0]).to(run.images).view(3, 1)

        def image(v: Tensor) -> Tensor:
            coefficients = v.new_zeros(len(v), math.prod(shape)).scatter_(1, state.places, v)
            return (run.images + to_pixels(coefficients.view(-1, *shape), run.images)).clamp_(0, 1)

        search = RandomSearch(run, torch.zeros_like(state.tried[:, 0]), run.images)
        for step in run.steps((self.steps or run.allowance(2000)) - 1):
            down, stay, up = (state.gained / state.tried).unbind(1)
            uniforms = run.uniform(count).mul_(down + stay + up).sub_(down)
            move, eps = (uniforms.sign() + (uniforms - stay).sign_()).div_(2).trunc_(), run.eps.flatten(1)
            v = search.state.best.addcmul(move, self.step(run).flatten(1), value=math.sqrt(1.5 / count / (step + 16)))
            v *= (eps / v.norm(dim=1, keepdim=True)).clamp_(max=1)
            better = search.query(v, image(v))
            taken = (move[:, None] - options).abs_().neg_().add_(1).clamp_(min=0)
            state.tried += taken
            state.gained.addcmul_(taken, better.to(taken.dtype).view(-1, 1, 1))
