import numpy as np
import pytest

import bayesppl as bp
from bayesppl.analysis.explain.evidence_subsets import SubsetSolver

STATES = ["a", "b", "c"]


def build_random_network(size, seed):
    """Each variable has two parents and a table with zeros. Half of them are observed, as one world has them."""
    rng = np.random.default_rng(seed)
    variables, world = {}, {}
    for k in range(size):
        parents = [f"v{j}" for j in rng.permutation(np.arange(max(0, k - 4), k))[:2]]
        weights = rng.integers(0, 6, (3,) * (len(parents) + 1))
        weights[..., rng.integers(3)] += 1
        row = weights[tuple(world[parent] for parent in parents)]
        world[f"v{k}"] = rng.choice(3, p=row / row.sum())
        variables[f"v{k}"] = {"states": STATES, "given": parents, "counts": build_nested_rows(weights)}
    observe = {name: STATES[state] for name, state in list(world.items())[1::2]}
    return bp.Scenario.from_dict({"variables": variables, "observe": observe, "ask": [f"v{size // 4 * 2}"]})


def build_nested_rows(weights):
    return int(weights) if weights.ndim == 0 else dict(zip(STATES, map(build_nested_rows, weights), strict=True))


@pytest.mark.parametrize("seed", range(6))
def test_influence_ranking_matches_leave_one_out(seed):
    scenario = build_random_network(32, seed)
    (name,) = scenario.ask
    derivation = bp.explain(scenario)[name]
    answer = bp.solve(scenario)[name][derivation.followed]
    changes = {
        scenario.format_evidence(key): answer - bp.solve(scenario.observe({key: None}))[name][derivation.followed]
        for key in scenario.evidence
    }
    reported = {entry.finding: entry.change for entry in derivation.influences}
    assert reported == pytest.approx({label: changes[label] for label in reported}, abs=1e-12)
    largest = sorted(map(abs, changes.values()), reverse=True)[: len(reported)]
    assert [abs(entry) for entry in reported.values()] == pytest.approx(largest, abs=1e-12)
    assert derivation.steps[-1].finding == "9 more findings"


def test_influence_ranking_with_repeated_evidence():
    variables = {"coin": {"counts": {"fair": 1, "bent": 1}}} | {
        f"flip{k}": {
            "states": ["heads", "tails"],
            "given": "coin",
            "p": {"fair": {"heads": 0.5}, "bent": {"heads": 0.51}},
        }
        for k in range(12)
    }
    observe = {f"flip{k}": {"repeated": {"heads": 5 + k}} for k in range(12)}
    derivation = bp.explain(bp.Scenario.from_dict({"variables": variables, "observe": observe, "ask": ["coin"]}))[
        "coin"
    ]
    assert [entry.finding.partition("=")[0] for entry in derivation.influences] == [
        f"flip{k}" for k in range(11, 4, -1)
    ]


def test_query_count_is_independent_of_evidence_count(monkeypatch):
    calls, solve = [], SubsetSolver.solve_scenario
    monkeypatch.setattr(SubsetSolver, "solve_scenario", lambda self, scenario: calls.append(1) or solve(self, scenario))
    counts = []
    for size in (24, 240):
        calls.clear()
        bp.explain(build_random_network(size, 0))
        counts.append(len(calls))
    assert counts[0] == counts[1] < 20


NOISY_OR = {
    "variables": {
        "flu": {"states": ["yes", "no"], "p": {"yes": 0.1}},
        "cold": {"states": ["yes", "no"], "p": {"yes": 0.3}},
        "fever": {"states": ["yes", "no"], "noisy_or": {"causes": {"flu": 0.8, "cold": 0.2}, "leak": 0.05}},
    },
    "observe": {"fever": "yes"},
    "ask": ["flu"],
}


@pytest.mark.parametrize(
    "scenario", [build_random_network(12, 1), bp.Scenario.from_dict(NOISY_OR)], ids=["tables", "noisy_or"]
)
def test_slope_matches_finite_difference(scenario):
    (name,) = scenario.ask
    derivation = bp.explain(scenario)[name]
    assert len(derivation.sensitivities) == 5
    for cell in derivation.sensitivities:
        assert scenario.get(cell.path) == pytest.approx(cell.value)
        low, high = (
            bp.solve(scenario.set(cell.path, cell.value + h))[name][derivation.followed] for h in (-1e-6, 1e-6)
        )
        assert cell.slope == pytest.approx((high - low) / 2e-6, rel=1e-5)
