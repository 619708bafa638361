"""The attacks, one paper per file."""

from feint.attacks.ada_fgsm import AdaFGSM
from feint.attacks.apgd import APGD
from feint.attacks.bim import BIM
from feint.attacks.boundary import Boundary
from feint.attacks.carlini_wagner import CarliniWagner
from feint.attacks.cgba import CGBA
from feint.attacks.deepfool import DeepFool
from feint.attacks.dga import DGA
from feint.attacks.fgsm import FGSM
from feint.attacks.fmn import FMN
from feint.attacks.gradcam import GradCAM
from feint.attacks.hopskipjump import HopSkipJump
from feint.attacks.jsma import JSMA
from feint.attacks.lbfgs import LBFGS
from feint.attacks.mi_fgsm import MIFGSM
from feint.attacks.one_pixel import OnePixel
from feint.attacks.pgd import PGD
from feint.attacks.ppba import PPBA
from feint.attacks.rays import RayS
from feint.attacks.sigma_zero import SigmaZero
from feint.attacks.sparse_rs import SparseRS
from feint.attacks.square import Square
from feint.attacks.superdeepfool import SuperDeepFool
from feint.attacks.tremba import TREMBA
from feint.core.settings import by_name
from feint.search.attack import Attack

__all__ = [
    "APGD",
    "ATTACKS",
    "BIM",
    "CGBA",
    "DGA",
    "FGSM",
    "FMN",
    "JSMA",
    "LBFGS",
    "MIFGSM",
    "PGD",
    "PPBA",
    "TREMBA",
    "AdaFGSM",
    "Boundary",
    "CarliniWagner",
    "DeepFool",
    "GradCAM",
    "HopSkipJump",
    "OnePixel",
    "RayS",
    "SigmaZero",
    "SparseRS",
    "Square",
    "SuperDeepFool",
    "get_attack",
]

_WITHIN_A_BOUND = FGSM, BIM, PGD, APGD, AdaFGSM, MIFGSM, GradCAM
_MINIMISING = DeepFool, SuperDeepFool, LBFGS, CarliniWagner, FMN, SigmaZero, JSMA
_FROM_SCORES = Square, SparseRS, OnePixel, PPBA, TREMBA, DGA
_FROM_LABELS = Boundary, HopSkipJump, CGBA, RayS
ATTACKS: dict[str, type[Attack]] = {
    attack.name: attack for attack in (*_WITHIN_A_BOUND, *_MINIMISING, *_FROM_SCORES, *_FROM_LABELS)
}


def get_attack(attack: str | Attack, *also: type[Attack]) -> Attack:
    """From a name with any settings, as in `pgd:steps=20,alpha=2/255`."""
    return (
        attack
        if isinstance(attack, Attack)
        else by_name(attack, ATTACKS | {kind.name: kind for kind in also}, "attack")
    )
