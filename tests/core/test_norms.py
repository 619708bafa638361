import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from toys import size

from feint.core import random
from feint.core.norms import NORMS
from feint.core.result import wilson_interval

seeds = st.integers(0, 10**6)


def problem(seed, shape=(1, 2, 2, 2), dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    images = (1.4 * torch.rand(shape, generator=generator, dtype=dtype) - 0.2).clamp(0, 1)
    return images, images + torch.randn(shape, generator=generator, dtype=dtype)


@pytest.mark.parametrize("name", NORMS)
@given(seeds, st.floats(0, 3))
def test_projection_and_samples_stay_inside_the_ball_and_the_box(name, seed, eps):
    images, x = problem(seed, (4, 3, 5, 5), torch.float32)
    norm, bound = NORMS[name], torch.full((4, 1, 1, 1), eps)
    point = norm.project(images, x, bound)
    assert (size(point - images, name) <= eps * (1 + 4e-6) + 1e-6).all()
    assert point.min() >= 0 and point.max() <= 1
    assert torch.allclose(norm.project(images, point, bound), point, atol=1e-5)
    assert (size(norm.sample(torch.rand(4, 3, 5, 5).clamp(0.01, 0.99), bound), name) <= eps * (1 + 1e-5) + 1e-6).all()


@pytest.mark.parametrize(("name", "order"), [("l2", 2), ("l1", 1)])
@given(seeds)
def test_projection_is_as_near_as_a_general_solver_gets(name, order, seed):
    images, x = problem(seed)
    start, wanted, eps = images.flatten().numpy(), x.flatten().numpy(), 0.7
    signs = np.sign(wanted - start)
    solved = minimize(
        lambda amount: ((start + signs * amount - wanted) ** 2).sum(),
        np.zeros(8),
        bounds=[(0, room) for room in np.where(signs > 0, 1 - start, start)],
        constraints={"type": "ineq", "fun": lambda amount: eps**order - (amount**order).sum()},
    )
    ours = NORMS[name].project(images, x, torch.full((1, 1, 1, 1), eps, dtype=torch.float64))
    assert (ours - x).square().sum() <= solved.fun + 1e-3


@given(seeds)
def test_l0_projection_is_the_best_choice_of_pixels(seed):
    images, x = problem(seed)
    masks = [torch.tensor(bits).view(2, 2) for bits in set(itertools.permutations([True, True, False, False]))]
    best = min((torch.where(mask, x.clamp(0, 1), images) - x).square().sum() for mask in masks)
    assert torch.isclose((NORMS["l0"].project(images, x, torch.full((1, 1, 1, 1), 2.0)) - x).square().sum(), best)


@pytest.mark.parametrize("name", ["linf", "l2"])
@given(seeds)
def test_ascent_attains_the_dual_norm(name, seed):
    norm, gradient = NORMS[name], problem(seed)[1]
    assert torch.isclose((norm.ascent(gradient) * gradient).sum(), norm.dual(gradient))
    assert torch.isclose(size(norm.ascent(gradient), name), torch.ones(1).double())


def test_random_streams_are_uniform_unrelated_and_tied_to_the_index():
    keys = random.image_keys(7, torch.arange(200))
    draws = random.uniform(keys, (2000,), torch.float32)
    assert draws.min() > 0 and draws.max() < 1
    assert (draws.histc(10, 0, 1) / draws.numel() - 0.1).abs().max() < 0.002
    assert (torch.corrcoef(draws) - torch.eye(200)).abs().max() < 0.12
    assert (torch.corrcoef(draws[:, :100].T) - torch.eye(100)).abs().max() < 0.35
    assert abs(random.to_normal(draws).std() - 1) < 0.01
    assert torch.equal(random.uniform(random.image_keys(7, torch.tensor([5])), (2000,), torch.float32)[0], draws[5])
    assert not torch.equal(random.image_keys(8, torch.arange(199)), keys[1:])


@given(st.integers(1, 500), st.floats(0, 1))
def test_interval_is_scipys_wilson_interval(count, share):
    from scipy.stats import binomtest

    hits = round(share * count)
    expected = binomtest(hits, count).proportion_ci(method="wilson")
    assert wilson_interval(hits / count, count) == pytest.approx((expected.low, expected.high), abs=1e-9)


def test_the_length_of_a_photograph_sized_change_is_accurate_in_float32():
    delta = 0.0013 * torch.randn(2, 3, 224, 224).sign()
    assert torch.allclose(NORMS["l2"].size(delta).double(), size(delta.double(), "l2"), rtol=1e-6, atol=0)
