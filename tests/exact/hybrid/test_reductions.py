"""Sums over many elements, against direct convolution and dense linear algebra."""

from functools import reduce

import numpy as np
import pytest
from scipy import stats

import bayesppl as bp


def solve_spec(variables, **fields):
    return bp.solve(bp.Scenario.from_dict({"variables": variables, **fields}))


def test_occupied_site_count():
    detections = np.repeat([0, 1, 2], [600, 300, 100])
    variables = {
        "psi": {"dist": "Uniform()"},
        "z": {"per": "row", "dist": "Bernoulli(p=psi)"},
        "y": {"per": "row", "dist": "Binomial(n=4, p=0.3 * z)"},
        "N": {"is": "sum(z)"},
        "fraction": {"is": "mean(z)"},
        "many": {"is": "N >= 540"},
    }
    posterior = solve_spec(variables, data=[{"y": y} for y in detections.tolist()], ask=["N", "fraction", "many"])
    missed = np.arange(601)  # With psi integrated out, the number of occupied sites has a uniform prior.
    weights = stats.hypergeom(1000, 400 + missed, 400).pmf(400) * 0.7 ** (4.0 * missed)
    weights /= weights.sum()
    assert posterior["N"].mean == pytest.approx(400 + weights @ missed)
    assert posterior["N"].cdf(520) == pytest.approx(weights[:121].sum())
    assert posterior["fraction"].mean == pytest.approx(0.4 + weights @ missed / 1000)
    assert posterior["many"]["yes"] == pytest.approx(weights[140:].sum())
    assert posterior.draw_arrays(200, np.random.default_rng(0))["N"].mean() == pytest.approx(posterior["N"].mean, abs=6)


def test_decimal_tie_of_long_sum():
    variables = {"z": {"per": "k", "dist": "Bernoulli(p=0.01)"}, "is_low": {"is": "0.1 * sum(z) <= 0.3"}}
    assert solve_spec(variables, plates={"k": 300}, ask="is_low")["is_low"]["yes"] == pytest.approx(
        stats.binom.cdf(3, 300, 0.01)
    )


def test_weighted_sum_within_groups():
    probabilities = np.random.default_rng(0).random(700)
    rows = [{"g": "ab"[k % 7 > 1], "q": q} for k, q in enumerate(probabilities.tolist())]
    variables = {
        "z": {"per": "row", "dist": "Binomial(n=2, p=q)"},
        "shift": {"dist": "Bernoulli(p=0.25)"},
        "total": {"per": "g", "is": "sum(z) - 3 * shift"},
    }
    posterior = solve_spec(variables, data=rows, ask="total")
    for group, mask in (("a", np.arange(700) % 7 <= 1), ("b", np.arange(700) % 7 > 1)):
        pmf = reduce(np.convolve, stats.binom(2, probabilities[mask, None]).pmf([0, 1, 2]), [0.25, 0, 0, 0.75])
        assert posterior["total"][group].cdf(mask.sum()) == pytest.approx(pmf[: mask.sum() + 4].sum())


def test_mean_of_gaussian_sequence():
    size, values = 400, np.random.default_rng(0).normal(size=400)
    variables = {
        "m": {"dist": "Normal()"},
        "x": {"per": "row", "first": "Normal()", "dist": "Normal(mu=previous(x), sigma=0.5)"},
        "y": {"per": "row", "dist": "Normal(mu=m + x)"},
        "q": {"is": "2 * (mean(x) - m / 3) + 1"},
        "is_high": {"is": "q > 1.5"},
    }
    posterior = solve_spec(variables, data=[{"y": y} for y in values.tolist()], ask=["q", "is_high"])
    prior = np.eye(size + 1)
    prior[1:, 1:] = 1 + 0.25 * np.minimum.outer(np.arange(size), np.arange(size))
    design, weights = np.hstack([np.ones((size, 1)), np.eye(size)]), np.r_[-2 / 3, np.full(size, 2 / size)]
    covariance = np.linalg.inv(np.linalg.inv(prior) + design.T @ design)
    expected = stats.norm(1 + weights @ covariance @ design.T @ values, np.sqrt(weights @ covariance @ weights))
    assert (posterior["q"].mean, posterior["q"].sd) == pytest.approx((expected.mean(), expected.std()))
    assert posterior["is_high"]["yes"] == pytest.approx(expected.sf(1.5))


def test_sum_of_dependent_states_is_written_out_or_refused():
    variables = {
        "z": {"per": "row", "first": "Bernoulli(p=0.5)", "dist": "Bernoulli(p=0.1 + 0.8 * previous(z))"},
        "N": {"is": "sum(z)"},
    }
    assert solve_spec(variables, data=[{"z": None}] * 6)["N"].cdf(0) == pytest.approx(0.5 * 0.9**5)
    with pytest.raises(bp.NoExactAnswerError, match="not conditionally independent"):
        solve_spec(variables, data=[{"z": None}] * 300)


@pytest.mark.parametrize("rate", ["r * exposure", "r"])
def test_sum_of_predicted_poisson_counts(rate):
    rng = np.random.default_rng(0)
    exposures = rng.uniform(1, 2, 1000) if "exposure" in rate else np.ones(1000)
    counts = rng.poisson(3 * exposures[:50])
    rows = [{"exposure": e, "y": int(counts[k]) if k < 50 else None} for k, e in enumerate(exposures.tolist())]
    variables = {
        "r": {"dist": "Gamma(alpha=2, beta=1)"},
        "y": {"per": "row", "dist": f"Poisson(mu={rate})"},
        "N": {"is": "sum(y)"},
        "average": {"is": "mean(y)"},
    }
    posterior = solve_spec(variables, data=rows, ask=["N", "average"])
    beta = 1 + exposures[:50].sum()
    expected = stats.nbinom(2 + counts.sum(), beta / (beta + exposures[50:].sum()), loc=counts.sum())
    assert (posterior["N"].mean, posterior["N"].sd) == pytest.approx((expected.mean(), expected.std()))
    assert posterior["N"].cdf(expected.ppf(0.9)) == pytest.approx(expected.cdf(expected.ppf(0.9)))
    assert posterior["average"].mean == pytest.approx(expected.mean() / 1000)
