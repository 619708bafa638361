from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.evolution import BREADTH, evolve, members, replace_parents
from feint.attacks.pixels import most_pixels, paint
from feint.attacks.steps import query_steps
from feint.core.settings import setting
from feint.search.attack import Attack
from feint.search.run import Run, State


@dataclass(frozen=True, kw_only=True)
class OnePixel(Attack):
    """One-pixel attack: differential evolution of eps pixels' places and colours (Su et al., 2019).

    Fitness is the margin, and colours are the corners of the colour cube.
    """

    name = "one-pixel"
    norms = ("l0",)
    needs = "scores"
    breadth = BREADTH

    steps: int = query_steps(2000)
    population: int = setting(20, "members; the paper has 400", least=4)
    weight: float = setting(0.5, "the share of two members' difference that is added to a third")
    crossover: float = setting(0.3, "the chance that a further pixel changes too; in the paper all do")
    renewal: float = setting(0.2, "the chance that a place, or a colour, is redrawn; the paper has none", most=1)

    def search(self, run: Run) -> None:
        run = run.branch(queries=(steps := self.steps or run.allowance(2000)))
        genes = run.uniform(most_pixels(run, run.eps), self.population, 2 + run.images.shape[1]).transpose(1, 2)
        genes[..., 2:].round_()
        optimiser, generations = (self._mutate, replace_parents), steps // self.population
        for _ in evolve(run, optimiser, genes, lambda some: run.margin(paint(run.images, some, run.eps)), generations):
            pass  # the run keeps the best point that it is shown

    def _mutate(self, run: Run, state: State, generation: int, generations: int) -> Tensor:
        # Three distinct members: a random one, and two at distinct distances from it round the ring.
        size, uniforms = self.population, run.uniform(3, self.population)
        base, first, second = (uniforms * uniforms.new_tensor([size, size - 1, size - 2])[:, None]).long().unbind(1)
        second = second + (second >= first)
        a, b, c = (members(state.genes, index % size) for index in (base, base + 1 + first, base + 1 + second))
        pixels = torch.arange(most := state.genes.shape[2], device=a.device)
        is_new = (run.uniform(most, size).mT < self.crossover) | (pixels == generation % run.eps.view(-1, 1, 1))
        child, fresh = torch.add(a, b - c, alpha=self.weight), run.uniform(most, size, a.shape[3] + 2).transpose(1, 2)
        places = torch.where(fresh[..., -1:] < self.renewal, fresh[..., :2], child[..., :2])
        colours = torch.where(fresh[..., -2:-1] < self.renewal, fresh[..., 2:-2], child[..., 2:]).round_()
        return torch.where(is_new[..., None], torch.cat([places, colours], 3), state.genes)
