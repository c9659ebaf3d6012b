import shutil
from pathlib import Path

import numpy as np
import pytest

from bayesppl.errors import BayespplError
from bayesppl.formats.registry import load, write_scenario
from bayesppl.spec.ir.evidence import PointEvidence
from tests.formats.lawn import SAMPLES, WET_PROBABILITIES, build_lawn_scenario


@pytest.fixture
def network_path(tmp_path):
    return Path(shutil.copy(SAMPLES / "lawn.uai", tmp_path))


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def test_child_is_last_in_scope_and_varies_fastest(network_path):
    grass = load(network_path).variables["0"]
    assert (grass.parents, grass.states) == (("2", "1"), ("0", "1"))
    np.testing.assert_allclose(grass.cpd.values[..., 0], WET_PROBABILITIES)


@pytest.mark.parametrize("name", ["lawn.evid", "lawn.uai.evid"])
@pytest.mark.parametrize("text", ["2 0 1 2 2", "2\r\n0 1\r\n2 2\r\n", "1\n2 2 2 0 1 # one sample\n"])
def test_companion_evidence_file_is_loaded(network_path, name, text):
    network_path.with_name(name).write_text(text)
    assert load(network_path).evidence == {"0": PointEvidence(1), "2": PointEvidence(2)}


@pytest.mark.parametrize("text", ["", "0", "1 0"])
def test_empty_evidence_file(network_path, text):
    network_path.with_suffix(".evid").write_text(text)
    assert not load(network_path).evidence


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\n3 0", ":2: an observed variable is 3"),
        ("1\n1 2", ":2: the state of variable 1 is 2"),
        ("2 1 0", "does not match"),
        ("2\n1 0 0\n1 0 1", "one sample only"),
        ("2 1 0 1 1", "two states"),
    ],
)
def test_invalid_evidence_is_rejected(network_path, text, message):
    network_path.with_suffix(".evid").write_text(text)
    with pytest.raises(BayespplError, match=f"lawn.evid.*{message}"):
        load(network_path)


def test_conflicting_evidence_files_are_rejected(network_path):
    network_path.with_suffix(".evid").write_text("1 0 0")
    network_path.with_suffix(".uai.evid").write_text("1 0 1")
    with pytest.raises(BayespplError, match="keep only one"):
        load(network_path)


def test_writer_uses_standard_order_and_reports_omissions(tmp_path, caplog):
    write_scenario(
        build_lawn_scenario().observe({"grass": "dry", "season": {"one_of": ["spring", "winter"]}}),
        tmp_path / "out.uai",
    )
    numbers = [float(token) for token in (tmp_path / "out.uai").read_text().split()[1:]]
    preamble = [3, 2, 3, 2, 3, 1, 0, 1, 1, 3, 1, 0, 2]
    grass = [0.9, 0.1, 0.3, 0.7, 0.7, 0.3, 0.1, 0.9, 0.95, 0.05, 0.4, 0.6]
    assert numbers == pytest.approx([*preamble, 2, 0.2, 0.8, 3, 0.5, 0.3, 0.2, 12, *grass])
    assert (tmp_path / "out.uai.evid").read_text() == "1 2 1\n"
    assert "0=rain, 1=season, 2=grass" in caplog.text
    assert "the evidence (season" in caplog.text


def test_round_trip_preserves_indices(network_path, caplog):
    write_scenario(load(network_path).observe({"2": "1"}), network_path.with_name("copy.uai.gz"))
    reloaded = load(network_path.with_name("copy.uai.gz"))
    assert (reloaded.variables["0"].parents, reloaded.evidence) == (("2", "1"), {"2": PointEvidence(1)})
    assert not caplog.records


def test_writer_clears_stale_evidence(network_path, caplog):
    network_path.with_suffix(".evid").write_text("1 0 0")
    write_scenario(build_lawn_scenario(), network_path)
    assert not load(network_path).evidence
    assert "lawn.evid now lists none" in caplog.text


@pytest.mark.parametrize("unwritable_name", ["out.uai", "out.uai.evid"])
@pytest.mark.parametrize("other_exists", [True, False])
def test_failed_write_preserves_network_and_evidence_files(tmp_path, unwritable_name, other_exists):
    (tmp_path / unwritable_name).mkdir()
    if other_exists:
        (tmp_path / ({"out.uai", "out.uai.evid"} - {unwritable_name}).pop()).write_text("old")
    original_contents = read_directory(tmp_path)
    with pytest.raises(BayespplError, match="cannot be written"):
        write_scenario(build_lawn_scenario().observe({"rain": "no"}), tmp_path / "out.uai")
    assert read_directory(tmp_path) == original_contents
