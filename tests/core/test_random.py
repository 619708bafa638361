import torch

from feint.core import random


def test_noise_is_normal_and_its_draws_are_unrelated():
    draws = random.noise(torch.rand(200), (3, 20, 20)).flatten(1)
    assert abs(draws.mean()) < 0.01 and abs(draws.std() - 1) < 0.01
    assert (torch.corrcoef(draws) - torch.eye(200)).abs().quantile(0.999) < 0.11
