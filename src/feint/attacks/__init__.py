"""The attacks, one paper per file, and the function that runs one."""

from feint.attacks.catalogue import ATTACKS, get_attack
from feint.attacks.decision.boundary import Boundary
from feint.attacks.decision.cgba import CGBA
from feint.attacks.decision.hopskipjump import HopSkipJump
from feint.attacks.decision.rays import RayS
from feint.attacks.gradient.ada_fgsm import AdaFGSM
from feint.attacks.gradient.apgd import APGD
from feint.attacks.gradient.bim import BIM
from feint.attacks.gradient.fgsm import FGSM
from feint.attacks.gradient.gradcam import GradCAM
from feint.attacks.gradient.mi_fgsm import MIFGSM
from feint.attacks.gradient.pgd import PGD
from feint.attacks.minimal.carlini_wagner import CarliniWagner
from feint.attacks.minimal.deepfool import DeepFool
from feint.attacks.minimal.fmn import FMN
from feint.attacks.minimal.jsma import JSMA
from feint.attacks.minimal.lbfgs import LBFGS
from feint.attacks.minimal.sigma_zero import SigmaZero
from feint.attacks.minimal.superdeepfool import SuperDeepFool
from feint.attacks.population.dga import DGA
from feint.attacks.population.one_pixel import OnePixel
from feint.attacks.score.ppba import PPBA
from feint.attacks.score.sparse_rs import SparseRS
from feint.attacks.score.square import Square
from feint.attacks.score.tremba import TREMBA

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
