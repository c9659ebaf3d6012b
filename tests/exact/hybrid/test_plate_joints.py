"""Joint draws and covariances of multivariate variables and of elements that the plate rules eliminate."""

import numpy as np
import pytest
from scipy import special, stats

import bayesppl as bp

DRAW_COUNT = 8_000


def assert_joint_moments(posterior, names, mean, covariance):
    """Compare `compute_covariance` and `draw_samples` with the moments of the flattened variables `names`."""
    assert np.asarray(posterior.compute_covariance(*names)) == pytest.approx(covariance, abs=1e-5)
    draws, scales = posterior.draw_samples(DRAW_COUNT, seed=1).posterior, np.sqrt(np.diag(covariance))
    values = np.hstack([draws[name].values.reshape(-1, draws[name][0, 0].size) for name in names])
    assert (values.mean(axis=0) - mean) / scales == pytest.approx(0, abs=0.05)
    assert (np.cov(values.T) - covariance) / np.outer(scales, scales) == pytest.approx(0, abs=0.08)


def solve_spec(variables, **keys):
    return bp.solve(bp.Scenario.from_dict({"variables": variables, **keys}))


def test_multivariate_normal():
    prior, noise, y = np.array([[2, 1], [1, 3]]), np.array([[1, -0.5], [-0.5, 1]]), np.array([1, -2])
    variables = {
        "m": {"dist": f"MvNormal(mu=[0, 0], cov={prior.tolist()})"},
        "y": {"dist": f"MvNormal(mu=m, cov={noise.tolist()})"},
    }
    covariance = np.linalg.inv(np.linalg.inv(prior) + np.linalg.inv(noise))
    posterior = solve_spec(variables, observe={"y": y.tolist()})
    assert_joint_moments(posterior, ["m"], covariance @ np.linalg.solve(noise, y), covariance)


def test_dirichlet():
    variables = {"p": {"dist": "Dirichlet(a=[1, 2, 3])"}, "k": {"dist": "Multinomial(n=6, p=p)"}}
    expected = stats.dirichlet([5, 3, 4])
    assert_joint_moments(solve_spec(variables, observe={"k": [4, 1, 1]}), ["p"], expected.mean(), expected.cov())


def test_multinomial():
    posterior = solve_spec({"k": {"dist": "Multinomial(n=6, p=[0.2, 0.3, 0.5])"}})
    expected = stats.multinomial(6, [0.2, 0.3, 0.5])
    assert_joint_moments(posterior, ["k"], expected.mean(), expected.cov())


def integrate_hierarchy(shared, shared_weights, values, joint_weights):
    """Return the moments of (shared, *elements), from `joint_weights` with axes (element, shared, value)."""
    masses = joint_weights.sum(axis=-1)
    weights = shared_weights * masses.prod(axis=0)
    weights /= weights.sum()
    means = np.vstack([shared, joint_weights @ values / masses])
    variances = (joint_weights @ values**2 / masses - means[1:] ** 2) @ weights
    return means @ weights, np.cov(means, aweights=weights, ddof=0) + np.diag([0, *variances])


def test_group_effects_under_plate_quadrature():
    successes = np.array([1, 4, 6, 9, 5])
    variables = {
        "mu": {"dist": "Normal()"},
        "effect": {"per": "row", "dist": "Normal(mu=mu, sigma=1)"},
        "y": {"per": "row", "dist": "Binomial(n=10, logit_p=effect)"},
    }
    posterior, grid = solve_spec(variables, data=[{"y": y} for y in successes.tolist()]), np.linspace(-8, 8, 161)
    joint = stats.norm.pdf(grid, grid[:, None]) * stats.binom.pmf(successes[:, None, None], 10, special.expit(grid))
    assert_joint_moments(posterior, ["mu", "effect"], *integrate_hierarchy(grid, stats.norm.pdf(grid), grid, joint))


def test_site_counts_under_plate_sum():
    detections = np.array([1, 4, 2, 0])
    variables = {
        "rate": {"dist": "Uniform(lower=2, upper=8)"},
        "abundance": {"per": "row", "dist": "Poisson(mu=rate)"},
        "y": {"per": "row", "dist": "Binomial(n=abundance, p=0.4)"},
    }
    posterior = solve_spec(variables, data=[{"y": y} for y in detections.tolist()])
    rates, counts = 2 + 6 * (np.arange(2000) + 0.5) / 2000, np.arange(50)
    joint = stats.poisson.pmf(counts, rates[:, None]) * stats.binom.pmf(detections[:, None, None], counts, 0.4)
    moments = integrate_hierarchy(rates, np.ones(len(rates)), counts, joint)
    assert_joint_moments(posterior, ["rate", "abundance"], *moments)
