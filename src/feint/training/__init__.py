"""Robust training: the objectives, and the one loop that trains on them."""

from feint.training.adversarial import PGD as PGD
from feint.training.adversarial import TRADES as TRADES
from feint.training.adversarial import Fast as Fast
from feint.training.cat_and_mouse import CatAndMouse as CatAndMouse
from feint.training.certifiable import HKR as HKR
from feint.training.certifiable import AutoHKR as AutoHKR
from feint.training.certifiable import Noise as Noise
from feint.training.deepfool import DeepFool as DeepFool
from feint.training.objectives import FGSM as FGSM
from feint.training.objectives import Objective as Objective
from feint.training.objectives import Standard as Standard

METHODS: dict[str, type[Objective]] = {
    method.name: method for method in (Standard, FGSM, Fast, PGD, TRADES, DeepFool, CatAndMouse, HKR, AutoHKR, Noise)
}
__all__ = ["METHODS", "Objective", *(method.__name__ for method in METHODS.values())]
