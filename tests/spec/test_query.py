"""Evidence, interventions and query keys."""

import math
import pickle
from fractions import Fraction

import pytest

import bayesppl as bp
from bayesppl.spec.ir.evidence import (
    IntervalEvidence,
    LikelihoodEvidence,
    PointEvidence,
    RepeatedEvidence,
    SetEvidence,
    TargetEvidence,
)

SCENARIO = bp.Scenario.from_dict(
    {
        "variables": {
            "die": {"states": [1, 2, 3], "counts": 1},
            "flag": {"states": ["false", "true"], "counts": 1},
            "count": {"dist": "Poisson(mu=2)"},
            "size": {"dist": "Normal()"},
            "double": {"is": "2 * size"},
        }
    }
)


@pytest.mark.parametrize(
    ("name", "raw", "evidence"),
    [
        ("die", 2, PointEvidence(1)),
        ("die", 2.0, PointEvidence(1)),
        ("die", True, PointEvidence(0)),
        ("flag", True, PointEvidence(1)),
        ("flag", 0, PointEvidence(0)),
        ("size", "-1/4", PointEvidence(-0.25)),
        ("die", {"one_of": (3, 1)}, SetEvidence((0, 2))),
        ("die", {"above": 1}, SetEvidence((1, 2))),
        ("die", {"likelihood": {1: 2, "else": 0.5}}, LikelihoodEvidence((2, Fraction(1, 2), Fraction(1, 2)))),
        ("flag", {"target": {True: 0.8}}, TargetEvidence((Fraction(1, 5), Fraction(4, 5)))),
        ("die", {"repeated": [3, 1, 3]}, RepeatedEvidence((2, 0), (2, 1))),
        ("count", {"repeated": {4: 10**9, 5: 0}}, RepeatedEvidence((4,), (10**9,))),
        ("count", {"above": 3, "at_most": 7}, IntervalEvidence(4, 7)),
        ("count", {"at_least": 2.5, "below": 7}, IntervalEvidence(3, 6)),
        ("double", {"below": 1}, IntervalEvidence(-math.inf, 1)),
    ],
)
def test_evidence_round_trip(name, raw, evidence):
    scenario = SCENARIO.observe({name: raw})
    for copy in (scenario, bp.Scenario.from_dict(scenario.to_dict()), pickle.loads(pickle.dumps(scenario))):
        assert copy.evidence == {name: evidence}


@pytest.mark.parametrize(
    ("evidence", "message"),
    [
        ({"count": 1.5}, "is a count"),
        ({"size": math.nan}, "needs a number"),
        ({"double": 1}, "cannot be observed at a point"),
        ({"count": {"above": 3, "below": 4}}, "range is empty"),
        ({"die": {"repeated": {1: 0.5}}}, "must be an integer"),
        ({"die": {"target": {1: 1}}, "flag": {"target": {True: 1}}}, "both die and flag have a `target`"),
        ({"die": {"one_of": [1], "above": 1}}, "exactly one form"),
        ("die", "needs a mapping"),
    ],
)
def test_invalid_evidence(evidence, message):
    with pytest.raises(bp.BayespplError, match=message):
        SCENARIO.observe(evidence)


def test_replace_and_clear_evidence():
    scenario = SCENARIO.observe({"die": "1", "flag": "true"}).observe({"die": "2"})
    assert scenario.evidence == {"die": PointEvidence(1), "flag": PointEvidence(1)}
    assert scenario.observe({"flag": None}).evidence == {"die": PointEvidence(1)}
    assert scenario.observe(None).evidence == SCENARIO.evidence == {}


def test_default_query_keys_exclude_fixed_variables():
    scenario = SCENARIO.observe({"die": 1, "count": {"above": 1}}).do({"size": 0})
    assert scenario.query_keys == ("flag", "count", "double")
    assert scenario.asking("DIE").query_keys == ("die",)


def test_evidence_equal_to_intervention_is_dropped():
    scenario = SCENARIO.observe({"die": 1}).do({"die": 1})
    assert (scenario.evidence, scenario.interventions) == ({}, {"die": 0})
    assert scenario.do(None).evidence == {"die": PointEvidence(0)}
