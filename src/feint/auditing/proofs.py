"""Sparing the audit the images that are proven safe."""

import math

from torch import Tensor

from feint.core.norms import L0, LINF
from feint.core.threat import Threat
from feint.engine.evaluator import Evaluator
from feint.lipschitz.bounds import Bound, Uncertifiable, bound

LEAST_REACH = 0.2  # in l2: how far an image must move, by the bound, for its lowest logit to catch the highest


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
        hope = bound(evaluator.classifier, images, hopeful=True)
        head = 1.0 if hope.head is None else float(hope.head.norm(dim=1).min().clamp_min(1e-30))
        reach = float((logits.amax(1) - logits.amin(1)).nan_to_num(0).max()) / max(hope.slope * head, 1e-30)
        return bound(evaluator.classifier, images) if reach > LEAST_REACH else None
    except Uncertifiable:
        return None
