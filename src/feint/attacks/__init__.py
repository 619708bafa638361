"""The attacks, one paper per file."""

from feint.attacks.ada_fgsm import AdaFGSM as AdaFGSM
from feint.attacks.apgd import APGD as APGD
from feint.attacks.bim import BIM as BIM
from feint.attacks.boundary import Boundary as Boundary
from feint.attacks.carlini_wagner import CarliniWagner as CarliniWagner
from feint.attacks.cgba import CGBA as CGBA
from feint.attacks.deepfool import DeepFool as DeepFool
from feint.attacks.dga import DGA as DGA
from feint.attacks.fgsm import FGSM as FGSM
from feint.attacks.fmn import FMN as FMN
from feint.attacks.gradcam import GradCAM as GradCAM
from feint.attacks.hopskipjump import HopSkipJump as HopSkipJump
from feint.attacks.jsma import JSMA as JSMA
from feint.attacks.lbfgs import LBFGS as LBFGS
from feint.attacks.mi_fgsm import MIFGSM as MIFGSM
from feint.attacks.one_pixel import OnePixel as OnePixel
from feint.attacks.pgd import PGD as PGD
from feint.attacks.ppba import PPBA as PPBA
from feint.attacks.rays import RayS as RayS
from feint.attacks.sigma_zero import SigmaZero as SigmaZero
from feint.attacks.sparse_rs import SparseRS as SparseRS
from feint.attacks.square import Square as Square
from feint.attacks.superdeepfool import SuperDeepFool as SuperDeepFool
from feint.attacks.tremba import TREMBA as TREMBA
from feint.core.settings import by_name
from feint.search.attack import Attack

_WITHIN_A_BOUND = FGSM, BIM, PGD, APGD, AdaFGSM, MIFGSM, GradCAM
_MINIMISING = DeepFool, SuperDeepFool, LBFGS, CarliniWagner, FMN, SigmaZero, JSMA
_FROM_SCORES = Square, SparseRS, OnePixel, PPBA, TREMBA, DGA
_FROM_LABELS = Boundary, HopSkipJump, CGBA, RayS
ATTACKS: dict[str, type[Attack]] = {
    attack.name: attack for attack in (*_WITHIN_A_BOUND, *_MINIMISING, *_FROM_SCORES, *_FROM_LABELS)
}
__all__ = ["ATTACKS", "get_attack", *(attack.__name__ for attack in ATTACKS.values())]


def get_attack(attack: str | Attack, *also: type[Attack]) -> Attack:
    """An attack from its name with any settings, as in `pgd:steps=20,alpha=2/255`."""
    if isinstance(attack, Attack):
        return attack
    return by_name(attack, ATTACKS | {kind.name: kind for kind in also}, "attack")
