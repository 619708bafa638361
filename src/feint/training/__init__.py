"""Making a model sturdier: the objectives, and the one loop that trains on them."""

from feint.training.game import CatAndMouse
from feint.training.objectives import FGSM, PGD, TRADES, DeepFool, Fast, Objective, Standard

METHODS: dict[str, type[Objective]] = {
    method.name: method for method in (Standard, FGSM, Fast, PGD, TRADES, DeepFool, CatAndMouse)
}

__all__ = ["FGSM", "METHODS", "PGD", "TRADES", "CatAndMouse", "DeepFool", "Fast", "Objective", "Standard"]
