import numpy as np
import pytest

import bayesppl as bp


@pytest.fixture
def rng():
    return np.random.default_rng(20)


@pytest.fixture
def sprinkler():
    """The textbook network, with wet grass observed."""
    states = ["yes", "no"]
    wet = {"yes": {"yes": {"yes": 0.99}, "no": {"yes": 0.9}}, "no": {"yes": {"yes": 0.9}, "no": {"yes": 0}}}
    variables = {
        "cloudy": {"p": {"yes": 0.5, "no": 0.5}},
        "sprinkler": {"states": states, "given": "cloudy", "p": {"yes": {"yes": 0.1}, "no": {"yes": 0.5}}},
        "rain": {"states": states, "given": "cloudy", "p": {"yes": {"yes": 0.8}, "no": {"yes": 0.2}}},
        "wet": {"states": states, "given": ["sprinkler", "rain"], "p": wet},
    }
    return bp.Scenario.from_dict({"variables": variables, "observe": {"wet": "yes"}})
