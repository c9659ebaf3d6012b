"""Reading and replacing numbers by parameter path."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayesppl as bp
from bayesppl.spec.ir.evidence import RepeatedEvidence, TargetEvidence
from bayesppl.spec.parser.cpt_arrays import TableEntry
from tests.reference import networks

BINARY_ROOT = {"counts": {"u": 1, "v": 1}}


def set_and_get_table(definition, path, value, **other_variables):
    scenario = bp.Scenario.from_dict({"variables": {"x": {"states": ["r", "g", "b"], **definition}, **other_variables}})
    return scenario.set(path, value).variables["x"].cpd.fractions.tolist()


@pytest.mark.parametrize(
    ("definition", "path", "value", "row"),
    [
        ({"p": {"r": 0.2, "g": 0.2, "b": 0.6}}, "x.p.r", 0.6, [Fraction(3, 5), Fraction(1, 10), Fraction(3, 10)]),
        ({"p": {"r": 0.2, "g": 0.2}}, "x.p.r", "60%", [Fraction(3, 5), Fraction(1, 5), Fraction(1, 5)]),
        ({"p": {"r": 0.2, "g": 0.2}}, "x.p.b", 0, [Fraction(1, 2), Fraction(1, 2), 0]),
        ({"p": {"r": 0.2, "else": 0.4}}, "x.p.r", 0.5, [Fraction(1, 2), Fraction(1, 4), Fraction(1, 4)]),
        ({"counts": {"r": 1, "g": 1}}, "x.counts.b", 2, [Fraction(1, 4), Fraction(1, 4), Fraction(1, 2)]),
        ({"counts": 1}, "x.counts.r", 2, [Fraction(1, 2), Fraction(1, 4), Fraction(1, 4)]),
        ({"counts": {"r": 1, "g": 3}}, "x.p.b", "1/3", [Fraction(1, 6), Fraction(1, 2), Fraction(1, 3)]),
    ],
)
def test_set_cell(definition, path, value, row):
    assert set_and_get_table(definition, path, value) == row


def test_set_row_under_else():
    definition = {"given": ["a", "b"], "p": {"else": {"r": 0.5, "g": 0.5}}}
    old, new = [Fraction(1, 2), Fraction(1, 2), 0], [0, Fraction(1, 2), Fraction(1, 2)]
    assert set_and_get_table(definition, "x.p.v.u.r", 0, a=BINARY_ROOT, b=BINARY_ROOT) == [[old, old], [new, old]]
    assert set_and_get_table(definition, "x.p.else.r", 0, a=BINARY_ROOT, b=BINARY_ROOT) == [[new, new], [new, new]]


def test_set_recomputes_marginal_row():
    rain = bp.example("rain").set("weather.counts.rain", 12)
    assert rain.get("morning.p.dry.cloudy") == (Fraction(48, 100) - Fraction(68, 200)) * 2
    assert bp.example("rain").set("morning.marginal.cloudy", 0.408).get("morning.p.dry.cloudy") == 0


def test_state_name_with_dot():
    assert bp.example("coin").set("bias.counts.0.4", 2).get("bias.p.0.4") == Fraction(1, 2)


def test_parameters_and_evidence():
    coin = bp.example("coin_beta").set("bias.dist.alpha", 3).set("observe.flip.repeated.heads", 5)
    assert coin.variables["bias"].cpd.rows[0].parameters["alpha"].value == 3
    assert coin.evidence["flip"] == RepeatedEvidence((0, 1), (5, 400))
    office = bp.example("office").observe({"sweater": {"target": {"red": 0.8}}})
    assert office.set("observe.sweater.target.red", 0.5).evidence["sweater"] == TargetEvidence(
        (Fraction(1, 2), Fraction(1, 2))
    )


def test_sequences_and_noisy_or():
    umbrella = bp.example("umbrella").set("weather.first.rain", 0.9).set("weather.p.rain.rain", 0.6)
    assert umbrella.variables["weather"].initial_cpd.values.tolist() == [0.9, 0.1]
    assert umbrella.variables["weather"].cpd.values[0].tolist() == [0.6, 0.4]
    cause = {"states": ["y", "n"], "counts": 1}
    effect = {"states": ["y", "n"], "noisy_or": {"causes": {"c": 0.5}}}
    scenario = bp.Scenario.from_dict({"variables": {"c": cause, "e": effect}})
    cpd = scenario.set("e.noisy_or.leak", 0.1).set("e.noisy_or.causes.c", 0.7).variables["e"].cpd
    assert (cpd.leak, cpd.strengths) == (Fraction(1, 10), (Fraction(7, 10),))


def test_set_cell_of_table_entry():
    scenario = bp.Scenario.from_tables([TableEntry("x", list("rgb"), [], np.array([0.1, 0.3, 0.6]))])
    assert scenario.set("x.p.r", "1/3").variables["x"].cpd.fractions.tolist() == [
        Fraction(1, 3),
        Fraction(2, 9),
        Fraction(4, 9),
    ]
    assert scenario.get("x.p.r") == Fraction(1, 10)


@given(networks(min_states=2, max_states=2), st.data())
def test_set_preserves_other_rows(network, data):
    name = data.draw(st.sampled_from(sorted(network.states)))
    parent_states = data.draw(st.sampled_from(sorted(network.rows[name])))
    changed = bp.Scenario.from_dict(network.to_spec()).set(".".join((name, "p", *parent_states, "s0")), "1/9")
    network.rows[name][parent_states] = {"s0": Fraction(1, 9), "s1": Fraction(8, 9)}
    for other, expected in bp.Scenario.from_dict(network.to_spec()).variables.items():
        assert changed.variables[other].cpd.fractions.tolist() == expected.cpd.fractions.tolist()


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("sweatr.p.Alex.red", 0.5, "did you mean 'sweater'"),
        ("sweater.p.red", 0.5, r"write one like sweater.p.Alex.red \(person: Alex, Brenda; sweater: red, other\)"),
        ("sweater.p.Alex.red", 1.5, "add up to 1.5"),
        ("sweater.p.Alex.other", -1, "not a probability"),
        ("person.counts.Alex", "many", "needs a number"),
    ],
)
def test_invalid_path_or_value(path, value, message):
    with pytest.raises(bp.BayespplError, match=message):
        bp.example("office").set(path, value)
