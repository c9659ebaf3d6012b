"""Saving draws, and opening those of earlier releases."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import bayesppl as bp
from bayesppl.mcmc.libraries import import_arviz, suppress_library_warnings
from tests.optional import requires_h5py

SAVED_DIRECTORY = Path(__file__).parent / "saved"


@pytest.fixture(scope="module")
def draws():
    variables = {"chain": {"p": {"=1+1": 0.5, "a, b": 0.5}}, "a/b": {"states": ["é", "NA"], "dirichlet": 1}}
    return bp.sample(bp.Scenario.from_dict({"variables": variables}), draws=30, chains=2, seed=1)


@requires_h5py
def test_netcdf_preserves_special_names(draws, tmp_path):
    bp.save_draws(draws, tmp_path / "draws.nc")
    with suppress_library_warnings():
        loaded = import_arviz().from_netcdf(tmp_path / "draws.nc").posterior
    assert loaded.attrs["bayesppl_format"] == 2
    assert json.loads(loaded["a%2Fb"].attrs["states"]) == ["é", "NA"]
    assert np.array_equal(loaded["%63hain"], draws.posterior["%63hain"])


def test_csv_preserves_names_and_escapes_formulas(draws, tmp_path):
    bp.save_draws(draws, tmp_path / "draws.csv")
    rows = list(csv.DictReader((tmp_path / "draws.csv").read_text(encoding="utf-8").splitlines()))
    assert list(rows[0]) == ["chain", "draw", "a/b.p.é", "a/b.p.NA", "%63hain", "a/b", "bayesppl_format"]
    assert [row["%63hain"] for row in rows] == [("'=1+1", "a, b")[k] for k in draws.posterior["%63hain"].values.ravel()]


@pytest.mark.parametrize("name", [pytest.param("format1.nc", marks=requires_h5py), "format1.csv"])
def test_format_version_1_files_open(name):
    sampled = bp.compare(bp.example("sensor_fault"), SAVED_DIRECTORY / name).to_dict()["sampled"]
    assert sampled["sensor"] == pytest.approx({"sound": 0.44, "drifted": 0.51, "noisy": 0.05})
    assert sampled["temperature"]["mean"] == pytest.approx(20.67, abs=0.005)


@pytest.mark.parametrize(
    ("name", "message"), [("draws.txt", "unsupported file extension"), ("no/draws.nc", "does not exist")]
)
def test_cli_validates_output_path_before_sampling(cli, tmp_path, name, message):
    outcome = cli("sample", "office", "--draws", 10**12, "--output", tmp_path / name)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err


@pytest.mark.parametrize("command", [("sample", "office", "--output"), ("check", "office", "--draws-from")])
def test_netcdf_without_h5py_fails_before_sampling(command, cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.setattr(bp, "sample", lambda *args, **kwargs: pytest.fail("sampling started"))
    outcome = cli(*command, tmp_path / "draws.nc")
    assert outcome.status == 2
    assert "need h5py" in outcome.err
