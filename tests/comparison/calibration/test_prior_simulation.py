"""The simulator of calibration, against the exact solver and closed forms."""

import numpy as np
import pytest
from scipy import stats

import bayesppl as bp
from bayesppl.comparison.calibration.simulation import PriorSimulator

STANDARD_NORMAL = {"dist": "Normal(mu=0, sigma=1)"}
WEATHER = {"p": {"sun": 0.5, "rain": 0.3, "snow": 0.2}}
COIN = {"bias": {"dist": "Beta(alpha=2, beta=2)"}, "flip": {"p": {"heads": "bias", "tails": "1 - bias"}}}


def simulate_replicates(spec, count):
    """Return the scenario, the true values by name with a leading replicate axis, and the simulated scenarios."""
    scenario, rng = bp.Scenario.from_dict(spec), np.random.default_rng(1)
    simulator = PriorSimulator(scenario)
    points, simulated = zip(*(simulator.simulate_replicate(rng) for _ in range(count)), strict=True)
    return scenario, {name: np.concatenate([point[name] for point in points]) for name in points[0]}, simulated


@pytest.mark.parametrize(
    ("variables", "evidence"),
    [
        ({"x": WEATHER}, {"x": {"likelihood": {"sun": 1, "rain": 4, "snow": 2}}}),
        ({"x": WEATHER}, {"x": {"one_of": ["sun", "snow"]}}),
        ({"x": STANDARD_NORMAL}, {"x": {"above": -0.5, "below": 1}}),
        ({"x": {"dist": "Poisson(mu=2)"}}, {"x": {"at_least": 1, "at_most": 2}}),
        (COIN, {"flip": {"repeated": {"heads": 2, "tails": 1}}}),
    ],
)
def test_true_values_follow_the_posterior_of_each_outcome(variables, evidence):
    _, truth, simulated = simulate_replicates({"variables": variables, "observe": evidence}, 1200)
    name, outcomes = next(iter(variables)), [tuple(scenario.evidence.items()) for scenario in simulated]
    assert len(set(outcomes)) > 1
    for outcome in set(outcomes):
        indices = [index for index, other in enumerate(outcomes) if other == outcome]
        scenario = bp.Scenario.from_dict(simulated[indices[0]].to_dict())
        expected = bp.solve(scenario).draw_arrays(4000, np.random.default_rng(2), [name])[name]
        assert stats.ks_2samp(truth[name][indices], expected, method="asymp").pvalue > 0.001


def test_measurements_are_censored_at_their_own_cutoff():
    variables = {"y": {"per": "row", "dist": "Exponential(lam=1)"}}
    _, truth, simulated = simulate_replicates(
        {"variables": variables, "data": [{"y": 3}, {"y": ">1"}, {"y": None}]}, 50
    )
    observed = np.array([scenario.observations["y"].values for scenario in simulated])
    expected = np.where(truth["y"] < [np.inf, 1, 0], truth["y"], np.nan)
    np.testing.assert_array_equal(observed, expected)
    assert [bool(scenario.observations["y"].partial) for scenario in simulated] == list(truth["y"][:, 1] >= 1)


def test_sequence_is_drawn_row_by_row():
    variables = {"x": {"per": "row", "first": STANDARD_NORMAL, "dist": "Normal(mu=previous(x), sigma=1)"}}
    _, truth, _ = simulate_replicates({"variables": variables, "data": [{"x": None}] * 3}, 800)
    np.testing.assert_allclose(np.cov(truth["x"].T), [[1, 1, 1], [1, 2, 2], [1, 2, 3]], rtol=0.2)


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        ("MvNormal(mu=[1, 2], cov=[[2, 1], [1, 1]])", [[2, 1], [1, 1]]),
        ("MvNormal(mu=[1, 2], tau=[[1, -1], [-1, 2]])", [[2, 1], [1, 1]]),
        ("MvNormal(mu=[1, 2], chol=[[1, 0], [2, 1]])", [[1, 2], [2, 5]]),
        ("Dirichlet(a=[0.5, 1.5])", np.array([[1, -1], [-1, 1]]) / 16),
        ("Multinomial(n=10, p=[0.2, 0.8])", [[1.6, -1.6], [-1.6, 1.6]]),
    ],
)
def test_multivariate_covariance(distribution, expected):
    _, truth, _ = simulate_replicates({"variables": {"x": {"dist": distribution}}}, 800)
    np.testing.assert_allclose(np.cov(truth["x"].T), expected, rtol=0.2)


def test_invalid_parameters_cut_the_prior_only_above_evidence():
    variables = {"x": STANDARD_NORMAL, "y": {"dist": "Poisson(mu=x)"}, "large": {"is": "y > 1"}}
    _, truth, _ = simulate_replicates({"variables": variables}, 50)
    assert (truth["x"] < 0).any()
    np.testing.assert_array_equal(np.isnan(truth["large"]), truth["x"] < 0)
    _, truth, _ = simulate_replicates({"variables": variables, "observe": {"large": "yes"}}, 50)
    assert (truth["x"] > 0).all()
