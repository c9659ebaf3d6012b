from pathlib import Path

import numpy as np
import pytest

import bayesppl as bp

EXAMPLE_NAMES = sorted(path.stem for path in (Path(__file__).parents[2] / "models").glob("*.yaml"))
NAMES = ["chain", "a/b", "x~y", "plain", "two words", "z__"]


def assert_round_trip(scenario):
    expected, actual = bp.solve(scenario), bp.solve(bp.from_pymc(bp.to_pymc(scenario)))
    for key in scenario.query_keys:
        variable, element_index, is_table, _ = scenario.resolve_quantity(key)
        if is_table:
            continue
        labels = variable.element_labels[:3] if element_index is None else ()
        for element_key in [f"{key}[{label}]" for label in labels] or [key]:
            if variable.states:
                assert dict(actual[element_key]) == pytest.approx(dict(expected[element_key]), abs=1e-4)
            else:
                tolerance = 1e-3 * expected[element_key].sd + 1e-9
                assert actual[element_key].mean == pytest.approx(expected[element_key].mean, abs=tolerance)
                assert actual[element_key].sd == pytest.approx(expected[element_key].sd, abs=tolerance)


@pytest.mark.parametrize("name", EXAMPLE_NAMES)
def test_bundled_example_round_trips(name):
    assert_round_trip(bp.example(name))


def build_random_spec(rng):
    """Return a discrete network with awkward names, and a numeric child of its first variable."""
    variables, states = {}, {}
    for name in map(str, rng.permutation(NAMES)[:5]):
        parents = [parent for parent in states if rng.random() < 0.5]
        states[name] = ["lo", "mid, or so", "hi"][: rng.integers(2, 4)]

        def build_rows(given, name=name):
            if given:
                return {state: build_rows(given[1:]) for state in states[given[0]]}
            return dict(zip(states[name], rng.integers(1, 9, len(states[name])).tolist(), strict=True))

        variables[name] = {"states": states[name], "counts": build_rows(parents)} | (
            {"given": parents} if parents else {}
        )
    first, *_, soft, last = states
    variables["level"] = {"given": first, "dist": {s: f"Normal(mu={rng.integers(4)}, sigma=1)" for s in states[first]}}
    variables["reading"] = {"dist": "Normal(mu=level, sigma=2)"}
    likelihood = dict(zip(states[soft], rng.uniform(0.1, 1, 3).round(2).tolist(), strict=False))
    reading = [1.5, {"at_least": 1}][rng.integers(2)]
    return {"variables": variables, "observe": {last: "lo", soft: {"likelihood": likelihood}, "reading": reading}}


@pytest.mark.parametrize("seed", range(6))
def test_random_scenario_round_trips(seed):
    assert_round_trip(bp.Scenario.from_dict(build_random_spec(np.random.default_rng(seed))))


def test_guarded_variable_round_trips():
    spec = {"variables": {"s": {"dist": "Normal(mu=1, sigma=1)"}, "y": {"dist": "Poisson(mu=s)"}}}
    posterior = bp.solve(bp.from_pymc(bp.to_pymc(bp.Scenario.from_dict(spec))).asking("s"))
    assert posterior["s"].mean == pytest.approx(1)
