"""Markov networks, compared with enumeration of the factor product."""

import math
from fractions import Fraction
from itertools import product

import numpy as np
import pytest

import bayesppl as bp
from bayesppl.exact.discrete import planner
from bayesppl.spec.parser.cpt_nesting import nest_rows

STATES = ("a", "b", "c", "d")


def build_markov_spec(sizes, scopes, tables):
    factors = [
        {
            "scope": [f"v{variable}" for variable in scope],
            "weights": nest_rows(table.ravel().tolist(), [STATES[: sizes[variable]] for variable in scope]),
        }
        for scope, table in zip(scopes, tables, strict=True)
    ]
    return {"variables": {f"v{k}": {"states": list(STATES[:size])} for k, size in enumerate(sizes)}, "factors": factors}


def build_random_network(seed):
    """Return a scenario with integer weights, a third of them 0, and its unnormalized joint table."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 5, 6).tolist()
    scopes = [[k] for k in range(6)] + [rng.permutation(6)[: rng.integers(4)].tolist() for _ in range(6)]
    tables, possible_states = [], rng.integers(sizes)
    for scope in scopes:
        shape = [sizes[variable] for variable in scope]
        tables.append(np.asarray(rng.integers(1, 9, shape) * (rng.random(shape) > 0.3)))
        tables[-1][tuple(possible_states[scope])] = 3
    operands = [operand for pair in zip(tables, scopes, strict=True) for operand in pair]
    return bp.Scenario.from_dict(build_markov_spec(sizes, scopes, tables)), np.einsum(*operands, range(6))


def assert_matches_joint(posterior, joint):
    assert posterior.log_evidence == pytest.approx(math.log(joint.sum()))
    for k in range(joint.ndim):
        expected = np.einsum(joint, range(joint.ndim), [k]) / joint.sum()
        assert list(posterior[f"v{k}"].values()) == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize("prunes_states", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_queries_match_enumeration(backend, monkeypatch, seed, prunes_states):
    if prunes_states:
        monkeypatch.setattr(planner, "MAX_UNPRUNED_SIZE_PER_VARIABLE", 0)
        monkeypatch.setattr(planner, "MAX_GENERAL_SIZE", 0)
    scenario, joint = build_random_network(seed)
    assert_matches_joint(bp.solve(scenario), joint)
    for state in range(len(joint)):
        observed, conditional = scenario.observe({"v0": STATES[state]}), np.zeros_like(joint)
        conditional[state] = joint[state]
        if not conditional.any():
            with pytest.raises(bp.ImpossibleEvidenceError, match=f"v0={STATES[state]} cannot happen"):
                bp.solve(observed)
            continue
        posterior = bp.solve(observed)
        assert_matches_joint(posterior, conditional)
        groups = [*(factor.scope[::-1] for factor in scenario.factors if factor.scope), ("v5", "v1", "v3", "v2")]
        for group, table in zip(groups, posterior.joint_tables(groups), strict=True):
            axes = [int(name[1:]) for name in group]
            assert table == pytest.approx(np.einsum(conditional, range(6), axes) / conditional.sum())
        map_state, pairs = posterior.most_probable(["v2", "v4"]), np.einsum(conditional, range(6), [2, 4])
        assert pairs[STATES.index(map_state["v2"]), STATES.index(map_state["v4"])] == pairs.max()
        assert map_state.probability == pytest.approx(pairs.max() / pairs.sum())


def test_fractions_give_exact_partition_function():
    scenario, joint = build_random_network(1)
    posterior, total = bp.solve(scenario, fractions=True), int(joint.sum())
    assert posterior.evidence_probability == total
    assert list(posterior["v0"].values()) == [Fraction(int(part.sum()), total) for part in joint]


def test_predict_reports_partition_function_of_each_row():
    scenario, joint = build_random_network(1)
    rows = [{"v0": None}, *({"v0": state} for state in scenario.variables["v0"].states)]
    log_evidence = bp.Updater(scenario).predict(rows, ask=["v1"])["log_evidence"]
    assert np.exp(log_evidence.to_numpy()) == pytest.approx([joint.sum(), *(part.sum() for part in joint)])


def test_factor_weights_the_ancestors_of_its_scope():
    spec = {
        "variables": {
            "rain": {"p": {"yes": 0.2, "no": 0.8}},
            "wet": {"given": "rain", "p": {"yes": {"yes": 0.9, "no": 0.1}, "no": {"yes": 0.1, "no": 0.9}}},
            "slip": {"given": "wet", "p": {"yes": {"yes": 0.5, "no": 0.5}, "no": {"yes": 0, "no": 1}}},
        },
        "factors": [{"scope": "wet", "weights": {"yes": 3, "else": 1}}],
    }
    scenario = bp.Scenario.from_dict(spec)
    assert bp.solve(scenario.asking("rain"))["rain"]["yes"] == pytest.approx(0.56 / 1.52)
    assert bp.solve(scenario.do({"rain": "yes"}))["slip"]["yes"] == pytest.approx(0.5 * 2.7 / 2.8)
    assert float(bp.explain(scenario.observe({"rain": "yes"})).evidence) == pytest.approx(0.56 / 1.52)


def test_weight_ratio_beyond_float_range(backend):
    tables = [np.array([1e250, 1e-250]), np.array([3e-250, 1e250])]
    posterior = bp.solve(bp.Scenario.from_dict(build_markov_spec([2], [[0], [0]], tables)))
    assert (posterior["v0"]["a"], posterior.log_evidence) == pytest.approx((0.75, math.log(4)))


def test_partition_function_beyond_float_range(backend):
    size = 1500
    scopes, tables = [[k, k + 1] for k in range(size - 1)], [np.array([[5, 4], [4, 5]])] * (size - 1)
    posterior = bp.solve(bp.Scenario.from_dict(build_markov_spec([2] * size, scopes, tables)))
    assert posterior.log_evidence == pytest.approx(math.log(2) + (size - 1) * math.log(9))


@pytest.mark.parametrize("extension", ["yaml", "json", "uai"])
def test_round_trip_preserves_factor_product(tmp_path, extension):
    scenario, joint = build_random_network(2)
    bp.save(scenario, tmp_path / f"first.{extension}")
    bp.save(bp.load(tmp_path / f"first.{extension}"), tmp_path / "second.yaml")
    loaded = bp.load(tmp_path / "second.yaml")
    posterior = bp.solve(loaded)
    assert posterior.evidence_probability == pytest.approx(joint.sum())
    assert posterior.joint_tables([list(loaded.variables)])[0] == pytest.approx(joint / joint.sum())


@pytest.mark.parametrize("extension", ["bif", "xml", "net", "xdsl"])
def test_directed_formats_reject_factors(tmp_path, extension):
    with pytest.raises(bp.BayespplError, match="cannot represent the factors of a Markov network"):
        bp.save(build_random_network(2)[0], tmp_path / f"network.{extension}")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"factors": {"scope": "x"}}, "factors: needs a list"),
        ({"factors": [{"scope": "x"}]}, "factor 0: needs both `scope` and `weights`"),
        ({"factors": [{"scope": "z", "weights": 1}]}, "factor 0: there is no variable 'z'"),
        ({"factors": [{"scope": ["x", "X"], "weights": 1}]}, "'x' is listed twice"),
        ({"factors": [{"scope": "x", "weights": {"a": 1}}]}, "no row for x=b"),
        ({"factors": [{"scope": "x", "weights": {"a": 1, "b": -1}}]}, "x=b: -1 is negative"),
        ({"factors": [{"scope": "x", "weights": [1, 2]}]}, "needs a number"),
        ({"factors": [{"scope": "x", "weights": 0}]}, "every weight over x is 0"),
        ({"variables": {"x": {}}}, "x: is in a factor and has no table"),
        ({"variables": {"x": {"dist": "Poisson(mu=1)"}}}, "x: cannot be combined with `factors`"),
        ({"do": {"x": "a"}}, "x is in a factor.*observe it instead"),
        ({"observe": {"x": {"repeated": {"a": 2}}}}, "x is in a factor"),
    ],
)
def test_invalid_spec_is_rejected(changes, message):
    spec = {"variables": {"x": {"states": ["a", "b"]}}, "factors": [{"scope": "x", "weights": {"a": 1, "b": 2}}]}
    with pytest.raises(bp.BayespplError, match=message):
        bp.Scenario.from_dict(spec | changes)


def test_contradictory_factors_are_reported():
    scenario = bp.Scenario.from_dict(build_markov_spec([2], [[0], [0]], np.eye(2)))
    for evidence in ({}, {"v0": "a"}):
        with pytest.raises(bp.BayespplError, match="product of the factors is 0 at every assignment"):
            bp.solve(scenario.observe(evidence))


def test_network_plot_links_scopes_without_arrowheads():
    scenario = bp.Scenario.from_dict(build_markov_spec([2] * 3, [[0, 1], [2, 1]], np.ones((2, 2, 2))))
    patch_types = [type(patch).__name__ for patch in scenario.plot().axes[0].patches]
    assert (patch_types.count("PathPatch"), patch_types.count("Polygon")) == (2, 0)


def test_grid_matches_enumeration():
    rng = np.random.default_rng(0)
    scopes = [[k, k + 1] for k in range(12) if (k + 1) % 4] + [[k, k + 4] for k in range(8)]
    tables = np.exp(rng.normal(0, 3, (len(scopes), 2, 2)))
    weights = [
        math.prod(table[states[first], states[second]] for table, (first, second) in zip(tables, scopes, strict=True))
        for states in product(range(2), repeat=12)
    ]
    scenario = bp.Scenario.from_dict(build_markov_spec([2] * 12, scopes, tables))
    assert_matches_joint(bp.solve(scenario), np.reshape(weights, [2] * 12))
