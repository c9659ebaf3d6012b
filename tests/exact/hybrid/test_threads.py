"""Group integrals and exact draws run in threads, and give the same results on any number of cores."""

import numpy as np
import pandas as pd

import bayesppl as bp
from bayesppl.exact.hybrid.engine import draws
from bayesppl.utils import threads


def test_results_are_independent_of_core_count(monkeypatch):
    monkeypatch.setattr(draws, "_BATCH_CELL_COUNT", 2**15)
    rng = np.random.default_rng(1)
    variables = {
        "s": {"dist": "LogNormal(mu=0, sigma=0.5)"},
        "b": {"per": "row", "dist": "Normal(mu=-1, sigma=s)"},
        "y": {"per": "row", "dist": "Binomial(n=n, logit_p=b)"},
    }
    data = pd.DataFrame({"n": np.arange(20, 30), "y": rng.integers(1, 20, 10)})
    scenario, results = bp.Scenario.from_dict({"variables": variables, "data": data, "ask": ["s"]}), []
    for core_count in (1, 3):
        monkeypatch.setattr(threads, "get_core_count", lambda count=core_count: count)
        posterior = bp.solve(scenario)
        results.append((posterior.log_evidence, posterior.draw_arrays(1_000, np.random.default_rng(2))["b"]))
    assert results[0][0] == results[1][0]
    assert np.array_equal(results[0][1], results[1][1])
    assert len(np.unique(results[0][1])) == results[0][1].size
