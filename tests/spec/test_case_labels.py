"""Cells of `cases` that must not become states."""

import pytest

import bayesppl as bp


def load_cases(tmp_path, cases, states=""):
    path = tmp_path / "spec.yaml"
    path.write_text(f"variables: {{damage: {{{states}}}}}\ncases: {cases}")
    return bp.load(path)


@pytest.mark.parametrize(
    "cases",
    [
        "[{damage: a, count: 3}, {damage: b, count: 1}, {damage: Total, count: 4}]",
        "[{damage: Grand total, count: 4}, {damage: a, count: 3}, {damage: b, count: 1}]",
        "[{damage: a, count: 3}, {damage: TOTAL, count: 3}, {damage: b, count: 1}, {damage: TOTAL, count: 1}]",
    ],
)
def test_totals_row_raises(tmp_path, cases):
    with pytest.raises(bp.BayespplError, match="marks a row of totals"):
        load_cases(tmp_path, cases)


def test_declared_state_named_total_is_accepted(tmp_path):
    scenario = load_cases(tmp_path, "[{damage: Minor, count: 3}, {damage: Total, count: 1}]", "states: [Minor, Total]")
    assert bp.solve(scenario)["damage"]["Total"] == pytest.approx(0.25)


def test_yaml_tilde_is_empty_cell(tmp_path):
    scenario = load_cases(tmp_path, "[{damage: a}, {damage: ~}, {damage: b}]")
    assert scenario.variables["damage"].states == ("a", "b")


def test_quoted_tilde_is_state_after_round_trip(tmp_path):
    bp.save(load_cases(tmp_path, '[{damage: a}, {damage: "~"}]'), tmp_path / "saved.yaml")
    assert bp.load(tmp_path / "saved.yaml").variables["damage"].states == ("a", "~")
