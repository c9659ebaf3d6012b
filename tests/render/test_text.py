import json
import re

import pytest
from rich.cells import cell_len

import bayesppl as bp
from tests.render.edge_cases import (
    MATH,
    RICH,
    SCRIPT,
    build_large_scenario,
    build_special_character_scenario,
    sample_marginals,
)

VARY = "--vary", "sweater.p.Alex.red=0:1"


def collapse_whitespace(text):
    return re.sub(r"\s+", " ", text)


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        (
            ["office"],
            [
                "prior × likelihood = product posterior",
                "Alex 3/4 2/5 3/10 2/3 = 0.6667 Brenda 1/4 3/5 3/20 1/3 = 0.3333",
                "evidence 9/20",
                "of 20 cases, 9 show sweater=red, and 6 of those have person=Alex",
                "3:1 × 2:3 = 2:1",
            ],
        ),
        (["suitors"], ["Tony 1/2 3/50 3/100 3/8", "evidence 2/25", "1:1 × 3:5 = 3:5", "trait=personality 1/5 3/8 5/8"]),
        (["rain"], ["rain 3/5 17/25 51/125 17/20", "0.6 × 0.68 = 0.408 and 0.4 × 0.18 = 0.072, total 0.48"]),
        (["frequencies"], ["yes 2/5 1/4 1/10 no 3/5 1/3 1/5", "P(B=yes) 3/10"]),
        (["frequencies", "--observe", "B=yes"], ["yes 2/5 1/4 1/10 1/3", "of 10 cases, 3 show B=yes, and 1 of those"]),
        # 2^-1000 is 9.333e-302, and (5/6)^600 (5/4)^400 is 1.8e-09.
        (["coin"], ["0.5 1/3 9.333e-302 3.111e-302 1.8e-09", "1 - 1.8e-09", "heads 1/2", "P(flip=heads) 0.6"]),
        (["coin_beta"], ["Beta alpha 1 +600 601 beta 1 +400 401"]),
    ],
)
def test_explain_matches_manual_calculation(cli, arguments, lines):
    text = collapse_whitespace(cli("explain", *arguments).out)
    assert [line for line in lines if line not in text] == []


def test_solve(cli):
    text = collapse_whitespace(cli("solve", "office", "--fractions").out)
    assert "Alex 0.6667 2/3" in text and "Evidence 9/20" in text


def test_long_fraction_is_abbreviated():
    scenario = bp.example("coin").observe({"flip": {"repeated": {"heads": 6000, "tails": 4000}}})
    text = repr(bp.solve(scenario, fractions=True))
    assert "6.6e-353" in text and "digits)" in text and len(text) < 1500


def test_large_plate_shows_first_and_last_elements():
    text = repr(bp.solve(bp.example("umbrella").with_data([{"umbrella": "yes"}] * 500).asking(["weather"])))
    assert "weather[0]" in text and "weather[499]" in text and "weather[250]" not in text


def test_repr_limits_state_count():
    text = repr(bp.solve(bp.Scenario.from_dict({"variables": {"x": {"counts": {f"s{k}": k for k in range(1, 101)}}}})))
    assert "s100" in text and "s71" not in text
    assert f"(71 others) {sum(range(72)) / 5050:.4f}" in collapse_whitespace(text)


def build_records(scenario, path):
    report = bp.compare(scenario, dict(list(sample_marginals(scenario, 200).items())[:3]))
    return scenario, bp.solve(scenario), bp.explain(scenario), bp.sweep(scenario, path, [0.1, 0.5, 0.7, 0.9]), report


def test_special_characters_are_escaped_in_repr_and_html(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for record in build_records(build_special_character_scenario(), f"{MATH}.p.{RICH}"):
        text, markup = repr(record), record._repr_html_()
        assert MATH in text and RICH in text
        assert all(line.isprintable() and cell_len(line) <= 80 for line in text.split("\n"))
        assert "&lt;script&gt;" in markup and SCRIPT not in markup and "<img" not in markup and "\x1b" not in markup


def test_large_records_stay_short(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for record in build_records(build_large_scenario(), "effect 0.p.cause 0.yes"):
        lines = repr(record).split("\n")
        assert len(lines) < 150 and max(map(len, lines)) <= 80


def test_sweep(cli):
    assert "changes from Brenda to Alex at 0.2." in cli("sweep", "office", *VARY).out
    assert "at 0.6." in cli("sweep", "office", "--vary", "person.p.Alex=10%:9/10").out
    result = json.loads(cli("sweep", "office", *VARY, "--steps", 5, "--json").out)
    assert result["values"] == [0, 0.2, 0.4, 0.6, 0.8, 1]
    assert result["posterior"]["person"]["Alex"] == pytest.approx([0, 1 / 2, 2 / 3, 3 / 4, 4 / 5, 5 / 6])


def test_sweep_takes_a_list_of_values(cli):
    result = json.loads(cli("sweep", "office", "--vary", "sweater.p.Alex.red=0.1, 1/5,80%", "--json").out)
    assert result["posterior"]["person"]["Alex"] == pytest.approx([1 / 3, 1 / 2, 4 / 5])


def test_sweep_rounds_integer_parameter(cli):
    result = json.loads(cli("sweep", "coin", "--vary", "observe.flip.repeated.heads=1:7", "--json").out)
    assert result["values"] == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sweep", "office", "--vary", "sweater.p.Alex.red"], "PATH=LOW:HIGH"),
        (["sweep", "office", "--vary", "sweater.p.Alex.red=a:1"], "needs a number"),
        (["sweep", "office", "--vary", "sweater.p.Alex.red=0,1", "--steps", "3"], "no use for --steps"),
        (["sweep", "office", "--vary", "sweater.p.Alex.red=1:1"], "the same"),
        (["sweep", "office", "--vary", "sweater.p.Alex.red=0:2"], "at sweater.p.Alex.red=2: office:8"),
        (["sweep", "office", "--vary", "sweater.p.Alx.red=0:1"], "Alex"),
        (["explain", "office", "--plot", "tree.gif"], ".png"),
        (["explain", "office", "--plot", "nowhere/tree.png"], "no directory"),
        (["explain", "office", "--plot-kind", "tree"], "add --plot"),
    ],
)
def test_bad_options(cli, arguments, message):
    outcome = cli(*arguments)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err


@pytest.mark.parametrize(
    ("arguments", "name", "start"),
    [
        (["explain"], "a.png", b"\x89PNG"),
        (["solve", "--plot-kind", "network"], "a.PDF", b"%PDF"),
        (["sweep", *VARY], "a.svg", b"<?xml"),
    ],
)
def test_plot_files(cli, tmp_path, arguments, name, start):
    outcome = cli(*arguments, "office", "--plot", tmp_path / name)
    assert (outcome.status, outcome.err) == (0, "")
    assert [path.read_bytes()[: len(start)] for path in tmp_path.iterdir()] == [start]


def test_small_support_is_listed_like_states():
    # Eleven urns hold u black balls in ten. Three of ten draws are black: P(u) is in proportion to u^3 (10 - u)^7.
    scenario = bp.Scenario.from_dict({
        "variables": {"u": {"dist": "DiscreteUniform(lower=0, upper=10)"}, "black": {"dist": "Binomial(n=10, p=u/10)"}},
        "observe": {"black": 3},
    })  # fmt: skip
    weights = [u**3 * (10 - u) ** 7 for u in range(11)]
    third = f"{weights[3] / sum(weights):.4f}"
    assert f" 3 {third} " in collapse_whitespace(repr(bp.solve(scenario)))
    assert f" 3 0.0909 0.2668 0.02426 {third} " in collapse_whitespace(repr(bp.explain(scenario)))
