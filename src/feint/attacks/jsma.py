from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.goal import Goal, margin
from feint.core.rows import pick
from feint.core.settings import setting
from feint.search.attack import Attack
from feint.search.run import Run


@dataclass(frozen=True, kw_only=True)
class JSMA(Attack):
    """Jacobian saliency map attack: saturate the most salient pair of pixels at each step (Papernot et al., 2016).

    Pairs are formed among the best `candidates` only, and a pixel may go up or down. The paper's
    attack is targeted; untargeted, the highest wrong class must rise and the true class fall.
    """

    name = "jsma"
    norms = ("l0",)
    minimises = True

    steps: int = setting(1000, "pairs of pixels at most", least=1)
    candidates: int = setting(128, "pixels among which pairs are formed", least=2)

    def search(self, parent: Run) -> None:
        run = parent.branch()
        state = run.state(x=run.images, free=torch.ones_like(run.images[:, 0], dtype=torch.bool).flatten(1))
        for _ in run.steps(self.steps + 1):
            logits, _, gradients = run.probe(state.x, _rising_and_falling)
            spent = run.norm.size(state.x - run.images) >= run.eps.flatten()
            run.retire((margin(logits, run.goal) > run.slack + run.error) | spent | ~state.free.any(1))
            corner = (gradients.sum(1) > 0).to(state.x.dtype)
            gains = (gradients * (corner - state.x)[:, None]).sum(2).flatten(2)
            pair = _best_pair(gains, state.free, min(self.candidates, state.free.shape[1]))
            chosen = torch.zeros_like(state.free).scatter_(1, pair, True) & state.free
            state.x = run.project(torch.where(chosen.view_as(corner[:, :1]), corner, state.x))
            state.free = state.free & ~chosen


def _rising_and_falling(logits: Tensor, goal: Goal) -> Tensor:
    """What the attacker wants raised, and the negative of what it wants lowered."""
    own, others = pick(logits, goal.classes), goal.others(logits)
    if goal.targeted:
        return torch.stack([own, -others.nan_to_num(neginf=0).sum(1)], 1)
    return torch.stack([others.amax(1), -own], 1)


def _best_pair(gains: Tensor, free: Tensor, candidates: int) -> Tensor:
    """The two pixels whose summed gains (N, 2, pixels) are both positive and have the largest product."""
    best = gains.sum(1).masked_fill(~free, -torch.inf).topk(candidates).indices
    gains = gains.masked_fill(~free[:, None], -torch.inf).gather(2, best[:, None].expand(-1, 2, -1))
    first, second = torch.triu_indices(candidates, candidates, min(1, candidates - 1), device=gains.device)
    # Where no pair has both, every product is 0 and the first pair wins: the two best pixels.
    pair = (gains[:, :, first] + gains[:, :, second]).clamp_min_(0).prod(1).argmax(1)
    return best.gather(1, torch.stack([first[pair], second[pair]], 1))
