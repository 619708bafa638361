from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.pixels import most_pixels, paint
from feint.attacks.random_search import RandomSearch
from feint.attacks.steps import query_steps
from feint.core.norms import L0
from feint.core.rows import per_row
from feint.core.settings import setting
from feint.search.attack import Attack
from feint.search.run import Run, State

# From each share of the budget on, the paper divides the number of pixels that it swaps by this.
DIVISORS = (0, 2), (0.005, 4), (0.02, 5), (0.05, 6), (0.1, 8), (0.2, 10), (0.4, 12), (0.6, 15), (0.8, 20)


@dataclass(frozen=True, kw_only=True)
class SparseRS(Attack):
    """Sparse-RS: random search over a set of pixels at extreme colours (Croce et al., 2022).

    The l1 form is feint's own: as many pixels as eps can pay for, scaled to fit.
    """

    name = "sparse-rs"
    norms = ("l0", "l1")
    needs = "scores"

    steps: int = query_steps(5000)
    share: float = setting(0.6, "of the pixels, swapped per query at first, before it is halved")

    def search(self, run: Run) -> None:
        self.explore(run.branch())

    def explore(self, run: Run) -> State:
        """The state holds each remaining row's best `margin`."""
        steps, channels = self.steps or run.allowance(5000), run.images.shape[1]
        counts = run.eps.flatten() if run.norm is L0 else (2 * run.eps.flatten() / channels).ceil()
        most = most_pixels(run, counts)
        state, order = run.state(counts=counts.clamp(max=most)), torch.arange(most, device=counts.device)

        pixel = 1 / counts.new_tensor(run.images.shape[2:])

        def random_genes() -> Tensor:
            genes = run.uniform(most, 2 + channels)
            genes[..., 2:].round_()
            return genes

        def painted(genes: Tensor) -> Tensor:
            x = paint(run.images, genes[:, None], state.counts)[:, 0]
            if run.norm is L0:
                return x
            return run.images.lerp(x, (run.eps / per_row(run.norm.size(x - run.images), x)).clamp_(max=1))

        genes = random_genes()
        search = RandomSearch(run, genes, painted(genes))
        for step, uniforms in search.steps(steps - 1, 4):
            divisor = max(divisor for share, divisor in DIVISORS if step >= share * steps)
            counts, best = state.counts[:, None], search.state.best
            swaps = (counts * (self.share / divisor)).clamp_(min=1).floor_()
            is_swapped = (order - (uniforms[:, :1] * counts).floor_()) % counts < swaps
            genes = torch.where(is_swapped[..., None], random_genes(), best)
            # Near the end a pixel is often in or beside the right place, or has the wrong colour.
            is_fine = (swaps == 1) & (uniforms[:, 1:2] < 0.3)
            nearby = best[..., :2] + is_swapped[..., None] * (3 * uniforms[:, None, 2:] - 1.5).round_() * pixel
            genes[..., :2] = torch.where(is_fine[..., None], nearby.clamp_(0, 1), genes[..., :2])
            search.query(genes, painted(genes))
        return search.state
