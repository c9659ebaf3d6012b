"""Sums over unbounded counts, against long sums in logarithms and closed forms."""

import math

import numpy as np
import pytest
from scipy import stats
from scipy.special import gammaln, logsumexp

import bayesppl as bp
from tests.exact.hybrid.specs import build_scenario, declare_derived, declare_per_row, solve_spec

COUNTS = np.arange(20_000)


def assert_matches_terms(posterior, log_terms):
    assert posterior.log_evidence == pytest.approx(logsumexp(log_terms), abs=1e-6)
    assert posterior["n"].mean == pytest.approx(np.exp(log_terms - logsumexp(log_terms)) @ COUNTS, rel=1e-6)


@pytest.mark.parametrize("far_value", [150, 260])
def test_second_mode_beyond_prior_range(far_value):
    y = np.array([far_value] * 40 + [10] * 20)
    posterior = solve_spec({"n": "Poisson(mu=20)", "y": declare_per_row("StudentT(nu=4, mu=n)")}, {"y": y})
    assert_matches_terms(posterior, stats.poisson.logpmf(COUNTS, 20) + stats.t.logpdf(y[:, None], 4, COUNTS).sum(0))


def test_second_mode_with_conjugate_variance():
    y = 400 + np.linspace(-1, 1, 200)
    variables = {
        "n": "Poisson(mu=20)",
        "v": "InverseGamma(alpha=2, beta=1)",
        "y": declare_per_row("Normal(mu=n, sigma=sqrt(v))"),
    }
    log_likelihood = gammaln(102) - 102 * np.log1p(((y[:, None] - COUNTS) ** 2).sum(0) / 2) - 100 * math.log(math.tau)
    assert_matches_terms(solve_spec(variables, {"y": y}, ask=["n"]), stats.poisson.logpmf(COUNTS, 20) + log_likelihood)


def test_second_mode_through_latent_intermediate():
    variables = {"rate": "Gamma(alpha=200, beta=10)", "n": "Poisson(mu=rate)", "level": "Binomial(n=n, p=0.999)"}
    posterior = solve_spec(
        variables | {"y": "StudentT(nu=4, mu=level)"}, observe={"y": {"repeated": {150: 40, 10: 20}}}, ask=["n"]
    )
    assert posterior["n"].mean == pytest.approx(150, abs=0.1)


def test_divergent_mean_under_quadrature():
    assert solve_spec({"x": "Exponential(lam=1)", "growth": declare_derived("exp(x)")})["growth"].mean is None
    assert solve_spec({"x": "Exponential(lam=1.5)", "growth": declare_derived("exp(x)")})[
        "growth"
    ].mean == pytest.approx(3)


def test_step_in_likelihood_beyond_prior_range():
    variables = {"n": "Geometric(p=0.5)", "y": declare_per_row("Bernoulli(p=where(n > 300, 0.99, 0.01))")}
    log_terms = stats.geom.logpmf(COUNTS, 0.5) + 46 * np.log(np.where(COUNTS > 300, 0.99, 0.01))
    assert_matches_terms(solve_spec(variables, {"y": [1] * 46}), log_terms)


def test_prior_component_beyond_initial_support():
    variables = {
        "z": {"p": {"a": 0.5, "b": 0.5}},
        "n": {"given": "z", "dist": {"a": "Poisson(mu=3)", "b": "Poisson(mu=2000)"}},
    }
    posterior = solve_spec(variables | {"y": "Bernoulli(p=where(n > 2, 0.6, 0.5))"}, observe={"y": 1})
    log_prior = np.logaddexp(stats.poisson.logpmf(COUNTS, 3), stats.poisson.logpmf(COUNTS, 2000)) - math.log(2)
    assert_matches_terms(posterior, log_prior + np.log(np.where(COUNTS > 2, 0.6, 0.5)))


def test_count_driven_by_another_count():
    posterior = solve_spec({"m": "Binomial(n=2, p=0.5)", "n": "Poisson(mu=1000 * m)", "half": declare_derived("n / 2")})
    assert posterior["half"].mean == pytest.approx(500)


@pytest.mark.parametrize(
    ("count", "child", "mean", "sd"),
    [
        ("Geometric(p=0.5)", declare_derived("2 ** n"), None, None),
        ("Geometric(p=0.5)", declare_derived("2 ** n / n"), None, None),
        ("Geometric(p=0.5)", declare_derived("1.5 ** n"), 3, None),
        ("Geometric(p=0.5)", "Normal(mu=exp(n), sigma=1)", None, None),
        ("Geometric(p=0.5)", "LogNormal(mu=n, sigma=1)", None, None),
        ("Geometric(p=0.9)", declare_derived("2 ** n"), 2.25, math.sqrt(6 - 2.25**2)),
        ("Poisson(mu=20)", declare_derived("3 ** n"), math.exp(40), math.sqrt(math.exp(160) - math.exp(80))),
        ("Geometric(p=0.5)", declare_derived("where(n > 200, 2 ** 200, 0)"), 1, 2.0**100),
    ],
)
def test_moments_of_fast_growing_function(count, child, mean, sd):
    marginal = solve_spec({"n": count, "child": child})["child"]
    assert (marginal.mean, marginal.sd) == tuple(moment and pytest.approx(moment, rel=1e-8) for moment in (mean, sd))


def test_undecidable_series_is_refused():
    with pytest.raises(bp.NoExactAnswerError, match="moments of child depend on values of n"):
        solve_spec({"n": "Geometric(p=0.5)", "child": declare_derived("1.999 ** n")})


@pytest.mark.parametrize(
    ("condition", "values"),
    [
        ("n * 0.1 <= 0.3", range(4)),
        ("n * 0.1 - 0.3 <= 0", range(4)),
        ("n * 0.1 > 0.3", range(4, 60)),
        ("n * 0.1 == 0.3", [3]),
        ("n * 0.7 < 2.1", range(3)),
        ("tenth <= 0.3", range(4)),
        ("floor(n * 0.7 / 2.1) >= 1", range(3, 60)),
    ],
)
def test_decimal_comparison_is_rational(condition, values):
    variables = {"n": "Poisson(mu=3)", "tenth": declare_derived("n * 0.1"), "low": declare_derived(condition)}
    assert solve_spec(variables)["low"]["yes"] == pytest.approx(stats.poisson.pmf(values, 3).sum())


def test_decimal_derived_quantity_is_rational():
    variables = {"n": "Poisson(mu=3)", "tenth": declare_derived("n * 0.1"), "low": declare_derived("tenth <= 0.3")}
    assert solve_spec(variables)["tenth"].cdf(0.3) == pytest.approx(stats.poisson.cdf(3, 3))
    assert solve_spec(variables, observe={"tenth": {"at_least": 0.3, "at_most": 0.35}})["n"].mean == pytest.approx(3)
    draws = bp.sample(build_scenario(variables), draws=200, seed=1).posterior
    assert (draws["tenth"] == draws["n"] / 10).all()
    assert ((draws["low"] == 0) == (draws["n"] <= 3)).all()


@pytest.mark.parametrize("count", ["Binomial(n=50, p=0.4)", "Poisson(mu=20)"])
def test_repeated_derived_variable_is_refused(count):
    with pytest.raises(bp.BayespplError, match="fail cannot be `repeated`: it is derived"):
        build_scenario({"z": count, "fail": declare_derived("z >= 15")}, observe={"fail": {"repeated": {"yes": 949}}})
