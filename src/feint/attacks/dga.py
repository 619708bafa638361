import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from feint.attacks.evolution import BREADTH, SWARMS, evolve, genetic, keep_the_fittest
from feint.attacks.steps import query_steps
from feint.core.settings import setting
from feint.errors import InputError
from feint.explaining.methods import Explainer, Method
from feint.search.attack import Attack
from feint.search.run import Run, State

CELLS = 28  # along the shorter side, where a gene is a block of pixels
FLOOR = 0.01  # the chance of a cell that the map ignores, against the likeliest
STALL = 20
FLIP = 1000  # added to the fitness of a member that changes the label
DESCENT = 0.5  # the share of the budget for the rounds down to the bound


class Round(NamedTuple):
    amplitude: float  # as a multiple of eps
    genes: int
    queries: int


@dataclass(frozen=True, kw_only=True)
class DGA(Attack):
    """Dynamic genetic algorithm: rounds of fainter changes to more pixels, led by an explanation (Chen et al., 2022).

    A reconstruction: only the outline and the default settings are published.
    """

    name = "dga"
    norms = ("linf",)
    needs = "scores"
    breadth = BREADTH

    explanation: Literal[Method, "none"] = setting("auto", "what the model hands out with each answer")
    optimiser: Literal["genetic", "grey-wolf", "cuckoo", "salp"] = setting("genetic", "the search within a round")
    steps: int = query_steps(3000)
    bound: float = setting(0.09, "the eps that start and decrement are stated for; they scale with eps", least=1e-6)
    start: float = setting(0.21, "the first round's amplitude")
    decrement: float = setting(0.02, "the fall in amplitude per round", least=1e-4)
    increment: int = setting(18, "genes added per round", least=1)
    growth: float = setting(0.25, "at the bound, a round adds at least this share of the genes so far")
    mutation: float = setting(0.05, "the chance that a gene is redrawn")
    crossover: float = setting(0.96, "the chance that a child has two parents")
    generations: int = setting(150, "per round, at most", least=1)
    population: int = setting(10, "members", least=3)
    weight: float = setting(1.0, "of the change in the explained region, against the margin")
    block: int = setting(0, "a gene's side in pixels; 0 takes a 28th of the image's, at least 1")

    def search(self, parent: Run) -> None:
        if not parent.can_explain and self.explanation != "none":
            if self.explanation != "auto":
                raise InputError(
                    "The model returns no explanation; leave out --explanation, or return maps after the scores."
                )
            return replace(self, explanation="none").search(parent)
        steps = self.steps or parent.allowance(3000)
        run = parent.branch(queries=steps)
        side = self.block or max(1, min(run.images.shape[2:]) // CELLS)
        grid = [math.ceil(length / side) for length in run.images.shape[2:]]
        state = run.state(signs=run.images.new_zeros(*run.images.shape[:2], *grid))
        state.prior = torch.ones_like(state.signs[:, 0]).flatten(1)
        if self.explanation != "none":
            state.prior = _coarse(run.explained(run.images, Explainer(self.explanation))[1], side)
        for round_ in self.rounds(steps, math.prod(grid)):
            if not run.prune():
                return
            self._evolve(run, state, round_, side)
            if round_.amplitude > 1:  # the bound may be enough already
                run.scores(_image(run, state.signs[:, None], 1, side))

    def rounds(self, queries: int, cells: int) -> list[Round]:
        """Down to the bound, and then on until every cell is taken, with the budget spread over them."""
        descent = 1 + max(0, math.ceil((self.start - self.bound) / self.decrement - 1e-6))
        sizes: list[int] = []
        while sum(sizes) < cells or len(sizes) < descent:
            grown = round(self.growth * sum(sizes)) if len(sizes) >= descent else 0
            sizes.append(max(self.increment, grown))
        first = queries * (DESCENT if len(sizes) > descent else 1) / descent
        later = queries * (1 - DESCENT) / max(1, len(sizes) - descent)
        rounds = []
        for number, size in enumerate(sizes):
            amplitude = max(1, (self.start - number * self.decrement) / self.bound - 1e-9)
            rounds.append(Round(amplitude, size, int(later if number >= descent else first)))
        return rounds

    def _evolve(self, parent: Run, kept: State, round_: Round, side: int) -> None:
        """A gene is a draw that picks a free cell by the explanation's weights, and a sign per channel."""
        run = parent.branch(queries=max(self.population, round_.queries - 1))
        is_free = ~kept.signs.any(1).flatten(1)
        weights = (kept.prior + FLOOR) * (is_free | ~is_free.any(1, keepdim=True))
        state = run.state(signs=kept.signs.clone(), prior=kept.prior, cumulative=weights.cumsum(1))
        state.best, state.stalled = torch.full_like(run.slack, -torch.inf), torch.zeros_like(run.slack)

        def score(genes: Tensor) -> Tensor:
            x = _image(run, _with_genes(state, genes), round_.amplitude, side)
            is_in_budget = torch.arange(x.shape[1], device=x.device) < run.remaining[:, None]
            if self.explanation == "none" or self.weight == 0 or run.goal.targeted:
                margins, bonus = run.margin(x), x.new_zeros(())
            else:
                margins, maps = run.explained(x, Explainer(self.explanation))
                maps, prior = _coarse(maps.flatten(0, 1), side).unflatten(0, x.shape[:2]), state.prior[:, None]
                overlap = torch.minimum(maps, prior).sum(2) / torch.maximum(maps, prior).sum(2).clamp_min(1e-12)
                bonus = self.weight * (1 - overlap)
            fitness = margins / run.goal.temperature[:, None] + bonus + FLIP * (margins > 0)
            return fitness.masked_fill(~is_in_budget, -torch.inf)

        generations = min(self.generations, max(0, round_.queries // self.population - 1))
        genes = run.uniform(self.population, round_.genes, 1 + run.images.shape[1])
        optimiser = SWARMS.get(self.optimiser, (self._breed, keep_the_fittest))
        for population in evolve(run, optimiser, genes, score, generations):
            best = population.elite_fitness[:, 0]
            state.stalled = (state.stalled + 1) * (best <= state.best)
            state.best = best
            kept.signs[run.origin] = _with_genes(state, population.elite[:, :1])[:, 0]
            run.retire((state.stalled >= STALL) | ((best > FLIP / 2) & (round_.amplitude > 1)))

    def _breed(self, run: Run, state: State, generation: int, generations: int) -> Tensor:
        return genetic(run, state, self.mutation, self.crossover)


def _coarse(maps: Tensor, side: int) -> Tensor:
    """The maps' magnitude per cell, flat, scaled to a maximum of 1."""
    cells = functional.avg_pool2d(maps.abs()[:, None], side, ceil_mode=True).flatten(1)
    return cells / cells.amax(1, keepdim=True).clamp_min(1e-30)


def _with_genes(state: State, genes: Tensor) -> Tensor:
    """The kept signs with each member's own added: (N, members, C, rows, columns)."""
    heights = (genes[..., 0].clamp(1e-6, 1) * state.cumulative[:, None, -1:]).flatten(1)
    cells = torch.searchsorted(state.cumulative, heights).view(*genes.shape[:2], 1, -1)
    signs = state.signs.flatten(2)[:, None].repeat(1, genes.shape[1], 1, 1)
    values = (2 * genes[..., 1:].round() - 1).transpose(2, 3)
    return signs.scatter_(3, cells.expand_as(values), values).unflatten(3, state.signs.shape[2:])


def _image(run: Run, signs: Tensor, amplitude: float, side: int) -> Tensor:
    height, width = run.images.shape[2:]
    if side > 1:
        signs = signs.repeat_interleave(side, 3).repeat_interleave(side, 4)[..., :height, :width]
    return run.images[:, None].addcmul(signs, run.eps[:, None], value=amplitude).clamp_(0, 1)
