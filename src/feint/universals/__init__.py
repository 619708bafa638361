"""One perturbation for all images: the methods that fit it, and how it is judged."""

from feint.universals.direct import SGA, UAP
from feint.universals.generative import GAP, NAG, UAN
from feint.universals.method import Method

METHODS: dict[str, type[Method]] = {method.name: method for method in (UAP, SGA, UAN, GAP, NAG)}

__all__ = ["GAP", "METHODS", "NAG", "SGA", "UAN", "UAP", "Method"]
