"""Specs from earlier releases still give their known posteriors. The stored files are never edited."""

import math
from pathlib import Path

import pytest

import bayesppl as bp

SOUND, FAULTY = (p * math.exp(-49 / (2 * v)) / math.sqrt(v) for p, v in ((0.95, 4.25), (0.05, 29)))
NO_FEVER_WITHOUT_FLU = 0.99 * (1 - 0.3 * 0.2)


@pytest.mark.parametrize(
    ("file", "variable", "state", "expected"),
    [
        ("0.1.0/office.yaml", "person", "Alex", 2 / 3),
        ("0.1.0/either.yaml", "either", "no", 0.95 * 0.99),
        ("0.1.0/either.yaml", "ward", "D", 0.2),
        ("0.1.0/rain.yaml", "weather", "rain", 17 / 20),
        ("0.1.0/fever.yaml", "flu", "no", 0.9 * (1 - NO_FEVER_WITHOUT_FLU) / (1 - 0.92 * NO_FEVER_WITHOUT_FLU)),
        ("0.1.0/sensor.yaml", "sensor", "faulty", FAULTY / (SOUND + FAULTY)),
        ("0.1.0/learned.yaml", "exam", "pass", 1 / 7),
        ("0.1.0/umbrella.yaml", "weather[0]", "rain", 621 / 703),
        ("0.1.0/coin.yaml", "flip", "heads", 601 / 1002),
    ],
)
def test_stored_spec_posterior(file, variable, state, expected):
    assert bp.solve(bp.load(Path(__file__).parent / file))[variable][state] == pytest.approx(expected, abs=1e-9)


def test_stored_json_spec_with_data():
    assert bp.solve(bp.load(Path(__file__).parent / "0.1.0/schools.json")).log_evidence == pytest.approx(-31.31135)
