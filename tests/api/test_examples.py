"""The bundled examples, compared with textbook answers and closed forms."""

import math
from fractions import Fraction as F

import numpy as np
import pytest
from scipy import special, stats

import bayesppl as bp

WEIGHTS = {bias: bias**600 * (1 - bias) ** 400 for bias in (F(2, 5), F(1, 2), F(3, 5))}
NEXT_FLIP = sum(bias * weight for bias, weight in WEIGHTS.items()) / sum(WEIGHTS.values())


@pytest.mark.parametrize(
    ("name", "observe", "variable", "state", "expected"),
    [
        ("office", {}, "person", "Alex", F(2, 3)),
        ("suitors", {}, "suitor", "Tony", F(3, 8)),
        ("rain", {}, "weather", "rain", F(17, 20)),
        ("frequencies", {}, "A", "yes", F(2, 5)),
        ("frequencies", {}, "B", "yes", F(3, 10)),
        ("frequencies", {"B": "yes"}, "A", "yes", F(1, 3)),
        ("frequencies", {"A": "yes"}, "B", "yes", F(1, 4)),
        ("coin", None, "flip", "heads", F(1, 2)),
        pytest.param("coin", {}, "flip", "heads", NEXT_FLIP, id="coin"),
        ("medical_test", {}, "patient", "ill", F(36, 47)),
        ("medical_test", {"second_test": None}, "patient", "ill", F(2, 13)),
        ("monty_hall", {}, "car", "B", F(2, 3)),
        ("sprinkler", {}, "sprinkler", "on", F(309, 719)),
        ("sprinkler", {}, "rain", "yes", F(509, 719)),
    ],
)
def test_exact_fractions(name, observe, variable, state, expected):
    scenario = bp.example(name).observe(observe)
    assert bp.solve(scenario, fractions=True)[variable][state] == expected
    assert bp.solve(scenario)[variable][state] == pytest.approx(float(expected), abs=1e-12)


@pytest.mark.parametrize(
    ("name", "variable", "published"),
    [("burglary", "burglary", 0.284172), ("asia", "lung", 0.621253), ("asia", "tub", 0.113933)],
)
def test_published_values(name, variable, published):
    actual = bp.solve(bp.example(name), fractions=True)[variable]["yes"]
    assert isinstance(actual, F)
    assert round(float(actual), 6) == published


def test_evidence_and_joints():
    assert bp.solve(bp.example("office")).log_evidence == pytest.approx(math.log(9 / 20))
    assert bp.solve(bp.example("suitors")).log_evidence == pytest.approx(math.log(0.08))
    assert bp.solve(bp.example("frequencies"), fractions=True).joint("A", "B")["yes", "yes"] == F(1, 10)


def test_coin_with_beta_prior():
    spec = bp.example("coin").to_dict()
    spec["variables"]["bias"] = {"dist": "Beta(alpha=1, beta=1)"}
    assert bp.solve(bp.Scenario.from_dict(spec))["flip"]["heads"] == pytest.approx(601 / 1002)


def test_signal_detection_matches_grid():
    sensitivity, criterion = np.meshgrid(np.linspace(-1, 4, 301), np.linspace(-1, 2, 301))
    density = stats.norm.pdf(sensitivity, scale=2**0.5) * stats.norm.pdf(criterion, scale=0.5**0.5)
    for count, sign in ((60, 1), (13, -1)):
        density *= stats.binom.pmf(count, 100, stats.norm.cdf(sign * sensitivity / 2 - criterion))
    actual = bp.solve(bp.example("signal_detection"))["sensitivity"].mean
    assert actual == pytest.approx(np.average(sensitivity, weights=density))


def test_occupancy_matches_beta_integrals():
    """Given k occupied sites among the 10 without a detection, both rates integrate to Beta functions."""
    k = np.arange(11)
    weights = special.comb(10, k) * special.beta(11 + k, 11 - k) * special.beta(14, 4 * (10 + k) - 12)
    assert bp.solve(bp.example("occupancy"))["occupied_sites"].mean == pytest.approx(
        10 + np.average(k, weights=weights)
    )


def test_radon_with_fixed_scales_matches_generalized_least_squares():
    scenario = bp.example("radon").do({"county_sd": 0.2, "house_sd": 0.5})
    rows = scenario.to_dict()["data"]
    county, uranium, floor, values = (
        np.array([row[key] for row in rows]) for key in ("county", "uranium", "floor", "log_radon")
    )
    covariance = 25 + 4 * (np.outer(uranium, uranium) + np.outer(floor, floor))
    covariance += 0.04 * (county[:, None] == county) + 0.25 * np.eye(len(rows))
    assert bp.solve(scenario)["uranium_effect"].mean == pytest.approx(4 * uranium @ np.linalg.solve(covariance, values))
