"""Parsing of conditional probability tables."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given

import bayesppl as bp
from bayesppl.spec.parser.cpt_arrays import TableEntry
from tests.reference import networks

PARENTS = {"a": {"counts": {"a0": 1, "a1": 1, "a2": 2}}, "b": {"counts": {"b0": 1, "b1": 3}}}


def parse_table(definition, **other_variables):
    scenario = bp.Scenario.from_dict({"variables": {"x": definition, **PARENTS, **other_variables}})
    return scenario.variables["x"].cpd.fractions.tolist()


@pytest.mark.parametrize("literal", [0.4, "0.4", "2/5", "40%", "4e-1", Fraction(2, 5), np.float32(0.4), " 2 / 5 "])
def test_probability_literal_is_exact(literal):
    assert parse_table({"states": ["y", "n"], "p": {"y": literal}}) == [Fraction(2, 5), Fraction(3, 5)]


@pytest.mark.parametrize(
    ("definition", "row"),
    [
        ({"p": {"r": 0.3333, "g": 0.3333, "b": 0.3333}}, [Fraction(1, 3)] * 3),
        ({"p": {"g": 1}}, [0, 1, 0]),
        ({"p": {"b": 0.5, "else": 0.25}}, [Fraction(1, 4), Fraction(1, 4), Fraction(1, 2)]),
        ({"p": {"b": 0.5, "r": 0.2}}, [Fraction(1, 5), Fraction(3, 10), Fraction(1, 2)]),
        ({"counts": 1}, [Fraction(1, 3)] * 3),
        ({"counts": {"b": 3, "r": 1}}, [Fraction(1, 4), 0, Fraction(3, 4)]),
        ({"counts": {"r": 2, "else": 1}}, [Fraction(1, 2), Fraction(1, 4), Fraction(1, 4)]),
        ({"is": "g"}, [0, 1, 0]),
        ({"P": {"G": 1}}, [0, 1, 0]),
    ],
)
def test_row_syntax(definition, row):
    assert parse_table({"states": ["r", "g", "b"], **definition}) == row


def test_else_as_row_or_nested_level():
    rows = {"a0": {"b1": {"y": 1}, "else": {"y": 0}}, "else": {"y": 0.5}}
    half = [[Fraction(1, 2)] * 2] * 2
    assert parse_table({"states": ["y", "n"], "given": ["a", "b"], "p": rows}) == [[[0, 1], [1, 0]], half, half]
    rows = {"a1": {"else": "y"}, "else": {"b0": "y", "b1": "n"}}
    by_b = [[1, 0], [0, 1]]
    assert parse_table({"given": ["A", "b"], "is": rows}) == [by_b, [[1, 0], [1, 0]], by_b]


def test_state_named_else():
    assert parse_table({"states": ["if", "then", "else"], "p": {"if": 0.5, "else": 0.2}}) == [
        Fraction(1, 2),
        Fraction(3, 10),
        Fraction(1, 5),
    ]


def test_marginal_determines_missing_row():
    # 1/4 * 0.2 + 3/4 * 0.6 = 0.5
    definition = {"states": ["y", "n"], "given": "b", "p": {"b0": {"y": 0.2}}, "marginal": {"y": 0.5}}
    assert parse_table(definition)[1] == [Fraction(3, 5), Fraction(2, 5)]


def test_marginal_with_two_parents():
    rows = {"a2": {"b0": {"y": 0}}, "else": {"y": 0.2}}
    definition = {"states": ["y", "n"], "given": ["a", "b"], "p": rows, "marginal": {"y": 0.4}}
    assert parse_table(definition)[2][1][0] == (Fraction(2, 5) - Fraction(1, 10)) / Fraction(3, 8)


@given(networks())
def test_table_round_trip_by_state_name(network):
    original = bp.Scenario.from_dict(network.to_spec())
    for scenario in (original, bp.Scenario.from_dict(original.to_dict())):
        seen = set()
        for name, variable in scenario.variables.items():
            assert seen >= set(variable.parents)
            seen.add(name)
            for parent_states, row in network.rows[name].items():
                index = tuple(
                    parent.states.index(state) for parent, state in zip(variable.cpd.given, parent_states, strict=True)
                )
                assert dict(zip(variable.states, variable.cpd.fractions[index], strict=True)) == row


def test_from_tables_normalizes_and_sorts():
    child = TableEntry("c", ["y", "n"], ["p"], np.array([[0.1, 0.9], [0.5, 0.5], [1, 0]]))
    scenario = bp.Scenario.from_tables([child, TableEntry("p", list("rgb"), [], np.full(3, 0.3333))])
    assert list(scenario.variables) == ["p", "c"]
    assert scenario.variables["p"].cpd.fractions.tolist() == [Fraction(1, 3)] * 3
    assert scenario.variables["c"].cpd.values[0] == pytest.approx([0.1, 0.9])


@pytest.mark.parametrize("row", [[0.5, 0.6], [-0.1, 1.1], [np.nan, 1], [np.inf, 0]])
def test_from_tables_invalid_row_location(row):
    root = TableEntry("p", ["u", "v"], [], np.array([0.5, 0.5]))
    with pytest.raises(bp.BayespplError, match="f.bif:7: c, given p=v: "):
        bp.Scenario.from_tables([root, TableEntry("c", ["y", "n"], ["p"], np.array([[1, 0], row]), 7)], origin="f.bif")


def test_long_reversed_chain_sorts_without_recursion():
    variables = {f"x{k}": {"given": f"x{k - 1}", "is": {"s": "s"}} for k in range(3000, 0, -1)}
    scenario = bp.Scenario.from_dict({"variables": variables | {"x0": {"p": {"s": 1}}}})
    assert list(scenario.variables)[:2] == ["x0", "x1"]


def test_scenario_is_immutable():
    spec = {"variables": {"x": {"counts": {"a": 1, "b": 1}}}}
    scenario = bp.Scenario.from_dict(spec)
    spec["variables"]["x"]["counts"]["b"] = 9
    assert scenario.set("x.counts.a", 3).get("x.p.a") == Fraction(3, 4)
    with pytest.raises(AttributeError):
        scenario.title = "other"
    with pytest.raises(ValueError, match="read-only"):
        scenario.variables["x"].cpd.values[0] = 1
