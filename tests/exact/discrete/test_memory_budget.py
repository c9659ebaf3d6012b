import tracemalloc

import numpy as np
import pytest

import bayesppl as bp
from bayesppl.exact.discrete import DiscreteUpdater
from bayesppl.exact.discrete.circuit import Conditions
from tests.exact import builders


def get_contraction(updater):
    return updater.planner.select_circuit(Conditions(updater.scenario.evidence, {}), None).contraction


def build_limited_updater(scenario, budget_fraction, fractions=False):
    unlimited = get_contraction(DiscreteUpdater(scenario))
    assert not unlimited.cutset
    return DiscreteUpdater(scenario, fractions, max_bytes=int(budget_fraction * unlimited.plan.peak_bytes))


def test_cutset_conditioning_preserves_results(backend):
    scenario = builders.build_grid(7).observe({"v48": "a", "v20": {"likelihood": {"a": 3, "b": 0.1}}})
    expected, limited = bp.solve(scenario), build_limited_updater(scenario, 0.5)
    actual = limited.posterior()
    assert get_contraction(limited).cutset
    assert get_contraction(limited).plan.peak_bytes <= limited.planner.max_bytes
    assert actual.log_evidence == pytest.approx(expected.log_evidence)
    assert all(actual[name] == pytest.approx(expected[name]) for name in scenario.variables)
    assert actual["v48"]["a"] == 1
    assert actual.joint("v3", "v30", "v44") == pytest.approx(expected.joint("v3", "v30", "v44"))
    assert actual.most_probable() == expected.most_probable()
    assert actual.sensitivity("v0", "a")["v24"] == pytest.approx(expected.sensitivity("v0", "a")["v24"])
    columns = {"v24": np.array([0, 1, -1]), "v6": np.array([-1, 0, 1])}
    rows, expected_rows = (updater.predict_codes(columns, ["v0"]) for updater in (limited, DiscreteUpdater(scenario)))
    assert np.column_stack(rows) == pytest.approx(np.column_stack(expected_rows))


def test_cutset_conditioning_with_fractions():
    variables = {"v0": {"counts": {"a": 1, "b": 2}}}
    for k in range(1, 36):
        parents = [f"v{k - 1}"] * (k % 6 > 0) + [f"v{k - 6}"] * (k >= 6)
        row = {"a": {"a": k, "b": 1}, "b": {"a": 2, "b": 3}}
        variables[f"v{k}"] = {
            "given": parents,
            "counts": {"a": row, "b": {"else": {"a": 1, "b": 4}}} if parents[1:] else row,
        }
    scenario = bp.Scenario.from_dict({"variables": variables, "observe": {"v35": {"likelihood": {"a": 1, "b": 3}}}})
    assert build_limited_updater(scenario, 0.6, fractions=True).posterior() == bp.solve(scenario, fractions=True)


def test_memory_estimate_bounds_peak_allocation(backend):
    bp.solve(builders.build_grid(2))  # Load the kernels before measuring.
    updater = DiscreteUpdater(builders.build_grid(14))
    estimated_bytes = get_contraction(updater).plan.peak_bytes
    tracemalloc.start()
    updater.posterior()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.1 * estimated_bytes  # The estimate excludes Python object overhead.


def test_infeasible_budget_raises():
    with pytest.raises(bp.NoExactAnswerError, match="within 100 bytes"):
        DiscreteUpdater(builders.build_grid(5), max_bytes=100).posterior()


def test_pruning_makes_large_grid_tractable():
    scenario = builders.build_grid(40).asking(["v1"])
    first, second = (scenario.variables[name].cpd.values for name in ("v0", "v1"))
    assert list(bp.solve(scenario)["v1"].values()) == pytest.approx(first @ second)


def test_evidence_makes_large_grid_tractable():
    scenario = builders.build_grid(30)
    columns = {name: np.array([0, 1]) for name in scenario.variables if name != "v0"}
    prior, right, below = (scenario.variables[name].cpd.values for name in ("v0", "v1", "v30"))
    weights = prior[:, None] * right * below
    assert DiscreteUpdater(scenario).predict_codes(columns, ["v0"])[0] == pytest.approx(
        (weights / weights.sum(axis=0)).T
    )


@pytest.mark.parametrize(
    "scenario",
    [
        lambda: builders.build_coin_flips(1).observe({"flip0": {"repeated": {"heads": 10**9}}}),
        lambda: builders.build_grid(14),
        lambda: builders.build_chain(5000),
    ],
)
def test_fractions_above_cost_limit_raise(scenario):
    with pytest.raises(bp.NoExactAnswerError, match="Leave out `fractions`"):
        bp.solve(scenario(), fractions=True)
