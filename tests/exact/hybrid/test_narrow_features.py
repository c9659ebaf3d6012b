"""Windows and peaks that are far narrower than the prior, against closed forms."""

import math

import numpy as np
import pytest
from scipy import integrate, special, stats

from tests.exact.hybrid.specs import declare_derived, declare_per_row, solve_spec

WIDE = "Uniform(lower=0, upper=1000)"
# Regions within the prior's cube: the axes, the condition, the volume and the mean of x.
REGIONS = {
    "window": ("x", "abs(x - 137.3) < 0.5", 1.0, 137.3),
    "two comparisons": ("x", "x > 711.2 and x < 711.2001", 1e-4, 711.20005),
    "product": ("x", "(x - 137) * (137.01 - x) > 0", 0.01, 137.005),
    "expanded square": ("x", "x * x - 274.6 * x + 18851.29 < 0.25", 1.0, 137.3),
    "logarithm": ("x", "abs(log(x) - 5) < 0.0001", 2 * math.exp(5) * math.sinh(1e-4), math.exp(5) * math.cosh(1e-4)),
    "floor": ("x", "floor(x) == 137", 1.0, 137.5),
    "box": ("xy", "abs(x - 137.3) < 0.5 and abs(y - 802) < 0.1", 0.2, 137.3),
    "disc": ("xy", "(x - 137.3) ** 2 + (y - 802) ** 2 < 0.25", math.pi / 4, 137.3),
    "band": ("xy", "abs(x - y) < 0.01", 20 - 1e-4, 500),
    "rotated box": ("xy", "abs(x - y + 300) < 0.1 and abs(x + y - 700) < 0.1", 0.02, 200),
    "ring": ("xy", "abs(sqrt((x - 300) ** 2 + (y - 600) ** 2) - 100) < 0.01", 4 * math.pi, 300),
    "cube": ("xyz", "abs(x - 137.3) < 0.5 and abs(y - 802) < 0.5 and abs(z - 55) < 0.5", 1.0, 137.3),
    "ball": ("xyz", "(x - 137.3) ** 2 + (y - 802) ** 2 + (z - 55) ** 2 < 1", 4 * math.pi / 3, 137.3),
}


def assert_mixture_with_prior(posterior, feature_mass, prior_mass, feature_mean):
    total, tolerance = feature_mass + prior_mass, 10 * posterior.error + 1e-8
    assert posterior.error < 5e-4
    assert posterior.log_evidence == pytest.approx(math.log(total), abs=tolerance)
    expected_mean = (feature_mass * feature_mean + prior_mass * 500) / total
    assert posterior["x"].mean == pytest.approx(expected_mean, abs=500 * tolerance)


@pytest.mark.parametrize("region", REGIONS)
def test_narrow_region_in_likelihood(region):
    names, condition, volume, mean = REGIONS[region]
    fraction = volume / 1000 ** len(names)
    variables = dict.fromkeys(names, WIDE) | {"hit": f"Bernoulli(p=where({condition}, 0.9, {fraction!r}))"}
    posterior = solve_spec(variables, observe={"hit": 1}, ask=["x"])
    assert_mixture_with_prior(posterior, fraction * (0.9 - fraction), fraction, mean)


@pytest.mark.parametrize("region", ["window", "product", "disc", "rotated box"])
def test_narrow_region_as_evidence_and_as_query(region):
    names, condition, volume, mean = REGIONS[region]
    variables, fraction = (
        dict.fromkeys(names, WIDE) | {"inside": declare_derived(condition)},
        volume / 1000 ** len(names),
    )
    assert_mixture_with_prior(solve_spec(variables, observe={"inside": "yes"}, ask=["x"]), fraction, 0, mean)
    query = solve_spec(variables, ask=["inside"])
    assert query["inside"]["yes"] == pytest.approx(fraction, abs=query.error + 1e-12)


@pytest.mark.parametrize(
    ("names", "peak", "integral"),
    [
        ("x", "exp(-((x - 137.3) / 0.01) ** 2 / 2)", 0.01 * math.sqrt(math.tau)),
        ("x", "exp(-(x * x - 274.6 * x + 18851.29) * 50)", 0.1 * math.sqrt(math.tau)),
        ("x", "exp(-1000 * abs(x - 137.3))", 0.002),
        ("x", "max(0, 1 - 100 * abs(x - 137.3))", 0.01),
        ("x", "(logistic(1000 * (x - 137.2)) - logistic(1000 * (x - 137.4)))", 0.2),
        ("x", "1 / (1 + exp(1000 * (137.2 - x))) / (1 + exp(1000 * (x - 137.4)))", 0.2),
        ("xy", "exp(-((x - 137.3) ** 2 + (y - 802) ** 2) * 50)", 0.01 * math.tau),
        ("xy", "exp(-((x - y + 300) ** 2 + (x + y - 574.6) ** 2) * 50)", 0.005 * math.tau),
        ("xyz", "exp(-((x - 137.3) ** 2 + (y - 802) ** 2 + (z - 55) ** 2) * 50)", 0.001 * math.tau**1.5),
    ],
)
def test_narrow_peak_in_likelihood(names, peak, integral):
    fraction = integral / 1000 ** len(names)
    variables = dict.fromkeys(names, WIDE) | {"hit": f"Bernoulli(p={fraction!r} + 0.5 * {peak})"}
    assert_mixture_with_prior(solve_spec(variables, observe={"hit": 1}, ask=["x"]), fraction / 2, fraction, 137.3)


def test_narrow_peak_of_poisson_rate():
    rate = "1 + 20 * exp(-((x - 137.3) / 0.1) ** 2 / 2)"
    posterior = solve_spec({"x": WIDE, "photons": f"Poisson(mu={rate})"}, observe={"photons": 20})
    mass = integrate.quad(lambda z: stats.poisson.pmf(20, 1 + 20 * np.exp(-z * z / 2)), -9, 9, epsabs=0)[0] / 1e4
    assert_mixture_with_prior(posterior, mass, stats.poisson.pmf(20, 1), 137.3)
    prediction = solve_spec({"x": WIDE, "photons": f"Poisson(mu={rate})"})["photons"]
    assert prediction.mean == pytest.approx(1 + 0.002 * math.sqrt(math.tau), abs=1e-8)


def test_intersection_of_two_observed_bands():
    conditions = {"a": "abs(x - y + 300) < 0.1", "b": "abs(x + y - 700) < 0.1"}
    variables = {"x": WIDE, "y": WIDE} | {k: f"Bernoulli(p=where({c}, 0.9, 1e-9))" for k, c in conditions.items()}
    assert solve_spec(variables, observe={"a": 1, "b": 1}, ask=["x"])["x"].mean == pytest.approx(200, abs=0.01)


def test_window_far_in_the_tail_of_the_prior():
    variables = {
        "x": "Normal()",
        "y": "Normal()",
        "hit": "Bernoulli(p=where(abs(x - 12) < 0.01 and y > 9, 0.9, 1e-70))",
    }
    posterior = solve_spec(variables, observe={"hit": 1}, ask=["x"])
    mass = 0.9 * (special.ndtr(-11.99) - special.ndtr(-12.01)) * special.ndtr(-9)
    assert posterior.log_evidence == pytest.approx(math.log(mass + 1e-70), abs=1e-6)


@pytest.mark.parametrize(
    ("narrow", "observed", "integral"),
    [("Normal(mu=3 * x + 5, sigma=0.0001)", 416, 1 / 3), ("Poisson(mu=1e3 * x)", 137_000, 1e-3)],
)
def test_narrow_component_of_per_row_mixture(narrow, observed, integral):
    is_count = narrow.startswith("Poisson")
    broad, density = ("DiscreteUniform(lower=1, upper=1e6)", 1e-6) if is_count else ("Uniform(upper=3000)", 1 / 3000)
    variables = {
        "x": WIDE,
        "z": {"per": "row", "p": {"narrow": 0.5, "broad": 0.5}},
        "y": declare_per_row({"narrow": narrow, "broad": broad}) | {"given": "z"},
    }
    posterior = solve_spec(variables, {"y": [observed]}, ask=["x"])
    assert_mixture_with_prior(posterior, integral / 2000, density / 2, 137 + 0.001 * is_count)
