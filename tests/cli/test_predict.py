import io
import json
import math

import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import bayesppl as bp
from bayesppl.api import predict
from bayesppl.api.predict import PredictionJob
from bayesppl.api.predictor import Predictor
from bayesppl.tabular import delimited, parquet

ROWS = "id,Sweater,note\n007,red,=1+1\n\n,,\n008,other,\n009,,-5\n"


@pytest.fixture
def rows(tmp_path):
    def write_rows(text=ROWS):
        (tmp_path / "rows.csv").write_text(text)
        return tmp_path / "rows.csv"

    return write_rows


def parse_csv(text):
    return pd.read_csv(io.StringIO(text), dtype={"id": str, "note": str})


def test_csv_on_stdout_and_notices_on_stderr(cli, rows):
    result = cli("predict", "office", rows())
    assert result.status == 0
    assert [line.split(",")[:2] for line in result.out.splitlines()] == [
        ["id", "note"],
        ["007", "'=1+1"],
        ["008", ""],
        ["009", "-5"],
    ]
    assert_allclose(parse_csv(result.out)["person=Alex"], [2 / 3, 9 / 11, 2 / 3], rtol=1e-14)
    assert "Evidence from: sweater\nCarried through, not evidence: id, note\n" in result.err


def test_empty_row_without_id_is_preserved(cli, rows):
    result = cli("predict", "office", rows("sweater\nred\n\nother\n\n"), "--observe", "sweater=")
    assert_allclose(parse_csv(result.out)["person=Alex"], [2 / 3, 3 / 4, 9 / 11])
    assert "1 of 3 rows has no evidence" in result.err


def test_impossible_rows_are_empty_and_counted(cli, rows):
    result = cli("predict", "asia", rows("lung,either\nyes,no\nno,no\nyes,no\n"), "--ask", "smoke")
    assert result.status == 0
    assert [line == ",,-inf" for line in result.out.splitlines()[1:]] == [True, False, True]
    assert "2 of 3 rows have impossible evidence" in result.err
    assert "rows.csv:2" in result.err


def test_json_output_has_column_lists(cli, rows):
    result = json.loads(cli("predict", "sprinkler", rows("id,sprinkler,rain\n01,off,no\n02,on,\n"), "--json").out)
    assert result["carried"] == {"id": ["01", "02"]}
    assert result["posterior"]["rain"]["yes"] == [None, pytest.approx(33 / 103)]
    assert result["log_evidence"] == [None, pytest.approx(math.log(0.2781))]
    assert (result["evidence_columns"], result["rows"], result["impossible_rows"]) == (["sprinkler", "rain"], 2, 1)


@pytest.mark.parametrize("source", ["csv", "parquet", "xlsx"])
@pytest.mark.parametrize("target", ["csv", "parquet"])
def test_any_table_streams_to_either_format(cli, tmp_path, monkeypatch, source, target):
    monkeypatch.setattr(predict, "MAX_BATCH_ROWS", 7)
    frame = pd.DataFrame({"id": [f"{k:03}" for k in range(20)], "sweater": ["red", "other"] * 10})
    getattr(frame, f"to_{source.replace('xlsx', 'excel')}")(tmp_path / f"in.{source}", index=False)
    result = cli("predict", "office", tmp_path / f"in.{source}", "--output", output := tmp_path / f"out.{target}")
    assert (result.status, result.out) == (0, "")
    answers = parse_csv(output.read_text()) if target == "csv" else pd.read_parquet(output)
    assert answers["id"].tolist() == frame["id"].tolist()
    assert_allclose(answers["person=Alex"], [2 / 3, 9 / 11] * 10)


def test_late_invalid_cell_leaves_no_output(cli, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(predict, "MAX_BATCH_ROWS", 7)
    result = cli("predict", "office", rows("sweater\n" + "red\n" * 20 + "rde\n"), "--output", tmp_path / "out.csv")
    assert result.status == 2
    assert "rows.csv:22, column sweater: sweater has no state 'rde'" in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_streaming_memory_and_progress(tmp_path, monkeypatch, extension):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 300_000)
    monkeypatch.setattr(parquet, "MAX_BATCH_ROWS", 20_000)
    frame = pd.DataFrame({"id": range(1_000_000), "sweater": "red"})
    getattr(frame, f"to_{extension}")(tmp_path / f"rows.{extension}", index=False)
    fractions, before = [], pa.total_allocated_bytes()
    stream = PredictionJob(Predictor(bp.example("office"))).stream_file(
        tmp_path / f"rows.{extension}", lambda x, _: fractions.append(x)
    )
    allocated_bytes = [pa.total_allocated_bytes() - before for _ in stream]
    assert max(allocated_bytes) < frame.memory_usage(deep=True).sum() / 4
    assert len(fractions) > 20
    assert (fractions, fractions[-1]) == (sorted(fractions), 1)
