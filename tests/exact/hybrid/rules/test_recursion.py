"""Quantities that are derived from their previous row, against explicit loops on a grid."""

import numpy as np
import pytest
from scipy import stats

import bayesppl as bp
from tests.exact.hybrid.specs import declare_per_row, solve_spec

OBSERVATIONS = [0.3, 1.4, -0.8, 2.1, 0.2, -1.7, 0.9, 0.4, -0.1, 1.1]


def test_running_total_of_data():
    variables = {"total": {"per": "row", "first": "x", "is": "previous(total) + x"}}
    posterior = solve_spec(variables, {"x": OBSERVATIONS})
    assert [item.mean for item in posterior["total"].values()] == pytest.approx(np.cumsum(OBSERVATIONS))


def test_volatility_matches_grid():
    variables = {
        "b": "Beta(alpha=2, beta=2)",
        "s": {"per": "row", "first": "1", "is": "sqrt(0.3 + 0.2 * previous(y) ** 2 + b * previous(s) ** 2)"},
        "y": declare_per_row("Normal(mu=0, sigma=s)"),
    }
    posterior = solve_spec(variables, {"y": OBSERVATIONS})
    b = (np.arange(20_000) + 0.5) / 20_000
    weights, scales = stats.beta(2, 2).pdf(b), [np.ones_like(b)]
    for y in OBSERVATIONS:
        weights = weights * stats.norm(0, scales[-1]).pdf(y)
        scales.append(np.sqrt(0.3 + 0.2 * y**2 + b * scales[-1] ** 2))
    assert "recursion for s" in posterior.method
    assert posterior.log_evidence == pytest.approx(np.log(weights.mean()))
    marginal = list(posterior["s"].values())[5]
    assert marginal.mean == pytest.approx(np.average(scales[5], weights=weights))
    assert marginal.cdf(1.4) == pytest.approx(np.average(scales[5] <= 1.4, weights=weights), abs=1e-4)
    draws = posterior.draw_arrays(100, np.random.default_rng(0))
    assert draws["s"][:, 1] == pytest.approx(np.sqrt(0.3 + 0.2 * OBSERVATIONS[0] ** 2 + draws["b"]))


def test_coupled_recursions_and_forecast():
    variables = {
        "start": "Normal(mu=0, sigma=2)",
        "damped": "Bernoulli(p=0.4)",
        "slope": {"per": "row", "first": "start", "is": "(1 - 0.5 * damped) * previous(slope) - 0.1 * previous(level)"},
        "level": {"per": "row", "first": "0", "is": "previous(level) + slope"},
        "y": declare_per_row("Normal(mu=level, sigma=1)"),
    }
    posterior = solve_spec(variables, {"y": [*OBSERVATIONS, None]}, ask=["damped", "y"])
    likelihoods, forecasts = [], []
    for retention in (1, 0.5):
        slope, loadings = 1.0, [0.0]
        for _ in OBSERVATIONS:
            slope = retention * slope - 0.1 * loadings[-1]
            loadings.append(loadings[-1] + slope)
        covariance = 4 * np.outer(loadings, loadings) + np.eye(len(loadings))
        likelihoods.append(stats.multivariate_normal(cov=covariance[:-1, :-1]).pdf(OBSERVATIONS))
        forecasts.append(covariance[-1, :-1] @ np.linalg.solve(covariance[:-1, :-1], OBSERVATIONS))
    weights = np.multiply(likelihoods, [0.6, 0.4])
    assert posterior.log_evidence == pytest.approx(np.log(weights.sum()))
    assert list(posterior["y"].values())[-1].mean == pytest.approx(np.average(forecasts, weights=weights))


def test_recursion_with_an_unknown_in_many_rows_is_refused():
    variables = {
        "shock": declare_per_row("Exponential(lam=1)"),
        "level": {"per": "row", "first": "shock", "is": "previous(level) * shock"},
        "y": declare_per_row("Normal(mu=level, sigma=1)"),
    }
    with pytest.raises(bp.NoExactAnswerError, match="shock"):
        solve_spec(variables, {"y": OBSERVATIONS * 10})
