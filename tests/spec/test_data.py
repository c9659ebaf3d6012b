"""Decoding of `cases` and `data`."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

import bayesppl as bp
from bayesppl.spec.ir.evidence import IntervalEvidence
from bayesppl.spec.ir.variables import UnfittedCPD

PAIR = {"a": {}, "b": {"given": "a"}}
CASES = [{"a": "u", "b": "y", "count": 3}, {"a": "u", "b": "n", "count": 1}, {"a": "v", "b": "n", "count": 2}]
GROUPED = {
    "level": {"per": "site", "dist": "Normal()"},
    "y": {"per": "row", "dist": "Normal(mu=level + x * row)"},
}
ROWS = [{"site": "north", "x": 1, "y": 2.5}, {"site": "south", "x": 2}, {"site": "north", "x": 3, "y": ">4"}]


def make_scenario(variables, **spec_fields):
    return bp.Scenario.from_dict({"variables": variables, **spec_fields})


@pytest.mark.parametrize("cases", [CASES, CASES[::-1], pd.DataFrame(CASES)])
def test_learned_tables_are_relative_frequencies(cases):
    learned = make_scenario(PAIR).with_cases(cases)
    for scenario in (learned, bp.Scenario.from_dict(learned.to_dict())):
        assert (scenario.get("a.p.u"), scenario.get("b.p.u.y"), scenario.get("b.p.v.y")) == (
            Fraction(2, 3),
            Fraction(3, 4),
            0,
        )


def test_query_is_deferred_until_cases_are_supplied():
    unbound = make_scenario(PAIR, observe={"b": "y"}).asking("a")
    with pytest.raises(bp.BayespplError, match="a: has no table.*with_cases"):
        bp.solve(unbound)
    assert unbound.with_cases(CASES).format_evidence("b") == "b=y"


def test_only_incomplete_table_is_unfitted():
    variables = make_scenario(PAIR, cases=[*CASES, {"a": "v", "count": 2}]).variables
    assert variables["a"].cpd.values.tolist() == [0.5, 0.5]
    assert isinstance(variables["b"].cpd, UnfittedCPD)


def test_dirichlet_counts_from_cases():
    scenario = make_scenario(
        {"a": {"dirichlet": 1}, "b": {"given": "a", "dirichlet": 2}}, cases=[*CASES, {"b": "y", "count": 7}]
    )
    assert scenario.variables["b"].cpd.counts.tolist() == [[3, 1], [0, 2]]
    assert scenario.incomplete_cases.counts.tolist() == [7]
    assert scenario.resolve_quantity("b.p.v.y").cell == (1, 0)


@pytest.mark.parametrize(
    ("variables", "cases", "message"),
    [
        (PAIR | {"a": {"states": ["u", "v", "w"]}}, CASES, "no case observes a=w.*`dirichlet: 1`"),
        (PAIR, [*CASES, {"a": "NA", "b": "y", "count": 1}], "'NA' in the cases may be a state or an empty cell"),
        (PAIR, [*CASES, {"a": "u", "b": "y"}], "column count: needs a count"),
        (PAIR | {"b": {"states": ["y"]}}, CASES, r"cases\[1\], column b: b has no state 'n'"),
    ],
)
def test_invalid_cases(variables, cases, message):
    with pytest.raises(bp.BayespplError, match=message):
        make_scenario(variables, cases=cases)


def test_data_covariates_groups_and_observations():
    original = make_scenario(GROUPED, data=ROWS)
    for scenario in (original, bp.Scenario.from_dict(original.to_dict())):
        assert scenario.get_element_labels("level") == ("north", "south")
        assert scenario.data.numbers["x"].tolist() == [1, 2, 3]
        np.testing.assert_array_equal(scenario.observations["y"].values, [2.5, np.nan, np.nan])
        assert scenario.observations["y"].partial == {2: IntervalEvidence(low=4)}


def test_element_evidence_overrides_data():
    scenario = make_scenario(GROUPED, data=ROWS).observe({"y[2]": 5, "y[0]": {"below": 0}, "level[south]": 1})
    np.testing.assert_array_equal(scenario.observations["y"].values, [np.nan, np.nan, 5])
    assert scenario.observations["y"].partial == {0: IntervalEvidence(high=0)}
    assert scenario.observations["level"].values[1] == 1
    assert scenario.evidence == {}


@pytest.mark.parametrize(
    ("variables", "rows", "message"),
    [
        (GROUPED, [*ROWS, {"site": "east"}], r"data\[3\], column x: a covariate cannot be missing"),
        (GROUPED | {"x": {"dist": "Normal()"}}, ROWS, "has a column x, but that variable is a scalar"),
        (GROUPED | {"z": {"is": "level"}}, ROWS, "depends on it needs `per: site`"),
        (GROUPED | {"y": {"per": "row", "dist": "Poisson(mu=1)"}}, ROWS, "column y: y is a count"),
        (GROUPED, [row | {"level": row["x"]} for row in ROWS], "has one value for north, but its rows differ"),
    ],
)
def test_invalid_data(variables, rows, message):
    with pytest.raises(bp.BayespplError, match=message):
        make_scenario(variables, data=rows)


def test_cases_path_is_relative_to_spec(tmp_path):
    (tmp_path / "past.csv").write_text("a,b\nu,y\nu,n\nv,n\n")
    (tmp_path / "s.yaml").write_text("variables: {a: {}, b: {given: a}}\ncases: past.csv\n")
    assert bp.load(tmp_path / "s.yaml").get("b.p.u.y") == Fraction(1, 2)
