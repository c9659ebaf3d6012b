"""Posteriors with constraints among counts, with narrow peaks, and with mass below the range of floats."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bayesppl as bp
from bayesppl.mcmc.chains import start_chains
from bayesppl.mcmc.logdensity.count_constraints import compute_null_space
from tests.mcmc.logdensity.test_density import suppress_warnings, trace_scenario  # noqa: F401
from tests.mcmc.specs import parse_scenario

COUNTS = 'a: {dist: "Poisson(mu=3)"}, b: {dist: "Poisson(mu=7)"}, c: {dist: "Poisson(mu=5)"}'


def sample_spec(text, draw_count=2_000):
    return start_chains(parse_scenario(text), seed=1).draw_samples(draw_count)


@pytest.mark.parametrize(
    "constraints",
    [{"a + b": 20}, {"2 * a + 3 * b + 5 * c": 61}, {"a + b": 9, "b + c": 14}, {"a - b": 2}, {"a * b": 12}],
    ids=str,
)
def test_observed_functions_of_counts_match_enumeration(constraints):
    derived = ", ".join(f"s{index}: {{is: {expression}}}" for index, expression in enumerate(constraints))
    observed = ", ".join(f"s{index}: {value}" for index, value in enumerate(constraints.values()))
    draws = sample_spec(f"{{variables: {{{COUNTS}, {derived}}}, observe: {{{observed}}}}}")
    grid = dict(zip("abc", np.indices((40, 40, 40)), strict=True))
    weights = stats.poisson.pmf(grid["a"], 3) * stats.poisson.pmf(grid["b"], 7) * stats.poisson.pmf(grid["c"], 5)
    for expression, value in constraints.items():
        weights *= eval(expression, dict(grid)) == value
    expected = weights.sum(axis=(1, 2)) / weights.sum()
    assert np.bincount(draws["a"].ravel(), minlength=40) / draws["a"].size == pytest.approx(expected, abs=0.035)


def test_large_observed_sum_is_binomial():
    a = sample_spec(f"{{variables: {{{COUNTS}, s: {{is: a + b}}}}, observe: {{s: 100000}}}}")["a"]
    assert (a.mean(), a.std()) == pytest.approx((30_000, 21_000**0.5), abs=12)


@pytest.mark.parametrize(("center", "width", "count"), [(137.3, 0.1, 20), (802.0, 0.02, 15), (640.5, 0.2, 7)])
def test_narrow_peak_on_plateau_matches_grid_integration(center, width, count):
    rate = f"1 + 20 * exp(-((x - {center}) / {width}) ** 2 / 2)"
    variables = f'x: {{dist: "Uniform(lower=0, upper=1000)"}}, y: {{dist: "Poisson(mu={rate})"}}'
    draws = sample_spec(f"{{variables: {{{variables}}}, observe: {{y: {count}}}}}", draw_count=4_000)["x"]
    grid = np.linspace(0, 1000, 1_000_001)
    weights = stats.poisson.pmf(count, 1 + 20 * np.exp(-(((grid - center) / width) ** 2) / 2))
    for bound in (center - 5 * width, center, center + 5 * width):
        assert (draws < bound).mean() == pytest.approx(weights[grid < bound].sum() / weights.sum(), abs=0.05)


def test_observed_sum_in_each_row():
    totals = np.array([7, 12, 5, 9, 15, 8])
    draws = sample_spec(f"""
data: {[{"z": int(total)} for total in totals]}
variables:
  m: {{dist: "Exponential(lam=0.2)"}}
  a: {{per: row, dist: "Poisson(mu=m)"}}
  b: {{per: row, dist: "NegativeBinomial(mu=4, alpha=2)"}}
  z: {{per: row, is: a + b}}
""")
    m, a = np.linspace(0, 30, 3001), np.arange(16)[:, None]
    likelihoods = [(stats.poisson.pmf(a, m) * stats.nbinom.pmf(total - a, 2, 1 / 3)).sum(axis=0) for total in totals]
    assert draws["m"].mean() == pytest.approx(np.average(m, weights=np.exp(-m / 5) * np.prod(likelihoods, 0)), abs=0.15)


def test_null_space_generates_integer_lattice():
    vectors = [dict(vector) for vector in compute_null_space([((0, 6), (1, 10), (2, 15))])]
    first, second = ([vector.get(index, 0) for index in range(3)] for vector in vectors)
    # A basis of the whole lattice has the primitive normal vector as its cross product.
    assert np.abs(np.cross(first, second)).tolist() == [6, 10, 15]


@pytest.mark.parametrize("concentration", [0.005, 0.0001, 0.2])
def test_sparse_dirichlet_matches_conjugate_posterior(concentration):
    draws = sample_spec(f"""
variables: {{c: {{states: [a, b, c, d, e], dirichlet: {concentration}}}}}
observe: {{c: {{repeated: {{a: 7, c: 3}}}}}}
""")["c.p"]
    expected = stats.beta(7 + concentration, 3 + 4 * concentration)
    assert stats.kstest(draws[..., 0].ravel(), expected.cdf).statistic < 0.035
    is_representable = draws[..., 3] != draws[..., 4]
    assert (draws[..., 3] > draws[..., 4])[is_representable].mean() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(
    "text",
    [
        "{variables: {c: {states: [a, b, c, d, e], dirichlet: 0.005}}, observe: {c: {repeated: {a: 7, b: 3}}}}",
        '{variables: {r: {dist: "Gamma(alpha=0.001, beta=0.001)"}, y: {dist: "Poisson(mu=r)"}}, observe: {y: 0}}',
    ],
)
def test_check_agrees_below_float_range(text):
    assert bp.check(parse_scenario(text), seed=1, tolerance=0.05).verdict == "agree"


def test_vague_gamma_keeps_mass_below_float_range():
    r = sample_spec("""
data: [{y: 0}, {y: 0}, {y: 0}]
variables: {r: {dist: "Gamma(alpha=0.001, beta=0.001)"}, y: {per: row, dist: "Poisson(mu=r)"}}
""")["r"]
    thresholds = np.array([1e-300, 1e-100, 1e-5])
    assert r.min() > 0
    assert (r[..., None] < thresholds).mean(axis=(0, 1)) == pytest.approx(
        special.gammainc(0.001, 3.001 * thresholds), abs=0.035
    )


def test_many_dice_with_noisy_sum_match_convolution():
    dice = ", ".join(f'd{index}: {{dist: "DiscreteUniform(lower=1, upper=6)"}}' for index in range(10))
    total = f'total: {{dist: "Normal(mu={" + ".join(f"d{index}" for index in range(10))}, sigma=1)"}}'
    chains = start_chains(parse_scenario(f"{{variables: {{{dice}, {total}}}, observe: {{total: 44}}}}"), seed=1)
    rest = (np.polynomial.Polynomial([0, *[1] * 6]) ** 9).coef
    weights = stats.norm.pdf(44, np.arange(1, 7)[:, None] + np.arange(len(rest))) @ rest
    draws = chains.draw_samples(2_000)["d0"].ravel()
    assert not chains.uses_pymc_steps
    assert np.bincount(draws)[1:] / len(draws) == pytest.approx(weights / weights.sum(), abs=0.03)


def test_vague_regression_matches_least_squares():
    rng = np.random.default_rng(2)
    x = rng.uniform(0, 40, 60)
    y = 5_000 + 7 * x + rng.normal(0, 0.5, 60)
    variables = {name: {"dist": "Normal(mu=0, sigma=100000)"} for name in "ab"} | {
        "t": {"dist": "Gamma(alpha=0.001, beta=0.001)"},
        "y": {"per": "row", "dist": "Normal(mu=a + b * x, tau=t)"},
    }
    chains = start_chains(
        bp.Scenario.from_dict({"variables": variables, "data": pd.DataFrame({"x": x, "y": y})}), seed=1
    )
    fit = stats.linregress(x, y)
    assert "HMC" in chains.description
    slopes = chains.draw_samples(2_000)["b"].ravel()
    assert stats.kstest(slopes, stats.t(58, fit.slope, fit.stderr).cdf).statistic < 0.02


@pytest.mark.parametrize("seed", range(3))
def test_aliased_frequency_matches_grid_integration(seed):
    t = np.sort(np.random.default_rng(seed).uniform(0, 3, 7))
    variables = {
        "x": {"dist": "Uniform(lower=0, upper=30)"},
        "y": {"per": "row", "dist": "Normal(mu=sin(x * t), sigma=0.7)"},
    }
    scenario = bp.Scenario.from_dict({"variables": variables, "data": pd.DataFrame({"t": t, "y": np.sin(5 * t)})})
    draws, grid = start_chains(scenario, seed=seed).draw_samples(2_500)["x"].ravel(), np.linspace(0, 30, 30_001)
    cdf = np.cumsum(stats.norm.pdf(np.sin(5 * t), np.sin(grid[:, None] * t), 0.7).prod(axis=1))
    assert stats.kstest(draws, lambda x: np.interp(x, grid, cdf / cdf[-1])).statistic < 0.025


def test_site_abundances_step_together_and_match_enumeration():
    y, n = np.random.default_rng(3).binomial(np.arange(40) % 9, 0.6, (2, 40)), np.arange(60)[:, None]
    variables = {
        "m": {"dist": "Gamma(alpha=2, beta=0.4)"},
        "n": {"per": "site", "dist": "Poisson(mu=m)"},
        "y": {"per": "row", "dist": "Binomial(n=n, p=0.6)"},
        "a": {"dist": "Poisson(mu=3)"},
        "b": {"dist": "Poisson(mu=7)"},
        "total": {"dist": "Normal(mu=a + b, sigma=2)"},
    }
    data = pd.DataFrame({"site": np.tile(np.arange(40), 2), "y": y.ravel()})
    scenario = bp.Scenario.from_dict({"variables": variables, "data": data, "observe": {"total": 15}})
    assert trace_scenario(scenario)[0].program.is_separable.sum() == 40
    draws, m = start_chains(scenario, seed=1).draw_samples(2_000), np.linspace(2, 7, 201)
    joint = stats.poisson.pmf(n, m[:, None, None]) * stats.binom.pmf(y[:, None], n, 0.6).prod(axis=0)
    weights = stats.gamma.pdf(m, 2, scale=2.5) * joint.sum(axis=1).prod(axis=1)
    site_means = np.average((joint * n).sum(axis=1) / joint.sum(axis=1), axis=0, weights=weights)
    total_weights = stats.poisson.pmf(n, 10) * stats.norm.pdf(15, n, 2)
    assert draws["m"].mean() == pytest.approx(np.average(m, weights=weights), abs=0.02)
    assert draws["n"].mean(axis=(0, 1)) == pytest.approx(site_means, abs=0.07)
    assert draws["a"].mean() == pytest.approx(0.3 * np.average(n, weights=total_weights), abs=0.15)
