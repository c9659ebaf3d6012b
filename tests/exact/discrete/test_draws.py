"""Joint draws of discrete networks, against enumeration of the joint distribution."""

from itertools import product

import numpy as np
import pytest
from scipy import stats

import bayesppl as bp
from bayesppl.exact.contraction.sampling import draw_categorical
from bayesppl.exact.discrete import DiscreteUpdater
from bayesppl.spec.parser.cpt_arrays import TableEntry
from tests.exact.builders import build_coin_flips, build_diagnosis_network, build_grid

DRAW_COUNT = 60_000


def enumerate_joint(scenario, likelihoods):
    """Return the normalized product of all tables and of `likelihoods`, with one axis for each variable."""
    names, operands = list(scenario.variables), []
    for axis, (name, variable) in enumerate(scenario.variables.items()):
        operands += [variable.cpd.values, [*map(names.index, variable.parents), axis]]
        if name in likelihoods:
            operands += [np.array(likelihoods[name]), [axis]]
    joint = np.einsum(*operands, list(range(len(names))))
    return joint / joint.sum()


def assert_frequencies_match(columns, expected):
    counts = np.bincount(np.ravel_multi_index(columns, expected.shape), minlength=expected.size)
    expected = expected.ravel() * counts.sum()
    assert not counts[expected == 0].any()
    p_values = 2 * np.minimum(stats.poisson.cdf(counts, expected), stats.poisson.sf(counts - 1, expected))
    assert p_values.min() > 1e-4 / len(expected)


def draw_states(posterior):
    return posterior.draw_arrays(DRAW_COUNT, np.random.default_rng(1), list(posterior.scenario.variables))


@pytest.mark.parametrize("max_bytes", [10**9, 3_000])
def test_grid_with_hard_and_soft_evidence(max_bytes):
    scenario = build_grid(3).observe({"v8": "a", "v4": {"likelihood": {"a": 0.9, "b": 0.2}}})
    posterior = DiscreteUpdater(scenario, max_bytes=max_bytes).posterior()
    expected = enumerate_joint(scenario, {"v8": [1, 0], "v4": [0.9, 0.2]})
    assert_frequencies_match(list(draw_states(posterior).values()), expected)


def test_cutset_plan():
    scenario = build_grid(5).observe({"v24": "a"})
    updater = DiscreteUpdater(scenario, max_bytes=9_000)
    draws = draw_states(updater.posterior())
    assert any(circuit.contraction.cutset for circuit in updater.planner._circuits.values())
    groups = [[f"v{(start + 6 * k) % 25}" for k in range(4)] for start in range(0, 25, 3)]
    for group, expected in zip(groups, bp.solve(scenario).joint_tables(groups), strict=True):
        assert_frequencies_match([draws[name] for name in group], expected)


@pytest.mark.parametrize("seed", range(4))
def test_tables_with_zeros_and_many_states(seed):
    rng, sizes = np.random.default_rng(seed), {"a": 30, "b": 1, "c": 4, "d": 3, "e": 2}
    entries = []
    for name, parents in {"a": "", "b": "a", "c": "ab", "d": "ac", "e": "cd"}.items():
        table = rng.random([sizes[other] for other in parents + name])
        table[..., 1:] *= rng.random(table[..., 1:].shape) < 0.6
        states = tuple(f"s{k}" for k in range(sizes[name]))
        entries.append(TableEntry(name, states, tuple(parents), table / table.sum(axis=-1, keepdims=True)))
    scenario = bp.Scenario.from_tables(entries).observe({"e": "s1"})
    assert_frequencies_match(list(draw_states(bp.solve(scenario)).values()), enumerate_joint(scenario, {"e": [0, 1]}))


def test_noisy_or_with_repeats():
    priors, symptoms = [0.2, 0.4, 0.1], [{0: 0.8, 1: 0.5}, {1: 0.6, 2: 0.9}, {0: 0.3, 2: 0.7}, {0: 0.5, 1: 0.5}]
    evidence = {"f0": "yes", "f1": "no", "f2": {"repeated": {"yes": 2, "no": 1}}}
    posterior = bp.solve(build_diagnosis_network(priors, symptoms).observe(evidence))
    expected = np.zeros([2] * 5)
    for diseases in product(range(2), repeat=3):
        absent = [0.99 * np.prod([1 - w for k, w in causes.items() if diseases[k] == 0]) for causes in symptoms]
        weight = np.prod([(prior, 1 - prior)[state] for prior, state in zip(priors, diseases, strict=True)])
        weight *= (1 - absent[0]) * absent[1] * (1 - absent[2]) ** 2 * absent[2]
        expected[diseases] = weight * np.outer([1 - absent[2], absent[2]], [1 - absent[3], absent[3]])
    draws = posterior.draw_arrays(DRAW_COUNT, np.random.default_rng(2))
    assert set(draws) == {"d0", "d1", "d2", "f2", "f3"}
    assert_frequencies_match([draws[name] for name in sorted(draws)], expected / expected.sum())


def test_intervention_and_unasked_variables():
    scenario = bp.example("sprinkler").observe(None).observe({"wet": "yes"}).do({"sprinkler": "on"}).asking("cloudy")
    draws = bp.solve(scenario).draw_arrays(DRAW_COUNT, np.random.default_rng(3))
    assert set(draws) == {"cloudy", "rain"}
    assert np.mean(draws["rain"] == 0) == pytest.approx(11 / 21, abs=0.008)


def test_evidence_that_underflows():
    evidence = {f"flip{k}": ("heads", "tails")[k % 2] for k in range(2_000)}
    draws = bp.solve(build_coin_flips(2_000).observe(evidence)).draw_arrays(DRAW_COUNT, np.random.default_rng(4))
    assert np.mean(draws["coin"] == 0) == pytest.approx(0.598707, abs=0.008)


def test_barren_variables_need_no_plan():
    scenario = build_grid(40).observe({"v1": "a"}).asking("v0")
    draws = bp.solve(scenario).draw_arrays(2_000, np.random.default_rng(5))
    assert len(draws) == 1_599


@pytest.mark.parametrize("state_count", [3, 50])
def test_categorical_columns(state_count):
    rng = np.random.default_rng(6)
    weights = rng.random((state_count, 4))
    weights[[0, -1], [0, 1]] = 0
    columns = rng.integers(4, size=DRAW_COUNT)
    assert_frequencies_match([draw_categorical(weights, columns, rng), columns], weights / weights.sum(axis=0) / 4)
