"""Certified radii, within which the audit need not search."""

import math

from torch import Tensor

from feint.core.norms import L0, LINF
from feint.core.threat import Threat
from feint.engine.evaluator import Evaluator
from feint.lipschitz.bounds import Bound, Uncertifiable, bound

LEAST_USEFUL_RADIUS = 0.2  # the l2 distance, by the bound, at which an image's lowest logit could equal its highest


def proven_radius(evaluator: Evaluator, images: Tensor, labels: Tensor, threat: Threat) -> Tensor | None:
    if evaluator.access != "gradients" or evaluator.info.noisy:
        return None
    if Bound not in evaluator.memo:
        evaluator.memo[Bound] = _useful_bound(evaluator)
    if (proof := evaluator.memo[Bound]) is None:
        return None
    radius = proof.radius(evaluator, images, labels)
    if threat.norm is L0:  # a pixel can move by 1 in each channel
        return radius.square() / images.shape[1]
    return radius / math.sqrt(images[0].numel()) if threat.norm is LINF else radius  # l1 is never below l2


def _useful_bound(evaluator: Evaluator) -> Bound | None:
    """An ordinary network has a bound too, but it can take long to compute, and proves next to nothing."""
    images, logits = evaluator.info.images, evaluator.info.logits
    try:
        rough = bound(evaluator.classifier, images, estimate=True)
        head = 1.0 if rough.head is None else float(rough.head.norm(dim=1).min().clamp_min(1e-30))
        radius = float((logits.amax(1) - logits.amin(1)).nan_to_num(0).max()) / max(rough.slope * head, 1e-30)
        return bound(evaluator.classifier, images) if radius > LEAST_USEFUL_RADIUS else None
    except Uncertifiable:
        return None
