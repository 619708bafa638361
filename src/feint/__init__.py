"""Shows how an image classifier can be fooled, and checks every example that it finds."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feint import attacks, training, universals
    from feint.attacks.api import attack
    from feint.auditing.audit import audit
    from feint.comparing.compare import compare
    from feint.core.classifier import Classifier
    from feint.core.findings import Finding
    from feint.core.geometry import Geometry
    from feint.core.norms import Norm
    from feint.core.result import Result, Status
    from feint.core.settings import setting
    from feint.core.threat import Threat
    from feint.errors import InputError
    from feint.explaining.batch import explain
    from feint.explaining.leak import leak
    from feint.explaining.scoring import score_explanations
    from feint.generators.perturbers import load_perturbation
    from feint.generators.transferable import train_generator
    from feint.lipschitz.certificates import certify
    from feint.lipschitz.counterfactuals import counterfactuals
    from feint.models.loading import load_model
    from feint.search.attack import Attack
    from feint.search.run import Run
    from feint.training.api import train
    from feint.universals.api import universal

__version__ = "0.3.0"

__all__ = [
    "Attack",
    "Classifier",
    "Finding",
    "Geometry",
    "InputError",
    "Norm",
    "Result",
    "Run",
    "Status",
    "Threat",
    "attack",
    "attacks",
    "audit",
    "certify",
    "compare",
    "counterfactuals",
    "explain",
    "leak",
    "load_model",
    "load_perturbation",
    "score_explanations",
    "setting",
    "train",
    "train_generator",
    "training",
    "universal",
    "universals",
]

# Imported on first use, so that `feint --help` does not wait for torch.
_HOMES = {
    "attacks.api": ["attack"],
    "auditing.audit": ["audit"],
    "comparing.compare": ["compare"],
    "search.attack": ["Attack"],
    "core.settings": ["setting"],
    "core.classifier": ["Classifier"],
    "core.geometry": ["Geometry"],
    "core.findings": ["Finding"],
    "core.norms": ["Norm"],
    "core.result": ["Result", "Status"],
    "search.run": ["Run"],
    "core.threat": ["Threat"],
    "errors": ["InputError"],
    "generators.transferable": ["train_generator"],
    "explaining.leak": ["leak"],
    "explaining.batch": ["explain"],
    "explaining.scoring": ["score_explanations"],
    "generators.perturbers": ["load_perturbation"],
    "universals.api": ["universal"],
    "training.api": ["train"],
    "lipschitz.certificates": ["certify"],
    "lipschitz.counterfactuals": ["counterfactuals"],
    "models.loading": ["load_model"],
}


def __getattr__(name: str) -> Any:
    if name in ("attacks", "training", "universals"):
        return import_module(f"feint.{name}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"feint.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'feint' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
