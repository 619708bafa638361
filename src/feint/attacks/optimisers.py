"""A genetic algorithm and three swarms, each a way to propose and to select."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.evolution import keep_the_fitter, members
from feint.core.random import to_normal
from feint.search.run import Run, State


def _draws(run: Run, state: State, count: int) -> tuple[Tensor, ...]:
    """Uniform draws, each shaped like the genes."""
    return run.uniform(count, *state.genes.shape[1:]).unbind(1)


def _anyone(run: Run, state: State, count: int) -> tuple[Tensor, ...]:
    size = state.genes.shape[1]
    return (run.uniform(count, size) * size).long().unbind(1)


def _move_all(state: State, trials: Tensor, fitness: Tensor) -> None:
    state.genes, state.fitness = trials, fitness


@dataclass(frozen=True)
class Genetic:
    """Two-way tournaments, uniform crossover, and mutation that redraws a whole gene. The fittest of both live on."""

    mutation: float
    crossover: float

    def propose(self, run: Run, state: State, generation: int, generations: int) -> Tensor:
        def winners(a: Tensor, b: Tensor) -> Tensor:
            return members(state.genes, torch.where(state.fitness.gather(1, a) >= state.fitness.gather(1, b), a, b))

        contestants = _anyone(run, state, 4)
        first, second = winners(*contestants[:2]), winners(*contestants[2:])
        coins, dice, fresh = _draws(run, state, 3)
        is_crossed = (coins[:, :, :, :1] < 0.5) & (coins[:, :, :1, 1:2] < self.crossover)
        return torch.where(dice[..., :1] < self.mutation, fresh, torch.where(is_crossed, second, first))

    def select(self, state: State, trials: Tensor, fitness: Tensor) -> None:
        genes, merits = torch.cat([trials, state.genes], 1), torch.cat([fitness, state.fitness], 1)
        order = merits.argsort(dim=1, descending=True, stable=True)[:, : trials.shape[1]]
        state.genes, state.fitness = members(genes, order), members(merits, order)


class GreyWolf:
    """Every wolf moves to the mean of three points round the three best so far (Mirjalili et al., 2014)."""

    select = staticmethod(_move_all)

    def propose(self, run: Run, state: State, generation: int, generations: int) -> Tensor:
        reach, draws = 2 * (1 - generation / generations), _draws(run, state, 6)
        moves = [
            leader - reach * (2 * draws[2 * n] - 1) * (2 * draws[2 * n + 1] * leader - state.genes).abs()
            for n, leader in enumerate(state.leaders.split(1, 1))
        ]
        return torch.stack(moves).mean(0)


class Cuckoo:
    """Levy flights and the replacement of nests, in turn; a trial stays if it is no worse (Yang and Deb, 2009)."""

    select = staticmethod(keep_the_fitter)

    def propose(self, run: Run, state: State, generation: int, generations: int) -> Tensor:
        if generation % 2 == 0:
            u, v, n = map(to_normal, _draws(run, state, 3))
            return state.genes + 0.01 * 0.6966 * u / v.abs() ** (2 / 3) * (state.genes - state.leaders[:, :1]) * n
        first, second = (members(state.genes, indices) for indices in _anyone(run, state, 2))
        return state.genes + run.uniform(1, 1, 1) * (first - second) * (_draws(run, state, 1)[0] > 0.25)


class Salp:
    """Half the chain scatters round the best point; each of the rest follows the one ahead (Mirjalili et al., 2017)."""

    select = staticmethod(_move_all)

    def propose(self, run: Run, state: State, generation: int, generations: int) -> Tensor:
        reach = 2 * math.exp(-((4 * (generation + 1) / generations) ** 2))
        chain = state.leaders[:, :1] + reach * (2 * _draws(run, state, 1)[0] - 1)
        for place in range(chain.shape[1] // 2, chain.shape[1]):
            chain[:, place] = (state.genes[:, place] + chain[:, place - 1]) / 2
        return chain
