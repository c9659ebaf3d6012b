"""Masses and moments of intervals whose probability underflows, against mpmath, and parameters at their bounds."""

# ruff: noqa: E501

import mpmath as mp
import numpy as np
import pytest
from scipy import special

import bayesppl as bp
from bayesppl.exact.hybrid.distributions.families import build_distribution
from bayesppl.exact.hybrid.distributions.truncated import TruncatedDistribution

INF = np.inf


def binomial_pmf(k, n, p):
    return mp.binomial(n, k) * p**k * (1 - p) ** (n - k)


def student_density(x, nu):
    return (1 + x * x / nu) ** (-(nu + 1) / 2) / (mp.sqrt(nu) * mp.beta(nu / 2, 0.5))


# Family, parameters, the density in mpmath, and intervals.
FAR_INTERVALS = [
    ("Normal", {"mu": 0, "sigma": 1}, lambda x: mp.npdf(x), [(50, INF), (-INF, -3000), (60, 60.01), (16, INF)]),
    ("HalfNormal", {"sigma": 1}, lambda x: 2 * mp.npdf(x), [(50, INF), (45, 46)]),
    ("LogNormal", {"mu": 0, "sigma": 0.1}, lambda x: mp.npdf(mp.log(x), 0, 0.1) / x, [(200, INF), (0, 0.005)]),
    ("StudentT", {"nu": 500, "mu": 0, "sigma": 1}, lambda x: student_density(x, mp.mpf(500)), [(200, INF), (-301, -300)]),
    ("HalfStudentT", {"nu": 500, "sigma": 1}, lambda x: 2 * student_density(x, mp.mpf(500)), [(200, INF), (0, 1e-9)]),
    ("Cauchy", {"alpha": 0, "beta": 1}, lambda x: 1 / (mp.pi * (1 + x * x)), [(1e30, 2e30), (-2e30, -1e30)]),
    ("HalfCauchy", {"beta": 1}, lambda x: 2 / (mp.pi * (1 + x * x)), [(1e30, 2e30)]),
    ("Laplace", {"mu": 0, "b": 1}, lambda x: mp.exp(-abs(x)) / 2, [(900, INF), (-INF, -900)]),
    ("Logistic", {"mu": 0, "s": 1}, lambda x: mp.sech(x / 2) ** 2 / 4, [(900, INF), (-902, -900)]),
    ("Exponential", {"lam": 1}, lambda x: mp.exp(-x), [(1e5, INF), (900, 901)]),
    ("Gamma", {"alpha": 400, "beta": 1}, lambda x: x**399 * mp.exp(-x) / mp.gamma(400), [(3000, INF), (0, 10), (1e6, INF)]),
    ("InverseGamma", {"alpha": 400, "beta": 1}, lambda x: x**-401 * mp.exp(-1 / x) / mp.gamma(400), [(1, INF), (0, 1e-4)]),
    ("Weibull", {"alpha": 200, "beta": 1}, lambda x: 200 * x**199 * mp.exp(-(x**200)), [(1.04, 1.05), (0, 0.01)]),
    ("Pareto", {"alpha": 300, "m": 1}, lambda x: 300 * x**-301, [(100, INF), (100, 101)]),
    ("Beta", {"alpha": 900, "beta": 700}, lambda x: x**899 * (1 - x) ** 699 / mp.beta(900, 700), [(0, 0.1), (0.95, 1)]),
    ("Gumbel", {"mu": 0, "beta": 1}, lambda x: mp.exp(-x - mp.exp(-x)), [(900, INF), (-9, -8)]),
    ("SkewNormal", {"mu": 0, "sigma": 1, "alpha": 4}, lambda x: 2 * mp.npdf(x) * mp.ncdf(4 * x), [(50, INF), (-INF, -20), (-INF, -1.2)]),
    ("ExGaussian", {"mu": 0, "sigma": 1, "nu": 0.5}, lambda x: 2 * mp.exp(2 - 2 * x) * mp.ncdf(x - 2), [(900, INF), (-INF, -50)]),
    ("Wald", {"mu": 1, "lam": 2, "alpha": 0}, lambda x: mp.exp(-((x - 1) ** 2) / x) / mp.sqrt(mp.pi * x**3), [(900, INF), (0, 1e-3)]),
    ("Kumaraswamy", {"a": 300, "b": 400}, lambda x: 120_000 * x**299 * (1 - x**300) ** 399, [(0, 0.01), (0.9999, 1)]),
    ("VonMises", {"mu": 1, "kappa": 900}, lambda x: mp.exp(900 * mp.cos(x - 1)) / (2 * mp.pi * mp.besseli(0, 900)), [(-3, -1), (2.5, 3)]),
    ("Poisson", {"mu": 1000}, lambda k: mp.exp(-1000) * 1000**k / mp.factorial(k), [(0, 4), (3000, INF), (3000, 3001)]),
    ("Binomial", {"n": 5000, "p": 0.25}, lambda k: binomial_pmf(k, 5000, mp.mpf(0.25)), [(0, 100), (4000, 5000)]),
    ("Binomial", {"n": 5, "logit_p": -900}, lambda k: binomial_pmf(k, 5, mp.exp(-900)), [(2, 5)]),
    ("NegativeBinomial", {"n": 2000, "p": 0.5}, lambda k: binomial_pmf(k, k + 1999, mp.mpf(0.5)) / 2, [(0, 50), (9000, INF)]),
    ("Geometric", {"p": 0.5}, lambda k: mp.mpf(0.5) ** k, [(5000, INF), (5000, 5002)]),
    ("BetaBinomial", {"n": 3000, "alpha": 2, "beta": 2000}, lambda k: mp.binomial(3000, k) * mp.beta(k + 2, 5000 - k) / mp.beta(2, 2000), [(2900, 3000)]),
    ("HyperGeometric", {"N": 4000, "k": 2000, "n": 2000}, lambda k: mp.binomial(2000, k) ** 2 / mp.binomial(4000, 2000), [(0, 100)]),
]  # fmt: skip


def compute_expected_moments(density, low, high, is_integer):
    """Return the log mass, the mean and the variance on an interval where the density decays from one end."""
    is_decreasing = high == INF or (low not in (-INF, 0) and density(mp.mpf(low)) > density(mp.mpf(high)))
    start, direction = (mp.mpf(low), 1) if is_decreasing else (mp.mpf(high), -1)
    if is_integer:
        offsets, weights = np.arange(min(high - low, 100) + 1), 1
    else:
        # Gauss-Legendre panels whose widths double.
        edges = np.append(0, min(high - low, abs(float(start))) * 2.0 ** np.arange(-24, 1))
        edges = np.append(edges, edges[-1] * np.array([2, 4, 8])) if high - low == INF else edges
        nodes, unit_weights = special.roots_sh_legendre(12)
        offsets = (edges[:-1, None] + np.diff(edges)[:, None] * nodes).ravel()
        weights = (np.diff(edges)[:, None] * unit_weights).ravel()
    reference = density(start)
    masses = weights * np.array([float(density(start + direction * mp.mpf(x)) / reference) for x in offsets])
    mean = np.average(offsets, weights=masses)
    variance = np.average((offsets - mean) ** 2, weights=masses)
    return float(mp.log(reference * masses.sum())), float(start) + direction * mean, variance


@pytest.mark.parametrize(
    ("name", "parameters", "density", "low", "high"),
    [
        pytest.param(name, parameters, density, low, high, id=f"{name}-{low}-{high}")
        for name, parameters, density, intervals in FAR_INTERVALS
        for low, high in intervals
    ],
)
@np.errstate(all="ignore")
def test_far_interval_matches_mpmath(name, parameters, density, low, high):
    base = build_distribution(name, {key: np.array(float(value)) for key, value in parameters.items()})
    with mp.workdps(30):
        log_mass, mean, variance = compute_expected_moments(density, low, high, base.is_integer)
    bounds = np.array(float(low)), np.array(float(high))
    assert base.compute_log_mass(*bounds) == pytest.approx(log_mass, abs=1e-8)
    truncated = TruncatedDistribution(base, *bounds)
    actual_mean, actual_variance = truncated.compute_moments()
    assert actual_mean == pytest.approx(mean, rel=1e-12, abs=1e-7 * variance**0.5)
    assert actual_variance == pytest.approx(variance, rel=1e-6, abs=1e-300)
    if not base.is_integer:
        assert truncated.compute_cdf(truncated.compute_quantile(0.3)) == pytest.approx(0.3, abs=1e-6)


def test_underflowing_range_is_possible():
    rows = {"a": "Poisson(mu=1000)", "b": "Poisson(mu=1001)"}
    variables = {"z": {"p": {"a": 0.5, "b": 0.5}}, "y": {"given": "z", "dist": rows}}
    posterior = bp.solve(bp.Scenario.from_dict({"variables": variables, "observe": {"y": {"below": 5}}}))
    first, second = (mp.gammainc(5, mu, regularized=True) for mu in (1000, 1001))
    assert posterior["z"]["a"] == pytest.approx(float(first / (first + second)))
    assert posterior.log_evidence == pytest.approx(float(mp.log((first + second) / 2)))


def test_censored_outlier_keeps_its_weight():
    variables = {"rate": {"dist": "Gamma(alpha=1, beta=0.1)"}, "y": {"per": "row", "dist": "Poisson(mu=rate)"}}
    posterior = bp.solve(bp.Scenario.from_dict({"variables": variables, "data": [{"y": 2}] * 50 + [{"y": ">300"}]}))
    # Given the censored count k, the rate is Gamma(101 + k, 51.1).
    k = np.arange(301, 400)
    weights = special.softmax(special.gammaln(101 + k) - special.gammaln(k + 1) - k * np.log(51.1))
    assert posterior["rate"].mean == pytest.approx(weights @ (101 + k) / 51.1)
    assert posterior["y[50]"].mean == pytest.approx(weights @ k)


@pytest.mark.parametrize(
    ("dist", "value"),
    [
        ("NegativeBinomial(p=1, n=2)", 0),
        ("NegativeBinomial(mu=0, alpha=2)", 0),
        ("Poisson(mu=0)", 0),
        ("Geometric(p=1)", 1),
        ("Binomial(n=3, p=0)", 0),
        ("Binomial(n=3, p=1)", 3),
        ("Binomial(n=0, p=0.5)", 0),
        ("Bernoulli(p=1)", 1),
        ("BetaBinomial(n=0, alpha=1, beta=2)", 0),
        ("DiscreteUniform(lower=2, upper=2)", 2),
    ],
)
def test_boundary_parameter_gives_point_mass(dist, value):
    other = "DiscreteUniform(lower=0, upper=3)"
    spec = {"variables": {"z": {"p": {"a": 0.5, "b": 0.5}}, "y": {"given": "z", "dist": {"a": dist, "b": other}}}}
    scenario = bp.Scenario.from_dict(spec)
    assert bp.solve(scenario.observe({"y": value}))["z"]["a"] == pytest.approx(0.8)
    assert bp.solve(scenario.observe({"y": {"at_most": value}}))["z"]["a"] == pytest.approx(4 / (5 + value))
    assert bp.solve(scenario.observe({"y": {"at_least": value}}))["z"]["a"] == pytest.approx(4 / (8 - value))
    marginal = bp.solve(bp.Scenario.from_dict({"variables": {"y": {"dist": dist}}}))["y"]
    assert (marginal.mean, marginal.sd, marginal.quantile(0.5)) == pytest.approx((value, 0, value))
