"""Peaks beside a plateau of the likelihood, against the midpoint rule on a grid that is graded toward each peak."""

import math

import numpy as np
import pytest
from scipy import special, stats

import bayesppl as bp
from tests.exact.hybrid.specs import declare_per_row, solve_spec

# By name: a Poisson rate as a function of x, and the location of the likelihood's peak for a count of 30.
RATES = {
    "quotient": ("1 + 29 * logistic(1e6 * (7.4 * x / (13.69 + x * x) - 1) - 0.1)", 3.7),
    "sigmoid flank": ("1 + 1e6 * logistic(1000 * (x - 7))", 6.9896),
    "two bumps": ("1 + 29 * exp(-((x - 1.37) / 0.0001) ** 2) + 14.5 * exp(-(10 * x + 3) ** 2)", 1.37),
    "expanded square": ("1 + 29 * exp(-1e6 * (x * x - 2.74 * x + 1.8769))", 1.37),
}


def compute_log_evidence(name):
    rate, peak = RATES[name]
    edges = np.union1d(np.linspace(-9, 9, 20_001), peak + 1e-8 * np.sinh(np.linspace(-20, 20, 40_001)))
    x = (edges[1:] + edges[:-1]) / 2
    rates = eval(rate, {"x": x, "exp": np.exp, "logistic": special.expit})
    return special.logsumexp(stats.norm.logpdf(x) + stats.poisson.logpmf(30, rates), b=np.diff(edges))


def solve_sum(name, axis_names):
    """Solve the model in which x is a standard normal sum of `axis_names`."""
    variables = dict.fromkeys(axis_names, f"Normal(sigma={len(axis_names) ** -0.5})")
    variables |= {"x": {"is": " + ".join(axis_names)}, "y": f"Poisson(mu={RATES[name][0]})"}
    return solve_spec(variables, observe={"y": 30}, ask=["a"])


@pytest.fixture
def without_breakpoints(monkeypatch):
    monkeypatch.setattr("bayesppl.exact.hybrid.engine.integrator.collect_critical_functions", lambda *_: [])


@pytest.mark.parametrize("axis_names", ["a", "ab"])
def test_turning_point_of_quotient_is_a_breakpoint(axis_names):
    assert solve_sum("quotient", axis_names).log_evidence == pytest.approx(compute_log_evidence("quotient"), abs=1e-5)


@pytest.mark.usefixtures("without_breakpoints")
@pytest.mark.parametrize("name", RATES)
def test_interval_bounds_find_peak_without_breakpoints(name):
    assert solve_sum(name, "a").log_evidence == pytest.approx(compute_log_evidence(name), abs=1e-5)


@pytest.mark.usefixtures("without_breakpoints")
def test_open_interval_bound_is_refused(monkeypatch):
    monkeypatch.setattr("bayesppl.exact.hybrid.engine.integrator._MAX_BOUND_TIME_COST", 0)
    monkeypatch.setattr("bayesppl.exact.hybrid.engine.integrator._MIN_BOUND_INTERVALS", 0)
    with pytest.raises(bp.NoExactAnswerError, match="interval bounds cannot exclude a narrow peak"):
        solve_sum("quotient", "a")


@pytest.mark.parametrize("name", ["two bumps", "sigmoid flank"])
def test_cubature_covers_narrow_ridge_or_refuses(name):
    try:
        posterior = solve_sum(name, "abcd")
    except bp.NoExactAnswerError as error:
        message = str(error)
    else:
        assert posterior.log_evidence == pytest.approx(compute_log_evidence(name), abs=posterior.error)
        return
    assert "is unreliable" in message


def test_cubature_finds_rotated_peak():
    distance = "(a + b - 3) ** 2 + (a - b - 1) ** 2 + (c + d) ** 2 + (c - d - 1) ** 2"
    variables = dict.fromkeys("abcd", "Normal()") | {"w": f"Bernoulli(p=1e-12 + 0.5 * exp(-1e4 * ({distance})))"}
    posterior = solve_spec(variables, observe={"w": 1}, ask=["a"])
    peak_mass = 0.5 * (math.pi * 1e-4) ** 2 / 4 * stats.norm.pdf([2, 1, 0.5, -0.5]).prod()
    assert posterior.log_evidence == pytest.approx(math.log(1e-12 + peak_mass), abs=posterior.error + 2e-4)


@pytest.mark.parametrize("name", RATES)
def test_group_effect_with_narrow_peak_is_right_or_refused(name):
    variables = {
        "m": "Normal(sigma=1e-7)",
        "x": declare_per_row("Normal(mu=m)"),
        "y": declare_per_row(f"Poisson(mu={RATES[name][0]})"),
    }
    try:
        posterior = solve_spec(variables, {"y": [30] * 70}, ask=["m"])
    except bp.NoExactAnswerError:
        return
    assert posterior.log_evidence == pytest.approx(70 * compute_log_evidence(name), abs=1e-3)
