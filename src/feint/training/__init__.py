"""Making a model sturdier: the objectives, and the one loop that trains on them."""

from feint.training.adversarial import PGD, TRADES, Fast
from feint.training.certifiable import HKR, AutoHKR, Noise
from feint.training.game import CatAndMouse
from feint.training.objectives import FGSM, Objective, Standard
from feint.training.tuning import DeepFool

METHODS: dict[str, type[Objective]] = {
    method.name: method for method in (Standard, FGSM, Fast, PGD, TRADES, DeepFool, CatAndMouse, HKR, AutoHKR, Noise)
}

__all__ = [
    "FGSM",
    "HKR",
    "METHODS",
    "PGD",
    "TRADES",
    "AutoHKR",
    "CatAndMouse",
    "DeepFool",
    "Fast",
    "Noise",
    "Objective",
    "Standard",
]
