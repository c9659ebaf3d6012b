import json

import numpy as np
import pytest

import bayesppl as bp
from bayesppl.comparison.report import round_up_bound
from bayesppl.render.views.report import format_report
from tests.comparison.samplers import build_independent_scenario, sample_categorical


def format_unwrapped(report):
    return " ".join(format_report(report).split())


def test_report_layout():
    person = np.random.default_rng(1).permutation([0] * 2700 + [1] * 1300).reshape(4, 1000)
    report = bp.compare(bp.example("office"), {"person": person})
    text = format_unwrapped(report)
    assert text.startswith(f"Verdict: inconclusive. {report.reason}")
    assert "person=Alex 0.6667 0.6750 ±0.00" in text
    for words in (
        "Given sweater=red",
        "4,000 draws in 4 chains, taken as Markov",
        "ESS",
        "R-hat",
        "reaches both sides",
    ):
        assert words in text


def test_report_states_independence_and_seed():
    text = format_unwrapped(bp.check(bp.example("office"), seed=12))
    assert "all independent; seed 12" in text


def test_large_report_fits_80_columns():
    rng, names = np.random.default_rng(1), [f"{'a long name ' * 8}{k}" for k in range(50)]
    draws = {name: sample_categorical(rng, [0.45, 0.55] if name == names[33] else [0.3, 0.7], 1000) for name in names}
    report = bp.compare(build_independent_scenario(**dict.fromkeys(names, [0.3, 0.7])), draws)
    lines = format_report(report).splitlines()
    assert max(map(len, lines)) <= 80 and len(lines) < 100
    assert report.events[0].names == (names[33],)
    assert f"What to do: {report.causes[0].remedy}" in format_unwrapped(report)


def test_escape_codes_in_names_are_escaped():
    name = "x\x1b[2J"
    text = format_report(bp.compare(build_independent_scenario(**{name: [0.5, 0.5]}), {name: np.zeros((4, 1000), int)}))
    assert "\x1b" not in text and "x\\x1b[2J never moved" in text


def test_only_certain_state_prints_as_1():
    report = bp.compare(build_independent_scenario(x=[1, 1e-30], y=[1, 0]), {"x": [0] * 4000, "y": [0] * 4000})
    assert "x=a 1 - 1.0e-30 1 " in format_unwrapped(report) and "y=a 1 1 " in format_unwrapped(report)


def test_json_has_no_nan_for_stuck_chains():
    report = bp.compare(build_independent_scenario(x=[0.5, 0.5]), {"x": np.repeat([[0], [1]], 500, axis=1)})
    result = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert result["sampled"] == result["posterior"] == {"x": {"a": 0.5, "b": 0.5}}
    assert (result["verdict"], result["causes"][0]["kind"]) == ("inconclusive", "frozen")


@pytest.mark.parametrize(("bound", "shown"), [(0.04601, 0.047), (0.01, 0.01), (0.00991, 0.01), (0.3, 0.3), (0, 0)])
def test_bound_is_rounded_up(bound, shown):
    assert round_up_bound(bound) == shown
