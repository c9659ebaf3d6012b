"""Edge cases that commonly produce wrong answers in Bayesian network libraries."""

import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesppl as bp
from bayesppl.exact.discrete import evidence_batch
from tests.exact import builders
from tests.reference import ReferenceNetwork, networks


def load_example(name, **observe):
    return bp.example(name).observe(None).asking(None).observe(observe)


def build_sprinkler():
    def build_row(p):
        return {"yes": p}

    yes_no = {"states": ["yes", "no"]}
    wet = {"yes": {"yes": build_row(0.99), "no": build_row(0.9)}, "no": {"yes": build_row(0.9), "no": build_row(0)}}
    variables = {
        "cloudy": {**yes_no, "p": build_row(0.5)},
        "sprinkler": {**yes_no, "given": "cloudy", "p": {"yes": build_row(0.1), "no": build_row(0.5)}},
        "rain": {**yes_no, "given": "cloudy", "p": {"yes": build_row(0.8), "no": build_row(0.2)}},
        "wet": {**yes_no, "given": ["sprinkler", "rain"], "p": wet},
    }
    return bp.Scenario.from_dict({"variables": variables, "observe": {"wet": "yes"}})


def test_asia_matches_published_marginals(backend):
    posterior = bp.solve(load_example("asia", xray="yes", dysp="yes"))
    assert (posterior["lung"]["yes"], posterior["tub"]["yes"]) == pytest.approx((0.621253, 0.113933), abs=1e-6)


def test_certain_state_is_exactly_one(backend):
    assert bp.solve(load_example("asia", lung="yes", xray="no"))["either"] == {"yes": 1.0, "no": 0.0}


def test_loopy_network_is_exact():
    posterior = bp.solve(build_sprinkler(), fractions=True)
    assert (posterior["sprinkler"]["yes"], posterior["rain"]["yes"]) == (Fraction(309, 719), Fraction(509, 719))


def test_identical_factors_are_not_merged():
    test = {
        "states": ["positive", "negative"],
        "given": "ill",
        "p": {"yes": {"positive": 0.9}, "no": {"positive": 0.05}},
    }
    variables = {"ill": {"p": {"yes": 0.01, "no": 0.99}}, "first": test, "second": test}
    scenario = bp.Scenario.from_dict({"variables": variables, "observe": {"first": "positive", "second": "positive"}})
    assert bp.solve(scenario, fractions=True)["ill"]["yes"] == Fraction(36, 47)


@settings(max_examples=25)
@given(networks(), st.data())
def test_posterior_is_invariant_to_declaration_order(network, data):
    states = {name: data.draw(st.permutations(value)) for name, value in reversed(network.states.items())}
    parents = {name: value[::-1] for name, value in network.parents.items()}
    rows = {
        name: {parent_states[::-1]: row for parent_states, row in table.items()} for name, table in network.rows.items()
    }
    original, reordered = (
        bp.Scenario.from_dict(value.to_spec()) for value in (network, ReferenceNetwork(states, parents, rows))
    )
    assert bp.solve(original, fractions=True).to_dict() == bp.solve(reordered, fractions=True).to_dict()


@pytest.mark.parametrize(("form", "alex"), [("likelihood", Fraction(33, 47)), ("target", Fraction(23, 33))])
def test_soft_evidence(form, alex):
    scenario = load_example("office", sweater={form: {"red": 0.8, "other": 0.2}})
    assert bp.solve(scenario, fractions=True)["person"]["Alex"] == alex
    assert bp.solve(scenario)["person"]["Alex"] == pytest.approx(alex)


def test_do_differs_from_observe():
    assert bp.solve(build_sprinkler().do({"sprinkler": "yes"}), fractions=True)["rain"]["yes"] == Fraction(11, 21)
    assert bp.solve(build_sprinkler().observe({"sprinkler": "yes"}), fractions=True)["rain"]["yes"] == Fraction(33, 103)


def test_impossible_evidence_reports_minimal_conflict(cli):
    outcome = cli("solve", "asia", "--observe", "lung=yes", "--observe", "either=no", "--observe", "smoke=yes")
    assert outcome.status == 2
    assert "lung=yes, either=no cannot happen together" in outcome.err
    assert "smoke" not in outcome.err


def test_conflict_reports_relevant_intervention():
    with pytest.raises(bp.ImpossibleEvidenceError, match="either=no cannot happen after do lung=yes"):
        bp.solve(load_example("asia", either="no", smoke="yes").do({"lung": "yes"}))


def test_2000_flips_do_not_underflow(backend):
    counted = builders.build_coin_flips(1).observe({"flip0": {"repeated": {"heads": 1000, "tails": 1000}}})
    listed = builders.build_coin_flips(2000).observe(
        {f"flip{k}": "heads" if k < 1000 else "tails" for k in range(2000)}
    )
    for posterior in map(bp.solve, (counted, listed)):
        assert (posterior["coin"]["fair"], posterior.log_evidence) == pytest.approx((0.598707, -1386.474525), abs=1e-6)


def test_long_chain_marginals_and_map(backend):
    scenario = builders.build_chain(5000)
    first, *tables = (variable.cpd.values for variable in scenario.variables.values())
    forward, best = first, np.log(first)
    for table in tables:
        forward, best = forward @ table, (best[:, None] + np.log(table)).max(axis=0)
    posterior = bp.solve(scenario)
    assert list(posterior["v4999"].values()) == pytest.approx(forward)
    assert posterior.most_probable().log_probability == pytest.approx(best.max())


def test_wide_star_marginals_and_map(backend):
    scenario = builders.build_star(700)
    hub, *tables = (variable.cpd.values for variable in scenario.variables.values())
    posterior = bp.solve(scenario)
    best = np.log(hub) + np.log(np.max(tables, axis=2)).sum(axis=0)
    assert list(posterior["v700"].values()) == pytest.approx(hub @ tables[-1])
    assert posterior.most_probable().log_probability == pytest.approx(best.max())
    assert posterior.most_probable()["v0"] == "ab"[best.argmax()]


def test_large_grid_error_reports_memory():
    with pytest.raises(bp.NoExactAnswerError, match=r"needs at least \S+ \w+ of memory.*`sample`"):
        bp.solve(builders.build_grid(40))


def test_predict_with_missing_cells_and_float_states():
    bit = {"states": ["0", "1"], "given": "x", "p": {"0": {"1": 0.2}, "1": {"1": 0.6}}}
    scenario = bp.Scenario.from_dict({"variables": {"x": {"p": {"0": 0.5, "1": 0.5}}, "y": bit, "z": bit}})
    frame = pd.DataFrame({"y": [1, None, 1, None], "z": [None, 0, 1, None]})
    assert list(bp.Updater(scenario).predict(frame, ask=["x"])["x=1"]) == pytest.approx([3 / 4, 1 / 3, 9 / 10, 1 / 2])


def test_predict_evaluates_only_unique_rows(monkeypatch):
    compute_marginals, row_counts = evidence_batch.EvidenceBatch.compute_marginals, []

    def count_rows(*arguments):
        log_totals, marginals = compute_marginals(*arguments)
        row_counts.append(len(log_totals))
        return log_totals, marginals

    monkeypatch.setattr(evidence_batch.EvidenceBatch, "compute_marginals", count_rows)
    frame = pd.DataFrame({"sweater": pd.Categorical.from_codes(np.arange(10**6) % 3 - 1, ["red", "other"])})
    output = bp.Updater(load_example("office")).predict(frame, ask=["person"])
    assert sum(row_counts) < 100
    assert list(output["person=Alex"][-3:]) == pytest.approx([2 / 3, 9 / 11, 3 / 4])
    assert output["log_evidence"][1] == pytest.approx(math.log(9 / 20))


def test_reserved_and_special_character_names():
    rows = {"None": {"a, b": 0.25}, "<5": {"a, b": 0.75}}
    variables = {
        "chain": {"counts": {"None": 1, "<5": 1}},
        "a/b": {"states": ["a, b", "é"], "given": "chain", "p": rows},
    }
    posterior = bp.solve(bp.Scenario.from_dict({"variables": variables, "observe": {"a/b": "é"}}), fractions=True)
    assert posterior.to_dict() == {"chain": {"None": "3/4", "<5": "1/4"}}
