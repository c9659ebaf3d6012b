"""Marginals from compressed three-dimensional grids, against one-dimensional integrals."""

import numpy as np
import pytest
from scipy import stats

import bayesppl as bp


@pytest.fixture(scope="module")
def posterior():
    variables = {name: {"dist": "Normal(mu=0, sigma=1)"} for name in "abc"} | {
        "y": {"dist": "Gumbel(mu=a + b + c, beta=1.5)"},
        "wide": {"dist": "Normal(mu=a + b + c, sigma=3)"},
        "narrow": {"dist": "Normal(mu=a + b + c, sigma=0.7)"},
    }
    return bp.solve(bp.Scenario.from_dict({"variables": variables, "observe": {"y": 2}, "ask": ["wide"]}))


@pytest.mark.parametrize(("name", "sigma"), [("wide", 3), ("narrow", 0.7)])
def test_prediction_is_within_stated_error(posterior, name, sigma):
    sums, cuts = np.linspace(-14, 14, 2801), np.linspace(-12, 12, 49)
    weights = stats.norm.pdf(sums, 0, 3**0.5) * stats.gumbel_r.pdf(2, sums, 1.5)
    weights /= weights.sum()
    mean = weights @ sums
    actual_error = np.abs(posterior[name].cdf(cuts) - stats.norm.cdf(cuts[:, None], sums, sigma) @ weights).max()
    assert actual_error <= posterior.error <= 2e-4
    assert posterior[name].mean == pytest.approx(mean, abs=1e-5)
    assert posterior[name].sd == pytest.approx((weights @ (sums - mean) ** 2 + sigma**2) ** 0.5, rel=1e-5)


def test_compressed_grid_is_small(posterior):
    (quadrature,) = posterior.context.quadratures.values()
    assert len(next(quadrature.iterate_compressed_grids()).points) < len(quadrature.grid.points) / 10
