import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesppl.errors import BayespplError
from bayesppl.formats.linear_gaussian import extract_linear_gaussians
from bayesppl.formats.registry import load, write_scenario
from bayesppl.spec.parser.cpt_arrays import TableEntry
from bayesppl.spec.scenario import Scenario
from tests.formats.lawn import NAMED_FORMAT_EXTENSIONS, SAMPLES, assert_same_network, build_lawn_scenario

SPECIAL_NAMES = [
    *["a b", "a  b", "a, b", "a/b", "a//b", "/* a", "<5", ">=7.5", "12+", "50%", "a;b", "a|b", "(0,5]", "{x}", "#1"],
    *["&amp;", "]]>", "é", "雨", "🌧", "it's", 'say "no"', "C:\\", " a", "a\n", "a\tb", "a\x00", "a\u00a0b", "a_b"],
    *["None", "NA", "yes", "0", "1", "010", "1.0", "x0", "else", "property", "property x", "table", "default"],
    *["node", "variable", "probability", "unknown", "chain", "draw", "a.p", "a[0]", "previous a"],
]
NAME_STRATEGY = st.sampled_from(SPECIAL_NAMES) | st.text(min_size=1, max_size=4)
# Characters that each format rejects, in addition to control characters and surrounding whitespace.
FORBIDDEN_CHARACTERS = {"bif": '"', "net": '"\\', "xml": "", "xdsl": ""}


@st.composite
def networks(draw):
    entries, rng = [], np.random.default_rng(draw(st.integers(0, 1000)))
    for name in draw(st.lists(NAME_STRATEGY, min_size=1, max_size=4, unique=True)):
        states = tuple(draw(st.lists(NAME_STRATEGY, min_size=1, max_size=3, unique=True)))
        parents = draw(st.permutations(entries))[: draw(st.integers(0, 3))]
        weights = rng.dirichlet([0.2] * len(states), [len(parent.states) for parent in parents])
        entries.append(TableEntry(name, states, tuple(parent.name for parent in parents), weights))
    return Scenario.from_tables(draw(st.permutations(entries)))


@pytest.mark.parametrize("extension", [*NAMED_FORMAT_EXTENSIONS, "yaml", "json"])
@settings(max_examples=120, deadline=None)
@given(scenario=networks(), compression_suffix=st.sampled_from(["", ".gz"]))
def test_special_names_round_trip_or_are_reported(tmp_path_factory, extension, scenario, compression_suffix):
    path = tmp_path_factory.getbasetemp() / f"round.{extension}{compression_suffix}"
    try:
        write_scenario(scenario, path)
    except BayespplError as error:
        all_names = [text for variable in scenario.variables.values() for text in (variable.name, *variable.states)]
        unwritable_names = [
            name
            for name in all_names
            if not name.isprintable() or name != name.strip() or set(name) & set(FORBIDDEN_CHARACTERS[extension])
        ]
        assert any(repr(text) in str(error) for text in unwritable_names)
    else:
        assert_same_network(load(path), scenario)


@settings(max_examples=60, deadline=None)
@given(scenario=networks())
def test_uai_round_trip_preserves_tables(tmp_path_factory, scenario):
    path = tmp_path_factory.getbasetemp() / "round.uai"
    write_scenario(scenario, path)
    reloaded, order = load(path), list(scenario.variables)
    if set(order) == set(reloaded.variables):
        order.sort(key=int)
    for name, variable in scenario.variables.items():
        numbered = reloaded.variables[str(order.index(name))]
        assert [order[int(parent)] for parent in numbered.parents] == list(variable.parents)
        np.testing.assert_allclose(numbered.cpd.values, variable.cpd.values, rtol=1e-14)


@pytest.mark.parametrize("extension", NAMED_FORMAT_EXTENSIONS)
def test_discrete_network_is_written_without_warnings(tmp_path, caplog, extension):
    write_scenario(build_lawn_scenario(), tmp_path / f"out.{extension}")
    assert load(tmp_path / f"out.{extension}").title == "Lawn"
    assert not caplog.records


@pytest.mark.parametrize("extension", NAMED_FORMAT_EXTENSIONS)
def test_warning_lists_omitted_parts(tmp_path, caplog, extension):
    spec = build_lawn_scenario().to_dict() | {"title": "two\nlines", "description": "A story.", "ask": ["season"]}
    write_scenario(Scenario.from_dict(spec).observe({"grass": "wet"}).do({"rain": "no"}), tmp_path / f"out.{extension}")
    for omission in ("grass=wet", "`do` on rain", "`ask` (season)", "the title", "the description"):
        assert omission in caplog.text
    assert_same_network(load(tmp_path / f"out.{extension}"), build_lawn_scenario())


@pytest.mark.parametrize("extension", ["net", "xdsl"])
def test_generated_ids_are_unique_and_reported(tmp_path, caplog, extension):
    scenario = Scenario.from_dict(
        {"variables": {name: {"counts": {"x": 1, name: 2}} for name in ("a b", "a-b", "a_b")}}
    )
    write_scenario(scenario, tmp_path / f"out.{extension}")
    assert "'a b' as a_b_0, 'a-b' as a_b_1" in caplog.text
    assert_same_network(load(tmp_path / f"out.{extension}"), scenario)


def test_dirichlet_table_is_written_as_posterior_mean(tmp_path, caplog):
    spec = {"variables": {"coin": {"dirichlet": {"heads": 1, "tails": 2}}}, "cases": [{"coin": "heads", "count": 7}]}
    write_scenario(Scenario.from_dict(spec), tmp_path / "out.bif")
    assert load(tmp_path / "out.bif").variables["coin"].cpd.values.tolist() == [0.8, 0.2]
    assert "uncertain table of coin" in caplog.text
    assert "the cases" in caplog.text


def build_noisy_or_scenario(cause_count):
    causes = {f"c{index}": (index + 1) / 100 for index in range(cause_count)}
    variables = {name: {"states": ["yes", "no"], "p": {"yes": 0.1}} for name in causes}
    effect = {"states": ["yes", "no"], "noisy_or": {"causes": causes, "leak": 0.5}}
    return Scenario.from_dict({"variables": {**variables, "effect": effect}})


@pytest.mark.parametrize("extension", NAMED_FORMAT_EXTENSIONS)
def test_small_noisy_or_is_tabulated(tmp_path, extension):
    write_scenario(build_noisy_or_scenario(2), tmp_path / f"out.{extension}")
    absent_probabilities = load(tmp_path / f"out.{extension}").variables["effect"].cpd.values[..., 1]
    np.testing.assert_allclose(absent_probabilities, [[0.5 * 0.99 * 0.98, 0.5 * 0.99], [0.5 * 0.98, 0.5]])


def test_large_noisy_or_requires_xdsl(tmp_path):
    scenario = build_noisy_or_scenario(60)
    write_scenario(scenario, tmp_path / "out.xdsl")
    cpd, expected = load(tmp_path / "out.xdsl").variables["effect"].cpd, scenario.variables["effect"].cpd
    assert (cpd.given, cpd.strengths, cpd.leak) == (expected.given, expected.strengths, expected.leak)
    with pytest.raises(BayespplError, match="noisy_or of effect: with 60 causes.*xdsl"):
        write_scenario(scenario, tmp_path / "out.bif")


def test_net_continuous_node_round_trip(tmp_path):
    write_scenario(load(SAMPLES / "boiler.net"), tmp_path / "out.net")
    variables = load(tmp_path / "out.net").variables
    assert extract_linear_gaussians(variables["heat"]) == [
        ({"": 1}, 0.25),
        ({"": 3, "fuel": -0.5}, 4),
        ({"": 2, "fuel": 1}, 9),
        ({"": -1.5, "fuel": -1}, 16),
    ]
    assert extract_linear_gaussians(variables["loss"]) == [({"heat": 1, "fuel": -2}, 0)]


def test_net_writes_expanded_mean_and_variance(tmp_path):
    variables = {"a b": {"dist": "Normal(mu=0, tau=4)"}, "y": {"dist": "Normal(mu=-(`a b` - 3) / 2, sigma=3)"}}
    write_scenario(Scenario.from_dict({"variables": variables}), tmp_path / "out.net")
    text = (tmp_path / "out.net").read_text()
    assert "normal (0, 0.25)" in text
    assert "normal (1.5 - 0.5 * a_b, 9)" in text
    assert load(tmp_path / "out.net").variables["y"].parents == ("a b",)


NORMAL = {"dist": "Normal(mu=0, sigma=1)"}


@pytest.mark.parametrize(
    ("mean", "expected"),
    [
        ("x * 2 ** 3 - x", {"x": 7}),
        ("sqrt(4) * (x + abs(-1))", {"x": 2, "": 2}),
        ("x / log(1)", None),
        ("1 / x", None),
        ("abs(x)", None),
    ],
)
def test_affine_form_extraction(mean, expected):
    scenario = Scenario.from_dict({"variables": {"x": NORMAL, "y": {"dist": f"Normal(mu={mean}, sigma=2)"}}})
    assert extract_linear_gaussians(scenario.variables["y"]) == (None if expected is None else [(expected, 4)])


@pytest.mark.parametrize(
    ("extension", "spec", "message"),
    [
        *[
            (extension, {"variables": {"x": NORMAL}}, "x, which is a numeric")
            for extension in ("bif", "xml", "xdsl", "uai")
        ],
        ("net", {"variables": {"x": {"dist": "Beta(alpha=1, beta=2)"}}}, "x, which is not Normal"),
        ("net", {"variables": {"x": NORMAL, "y": {"dist": "Normal(mu=x * x, sigma=1)"}}}, "y, which is not"),
        ("net", {"variables": {"x": NORMAL, "y": {"dist": "Normal(mu=0, sigma=exp(x))"}}}, "y, which is not"),
        ("net", {"variables": {"x": NORMAL, "y": {"is": "x > 0"}}}, "y, whose probabilities are expressions"),
        ("net", {"variables": {"x": NORMAL | {"per": "row"}}, "data": [{"x": 1}]}, "x, which has `per: row`"),
    ],
)
def test_unsupported_variable_error_preserves_existing_file(tmp_path, extension, spec, message):
    path = tmp_path / f"out.{extension}"
    path.write_text("old")
    with pytest.raises(BayespplError, match=f"cannot represent {message}.*yaml"):
        write_scenario(Scenario.from_dict(spec), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
def test_write_error_preserves_existing_file(tmp_path):
    script = (
        "import resource, sys; from bayesppl.formats.registry import load, write_scenario\n"
        "scenario = load(sys.argv[1]); resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"
        "write_scenario(scenario, sys.argv[2])"
    )
    (tmp_path / "out.bif").write_text("old")
    arguments = [sys.executable, "-B", "-c", script, SAMPLES / "lawn.bif", tmp_path / "out.bif"]
    assert "out.bif: cannot be written" in subprocess.run(arguments, capture_output=True, text=True).stderr
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_json_output_contains_evidence(tmp_path):
    write_scenario(build_lawn_scenario().observe({"rain": "no"}), tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["observe"] == {"rain": "no"}
