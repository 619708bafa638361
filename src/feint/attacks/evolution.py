"""The population methods: one loop, a genetic algorithm and three swarms.

Genes lie in [0, 1], with the shape (N, members, genes, values). The state holds the `genes`, their `fitness`
(N, members), and the best three members seen so far: the `elite`, with their `elite_fitness`.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from feint.core.random import to_normal
from feint.search.run import Run, State

BREADTH = 10

Propose = Callable[[Run, State, int, int], Tensor]
"""Makes the trial genes, given the number of the generation and the number of generations."""
Select = Callable[[State, Tensor, Tensor], None]
"""Makes the next population, given the trials and their fitness."""


def members(values: Tensor, indices: Tensor) -> Tensor:
    """`values[i, indices[i, j]]` for each row i and column j."""
    return values[torch.arange(len(values), device=values.device)[:, None], indices]


def evolve(
    run: Run, optimiser: tuple[Propose, Select], genes: Tensor, score: Callable[[Tensor], Tensor], generations: int
) -> Iterator[State]:
    """The state after each generation. `score` gives the fitness of up to BREADTH members per row."""

    def evaluate(trials: Tensor) -> Tensor:
        fitness = torch.cat([score(part) for part in trials.split(BREADTH, 1)], 1)
        state.elite, state.elite_fitness = _fittest([state.elite, trials], [state.elite_fitness, fitness], 3)
        return fitness

    propose, select = optimiser
    state = run.state(genes=genes, elite=genes[:, :0], elite_fitness=run.slack[:, None][:, :0])
    state.fitness = evaluate(genes)
    yield state
    for generation in run.steps(generations):
        trials = propose(run, state, generation, generations).clamp_(0, 1)
        select(state, trials, evaluate(trials))
        yield state


def _fittest(groups: list[Tensor], fitnesses: list[Tensor], count: int) -> tuple[Tensor, Tensor]:
    fitness = torch.cat(fitnesses, 1)
    order = fitness.argsort(dim=1, descending=True, stable=True)[:, :count]
    return members(torch.cat(groups, 1), order), members(fitness, order)


def keep_the_fittest(state: State, trials: Tensor, fitness: Tensor) -> None:
    """The best of the parents and the trials together make the next population."""
    state.genes, state.fitness = _fittest([trials, state.genes], [fitness, state.fitness], trials.shape[1])


def replace_parents(state: State, trials: Tensor, fitness: Tensor) -> None:
    """Each trial takes its parent's place if it is no worse."""
    state.genes = torch.where((fitness >= state.fitness)[..., None, None], trials, state.genes)
    state.fitness = torch.maximum(state.fitness, fitness)


def _replace_all(state: State, trials: Tensor, fitness: Tensor) -> None:
    state.genes, state.fitness = trials, fitness


def _uniforms(run: Run, state: State, count: int) -> tuple[Tensor, ...]:
    """Each is shaped like the genes."""
    return run.uniform(count, *state.genes.shape[1:]).unbind(1)


def _random_members(run: Run, state: State, count: int) -> tuple[Tensor, ...]:
    size = state.genes.shape[1]
    return (run.uniform(count, size) * size).long().unbind(1)


def genetic(run: Run, state: State, mutation: float, crossover: float) -> Tensor:
    """Two-way tournaments, uniform crossover, and mutation that redraws a whole gene."""

    def winners(a: Tensor, b: Tensor) -> Tensor:
        return members(state.genes, torch.where(state.fitness.gather(1, a) >= state.fitness.gather(1, b), a, b))

    contestants = _random_members(run, state, 4)
    first, second = winners(*contestants[:2]), winners(*contestants[2:])
    crossing, mutating, fresh = _uniforms(run, state, 3)
    is_crossed = (crossing[:, :, :, :1] < 0.5) & (crossing[:, :, :1, 1:2] < crossover)
    return torch.where(mutating[..., :1] < mutation, fresh, torch.where(is_crossed, second, first))


def _grey_wolf(run: Run, state: State, generation: int, generations: int) -> Tensor:
    """Every wolf moves to the mean of three points round the three best so far (Mirjalili et al., 2014)."""
    radius, uniforms = 2 * (1 - generation / generations), _uniforms(run, state, 6)
    moves = [
        best - radius * (2 * uniforms[2 * n] - 1) * (2 * uniforms[2 * n + 1] * best - state.genes).abs()
        for n, best in enumerate(state.elite.split(1, 1))
    ]
    return torch.stack(moves).mean(0)


def _cuckoo(run: Run, state: State, generation: int, generations: int) -> Tensor:
    """Levy flights and the replacement of nests, in turn (Yang and Deb, 2009)."""
    if generation % 2 == 0:
        u, v, n = map(to_normal, _uniforms(run, state, 3))
        return state.genes + 0.01 * 0.6966 * u / v.abs() ** (2 / 3) * (state.genes - state.elite[:, :1]) * n
    first, second = (members(state.genes, indices) for indices in _random_members(run, state, 2))
    return state.genes + run.uniform(1, 1, 1) * (first - second) * (_uniforms(run, state, 1)[0] > 0.25)


def _salp(run: Run, state: State, generation: int, generations: int) -> Tensor:
    """Half the chain scatters round the best point; each of the rest follows the one ahead (Mirjalili et al., 2017)."""
    radius = 2 * math.exp(-((4 * (generation + 1) / generations) ** 2))
    chain = state.elite[:, :1] + radius * (2 * _uniforms(run, state, 1)[0] - 1)
    for place in range(chain.shape[1] // 2, chain.shape[1]):
        chain[:, place] = (state.genes[:, place] + chain[:, place - 1]) / 2
    return chain


SWARMS: dict[str, tuple[Propose, Select]] = {
    "grey-wolf": (_grey_wolf, _replace_all),
    "cuckoo": (_cuckoo, replace_parents),
    "salp": (_salp, _replace_all),
}
