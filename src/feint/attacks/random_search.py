"""Random search: one proposal per query, kept if it scores no worse."""

from collections.abc import Iterator

import torch
from torch import Tensor

from feint.core.rows import where_true
from feint.search.run import Run

STEPS_AHEAD = 32  # random numbers are drawn for so many steps at once


class RandomSearch:
    """`state.best` holds each row's best proposal so far, in the attack's own terms, and `state.margin` its score.

    A row is searched in bfloat16 only while a query moves its score by more than that format's noise.
    After `patience` queries in a row that leave the score exactly as it was, it is given up.
    """

    def __init__(self, run: Run, proposal: Tensor, x: Tensor, patience: int = 0) -> None:
        self.run, self.patience = run, patience
        self.state = state = run.state(best=proposal.clone(), margin=run.margin(x))
        state.change = torch.full_like(state.margin, 2 * run.error)
        state.precise = torch.zeros_like(state.margin, dtype=torch.bool)
        state.ties = torch.zeros_like(state.margin)

    def steps(self, count: int, width: int) -> Iterator[tuple[int, Tensor]]:
        """Each step's number and its uniform random numbers, (N, width)."""
        ahead = self.run.state()
        for step in self.run.steps(count):
            if step % STEPS_AHEAD == 0:
                ahead.uniforms = self.run.uniform(STEPS_AHEAD, width)
            yield step, ahead.uniforms[:, step % STEPS_AHEAD]

    def query(self, proposal: Tensor, x: Tensor) -> Tensor:
        """Query x, the image that `proposal` stands for. Returns where it has done strictly better."""
        run, state = self.run, self.state
        margins = run.margin(x, precise=state.precise)
        gain = margins - state.margin
        if len(rows := where_true(gain >= 0)) > 0:
            state.best[rows], state.margin[rows] = proposal[rows], margins[rows]
        if error := run.error:
            state.change = state.change.lerp(gain.abs().nan_to_num_(0, 0), 0.1)
            is_noise = (state.change < error / 4) & ~state.precise
            state.precise = state.precise | is_noise
            state.margin = state.margin - error / 8 * is_noise  # it may be a lucky draw that nothing can beat
        if self.patience:
            state.ties = (state.ties + 1) * (gain == 0)
            run.retire(state.ties >= self.patience)
        return gain > 0
