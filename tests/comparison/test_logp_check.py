"""The PyMC model's log-probability against the spec's, for every feature of the spec language."""

import numpy as np
import pytest

import bayesppl as bp
from bayesppl.comparison.draws.layout import Draws, build_layout
from bayesppl.comparison.logp_check import check_model_logp
from bayesppl.mcmc.chains import start_chains
from bayesppl.preprocess.pipeline import preprocess_scenario
from tests.mcmc.specs import SPECS, parse_scenario

INCOMPLETE_CASES_SPEC = {
    "variables": {
        "a": {"states": ["t", "f"], "dirichlet": 1},
        "b": {"states": ["t", "f"], "given": "a", "dirichlet": 2},
    },
    "cases": [{"a": "t", "b": "t", "count": 3}, {"a": "", "b": "f", "count": 2}, {"a": "f", "b": "", "count": 1}],
    "observe": {"b": "t"},
}


def sample_model(scenario):
    """Return 100 draws of the PyMC model of `scenario`, and the model's log-probability function."""
    chains = start_chains(scenario, chains=1, seed=1)
    return Draws.from_chains(chains.draw_samples(100)), chains.compute_log_probability


@pytest.mark.parametrize("name", [name for name in SPECS if parse_scenario(SPECS[name]).incomplete_cases is None])
def test_model_logp_matches_spec(name):
    scenario = preprocess_scenario(parse_scenario(SPECS[name]))
    layout, (draws, compute_logp) = build_layout(scenario), sample_model(scenario)
    result = check_model_logp(scenario, layout, draws, compute_logp, seed=1)
    assert result.mismatch is None
    assert result.point_count >= 100

    def compute_perturbed_logp(points):
        logp = compute_logp(points)
        return logp + 0.01 * (np.arange(len(logp)) % 2)

    assert check_model_logp(scenario, layout, draws, compute_perturbed_logp, seed=1).mismatch.kind == "model"


def test_incomplete_cases_logp_matches_closed_form():
    scenario = preprocess_scenario(bp.Scenario.from_dict(INCOMPLETE_CASES_SPEC))
    draws, compute_logp = sample_model(scenario)
    p_a, p_b, a = draws.arrays["a.p"], draws.arrays["b.p"], draws.arrays["a"]
    joint = p_a[:, :, None] * p_b  # Axes (draw, a, b).
    prior = p_b.prod(axis=(1, 2))
    cases = joint[:, 0, 0] ** 3 * joint[:, :, 1].sum(axis=1) ** 2 * p_a[:, 1]
    expected = np.log(prior * cases * joint[np.arange(len(a)), a, 0])
    assert np.ptp(expected) > 1
    assert np.ptp(compute_logp(draws.arrays) - expected) < 1e-9


def test_incomplete_cases_report_zero_checked_points():
    scenario = preprocess_scenario(bp.Scenario.from_dict(INCOMPLETE_CASES_SPEC))
    assert check_model_logp(scenario, build_layout(scenario), *sample_model(scenario), seed=1) == (0, None)
