import csv

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from bayesppl.errors import BayespplError
from bayesppl.tabular.reader import read_rows
from bayesppl.tabular.writer import write_batches

FORMULAS = ["=1+1", "+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", "\t=1", ' =HYPERLINK("a","b")']
NON_FORMULAS = ["007", "-5", "+1.5e3", "-", "a=b", 'say "hi", twice', "two\nlines", "a;=1", "é", " padded "]


def write_frame(frame, path):
    write_batches([pa.Table.from_pandas(frame, preserve_index=False)], path)


@pytest.mark.parametrize("dtype", [object, "category"])
def test_only_formulas_are_escaped(tmp_path, dtype):
    write_frame(pd.DataFrame({"=name": pd.Series(FORMULAS + NON_FORMULAS, dtype=dtype)}), tmp_path / "t.csv")
    with open(tmp_path / "t.csv", newline="", encoding="utf-8") as stream:
        cells = [cell for (cell,) in csv.reader(stream)]
    assert cells == ["'=name", *(f"'{text}" for text in FORMULAS), *NON_FORMULAS]
    assert '"a;=1"' in (tmp_path / "t.csv").read_text("utf-8")


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.csv.gz", "t.parquet"])
def test_write_read_round_trip(tmp_path, name):
    states = FORMULAS + NON_FORMULAS
    numbers = np.random.default_rng(0).normal(size=len(states)) ** 31
    numbers[3] = np.nan
    write_frame(pd.DataFrame({"=x": states, "y": numbers}), tmp_path / name)
    rows = read_rows(tmp_path / name, ["=x", "y"])
    assert_array_equal(rows.decode_states("=x", states), range(len(states)))
    assert_array_equal(rows.decode_numbers("y"), numbers)


def test_multiple_batches_with_list_and_boolean_columns(tmp_path):
    table = pa.table({"list": [[1, 2], None], "flag": [True, None], "log": [-np.inf, 0.5]})
    write_batches([table[:0], table[:1], table[1:]], tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text() == 'list,flag,log\n"[1, 2]",true,-inf\n,,0.5\n'


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_failed_write_preserves_existing_file(tmp_path, name):
    def iter_failing_batches():
        yield pa.table({"x": [1]})
        raise BayespplError("bad row")

    (tmp_path / name).write_text("older")
    with pytest.raises(BayespplError, match="bad row"):
        write_batches(iter_failing_batches(), tmp_path / name)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "older")]


def test_unknown_extension_error_lists_supported_extensions(tmp_path):
    with pytest.raises(BayespplError, match=r"written as \.csv, \.tsv"):
        write_frame(pd.DataFrame({"x": [1]}), tmp_path / "t.xlsx")
