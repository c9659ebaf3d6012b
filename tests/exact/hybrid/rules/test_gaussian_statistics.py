"""Reduced linear Gaussian systems, against dense covariance matrices on a grid of scales."""

import numpy as np
import pytest
from scipy import stats

from tests.exact.hybrid.specs import declare_per_row, solve_spec

SCALES = np.exp(np.linspace(-2.5, 2.5, 101))


def integrate_dense(y, design, prior_covariance):
    """Return the log evidence and the posterior means and sds of the coefficients, for a LogNormal(0, 0.3) noise."""
    covariances = design @ prior_covariance @ design.T + SCALES[:, None, None] ** 2 * np.eye(len(y))
    gains = np.linalg.solve(covariances, design @ prior_covariance)
    weights = np.array([stats.multivariate_normal(cov=item).pdf(y) for item in covariances])
    weights *= stats.norm(0, 0.3).pdf(np.log(SCALES)) * 0.05
    means, variances = y @ gains, np.diag(prior_covariance) - (gains * (design @ prior_covariance)).sum(axis=1)
    mean = np.average(means, 0, weights)
    return np.log(weights.sum()), mean, np.sqrt(np.average(variances + (means - mean) ** 2, 0, weights))


@pytest.mark.parametrize("is_balanced", [True, False])
@pytest.mark.parametrize("has_slopes", [True, False])
def test_exchangeable_groups(is_balanced, has_slopes):
    rng, count = np.random.default_rng(0), 24
    groups = np.repeat(np.arange(count), 3 if is_balanced else rng.integers(1, 4, count))
    t, x, y = np.arange(len(groups)) - groups.searchsorted(groups), *rng.normal(size=(2, len(groups)))
    variables = {
        "s": "LogNormal(mu=0, sigma=0.3)",
        "m": "Normal(mu=0, sigma=2)",
        "b": "Normal(mu=0, sigma=1)",
        "a": {"per": "g", "dist": "Normal(mu=m, sigma=0.5)"},
        "c": {"per": "g", "dist": "Normal(mu=0, sigma=0.3)"},
        "y": declare_per_row(f"Normal(mu=a + b * x{' + c * t' * has_slopes}, sigma=s)"),
    }
    posterior = solve_spec(variables, {"g": [f"g{group:02}" for group in groups], "t": t, "x": x, "y": y})
    indicators, covariance = np.eye(count)[groups], np.diag([*[0.25] * count, 1, *[0.09] * count])
    covariance[:count, :count] += 4
    design = np.column_stack([indicators, x, indicators * t[:, None] * has_slopes])
    log_evidence, means, sds = integrate_dense(y, design, covariance)
    marginals = [*posterior["a"].values(), posterior["b"], *posterior["c"].values()]
    assert posterior.log_evidence == pytest.approx(log_evidence)
    assert [item.mean for item in marginals] == pytest.approx(means, abs=1e-7)
    assert [item.sd for item in marginals] == pytest.approx(sds, abs=1e-7)


def test_offset_data_are_centered():
    y = np.array([0.25, -1.5, 0.75, 1.125, 2.0])
    variables = {"s": "LogNormal(mu=0, sigma=0.3)", "y": declare_per_row("Normal(mu=m, sigma=s)")}
    posterior = solve_spec({"m": "Normal(mu=1e9, sigma=3)"} | variables, {"y": y + 1e9})
    log_evidence, (mean,), (sd,) = integrate_dense(y, np.ones((5, 1)), np.full((1, 1), 9.0))
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=1e-10)
    assert (posterior["m"].mean - 1e9, posterior["m"].sd) == pytest.approx((mean, sd), abs=1e-5)
    assert posterior.draw_arrays(4000, np.random.default_rng(0))["m"].mean() - 1e9 == pytest.approx(mean, abs=0.05)


def test_conditioned_intercept_shifts_compressed_rows():
    x, y = np.random.default_rng(1).normal(size=(2, 30))
    variables = {"s": "LogNormal(mu=0, sigma=0.3)", "b": "Normal(mu=0, sigma=1)"}
    variables |= {
        "a": "TruncatedNormal(mu=0, sigma=1, lower=-20)",
        "y": declare_per_row("Normal(mu=2 * a + b * x, sigma=s)"),
    }
    posterior = solve_spec(variables, {"x": x, "y": y})
    log_evidence, means, _ = integrate_dense(y, np.column_stack([np.full(30, 2), x]), np.eye(2))
    assert posterior.method == "quadrature over s, a; linear Gaussian for b"
    assert posterior.log_evidence == pytest.approx(log_evidence)
    assert [posterior["a"].mean, posterior["b"].mean] == pytest.approx(means)
