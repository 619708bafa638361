"""The attacks, one paper per file, and the function that runs one."""

from feint.attacks.catalogue import ATTACKS, get_attack
from feint.attacks.gradient.ada_fgsm import AdaFGSM
from feint.attacks.gradient.apgd import APGD
from feint.attacks.gradient.bim import BIM
from feint.attacks.gradient.fgsm import FGSM
from feint.attacks.gradient.mi_fgsm import MIFGSM
from feint.attacks.gradient.pgd import PGD
from feint.attacks.minimal.carlini_wagner import CarliniWagner
from feint.attacks.minimal.deepfool import DeepFool
from feint.attacks.minimal.fmn import FMN
from feint.attacks.minimal.jsma import JSMA
from feint.attacks.minimal.lbfgs import LBFGS
from feint.attacks.minimal.sigma_zero import SigmaZero
from feint.attacks.minimal.superdeepfool import SuperDeepFool
from feint.attacks.score.square import Square

__all__ = [
    "APGD",
    "ATTACKS",
    "BIM",
    "FGSM",
    "FMN",
    "JSMA",
    "LBFGS",
    "MIFGSM",
    "PGD",
    "AdaFGSM",
    "CarliniWagner",
    "DeepFool",
    "SigmaZero",
    "Square",
    "SuperDeepFool",
    "get_attack",
]
