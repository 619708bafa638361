"""The attacks, one paper per file, and the function that runs one."""

from feint.attacks.catalogue import ATTACKS, get_attack
from feint.attacks.gradient.apgd import APGD
from feint.attacks.gradient.bim import BIM
from feint.attacks.gradient.fgsm import FGSM
from feint.attacks.gradient.pgd import PGD
from feint.attacks.minimal.deepfool import DeepFool
from feint.attacks.score.square import Square

__all__ = ["APGD", "ATTACKS", "BIM", "FGSM", "PGD", "DeepFool", "Square", "get_attack"]
