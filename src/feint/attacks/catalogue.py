"""The attacks by name."""

from collections.abc import Sequence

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
from feint.core.attack import Attack
from feint.core.settings import by_name

_WITHIN_A_BOUND = FGSM, BIM, PGD, APGD, AdaFGSM, MIFGSM, GradCAM
_MINIMISING = DeepFool, SuperDeepFool, LBFGS, CarliniWagner, FMN, SigmaZero, JSMA
_FROM_SCORES = Square, SparseRS, OnePixel, PPBA, TREMBA, DGA
_FROM_LABELS = Boundary, HopSkipJump, CGBA, RayS
ATTACKS: dict[str, type[Attack]] = {
    attack.name: attack for attack in (*_WITHIN_A_BOUND, *_MINIMISING, *_FROM_SCORES, *_FROM_LABELS)
}


def get_attack(
    attack: str | Attack, settings: dict[str, str] | None = None, also: Sequence[type[Attack]] = ()
) -> Attack:
    """The attack of that name, with `settings` given as text, as on a command line."""
    if isinstance(attack, Attack):
        return attack
    return by_name(attack, ATTACKS | {kind.name: kind for kind in also}, "attack", settings)
