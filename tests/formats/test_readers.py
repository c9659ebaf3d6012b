import gzip
import itertools
import re
import subprocess
import sys

import numpy as np
import pytest

from bayesppl.errors import BayespplError
from bayesppl.formats import bif
from bayesppl.formats.registry import load
from bayesppl.spec.ir.variables import NoisyOrCPD
from tests.formats.lawn import (
    NAMED_FORMAT_EXTENSIONS,
    SAMPLES,
    WET_PROBABILITIES,
    assert_same_network,
    build_lawn_scenario,
    write_edited_sample,
)

ENCODING_VARIANTS = {
    "unchanged": lambda content: content,
    "CRLF": lambda content: content.replace(b"\n", b"\r\n"),
    "CR": lambda content: content.replace(b"\n", b"\r"),
    "byte-order mark": lambda content: b"\xef\xbb\xbf" + content,
    "no final newline": bytes.rstrip,
}


@pytest.mark.parametrize("extension", [*NAMED_FORMAT_EXTENSIONS, "dsc", "dne"])
@pytest.mark.parametrize("transform", ENCODING_VARIANTS.values(), ids=ENCODING_VARIANTS)
def test_formats_load_same_network(tmp_path, extension, transform):
    path = tmp_path / f"Lawn.{extension.upper()}.gz"
    path.write_bytes(gzip.compress(transform((SAMPLES / f"lawn.{extension}").read_bytes())))
    scenario = load(path)
    assert_same_network(scenario, build_lawn_scenario())
    assert (scenario.title, scenario.origin) == ("Lawn", str(path))


@pytest.mark.parametrize("transform", ENCODING_VARIANTS.values(), ids=ENCODING_VARIANTS)
def test_uai_comments_end_at_line_terminator(tmp_path, transform):
    (tmp_path / "lawn.uai").write_bytes(transform((SAMPLES / "lawn.uai").read_bytes()))
    np.testing.assert_allclose(load(tmp_path / "lawn.uai").variables["0"].cpd.values[..., 0], WET_PROBABILITIES)


def test_loading_imports_no_heavy_library():
    script = (
        "import sys; from bayesppl.formats.registry import load\n"
        "for path in sys.argv[1:]: load(path)\n"
        "print({'numba', 'pandas', 'scipy', 'pymc', 'pgmpy', 'pyagrum'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", script, *SAMPLES.iterdir()], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("set()\n", "")


BIF_PREAMBLE = """variable rain { type discrete [2] {yes, no}; }
variable season { type discrete [3] {spring, summer, winter}; }
variable grass { type discrete [2] {wet, dry}; }
probability (rain) { table 0.2, 0.8; }
probability (season) { table 0.5, 0.3, 0.2; }
"""
BIF_ROWS = [
    f"({season}, {rain}) {WET_PROBABILITIES[i, j]}, {1 - WET_PROBABILITIES[i, j]};"
    for i, season in enumerate(["spring", "summer", "winter"])
    for j, rain in enumerate(["yes", "no"])
]


@pytest.mark.parametrize("header", ["grass | season, rain", "grass season rain", '"grass" "season" "rain"'])
def test_bif_table_statement_child_varies_slowest(header):
    table = "table 0.9 0.3 0.7 0.1 0.95 0.4  0.1 0.7 0.3 0.9 0.05 0.6;"
    assert_same_network(
        bif.parse_network(f"{BIF_PREAMBLE} probability ({header}) {{ {table} }}", "f"), build_lawn_scenario()
    )


def test_bif_rows_match_by_label_in_any_order():
    for rows in itertools.islice(itertools.permutations(BIF_ROWS), 0, None, 37):
        text = f"{BIF_PREAMBLE} probability (grass | season, rain) {{ {' '.join(rows)} }}"
        assert_same_network(bif.parse_network(text, "f"), build_lawn_scenario())


def test_bif_table_cache_distinguishes_parent_state_order():
    text = """variable a { type discrete [2] {x, y}; } variable b { type discrete [2] {y, x}; }
    variable c { type discrete [2] {u, v}; } variable d { type discrete [2] {u, v}; }
    probability (a) { table 0.5, 0.5; } probability (b) { table 0.5, 0.5; }
    probability (c | a) { (x) 0.1, 0.9; (y) 0.3, 0.7; } probability (d | b) { (x) 0.1, 0.9; (y) 0.3, 0.7; }"""
    variables = bif.parse_network(text, "f").variables
    assert variables["c"].cpd.values[:, 0].tolist() == [0.1, 0.3]
    assert variables["d"].cpd.values[:, 0].tolist() == [0.3, 0.1]


def test_bif_unquoted_names_allow_spaces_symbols_and_keywords():
    text = """variable property { type discrete [4] { very high, <5, Asy/Patch, table }; }
    variable credit risk { type discrete [2] { 12+, property }; }
    probability ( property ) { table 0.1, 0.2, 0.3, 0.4; }
    probability ( credit risk | property ) { ( very high ) 1, 0; default 0, 1; }"""
    variables = bif.parse_network(text, "f").variables
    assert variables["property"].states == ("very high", "<5", "Asy/Patch", "table")
    assert variables["credit risk"].states == ("12+", "property")
    assert variables["credit risk"].cpd.values[:, 0].tolist() == [1, 0, 0, 0]


def test_bif_unterminated_property_preserves_next_row(tmp_path):
    assert_same_network(
        load(write_edited_sample(tmp_path, "lawn.bif", "function none;", "function none")), build_lawn_scenario()
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["(spring, yes) 0.9, 0.1, 0.3;", "(spring, no) 0.7;", *BIF_ROWS[2:]], "more than 2 numbers"),
        ([BIF_ROWS[0], *BIF_ROWS[:-1]], r"row \(spring, yes\) is given twice"),
        (["(spring, yes) 0_9, 0.1;", *BIF_ROWS[1:]], "'0_9' .* is not a number"),
        (BIF_ROWS[:-1], r"rows are missing \(1 of 6\), such as that for season=winter, rain=no"),
    ],
)
def test_bif_invalid_rows_are_rejected(rows, message):
    with pytest.raises(BayespplError, match=message):
        bif.parse_network(f"{BIF_PREAMBLE} probability (grass | season, rain) {{ {' '.join(rows)} }}", "f")


def test_xdsl_deterministic_node():
    risk = load(SAMPLES / "gates.xdsl").variables["risk"].cpd.values
    assert risk[..., 1].tolist() == [[0, 0], [1, 1], [1, 0]]


def test_xdsl_noisy_max_matches_enumeration():
    load_effect = [[0, 0, 1], [0.6, 0.3, 0.1], [0.1, 0.4, 0.5]]  # none, high, some
    rust_effect, leak = [[0.2, 0.5, 0.3], [0, 0, 1]], [0.01, 0.04, 0.95]
    expected = np.zeros((3, 2, 3))
    for load_state, rust_state, a, b, c in np.ndindex(3, 2, 3, 3, 3):
        expected[load_state, rust_state, min(a, b, c)] += (
            load_effect[load_state][a] * rust_effect[rust_state][b] * leak[c]
        )
    np.testing.assert_allclose(load(SAMPLES / "gates.xdsl").variables["damage"].cpd.values, expected, atol=1e-15)


def test_noisy_max_preserves_small_probabilities(tmp_path):
    scenario = load(write_edited_sample(tmp_path, "gates.xdsl", "0.01 0.04 0.95", "1e-30 0 1"))
    assert scenario.variables["damage"].cpd.values[0, 1].tolist() == [1e-30, 0, 1]


def test_binary_noisy_max_becomes_noisy_or_unless_negated(tmp_path):
    cpd = load(SAMPLES / "gates.xdsl").variables["squeak"].cpd
    assert isinstance(cpd, NoisyOrCPD)
    assert [float(number) for number in (*cpd.strengths, cpd.leak)] == [0.8, 0.05]
    negated = load(write_edited_sample(tmp_path, "gates.xdsl", "<strengths>0 1<", "<strengths>1 0<"))
    np.testing.assert_allclose(negated.variables["squeak"].cpd.values[:, 0], [0.05, 1 - 0.2 * 0.95])


def test_net_empty_labels_are_derived_from_subtype():
    variables = load(SAMPLES / "boiler.net").variables
    assert variables["on"].states == ("false", "true")
    assert variables["dial"].states == ("0 - 5", "5 - 10", "10 - infinity")


def test_net_continuous_nodes_match_closed_form_moments():
    from bayesppl.exact.solver import compute_posterior

    posterior = compute_posterior(load(SAMPLES / "boiler.net").observe({"mode": "eco", "on": "true"}))
    assert (posterior["fuel"].mean, posterior["fuel"].sd) == pytest.approx((-2, 0.2))
    assert (posterior["heat"].mean, posterior["heat"].sd ** 2) == pytest.approx((4, 4 + 0.25 * 0.04))
    assert (posterior["loss"].mean, posterior["loss"].sd ** 2) == pytest.approx((8, 4 + 2.5**2 * 0.04))
    posterior = compute_posterior(load(SAMPLES / "boiler.net").observe({"mode": "full", "on": "true"}))
    assert (posterior["heat"].mean, posterior["heat"].sd ** 2) == pytest.approx((0.5, 16.04))


def test_non_tabular_nodes_serialize_in_canonical_form():
    assert list(load(SAMPLES / "boiler.net").to_dict()["variables"]["heat"]) == ["given", "dist"]
    assert list(load(SAMPLES / "gates.xdsl").to_dict()["variables"]["squeak"].items()) == [
        ("states", ["yes", "no"]),
        ("noisy_or", {"causes": {"rust": 0.8}, "leak": 0.05}),
    ]


def test_net_continuous_nodes_serialize_as_editable_spec():
    scenario = load(SAMPLES / "boiler.net")
    variables = scenario.to_dict()["variables"]
    assert variables["heat"]["dist"]["eco"]["true"] == "Normal(mu=3 - 0.5 * fuel, sigma=sqrt(4))"
    assert variables["loss"]["is"] == "heat - 2 * fuel"
    assert scenario.set("fuel.dist.mu", 5).variables["fuel"].cpd.rows[0].parameters["mu"].value == 5


# (sample file, text to replace, replacement, expected line number, expected message)
INVALID_EDITS = [
    ("lawn.bif", "(winter, no)", "(wintre, no)", 20, "season has no state 'wintre'; did you mean 'winter'"),
    ("lawn.bif", "0.95, 0.05", "0,95 0,05", 25, "more than 2 numbers .* write decimals with a point"),
    ("lawn.bif", "0.95, 0.05", "0.95, 0.5", 18, "add up to 1.45"),
    ("lawn.bif", "0.95, 0.05", "nan, 0.05", 18, "grass"),
    ("lawn.bif", "0.95, 0.05", "1.05, -0.05", 18, "grass"),
    ("lawn.bif", "(spring yes)", "(spring)", 21, "does not match the parents"),
    ("lawn.bif", "(spring yes)", "default", 23, "default row is given twice"),
    ("lawn.bif", "(spring yes)", "spring", 21, "expected a row in brackets"),
    ("lawn.bif", "season ,rain", "season, rian", 18, "no variable 'rian'; did you mean 'rain'"),
    ("lawn.bif", "season ,rain", "season, season", 18, "listed twice"),
    ("lawn.bif", "probability(season)", "probability(rain)", 17, "defined twice, first at line 6"),
    ("lawn.bif", "probability(season){table 0.5,0.3,2e-1;}", "", 13, "season has no table"),
    ("lawn.bif", "table 0.5,0.3,2e-1;", "", 17, "has no numbers"),
    ("lawn.bif", "variable grass", "variable rain", 16, "declared twice, first at line 9"),
    ("lawn.bif", "variable grass", "network b {} variable grass", 16, "a second network"),
    ("lawn.bif", "variable grass {", 'variable "my grass" { typo', 16, 'variable "my grass" { typo'),
    ("lawn.bif", "[ 3 ]", "[ 4 ]", 13, "declares 4 states but lists 3"),
    ("lawn.bif", "{wet,dry}", "{wet,wet}", 16, "the state 'wet' twice"),
    ("lawn.bif", "{wet,dry}", '{"wet,dry}', 16, "quote is never closed"),
    ("lawn.bif", "variable grass", "/* variable grass", 22, "expected network, variable or probability"),
    ("lawn.bif", "0.05;\n}", "0.05;\n} /*", 26, "comment is never closed"),
    ("lawn.bif", "0.05;\n}", "0.05;", 18, "truncated"),
    ("lawn.bif", 'probability ( "rain" )', "probability (rain | grass)", 18, "cycle"),
    ("lawn.xml", "0.95 0.05", "0.95", 16, "11 numbers where 12 are needed"),
    ("lawn.xml", 'TYPE="nature"', 'TYPE="utility"', 16, "parent rain cannot be a utility"),
    ("lawn.xml", "<FOR>rain</FOR>", "", 27, "has 0 <for> elements"),
    ("lawn_old.xml", "<TABLE>0.2", "<ENTRY/><TABLE>0.2", 9, "<ENTRY> and <DEFAULT> cannot be read"),
    ("lawn.xml", "Lawn", "Lawn & garden", 8, "not valid XML"),
    ("lawn.xml", "US-ASCII", "GBK", 1, "save the file as UTF-8"),
    ("lawn.xml", "<OUTCOME>wet", "<OUTCOME>", 9, "a state of grass has no name"),
    ("lawn.net", "( 0.4 0.6 )", "", 24, "10 numbers where 12 are needed"),
    ("lawn.net", "discrete node rain", "function rain", 14, "rain is a function node"),
    ("lawn.net", "discrete node rain", "continuous node rain", 24, "parent rain cannot be continuous"),
    ("lawn.net", "data = ( 0.5 0.3 2E-01 );", "", 33, "only an expression"),
    ("lawn.net", "subtype = label;", "subtype = label", 19, "expected `name = value;`"),
    ("lawn.net", "subtype = label;", "states = (a b c);", 19, "`states` is given twice"),
    ("lawn.net", '"winter");', '"winter")', 17, "end it with a semicolon"),
    ("lawn.net", "( rain | )", "( rain season )", 32, "one node before its bar"),
    ("boiler.net", "0.5 * fuel", "fuel * fuel", 17, "not linear"),
    ("boiler.net", "2 + fuel", "2 + loss", 18, "not linear in its continuous parents"),
    ("boiler.net", "normal ( 2 + fuel, 9 )", "", 19, "must be 4 times"),
    ("boiler.net", "1, 0.25", "1, 0", 16, "variance of 0"),
    ("boiler.net", "-2, 4E-02", "-2, 1e999", 13, "fuel: the parameter value inf is out of range"),
    ("boiler.net", "continuous node loss { }", "instance x : Pipe ();", 9, "no instances"),
    ("lawn.xdsl", "</nodes>", '<utility id="gain"/></nodes>', 20, "has 0 <utilities>"),
    ("lawn.xdsl", "</nodes>", '<noisyadder id="e"/></nodes>', 20, "<noisyadder>, which cannot be read"),
    ("lawn.xdsl", "</nodes>", "</nodes><dynamic/>", 20, "unroll it"),
    ("lawn.xdsl", 'state id="wet"', "state", 15, "has no id"),
    ("gates.xdsl", "high high low<", "high high lo<", 8, "no state 'lo'"),
    ("gates.xdsl", "high high low<", "high high<", 8, "the 6 resulting states"),
    ("gates.xdsl", "1 2 0 0 1", "1 1 0 0 1", 10, "each parent's states once"),
    ("gates.xdsl", "0.6 0.3 0.1", "0.6 0.3 0.3", 14, "add up to 1"),
    ("oil.xdsl", "<parents>Cost", "<parents>Oil", 12, "its parent Oil must be one"),
    ("oil.xdsl", "-2 1<", "-2<", 12, "<weights> has 1 numbers where 2"),
    ("oil.net", "(-10 0)", "(-10 inf)", 11, "Cost: needs a number"),
    ("oil.net", "Seismic Test)", "Profit)", 12, "cycle"),
    ("lawn.dsc", "(2, 0)", "(3, 0)", 22, "counting from 0"),
    ("lawn.dsc", "(2, 0)", "(1, 0)", 22, "given twice"),
    ("lawn.dsc", "default : 0.4, 0.6;", "", 19, r"the row \(2, 1\) is missing"),
    ("lawn.dsc", "default :", "function : max;", 25, "only full tables"),
    ("lawn.dsc", "0.95, 0.05", "0,95, 0,05", 22, "write decimals with a point"),
    ("lawn.dsc", "[ 3 ]", "[ 4 ]", 7, "declares 4 states but lists 3"),
    ("lawn.dsc", "node rain", "nod rain", 2, "is it a DSC file"),
    ("lawn.dsc", '"dry"', '"dry', 11, "quote .* never closed"),
    ("lawn.dne", "bnet", "net", 3, "is it a Netica DNE file"),
    ("lawn.dne", "(yes, no);", "(yes, no)", 44, "end it with a semicolon"),
    ("lawn.dne", "(season, rain)", "(season, TITLE1)", 27, "no variable 'TITLE1'"),
    ("lawn.dne", "0.95,  0.05", "0.95,  @undef", 27, "'@undef' in its table is not a number"),
    ("lawn.dne", "inputs = (, shower)", "delays = ((0), (1))", 20, "time delay"),
    ("lawn.dne", "node rain", "node rain (weather)", 41, "node classes"),
    ("tank.dne", "functable = (0, #1, 20);", "", 3, "Equation to Table"),
    ("tank.dne", "#1, 20", "#1, -1", 10, "no state '-1'"),
    ("tank.dne", "node lamp", "stray node lamp", 13, "expected `name = value;` or a block"),
    ("tank.dne", "node lamp", 'title = "Tank" node lamp', 13, "`title` is not terminated"),
    ("tank.dne", "(#1)", "(#2)", 13, "no state #2"),
    ("tank.dne", "levels = (0, 0, 5, INFINITY);", "", 3, "discretize it"),
    ("ring.uai", "2 2 1\n", "2 1 1\n", 13, "declares 6 cells where its scope has 9"),
    ("ring.uai", "2\t0\t2", "2 0 0", 15, "'0' is listed twice"),
    ("ring.uai", "2 1 1 2", "2 nan 1 2", 15, "factor 2: nan is not a weight"),
    ("lawn.uai", "3 2 1 0", "3 2 1 3", 7, "must be below 3"),
    ("lawn.uai", "3 2 1 0", "3 2 1 0   # grass", 7, "as pyAgrum writes"),
    ("lawn.uai", "12", "11", 12, "declares 11 cells where its scope has 12"),
    ("lawn.uai", "2 0.2 0.8", "2 0.2", 16, "1 numbers where 2"),
    ("lawn.uai", "2 0.2 0.8", "", 12, "truncated"),
    ("lawn.uai", "2 0.2 0.8", "2 0.2 0.8 0", 16, "expected the end of the file, but found '0'"),
    ("lawn.uai", "2 0.2 0.8", "2 1 -1", 16, "-1 is not a weight"),
]


@pytest.mark.parametrize(("sample", "old_text", "new_text", "line", "message"), INVALID_EDITS)
def test_error_reports_file_and_line(tmp_path, sample, old_text, new_text, line, message):
    path = write_edited_sample(tmp_path, sample, old_text, new_text)
    with pytest.raises(BayespplError, match=f"^{re.escape(str(path))}:{line}: .*{message}"):
        load(path)


@pytest.mark.parametrize("extension", [*NAMED_FORMAT_EXTENSIONS, "uai", "dsc", "dne"])
def test_truncated_file_is_rejected(tmp_path, extension):
    content, path = (SAMPLES / f"lawn.{extension}").read_bytes().rstrip(), tmp_path / f"cut.{extension}"
    for length in range(0, len(content), 5):
        path.write_bytes(content[:length])
        try:
            names = set(load(path).variables)
        except BayespplError:
            continue
        # BIF has no end marker, so truncation between blocks leaves a smaller valid network.
        assert (extension, names) == ("bif", {"rain"})


def test_unknown_or_mismatched_extension_is_rejected(tmp_path):
    with pytest.raises(BayespplError, match=r"use one of .*\.bif"):
        load(tmp_path / "lawn.txt")
    (tmp_path / "lawn.xml").write_bytes((SAMPLES / "lawn.xdsl").read_bytes())
    with pytest.raises(BayespplError, match=r"<smile>.* has \.xdsl"):
        load(tmp_path / "lawn.xml")
