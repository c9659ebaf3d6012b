import json
import math
import subprocess
import sys

import pytest

import bayesppl as bp
from bayesppl.cli.main import COMMANDS


def solve_to_json(cli, *arguments):
    command_result = cli("solve", *arguments, "--json")
    assert (command_result.status, command_result.err) == (0, "")
    return json.loads(command_result.out)


def test_solve_as_json(cli):
    result = solve_to_json(cli, "office")
    assert result["posterior"] == {"person": pytest.approx({"Alex": 2 / 3, "Brenda": 1 / 3}, abs=1e-15)}
    assert result["log_evidence"] == pytest.approx(math.log(9 / 20))
    assert solve_to_json(cli, "office", "--most-probable")["most_probable"] == {"person": "Alex"}


@pytest.mark.parametrize(
    ("arguments", "variable", "state", "answer"),
    [
        (["office"], "person", "Alex", "2/3"),
        (["office", "--observe", "sweater="], "person", "Alex", "3/4"),
        (["office", "--observe", "sweater=", "--ask", "sweater"], "sweater", "red", "9/20"),
        (["office", "--observe", "sweater={likelihood: {red: 0.8, other: 0.2}}"], "person", "Alex", "33/47"),
        (["office", "--observe", "sweater={target: {red: 0.8, other: 0.2}}"], "person", "Alex", "23/33"),
        (["office", "--set", "sweater.p.Alex.red=0.5"], "person", "Alex", "5/7"),
        (["office", "--observe", "sweater=", "--do", "sweater=other"], "person", "Alex", "3/4"),
        (["sprinkler", "--do", "sprinkler=on"], "rain", "yes", "11/21"),
        (["sprinkler", "--observe", "sprinkler=on"], "rain", "yes", "33/103"),
    ],
)
def test_options_change_the_scenario(cli, arguments, variable, state, answer):
    assert solve_to_json(cli, *arguments, "--fractions")["posterior"][variable][state] == answer


def test_target_evidence_is_echoed(cli):
    assert "{target: {red: 0.8, other: 0.2}}" in cli("solve", "office", "--observe", "sweater={target: {red: 0.8}}").out


def test_syntax_characters_in_names_and_states(cli, tmp_path):
    spec = {"variables": {"a=b": {"counts": {"<=5": 1, "{x}": 3}}}, "ask": "a=b"}
    bp.save(bp.Scenario.from_dict(spec), tmp_path / "s.yaml")
    for state in ("<=5", "{x}"):
        assert solve_to_json(cli, tmp_path / "s.yaml", "--observe", f"a=b={state}")["posterior"]["a=b"][state] == 1


def test_rows_from_the_command_line(cli, tmp_path):
    (tmp_path / "cases.csv").write_text("A,B\nyes,yes\nno,no\nno,yes\nno,no\n")
    assert solve_to_json(cli, "frequencies", "--cases", tmp_path / "cases.csv")["posterior"]["A"]["yes"] == 0.25


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["office", "--observe", "sweater=rde"], "--observe: sweater has no state 'rde'; did you mean 'red'?"),
        (["office", "--observe", "sweater"], "needs the form NAME=STATE"),
        (["office", "--observe", "sweater=red", "--observe", "sweater=other"], "given twice"),
        (["office", "--observe", "sweater={one_of: [red"], "--observe: is not valid YAML"),
        (["office", "--ask", "person,sweater"], "write --ask person --ask sweater"),
        (["office", "--observe", "person=Alex,sweater=red"], "write --observe person=Alex --observe sweater=red"),
        (["office", "--ask", "persn"], "--ask: there is no variable 'persn'; did you mean 'person'?"),
        (["office", "--set", "sweater.p.Alex.red=2"], "add up to 2"),
        (["rain", "--set", "morning.marginal.cloudy=0.1"], "must lie between 0.408 and 0.808"),
        (["asia", "--observe", "lung=yes", "--observe", "either=no", "--observe", "smoke=yes"], "lung=yes"),
        (["ofice"], "did you mean 'office'?"),
        (["missing.yaml"], "missing.yaml: cannot be read"),
        (["office", "--nonsense"], "No such option"),
    ],
)
def test_bad_input_exits_2(cli, arguments, message):
    command_result = cli("solve", *arguments)
    assert (command_result.status, command_result.out) == (2, "")
    assert message in command_result.err


def test_cycle_exits_2(cli, tmp_path):
    (tmp_path / "s.yaml").write_text("variables:\n  a: {given: b, is: {x: x}}\n  b: {given: a, is: {x: x}}\n")
    command_result = cli("solve", tmp_path / "s.yaml")
    assert command_result.status == 2
    assert "s.yaml:3: b: a variable cannot depend on itself" in command_result.err


def test_escape_codes_in_an_error_stay_text(cli, tmp_path):
    (tmp_path / "s.yaml").write_text('variables:\n  "a\\e[2J": {counts: {x: -1}}\n')
    assert "\x1b" not in cli("solve", tmp_path / "s.yaml").err


def test_convert(cli, tmp_path):
    assert cli("convert", "sprinkler", tmp_path / "s.bif", "--observe", "wet=").status == 0
    assert cli("convert", tmp_path / "s.bif", tmp_path / "s.yaml", "--observe", "wet=yes").status == 0
    assert solve_to_json(cli, tmp_path / "s.yaml", "--fractions")["posterior"]["rain"]["yes"] == "509/719"


def test_convert_em_fitted_tables(cli, tmp_path):
    (tmp_path / "cases.csv").write_text("A,B\nyes,yes\nyes,no\nyes,no\nyes,\nno,no\n")
    assert cli("convert", "frequencies", tmp_path / "s.bif", "--cases", tmp_path / "cases.csv").status == 0
    assert bp.load(tmp_path / "s.bif").get("B.p.yes.yes") == pytest.approx(1 / 3, abs=1e-4)


def test_examples_are_listed_and_copied_without_overwriting(cli, tmp_path):
    assert "Who walked past?" in cli("examples").out
    assert "counts: {Alex: 3, Brenda: 1}" in cli("examples", "office").out
    assert cli("examples", "--output", tmp_path).status == 0
    assert solve_to_json(cli, tmp_path / "rain.yaml", "--fractions")["posterior"]["weather"]["rain"] == "17/20"
    (tmp_path / "office.yaml").write_text("mine")
    assert cli("examples", "office", "--output", tmp_path).status == 2
    assert (tmp_path / "office.yaml").read_text() == "mine"


@pytest.mark.parametrize("command", COMMANDS)
def test_help(cli, command):
    assert command in cli("--help").out
    assert "--json" in cli(command, "--help").out


HEAVY_MODULES = {"pymc", "pytensor", "numba", "scipy", "pandas", "pyarrow", "matplotlib", "arviz"}


@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [
        (["--help"], HEAVY_MODULES | {"numpy"}),
        (["solve", "office"], HEAVY_MODULES),
        (["solve", "frequencies"], HEAVY_MODULES),
    ],
)
def test_small_jobs_import_nothing_heavy(arguments, forbidden_modules):
    script = f"import sys; from bayesppl.cli import main; assert not main.run_command({arguments}); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not forbidden_modules & set(imported.splitlines()[-1].split())


def test_every_public_name_exists():
    assert all(getattr(bp, name) for name in bp.__all__)
