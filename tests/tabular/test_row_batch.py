import io
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from bayesppl.errors import BayespplError
from bayesppl.tabular.reader import read_rows


def read_column(*cells):
    return read_rows([{"x": cell} for cell in cells], ["x"])


def test_state_takes_precedence_over_missing_value_token():
    rows = read_column("NA", "None", "", None, "mild", "NaN")
    assert_array_equal(rows.decode_states("x", ["None", "mild", "NA"]), [2, 0, -1, -1, 1, -1])
    assert_array_equal(rows.decode_states("x", ["mild", "severe"]), [-1, -1, -1, -1, 0, -1])


def test_state_parsed_as_na_logs_warning(caplog):
    for options, expects_warning in ({"keep_default_na": False}, False), ({}, True):
        frame = pd.read_csv(io.StringIO("x\nNone\nmild\n"), **options)
        read_rows(frame, ["x"]).decode_states("x", ["None", "mild"])
        assert ("has empty cells and no 'None'" in caplog.text) == expects_warning


def test_unknown_state_error_reports_row_and_column():
    with pytest.raises(BayespplError, match=r"rows\[1\], column x: x has no state 'rde'; did you mean 'red'"):
        read_column("red", "rde", "blue").decode_states("x", ["red", "other"])


def test_ambiguous_state_error_lists_candidates():
    with pytest.raises(BayespplError, match="'aA' may mean any of the states AA, Aa"):
        read_column("aA").decode_states("x", ["AA", "Aa"])


@pytest.mark.parametrize("state_count", [126, 127, 128, 129, 40_000])
def test_state_index_does_not_overflow(state_count):
    states = [f"s{index}" for index in range(state_count)]
    assert_array_equal(read_column(states[-1], "").decode_states("x", states), [state_count - 1, -1])


@pytest.mark.parametrize(
    "cells",
    [
        pd.Series(["1", None, "0"], dtype=object),
        pd.Series(["1", None, "0"], dtype="string[python]"),
        pd.Series(["1", None, "0"], dtype="string[pyarrow]"),
        pd.Series(["1", None, "0"], dtype=pd.CategoricalDtype(["unused", "0", "1"])),
        pd.Series([1, None, 0], dtype=float),
        pd.Series([1, None, 0], dtype="Int64"),
        pd.Series([1, None, 0], dtype="int8[pyarrow]"),
        pd.Series([True, None, False], dtype="boolean"),
        pd.Series([True, pd.NA, 0.0], dtype=object),
        pd.Series([Decimal("1.000"), None, Decimal(0)]),
    ],
    ids=lambda cells: str(cells.dtype),
)
@pytest.mark.parametrize("repeats", [1, 400])
def test_pandas_dtypes_decode_identically(cells, repeats):
    rows = pickle.loads(pickle.dumps(read_rows(cells.iloc[[0, 1, 2] * repeats].to_frame("x"), ["x"])))
    assert_array_equal(rows.decode_states("x", ["0", "1"]), [1, -1, 0] * repeats)
    assert_array_equal(rows.decode_numbers("x"), [1, nan, 0] * repeats)
    assert_array_equal(rows.decode_levels("x")[1], [0, -1, 1] * repeats)


def test_batch_is_isolated_from_dataframe_mutation():
    frame = pd.DataFrame({"x": [1.0, 2.0]})
    rows = read_rows(frame, ["x"])
    frame.loc[0, "x"] = 5.0
    assert_array_equal(rows.decode_numbers("x"), [1, 2])


def test_named_index_is_read_as_column():
    frame = pd.DataFrame({"site": ["b", "a"], "y": [1, 2]}).set_index("site")
    assert read_rows(frame, ["site", "y"]).decode_levels("site")[0] == ("b", "a")


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1.5", "-2e3", " +3 ", ".5", "NA"], [1.5, -2000, 3, 0.5, nan]),
        (["1,5", "1,250", "1.234,5", "2.000"], [1.5, 1.25, 1234.5, 2000]),
        (["1,234.5", "2,000"], [1234.5, 2000]),
        (["1.234", "2.345"], [1.234, 2.345]),
        (["1\u202f234,5", "1'000", "\u22122"], [1234.5, 1000, -2]),
        (["0,125", "1,5E-3"], [0.125, 0.0015]),
        (["7%", "2/5", "TRUE"], [0.07, 0.4, 1]),
        ([1.234, "2,5", 3], [1.234, 2.5, 3]),
    ],
)
def test_localized_number_formats(cells, numbers):
    assert_array_equal(read_column(*cells).decode_numbers("x"), numbers)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("1,234", "may mean 1.234 or 1234"),
        ("1_000", "is not a number"),
        ("12 5", "is not a number"),
        ("10²", "is not a number"),
        ("1.2.3", "is not a number"),
        ("-", "is not a number"),
        ("1/0", "is not a number"),
        ("1e999", "is not a finite number"),
        (10**400, "is not a"),
        (np.inf, "is not a finite number"),
        (">3", "is a bound"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_number_error_reports_location(cell, message):
    with pytest.raises(BayespplError, match=rf"rows\[1\], column x: .* {message}"):
        read_column("7", cell).decode_numbers("x")


def test_decimal_mark_is_inferred_from_other_columns():
    rows = read_rows([{"x": "1.200", "y": "0,5"}, {"x": "15", "y": "1"}], ["x", "y"])
    assert_array_equal(rows.decode_numbers("x"), [1200, 15])


def test_censored_cells_are_returned_as_bounds():
    numbers, bounds = read_column(2.5, ">3", "<= 0,5", None, "≥-1", ">3").decode_censored_numbers("x")
    assert_array_equal(numbers, [2.5, nan, nan, nan, nan, nan])
    assert bounds == {1: ((">", 3),), 2: (("<=", 0.5),), 4: ((">=", -1),), 5: ((">", 3),)}


def test_levels_are_normalized_in_first_occurrence_order():
    labels, codes = read_column("south", " north", None, "south ", "NA", 7.0, "7").decode_levels("x")
    assert labels == ("south", "north", "NA", "7")
    assert_array_equal(codes, [0, 1, -1, 0, 2, 3, 3])


@pytest.mark.parametrize("variant", ["North", "north."])
def test_near_duplicate_levels_are_rejected(variant):
    with pytest.raises(BayespplError, match=r"rows\[1\], column x: .* differs from 'north' only in"):
        read_column("north", variant).decode_levels("x")


@pytest.mark.parametrize(("last", "number"), [("2.5e3", 2500), ("NA", np.nan), ("", np.nan), ("40%", 0.4), (" 7", 7)])
def test_arrow_decimal_column_with_irregular_cell(tmp_path, last, number):
    (tmp_path / "t.csv").write_text("id,x\n" + "1,0.125\n" * 40_000 + f"2,{last}\n")
    numbers = read_rows(tmp_path / "t.csv", ["x"]).decode_numbers("x")
    np.testing.assert_array_equal(numbers, [0.125] * 40_000 + [number])


@pytest.mark.parametrize(
    ("first", "last"), [("0.125", "inf"), ("0.125", "-nan"), ("0.125", "0x1p3"), ("1.250", "1.250x")]
)
def test_arrow_decimal_column_rejects_invalid_cell(tmp_path, first, last):
    (tmp_path / "t.csv").write_text("id,x\n" + f"1,{first}\n" * 40_000 + f"2,{last}\n")
    with pytest.raises(BayespplError, match="t.csv:40002, column x"):
        read_rows(tmp_path / "t.csv", ["x"]).decode_numbers("x")
