"""The other tools' attacks, explanations and training, set to do the same work as feint's."""

import copy
import sys
import types
from collections.abc import Callable
from functools import partial

import foolbox
import torch
import torchattacks
from art.attacks.evasion import UniversalPerturbation
from art.defences.trainer import AdversarialTrainerMadryPGD
from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing
from art.estimators.classification import PyTorchClassifier
from captum import attr
from pyautoattack.autopgd_base import APGDAttack
from pyautoattack.square import SquareAttack
from torch import Tensor, nn

sys.modules["visdom"] = types.ModuleType("visdom")  # adv-lib imports it for a logger that is not used here
from adv_lib import attacks as adv_lib  # noqa: E402

Peer = Callable[[nn.Module, Tensor, Tensor], Tensor]
QUERIES = 1000


def from_foolbox(attack: foolbox.Attack) -> Peer:
    return lambda model, x, y: attack(foolbox.PyTorchModel(model, (0, 1), device=x.device), x, y, epsilons=None)[0]


# Norm, then feint's name of the attack, then its versions elsewhere. Iterative attacks get 100 steps,
# and Carlini-Wagner 100 for each value of c; first steps are the FMN paper's for each norm.
SMALLEST: dict[str, dict[str, dict[str, Peer]]] = {
    "l2": {
        "deepfool": {"Foolbox": from_foolbox(foolbox.attacks.L2DeepFoolAttack())},
        "superdeepfool": {"adv-lib": adv_lib.sdf},
        "cw": {
            "Foolbox": from_foolbox(foolbox.attacks.L2CarliniWagnerAttack(6, steps=100, initial_const=0.1)),
            "adv-lib": partial(adv_lib.carlini_wagner_l2, binary_search_steps=6, max_iterations=100, initial_const=0.1),
        },
        "fmn": {
            "Foolbox": from_foolbox(foolbox.attacks.L2FMNAttack(steps=100)),
            "adv-lib": partial(adv_lib.fmn, norm=2, steps=100),
        },
        "ddn": {"adv-lib": partial(adv_lib.ddn, steps=100, levels=None)},
    },
    "linf": {
        "deepfool": {"Foolbox": from_foolbox(foolbox.attacks.LinfDeepFoolAttack())},
        "fmn": {
            "Foolbox": from_foolbox(foolbox.attacks.LInfFMNAttack(steps=100, max_stepsize=10)),
            "adv-lib": partial(adv_lib.fmn, norm=float("inf"), steps=100, α_init=10),
        },
    },
    "l1": {
        "fmn": {
            "Foolbox": from_foolbox(foolbox.attacks.L1FMNAttack(steps=100)),
            "adv-lib": partial(adv_lib.fmn, norm=1, steps=100),
        },
    },
    "l0": {
        "fmn": {
            "Foolbox": from_foolbox(foolbox.attacks.L0FMNAttack(steps=100, max_stepsize=5)),
            "adv-lib": partial(adv_lib.fmn, norm=0, steps=100, α_init=5, γ_init=0.3),
        },
        "sigma-zero": {"adv-lib": partial(adv_lib.sigma_zero, num_steps=100)},
    },
}


def from_labels(attack: foolbox.Attack, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """From the other images: Foolbox gives up on the whole batch if it finds no start in noise for one."""
    with torch.no_grad():
        starts = x[(model(x).argmax(1) != y[:, None]).byte().argmax(1)]
    return attack(foolbox.PyTorchModel(model, (0, 1), device=x.device), x, y, epsilons=None, starting_points=starts)[0]


# The steps of these three are set to use about 1,000 queries.
boundary = partial(from_labels, foolbox.attacks.BoundaryAttack(steps=900))
hopskipjump = partial(from_labels, foolbox.attacks.HopSkipJumpAttack(steps=5))


def one_pixel(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return torchattacks.OnePixel(model, pixels=1, steps=19, popsize=50)(x, y)


def jsma(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return torchattacks.JSMA(model)(x, y)


def bounded(name: str, norm: str, eps: float, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """With feint's default steps; Square has 1,000 queries."""
    shared = {"norm": norm.capitalize(), "eps": eps, "seed": 0, "device": x.device}
    return {
        "fgsm": lambda: torchattacks.FGSM(model, eps),
        "bim": lambda: torchattacks.BIM(model, eps, eps / 4, 10),
        "pgd": lambda: torchattacks.PGD(model, eps, eps / 10, 40),
        "mi-fgsm": lambda: torchattacks.MIFGSM(model, eps, eps / 4, 10),
        "apgd": lambda: APGDAttack(model, **shared).perturb,
        "square": lambda: SquareAttack(model, n_queries=QUERIES, **shared).perturb,
    }[name]()(x, y)


def captum_maps(method: str, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    window = (3, *(side // 8 for side in x.shape[2:]))
    if method == "gradcam":
        features = model[-4] if isinstance(model, nn.Sequential) else model.model.layer4
        maps = attr.LayerGradCam(model, features).attribute(x, y, relu_attributions=True)
        return attr.LayerAttribution.interpolate(maps, x.shape[2:], "bilinear")[:, 0]
    return {
        "saliency": lambda: attr.Saliency(model).attribute(x, y),
        "gradient-x-input": lambda: attr.InputXGradient(model).attribute(x, y),
        "guided-backprop": lambda: attr.GuidedBackprop(model).attribute(x, y),
        "integrated-gradients": lambda: attr.IntegratedGradients(model).attribute(x, target=y, internal_batch_size=16),
        "occlusion": lambda: attr.Occlusion(model).attribute(x, window, window, target=y, perturbations_per_eval=8),
        "smoothgrad": lambda: (
            attr.NoiseTunnel(attr.Saliency(model))
            .attribute(x, nt_samples=50, nt_samples_batch_size=8, stdevs=0.2, target=y, abs=False)
            .abs()
        ),
    }[method]().mean(1)


def in_art(model: nn.Module, x: Tensor, kind: type = PyTorchClassifier, **options: object) -> PyTorchClassifier:
    with torch.no_grad():
        classes = model(x[:1]).shape[1]
    return kind(model, nn.CrossEntropyLoss(), tuple(x.shape[1:]), classes, clip_values=(0, 1), **options)


def pgd_epoch(eps: float, model: nn.Module, x: Tensor, y: Tensor) -> nn.Module:
    """A copy, trained for one epoch of PGD-7 in batches of 128."""
    model = copy.deepcopy(model).requires_grad_()
    wrapped = in_art(model, x, optimizer=torch.optim.Adam(model.parameters(), 3e-4))
    trainer = AdversarialTrainerMadryPGD(wrapped, nb_epochs=1, batch_size=128, eps=eps, eps_step=eps / 4, max_iter=7)
    trainer.trainer.attacks[0].set_params(batch_size=128)  # its default of 32 is slower
    trainer.fit(x.cpu().numpy(), y.cpu().numpy())
    return model.eval()


def uap(eps: float, model: nn.Module, x: Tensor) -> Tensor:
    """The perturbation after one round of DeepFool steps."""
    attack = UniversalPerturbation(in_art(model, x), "deepfool", {"max_iter": 10}, max_iter=1, eps=eps, verbose=False)
    attack.generate(x.cpu().numpy())
    return torch.tensor(attack.noise).to(x)


def smoothed_radii(sigma: float, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    smoothed = in_art(model, x, PyTorchRandomizedSmoothing, sample_size=100, scale=sigma, alpha=0.001)
    classes, radii = map(torch.tensor, smoothed.certify(x.cpu().numpy(), n=1000, batch_size=250))
    return radii * (classes == y.cpu())
