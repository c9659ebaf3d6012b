"""Each query type compared with enumeration, on random networks whose tables contain zeros."""

import math
from fractions import Fraction
from itertools import combinations, permutations

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import bayesppl as bp
from bayesppl.exact.contraction import sum_product
from bayesppl.exact.discrete import DiscreteUpdater
from tests.reference import ReferenceNetwork, networks, queries


@st.composite
def problems(draw, possible=True, **limits):
    network = draw(networks(**limits))
    observe, do = draw(queries(network))
    assume(not possible or network.compute_evidence_probability(observe, do))
    return network, observe, do


def build_scenario(network, observe, do, **spec_fields):
    return bp.Scenario.from_dict(network.to_spec(observe=observe, do=do, **spec_fields))


def make_name_subset_strategy(network):
    return st.lists(st.sampled_from(list(network.states)), unique=True, min_size=1)


def approximate_probabilities(expected):
    return pytest.approx({key: float(p) for key, p in expected.items()}, abs=1e-12)


@settings(max_examples=60)
@given(problems(), st.data())
def test_marginals_and_evidence(backend, problem, data):
    network, observe, do = problem
    ask = data.draw(st.none() | make_name_subset_strategy(network))
    posterior = bp.solve(build_scenario(*problem, ask=ask))
    assert posterior.log_evidence == pytest.approx(
        math.log(network.compute_evidence_probability(observe, do)), abs=1e-12
    )
    for name in network.states:
        assert posterior[name] == approximate_probabilities(network.compute_marginal(name, observe, do))


@settings(max_examples=60)
@given(problems(), st.data())
def test_queries_with_fractions(problem, data):
    network, observe, do = problem
    names = data.draw(make_name_subset_strategy(network))
    posterior, joint = bp.solve(build_scenario(*problem), fractions=True), network.compute_joint(names, observe, do)
    assert posterior.evidence_probability == network.compute_evidence_probability(observe, do)
    assert all(posterior[name] == network.compute_marginal(name, observe, do) for name in network.states)
    assert posterior.joint(*names) == joint
    assert all(type(p) is Fraction for p in posterior.joint(*names).values())
    best = posterior.most_probable(names)
    assert joint[tuple(best[name] for name in names)] == best.probability == max(joint.values())


@settings(max_examples=30)
@given(problems())
def test_joint_tables_match_enumeration(backend, problem):
    network, observe, do = problem
    groups = [*permutations(network.states, 1), *permutations(network.states, 2), *combinations(network.states, 3)]
    for group, table in zip(groups, bp.solve(build_scenario(*problem)).joint_tables(groups), strict=True):
        assert table.shape == tuple(len(network.states[name]) for name in group)
        assert table.ravel().tolist() == pytest.approx(
            list(network.compute_joint(group, observe, do).values()), abs=1e-12
        )


@settings(max_examples=60)
@given(problems(), st.data())
def test_full_and_marginal_map(problem, data):
    network, observe, do = problem
    scenario = build_scenario(*problem, ask=data.draw(st.none() | make_name_subset_strategy(network)))
    best, joint = bp.solve(scenario).most_probable(), network.compute_joint(scenario.query_keys, observe, do)
    assert tuple(best) == scenario.query_keys
    assert best.probability == pytest.approx(max(joint.values()))
    assert joint[tuple(best.values())] == max(joint.values())


@settings(max_examples=50)
@given(problems(), st.data(), st.booleans())
def test_marginal_map_by_branch_and_bound(problem, data, fractions):
    network, observe, do = problem
    names, build_plan = data.draw(make_name_subset_strategy(network)), sum_product.build_plan_within_budget
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            sum_product, "build_plan_within_budget", lambda *given: build_plan(*given[:2], 0 if given[3] else given[2])
        )
        best = bp.solve(build_scenario(*problem), fractions).most_probable(names)
    joint = network.compute_joint(names, observe, do)
    assert joint[tuple(best.values())] == max(joint.values())
    assert best.probability == (max(joint.values()) if fractions else pytest.approx(max(joint.values())))


def perturb_entry(network, name, parent_states, state, step):
    row = {
        state_name: (p + step * (state_name == state)) / (1 + step)
        for state_name, p in network.rows[name][parent_states].items()
    }
    return ReferenceNetwork(
        network.states, network.parents, network.rows | {name: network.rows[name] | {parent_states: row}}
    )


@settings(max_examples=40)
@given(problems(max_variables=3, min_states=2), st.data())
def test_sensitivity_matches_finite_differences(problem, data):
    network, observe, do = problem
    query_name = data.draw(st.sampled_from(list(network.states)))
    query_state, step = data.draw(st.sampled_from(network.states[query_name])), Fraction(1, 10**30)
    before = network.compute_marginal(query_name, observe, do)[query_state]
    for name, gradient in bp.solve(build_scenario(*problem)).sensitivity(query_name, query_state).items():
        entries = [(parent_states, state) for parent_states in network.rows[name] for state in network.states[name]]
        after = [
            perturb_entry(network, name, *entry, step).compute_marginal(query_name, observe, do)[query_state]
            for entry in entries
        ]
        assert gradient.ravel().tolist() == pytest.approx([float((p - before) / step) for p in after], abs=1e-9)


@settings(max_examples=30)
@given(problems(), st.data())
def test_predict_codes_matches_enumeration(backend, problem, data):
    network, observe, do = problem
    names = [name for name in data.draw(make_name_subset_strategy(network)) if name not in do]
    ask = data.draw(make_name_subset_strategy(network))
    assume(names)
    row = st.tuples(*[st.integers(-1, len(network.states[name]) - 1) for name in names])
    rows = data.draw(st.lists(row, min_size=1, max_size=6))
    columns = dict(zip(names, np.array(rows, np.int8).T, strict=True))
    probabilities, log_evidence = DiscreteUpdater(build_scenario(*problem)).predict_codes(columns, ask)
    for codes, actual, actual_log_evidence in zip(rows, probabilities, log_evidence, strict=True):
        row_evidence = observe | {n: network.states[n][code] for n, code in zip(names, codes, strict=True) if code >= 0}
        if evidence := network.compute_evidence_probability(row_evidence, do):
            expected = [float(p) for name in ask for p in network.compute_marginal(name, row_evidence, do).values()]
            assert [*actual, actual_log_evidence] == pytest.approx([*expected, math.log(evidence)], abs=1e-12)
        else:
            assert np.isnan(actual).all() and actual_log_evidence == -np.inf


@settings(max_examples=60)
@given(networks(min_states=2), st.data(), st.booleans())
def test_conflict_is_impossible_and_minimal(network, data, fractions):
    impossible = [assignment for assignment, weight in network.enumerate_assignments() if not weight]
    assume(impossible)
    observe = data.draw(st.sampled_from(impossible))
    with pytest.raises(bp.ImpossibleEvidenceError) as caught:
        bp.solve(build_scenario(network, observe, {}), fractions)
    conflict = {name: observe[name] for name in caught.value.conflict}
    assert network.compute_evidence_probability(conflict) == 0
    assert all(
        network.compute_evidence_probability({n: s for n, s in conflict.items() if n != dropped})
        for dropped in conflict
    )
