from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from feint.core.settings import setting
from feint.generators.base import PerturbationSpec
from feint.training.objectives import Objective, mixed_loss
from feint.training.state import Metrics, TrainState
from feint.universals import METHODS
from feint.universals.target_class import fit_perturbation

SAMPLES = 16


@dataclass(frozen=True, kw_only=True)
class CatAndMouse(Objective):
    """Fit a generator against the model, train an epoch against it, and repeat (Hayes and Danezis, 2018).

    Training draws on the generators of all the turns so far. The attacker has the last move.
    """

    name = "cat-and-mouse"
    usual_epochs = 5

    generator: Literal["uan", "nag", "gap", "sga", "uap"] = setting("uan", "the attacker's method")
    steps: int = setting(300, "batches that each generator learns from", least=1)
    clean: float = setting(0.5, "the weight of the clean loss", most=1)

    def loss(self, state: TrainState, x: Tensor, y: Tensor) -> Tensor:
        known = state.memory["perturbations"].to(x)
        return mixed_loss(state, x, (x + known[torch.randint(len(known), (len(x),))]).clamp_(0, 1), y, self.clean)

    def review(self, state: TrainState, epoch: int) -> Metrics:
        accuracy = state.accuracy(state.validation[0])
        return Metrics(epoch, "defender", None, accuracy, self._under_newest(state) if epoch else accuracy)

    def attackers_turn(self, state: TrainState) -> Metrics:
        spec = PerturbationSpec(self.generator, state.train_set.shape, state.norm.name, state.eps)
        method = METHODS[self.generator](steps=self.steps)
        with state.evaluating() as evaluator:
            samples = fit_perturbation(method, evaluator, state.train_set, spec).sample(SAMPLES)
        state.memory["perturbations"] = torch.cat([samples, state.memory.get("perturbations", samples[:0]).to(samples)])
        return replace(state.history[-1], by="attacker", loss=None, attacked=self._under_newest(state))

    def _under_newest(self, state: TrainState) -> float:
        images = state.validation[0]
        return state.accuracy((images + state.memory["perturbations"][0].to(images)).clamp_(0, 1))
