"""Cubature against known answers, its refusals, and its output."""

import re

import numpy as np
import pytest
from scipy import special, stats

import bayesppl as bp
from bayesppl.exact.hybrid.quadrature.mode_search import Mode
from bayesppl.exact.hybrid.quadrature.multistart import CubatureError
from bayesppl.exact.hybrid.quadrature.proposal import GaussianMixture
from bayesppl.exact.hybrid.quadrature.qmc import CubatureIntegral
from bayesppl.exact.hybrid.quadrature.ridges import find_ridges
from bayesppl.exact.hybrid.quadrature.weight_statistics import estimate_pareto_k
from bayesppl.render.number_format import format_estimate
from tests.exact.hybrid.cubature_models import KINDS, generate_model, measure_coverage
from tests.exact.hybrid.specs import declare_derived, declare_per_row, solve_spec

# The likelihood is a function of a + b + c + d, which has the prior Normal(0, 2).
COUNT_MODEL = dict.fromkeys("abcd", "Normal()") | {"y": "Poisson(mu=exp(a + b + c + d))"}
TOTALS = np.linspace(-12, 8, 20_001)
TOTAL_MASSES = stats.norm.pdf(TOTALS, 0, 2) * stats.poisson.pmf(3, np.exp(TOTALS)) * 0.001


@pytest.mark.parametrize("kind", KINDS)
def test_actual_error_is_within_stated_error(kind):
    actual_error, stated_error = measure_coverage(generate_model(kind, 4, np.random.default_rng(3)))
    assert actual_error <= stated_error < 3e-3


@pytest.mark.parametrize("min_expensive_cost", [400, 0], ids=["plain", "control variate"])
def test_marginals_predictions_and_draws(monkeypatch, min_expensive_cost):
    monkeypatch.setattr("bayesppl.exact.hybrid.engine.cubature._MIN_EXPENSIVE_TIME_COST", min_expensive_cost)
    extras = {"positive": declare_derived("a > 0"), "z": "Normal(mu=a, sigma=0.5)", "flip": "Bernoulli(p=Phi(a))"}
    posterior = solve_spec(COUNT_MODEL | extras, observe={"y": 3}, ask=["a"])

    def compute_cdf(x, noise_variance=0.0):
        return np.average(stats.norm.cdf(x, TOTALS / 4, np.sqrt(0.75 + noise_variance)), weights=TOTAL_MASSES)

    actual = [posterior["a"].cdf(1), posterior["positive"]["no"], posterior["z"].cdf(1), posterior["flip"].cdf(0)]
    expected = [compute_cdf(1), compute_cdf(0), compute_cdf(1, 0.25), compute_cdf(0, 1)]
    assert posterior.method == "cubature over a, b, c, d"
    assert actual == pytest.approx(expected, abs=posterior.error)
    assert posterior.error < 3e-3
    assert posterior.log_evidence == pytest.approx(np.log(TOTAL_MASSES.sum()), abs=posterior.error)
    mean = np.average(TOTALS, weights=TOTAL_MASSES) / 4
    assert posterior["a"].mean == pytest.approx(mean, abs=posterior["a"].moment_errors[0])
    assert posterior["a"].density(0.3) == pytest.approx((compute_cdf(0.31) - compute_cdf(0.29)) / 0.02, rel=0.05)
    draws = posterior.draw_arrays(2000, np.random.default_rng(1))["a"].ravel()
    assert stats.kstest(draws, np.vectorize(compute_cdf)).pvalue > 1e-4


def test_result_is_repeatable_and_shows_few_digits():
    first, second = (solve_spec(COUNT_MODEL, observe={"y": 3}, ask=["a"]) for _ in range(2))
    assert (first.log_evidence, first["a"].mean) == (second.log_evidence, second["a"].mean)
    row = next(line for line in str(first).splitlines() if line.startswith("a "))
    assert max(map(len, re.findall(r"\.(\d+)", row))) <= 3
    assert "four standard errors" in " ".join(str(first).split())


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [(0.6671, 0.002, "0.67"), (-1e-4, 0.002, "0.00"), (536.751, 0.04, "536.8"), (12345, 60, "1.23e+04"), (3, 8, "≈3")],
)
def test_estimate_format(value, error, expected):
    assert format_estimate(value, error) == expected


def test_two_diagnostic_tests_without_gold_standard():
    """Given the number of ill subjects in each cell of the table, all five parameters are conjugate."""
    cells, counts = np.array([[1, 1], [1, 0], [0, 1], [0, 0]]), np.array([14, 4, 9, 13])
    variables = {"prevalence": "Beta(alpha=1, beta=1)", "ill": declare_per_row("Bernoulli(p=prevalence)")}
    for test in "12":
        variables |= {f"se{test}": "Beta(alpha=4, beta=2)", f"sp{test}": "Beta(alpha=4, beta=2)"}
        variables[f"t{test}"] = declare_per_row(f"Bernoulli(p=where(ill == 1, se{test}, 1 - sp{test}))")
    data = dict(zip(["t1", "t2"], np.repeat(cells, counts, axis=0).T, strict=True))
    posterior = solve_spec(variables, data, ask=["prevalence", "ill"])

    ill = np.indices(counts + 1).reshape(4, -1).T
    healthy, shapes = counts - ill, (1 + ill.sum(axis=1), 1 + (counts - ill).sum(axis=1))
    log_terms = np.log(special.comb(counts, ill)).sum(axis=1) + special.betaln(*shapes)
    for table, correct in ((ill, cells), (healthy, 1 - cells)):
        log_terms += (special.betaln(4 + table @ correct, 2 + table @ (1 - correct)) - special.betaln(4, 2)).sum(axis=1)
    weights = special.softmax(log_terms)
    assert posterior.log_evidence == pytest.approx(special.logsumexp(log_terms), abs=posterior.error)
    assert posterior["prevalence"].cdf(0.5) == pytest.approx(
        weights @ stats.beta.cdf(0.5, *shapes), abs=posterior.error
    )
    assert posterior["ill"][0].mean == pytest.approx(weights @ ill[:, 0] / counts[0], abs=posterior.error)


def test_divergent_moments_are_none():
    variables = COUNT_MODEL | {"e": "StudentT(nu=2, mu=a, sigma=1)", "w": "Bernoulli(logit_p=e)"}
    posterior = solve_spec(variables, observe={"y": 3, "w": 1}, ask=["a", "e"])
    assert posterior["a"].sd is not None
    assert posterior["e"].mean is not None
    assert posterior["e"].sd is None


def test_narrow_window_on_one_axis_is_found():
    likelihood = "Bernoulli(p=where(abs(e - 2) < 1e-5, 1, 1e-6))"
    variables = COUNT_MODEL | {"e": "Normal()", "w": likelihood, "y": "Poisson(mu=exp(a + b + c + d + 1e-9 * e))"}
    posterior = solve_spec(variables, observe={"y": 3, "w": 1}, ask=["e"])
    window_mass = 2e-5 * stats.norm.pdf(2)
    expected = window_mass / (window_mass + 1e-6)
    assert np.diff(posterior["e"].cdf([1.9999, 2.0001]))[0] == pytest.approx(expected, abs=2 * posterior.error)


def test_unvisited_region_of_several_axes_is_refused():
    likelihood = "Bernoulli(p=where((a + b - 3) ** 2 + (a - c + 1) ** 2 + (d - b) ** 2 < 1e-8, 1, 1e-15))"
    with pytest.raises(bp.NoExactAnswerError, match="could hide a narrow mode"):
        solve_spec(COUNT_MODEL | {"w": likelihood}, observe={"y": 3, "w": 1}, ask=["a"])


def test_countless_modes_are_refused():
    variables = dict.fromkeys("abcd", "Normal(sigma=20)") | {
        "y": "Normal(mu=cos(a) + cos(b) + cos(c) + cos(d), sigma=0.1)"
    }
    with pytest.raises(bp.NoExactAnswerError, match="still finds new modes"):
        solve_spec(variables, observe={"y": 5}, ask=["a"])


def test_improper_density_is_refused():
    with np.errstate(all="ignore"), pytest.raises(CubatureError):
        CubatureIntegral(lambda x: -0.25 * np.log1p(x**2).sum(axis=1), [Mode(np.zeros(4), np.eye(4), 0.0)], 8_192)


@pytest.mark.parametrize("shape", [-0.5, 0.3, 1.2])
def test_pareto_k(shape):
    sample = stats.genpareto.ppf((np.arange(50_000) + 0.5) / 50_000, shape)
    assert estimate_pareto_k(sample) == pytest.approx(shape, abs=0.02)


def test_cubature_replaces_quadrature_that_is_too_expensive(monkeypatch):
    monkeypatch.setattr("bayesppl.exact.hybrid.engine.integrator.MAX_TIME_COST", 4_000)
    variables = dict.fromkeys("ab", "Normal(sigma=sqrt(2))") | {"y": "Poisson(mu=exp(a + b))"}
    posterior = solve_spec(variables, observe={"y": 3})
    assert posterior.method == "cubature over a, b"
    assert posterior.log_evidence == pytest.approx(np.log(TOTAL_MASSES.sum()), abs=posterior.error)


def test_cauchy_tails_along_a_chain():
    """Each tail is a ridge through all later axes, which only the standardized coordinates cover."""
    variables = {"x0": "Cauchy(alpha=0, beta=1)", "y0": "Bernoulli(logit_p=x0)"}
    for index in range(1, 5):
        location = f"0.8 * x{index - 1}"
        variables[f"x{index}"] = f"Cauchy(alpha={location}, beta=1)" if index == 2 else f"Normal(mu={location})"
        variables[f"y{index}"] = f"Bernoulli(logit_p=x{index} - {location})"
    posterior = solve_spec(variables, observe={f"y{index}": 1 for index in range(5)}, ask=["x0"])
    cuts = np.array([50.0, 300.0])
    # Each prior is symmetric, so each observation has probability 1/2. The far tail of x0 is twice the prior's.
    assert posterior.log_evidence == pytest.approx(5 * np.log(0.5), abs=posterior.error)
    assert 1 - posterior["x0"].cdf(cuts) == pytest.approx(2 * stats.cauchy.sf(cuts), rel=0.15)
    assert posterior.error < 3e-3
    assert posterior["x0"].mean is None


def test_em_step_keeps_a_fitted_covariance_in_many_dimensions():
    points = np.random.default_rng(0).standard_normal((300, 30))
    mixture = GaussianMixture(np.ones(1), np.zeros((1, 30)), np.eye(30)[None])
    for _ in range(5):
        mixture = mixture.run_em_step(points, np.full(300, 1 / 300))
    # The sample covariance has eigenvalues from 0.5 to 1.7.
    assert np.linalg.svd(mixture.factors[0], compute_uv=False) == pytest.approx(np.ones(30), abs=0.1)


def test_counts_per_row_share_one_pass():
    variables = COUNT_MODEL | {
        "z": {"per": "row", "dist": "Binomial(n=2, logit_p=a + b + c + d)"},
        "w": {"per": "row", "dist": "Normal(mu=z, sigma=0.7)"},
    }
    values, sums, counts = np.array([0.2, 1.1, 1.9]), np.linspace(-12, 6, 2001), np.arange(3)
    posterior = solve_spec(variables, data={"w": values.tolist()}, observe={"y": 3}, ask=["z"])
    # With axes (row, count, sum).
    terms = stats.binom.pmf(counts[:, None], 2, 1 / (1 + np.exp(-sums)))
    terms = terms * stats.norm.pdf(values[:, None, None], counts[:, None], 0.7)
    weights = stats.norm.pdf(sums, 0, 2) * stats.poisson.pmf(3, np.exp(sums)) * terms.sum(axis=1).prod(axis=0)
    for row, expected in enumerate(terms / terms.sum(axis=1, keepdims=True) @ weights / weights.sum()):
        marginal = posterior["z"][row]
        assert marginal.cdf(counts) == pytest.approx(expected.cumsum(), abs=posterior.error)
        assert marginal.mean == pytest.approx(expected @ counts, abs=marginal.moment_errors[0])


def test_ridge_mass_beyond_the_points_is_extrapolated():
    def compute_log_density(x):
        return stats.cauchy.logpdf(x[:, 0]) + stats.norm.logpdf(x[:, 1:] - 0.8 * x[:, :-1]).sum(axis=1)

    # The Gaussian approximation's direction is off by a few percent.
    cholesky = np.tril(0.78 ** np.subtract.outer(np.arange(6), np.arange(6))) * [0.7, 1, 1, 1, 1, 1]
    mode = Mode(np.zeros(6), cholesky, float(compute_log_density(np.zeros((1, 6)))[0]))
    ridges = find_ridges(compute_log_density, mode, np.arange(6))
    assert [(ridge.axis, ridge.sign) for ridge in ridges] == [(0, 1), (0, -1)]
    log_mass = ridges[0].estimate_log_mass_beyond(30 * 0.8 ** np.arange(6)[None])
    assert np.exp(log_mass) == pytest.approx(stats.cauchy.sf(30), rel=0.2)
