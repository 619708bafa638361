"""The hinge-Kantorovich-Rubinstein losses (Serrurier et al., 2022), one value per image.

Each is a transport term, which pulls the classes' scores apart, and a hinge that counts only inside the margin.
"""

import torch
from torch import Tensor
from torch.nn import functional

from feint.core.rows import pick

Terms = tuple[Tensor, Tensor]


def binary(scores: Tensor, positive: Tensor, margin: Tensor) -> Terms:
    """For one score per image. The batch's mean transport term is the negatives' mean score less the positives'."""
    signed = torch.where(positive, scores, -scores)
    share = positive.to(scores.dtype).mean(0)
    return -signed / torch.where(positive, share, 1 - share), (margin - signed).relu()


def one_versus_all(logits: Tensor, labels: Tensor, margin: Tensor) -> Terms:
    classes = logits.shape[1]
    own = functional.one_hot(labels, classes).bool()
    transport, hinge = binary(logits, own, margin[:, None])
    return transport.mean(1), (hinge * torch.where(own, classes - 1, 1)).mean(1)


def softmax(logits: Tensor, labels: Tensor, margin: Tensor, temperature: float) -> Terms:
    """The wrong classes count by the softmax of their scores."""
    own, weights = pick(logits, labels), (temperature * logits).scatter(1, labels[:, None], -torch.inf).softmax(1)
    hinge = (margin - own).relu() + (weights * (margin[:, None] + logits).relu()).sum(1)
    return (weights * logits).sum(1) - own, hinge
