import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import bayesppl as bp
from bayesppl.api import predict, predictor
from tests.reference import networks, queries


@pytest.fixture
def office():
    return bp.Updater(bp.example("office").observe(None))


def build_level_scenario(**spec_fields):
    variables = {"level": {"dist": "Normal(mu=0, sigma=1)"}, "reading": {"dist": "Normal(mu=level, sigma=1)"}}
    return bp.Scenario.from_dict({"variables": variables, "ask": ["level"], **spec_fields})


@settings(max_examples=60)
@given(st.data())
def test_rows_match_enumeration(data):
    network = data.draw(networks(max_variables=4))
    observe, do = data.draw(queries(network))
    cells = {name: st.sampled_from([None, *states]) for name, states in network.states.items() if name not in do}
    columns = data.draw(st.lists(st.sampled_from(list(cells)), unique=True)) if cells else []
    rows = data.draw(st.lists(st.fixed_dictionaries({name: cells[name] for name in columns}), min_size=1, max_size=4))
    scenario = bp.Scenario.from_dict(network.to_spec(observe=observe, do=do))
    output = bp.Updater(scenario).predict(rows, ask=list(network.states))
    for row, (_, output_row) in zip(rows, output.iterrows(), strict=True):
        evidence = observe | {name: state for name, state in row.items() if state}
        if probability := network.compute_evidence_probability(evidence, do):
            expected = [p for name in network.states for p in network.compute_marginal(name, evidence, do).values()]
            assert_allclose(output_row, [*map(float, expected), math.log(probability)], atol=1e-12)
        else:
            assert output_row.iloc[:-1].isna().all()
            assert output_row["log_evidence"] == -math.inf


def test_passthrough_columns_and_index_are_preserved(office):
    rows = pd.DataFrame(
        {"id": ["007", "=1"], "Sweater ": ["RED", None], "seen": pd.to_datetime(["2024-01-01", None])}, index=[5, 5]
    )
    output = office.predict(rows)
    assert list(output) == ["id", "seen", "person=Alex", "person=Brenda", "log_evidence"]
    assert_frame_equal(output[["id", "seen"]], rows[["id", "seen"]])
    assert_allclose(output["person=Alex"], [2 / 3, 3 / 4])
    assert output.attrs["evidence_columns"] == ["sweater"]


def test_float_cells_match_integer_states():
    variables = {"a": {"p": {0: 0.25, 1: 0.75}}, "b": {"given": "a", "p": {0: {0: 0.5, 1: 0.5}, 1: {0: 0.1, 1: 0.9}}}}
    output = bp.Updater(bp.Scenario.from_dict({"variables": variables})).predict(pd.DataFrame({"b": [0, None]}), "a")
    assert_allclose(output["a=0"], [0.125 / 0.2, 0.25])


def test_impossible_rows_warn_without_raising(caplog):
    rows = [{"lung": "yes", "either": "yes"}, {"lung": "yes", "either": "no"}]
    output = bp.Updater(bp.example("asia").observe(None)).predict(rows, ask=["smoke"])
    assert_allclose(output.to_numpy(), [[10 / 11, 1 / 11, math.log(0.055)], [np.nan, np.nan, -np.inf]])
    assert "1 of 2 rows has impossible evidence" in caplog.text


def test_target_applies_where_variable_is_unobserved():
    scenario = bp.example("office").observe({"sweater": {"target": {"red": 0.8, "other": 0.2}}})
    rows = [{}, {"person": "Alex"}, {"sweater": "other"}]
    output = bp.Updater(scenario).predict(rows, ask=["person", "sweater"])
    assert_allclose(output["person=Alex"], [23 / 33, 1, 9 / 11])
    assert_allclose(output["sweater=red"], [0.8, 0.8, 0])
    assert_allclose(output["log_evidence"], np.log([1, 0.75, 0.55]), atol=1e-12)


def test_target_conflict_makes_row_impossible():
    scenario = bp.example("asia").observe(None).observe({"either": {"target": {"yes": 0.5, "no": 0.5}}})
    output = bp.Updater(scenario).predict([{"lung": "yes"}], ask=["tub"])
    assert_allclose(output.to_numpy(), [[np.nan, np.nan, -np.inf]])


def test_intervened_column_passes_through_with_warning(caplog):
    scenario = bp.example("sprinkler").do({"sprinkler": "on"})
    output = bp.Updater(scenario).predict([{"sprinkler": "off", "wet": "yes"}], ask=["rain"])
    assert output["sprinkler"].tolist() == ["off"]
    assert_allclose(output["rain=yes"], 11 / 21)
    assert "'sprinkler' is not evidence, since `do` sets sprinkler" in caplog.text


def test_misspelled_evidence_column_raises(office):
    with pytest.raises(bp.BayespplError, match=r"nothing reads the column 'sweter' \(did you mean 'sweater'\?\)"):
        office.predict([{"person": "Alex", "sweter": "red"}])


@pytest.mark.parametrize(("column", "ask"), [("person_gt", ["person", "sweater"]), ("persons", ["person"])])
def test_label_column_passes_through_with_warning(office, caplog, column, ask):
    output = office.predict([{column: "Alex", "sweater": "red"}], ask=ask)
    assert output[column].tolist() == ["Alex"]
    assert f"{column!r} (did you mean 'person'?) is not evidence" in caplog.text


def test_suffixed_column_is_not_misspelling(office):
    output = office.predict([{"person": "Alex", "sweater_2": "red"}], ask=["person"])
    assert output["sweater_2"].tolist() == ["red"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"sweter": "red"}], "no column has a name that the scenario uses"),
        (pd.DataFrame({"sweater": ["red", "rde"]}, ["a", "b"]), "index b, column sweater: sweater has no state 'rde'"),
        ([{"sweater": "red", "log_evidence": 0}], "the input columns log_evidence collide"),
        ({"sweater": "red"}, "a table is .*, not a dict"),
    ],
)
def test_invalid_rows_raise(office, rows, message):
    with pytest.raises(bp.BayespplError, match=message):
        office.predict(rows)


def test_empty_input_returns_output_columns(office):
    assert office.predict(pd.DataFrame({"sweater": []})).shape == (0, 3)


def test_numeric_cells_and_bounds_match_the_closed_form():
    output = bp.Updater(build_level_scenario(observe={"reading": 4})).predict(
        [{"reading": cell} for cell in (2, None, ">0")]
    )
    assert list(output) == ["level.mean", "level.sd", "log_evidence"]
    assert_allclose(output["level.mean"], [1, 2, 1 / math.sqrt(math.pi)], rtol=1e-6)
    assert_allclose(output["level.sd"][:2], math.sqrt(0.5))
    assert_allclose(output["log_evidence"], [*stats.norm(0, math.sqrt(2)).logpdf([2, 4]), math.log(0.5)], rtol=1e-6)


def test_queried_numeric_variable_accepts_evidence():
    output = bp.Updater(build_level_scenario()).predict([{"level": 3}, {"reading": 2}], ask=["level"])
    assert_allclose(output[["level.mean", "level.sd"]], [[3, 0], [1, math.sqrt(0.5)]])


def test_plate_elements_and_dirichlet_tables_have_columns():
    variables = {
        "coin": {"states": ["heads", "tails"], "dirichlet": 1},
        "noise": {"per": "row", "p": {"low": 0.25, "high": 0.75}},
    }
    scenario = bp.Scenario.from_dict({"variables": variables, "data": [{"noise": "low"}, {}]})
    output_row = bp.Updater(scenario).predict([{"coin": "heads"}], ask=["coin.p", "noise"]).iloc[0]
    assert_allclose(output_row[["coin.p.heads.mean", "noise[0]=low", "noise[1]=low"]], [2 / 3, 1, 0.25])


def test_repeated_rows_are_solved_once(monkeypatch):
    solved = []
    monkeypatch.setattr(predictor, "solve", lambda scenario: solved.append(scenario) or bp.solve(scenario))
    readings = np.tile([2.0, 4.0, 6.0], 1000)
    output = bp.Updater(build_level_scenario()).predict(pd.DataFrame({"reading": readings}))
    assert_allclose(output["level.mean"], readings / 2)
    assert len(solved) == 3


@pytest.mark.parametrize("numeric", [False, True])
def test_output_is_invariant_to_batching_and_executor(tmp_path, monkeypatch, numeric):
    updater = bp.Updater(build_level_scenario() if numeric else bp.example("asia").observe(None))
    rng = np.random.default_rng(1)
    cells = {"reading": [1, 2, 3, np.nan]} if numeric else dict.fromkeys(["xray", "lung", "either"], ["yes", "no", ""])
    rows = pd.DataFrame({"id": range(50)} | {name: rng.choice(choices, 50) for name, choices in cells.items()})
    rows.to_parquet(tmp_path / "rows.parquet")
    expected = updater.predict(rows)
    for name, size in {"MAX_BATCH_ROWS": 20, "MAX_TASK_ROWS": 7, "MAX_TASK_SOLVES": 2}.items():
        monkeypatch.setattr(predict, name, size)
    with ThreadPoolExecutor(2) as executor:
        for table in rows, tmp_path / "rows.parquet":
            assert_frame_equal(updater.predict(table, executor=executor), expected, check_exact=True)


def test_dask_frame_stays_lazy(office):
    import dask.dataframe as dd

    def load_partition(number):
        computed.append(number)
        return pd.DataFrame({"id": [number], "sweater": [["red", "other"][number]]})

    computed = []
    rows = dd.from_map(load_partition, [0, 1], meta=pd.DataFrame({"id": [0], "sweater": ["red"]}))
    output = office.predict(rows)
    assert (computed, list(output.columns)) == ([], ["id", "person=Alex", "person=Brenda", "log_evidence"])
    assert_allclose(output.compute(scheduler="sync")["person=Alex"], [2 / 3, 9 / 11])
