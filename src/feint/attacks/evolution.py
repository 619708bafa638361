"""The one loop of the population methods. Genes lie in [0, 1], with the shape (N, members, genes, values)."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from feint.search.run import Run, State

BREADTH = 10


class Optimiser(Protocol):
    """`state` holds `genes`, their `fitness` (N, members), and the best three seen: `leaders`, `leading`."""

    def propose(self, run: Run, state: State, generation: int, generations: int) -> Tensor: ...

    def select(self, state: State, trials: Tensor, fitness: Tensor) -> None: ...


def members(values: Tensor, indices: Tensor) -> Tensor:
    """`values[i, indices[i, j]]` for each row i and column j."""
    return values[torch.arange(len(values), device=values.device)[:, None], indices]


def evolve(
    run: Run,
    optimiser: Optimiser,
    genes: Tensor,
    score: Callable[[Tensor], Tensor],
    generations: int,
    review: Callable[[State], None] = lambda state: None,
) -> None:
    """`score` gives the fitness of up to BREADTH members per row. `review` sees every generation."""

    def judged(trials: Tensor) -> Tensor:
        fitness = torch.cat([score(part) for part in trials.split(BREADTH, 1)], 1)
        pool, merits = torch.cat([state.leaders, trials], 1), torch.cat([state.leading, fitness], 1)
        order = merits.argsort(dim=1, descending=True, stable=True)[:, :3]
        state.leaders, state.leading = members(pool, order), members(merits, order)
        return fitness

    state = run.state(genes=genes, leaders=genes[:, :0], leading=run.slack[:, None][:, :0])
    state.fitness = judged(genes)
    review(state)
    for generation in run.steps(generations):
        trials = optimiser.propose(run, state, generation, generations).clamp_(0, 1)
        optimiser.select(state, trials, judged(trials))
        review(state)


def keep_the_fitter(state: State, trials: Tensor, fitness: Tensor) -> None:
    """Each trial takes its parent's place if it is no worse."""
    state.genes = torch.where((fitness >= state.fitness)[..., None, None], trials, state.genes)
    state.fitness = torch.maximum(state.fitness, fitness)
