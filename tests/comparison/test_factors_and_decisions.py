"""`sample` and `check` on Markov networks and influence diagrams."""

import numpy as np
import pytest

import bayesppl as bp
from tests.formats.lawn import SAMPLES


def test_check_agrees_on_markov_network():
    assert bp.check(bp.load(SAMPLES / "ring.uai").observe({"2": "1"}), seed=1).verdict == "agree"


def test_draws_that_ignore_a_factor_disagree():
    """The factor leaves every marginal at 1/2, so only a joint event can show that it is missing."""
    names = [f"v{k}" for k in range(300)]
    factors = [{"scope": name, "weights": 1} for name in names]
    factors.append({"scope": ["v17", "v211"], "weights": {"a": {"a": 2, "b": 1}, "b": {"a": 1, "b": 2}}})
    scenario = bp.Scenario.from_dict({"variables": dict.fromkeys(names, {"states": ["a", "b"]}), "factors": factors})
    rng = np.random.default_rng(0)
    assert bp.compare(scenario, {name: rng.integers(2, size=(4, 1000)) for name in names}).verdict == "disagree"


def test_utility_is_sampled_as_a_number():
    scenario = bp.load(SAMPLES / "oil.net").do({"Test": "yes"}).observe({"Seismic": "closed"})
    with pytest.raises(bp.BayespplError, match="the decision Drill is open"):
        bp.sample(scenario)
    scenario = scenario.do({"Drill": "yes"})
    assert np.unique(bp.sample(scenario, draws=200, seed=1).posterior["Profit"]).tolist() == [-70, 50, 200]
    assert bp.check(scenario, seed=1).verdict == "agree"
