"""Shows how an image classifier can be fooled, and checks every example that it finds."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feint import attacks as attacks
    from feint import training as training
    from feint import universals as universals
    from feint.api.certify import certify as certify
    from feint.api.explain import counterfactuals as counterfactuals
    from feint.api.explain import explain as explain
    from feint.api.explain import leak as leak
    from feint.api.explain import score_explanations as score_explanations
    from feint.api.results import load as load
    from feint.api.search import attack as attack
    from feint.api.search import audit as audit
    from feint.api.search import compare as compare
    from feint.api.train import train as train
    from feint.api.universal import train_generator as train_generator
    from feint.api.universal import universal as universal
    from feint.core.classifier import Classifier as Classifier
    from feint.core.findings import Finding as Finding
    from feint.core.geometry import Geometry as Geometry
    from feint.core.norms import Norm as Norm
    from feint.core.result import Result as Result
    from feint.core.result import Status as Status
    from feint.core.settings import setting as setting
    from feint.core.threat import Threat as Threat
    from feint.errors import InputError as InputError
    from feint.generators.perturbers import load_perturbation as load_perturbation
    from feint.models.loading import load_model as load_model
    from feint.search.attack import Attack as Attack
    from feint.search.run import Run as Run

__version__ = "0.4.0"

# Imported on first use, so that `feint --help` does not wait for torch.
_MODULES = {
    "api.certify": ["certify"],
    "api.explain": ["counterfactuals", "explain", "leak", "score_explanations"],
    "api.results": ["load"],
    "api.search": ["attack", "audit", "compare"],
    "api.train": ["train"],
    "api.universal": ["train_generator", "universal"],
    "core.classifier": ["Classifier"],
    "core.findings": ["Finding"],
    "core.geometry": ["Geometry"],
    "core.norms": ["Norm"],
    "core.result": ["Result", "Status"],
    "core.settings": ["setting"],
    "core.threat": ["Threat"],
    "errors": ["InputError"],
    "generators.perturbers": ["load_perturbation"],
    "models.loading": ["load_model"],
    "search.attack": ["Attack"],
    "search.run": ["Run"],
}
_PACKAGES = ["attacks", "training", "universals"]
__all__ = sorted(_PACKAGES + [name for names in _MODULES.values() for name in names])


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"feint.{name}")
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"feint.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'feint' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
