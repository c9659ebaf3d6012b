import json

import numpy as np
import pytest

import bayesppl as bp
from tests.formats.lawn import SAMPLES, write_edited_sample

OIL_FILES = ["oil.net", "oil.xdsl", "oil.xml", "oil.dne"]


def assert_is_oil_diagram(scenario):
    """P(oil | closed) is (0.05, 0.09, 0.1) / 0.24, so drilling then yields 21 / 0.24 = 87.5."""
    assert scenario.open_decisions == ["Test", "Drill"]
    assert scenario.variables["Drill"].cpd.information == ("Seismic", "Test")
    tested = scenario.do({"Test": "yes"}).observe({"Seismic": "closed"})
    assert bp.solve(tested).expected_utilities == pytest.approx({"yes": 77.5, "no": -10})
    assert bp.solve(tested.do({"Drill": "yes"}))["Profit"].mean == pytest.approx(87.5)
    assert bp.solve(scenario.do({"Drill": "yes"})).expected_utilities == pytest.approx({"yes": 10, "no": 20})


@pytest.mark.parametrize("sample", OIL_FILES)
def test_expected_utilities_match_hand_calculation(sample):
    assert_is_oil_diagram(bp.load(SAMPLES / sample))


@pytest.mark.parametrize(
    ("sample", "extension"),
    [
        *(("oil.net", extension) for extension in ("net", "xdsl", "xml", "yaml")),
        ("oil.xdsl", "xdsl"),
        ("oil.xdsl", "json"),
    ],
)
def test_round_trip_preserves_diagram(tmp_path, sample, extension):
    bp.save(bp.load(SAMPLES / sample), tmp_path / f"saved.{extension}")
    assert_is_oil_diagram(bp.load(tmp_path / f"saved.{extension}"))


@pytest.mark.parametrize(
    ("sample", "extension", "message"),
    [
        ("oil.net", "bif", "which is a decision"),
        ("oil.net", "uai", "which is a decision"),
        ("oil.xdsl", "net", "Total, which is a utility given by an expression"),
    ],
)
def test_unrepresentable_node_is_rejected(tmp_path, sample, extension, message):
    with pytest.raises(bp.BayespplError, match=message):
        bp.save(bp.load(SAMPLES / sample), tmp_path / f"saved.{extension}")


def test_multi_attribute_expression_is_evaluated_jointly(tmp_path):
    path = write_edited_sample(
        tmp_path, "oil.xdsl", "<weights>-2 1</weights>", "<expression>Max(Profit,Cost)</expression>"
    )
    assert bp.solve(bp.load(path).do({"Test": "yes"})).expected_utilities == pytest.approx({"yes": 57.5, "no": 5})


@pytest.mark.parametrize("seed", range(10))
def test_expected_utilities_match_pyagrum(tmp_path, seed):
    gum = pytest.importorskip("pyagrum")
    rng, diagram = np.random.default_rng(seed), gum.InfluenceDiagram()
    names = ["c0", "c1", "decision", "c2", "c3", "c4", "c5"]
    for index, name in enumerate(names):
        variable = gum.LabelizedVariable(name, name, int(rng.integers(2, 5)))
        diagram.addDecisionNode(variable) if name == "decision" else diagram.addChanceNode(variable)
        for parent in ["c1"] if name == "decision" else rng.permutation(names[:index])[:2].tolist():
            diagram.addArc(parent, name)
        if name != "decision":
            table = diagram.cpt(name)
            table.fillWith(
                rng.dirichlet([1] * variable.domainSize(), table.domainSize() // variable.domainSize()).ravel().tolist()
            )
    for name, parents in {"u0": ["c5", "decision", "c0"], "u1": rng.permutation(names)[:2].tolist()}.items():
        diagram.addUtilityNode(gum.LabelizedVariable(name, name, 1))
        for parent in parents:
            diagram.addArc(parent, name)
        diagram.utility(name).fillWith(rng.uniform(-100, 100, diagram.utility(name).domainSize()).tolist())
    gum.saveID(diagram, str(tmp_path / "peer.bifxml"))
    scenario = bp.load(tmp_path / "peer.bifxml")
    bp.save(scenario, tmp_path / "saved.bifxml")
    actual = bp.solve(scenario.observe({"c1": "1"})).expected_utilities
    # pyAgrum writes six digits, so only the diagram that it reads back agrees to full precision.
    for reference, tolerance in ((diagram, 1e-3), (gum.loadID(str(tmp_path / "saved.bifxml")), 1e-9)):
        for option, expected_utility in actual.items():
            engine = gum.ShaferShenoyLIMIDInference(reference)
            engine.setEvidence({"c1": "1", "decision": option})
            engine.makeInference()
            assert expected_utility == pytest.approx(engine.MEU()["mean"], abs=tolerance)


def test_weighted_sum_of_many_utilities_needs_no_joint_distribution():
    variables = {"d": {"decision": ["a", "b"]}, "total": {"utility": " + ".join(f"{k} * u{k}" for k in range(30))}}
    for k in range(30):
        variables[f"c{k}"] = {"given": "d", "counts": {"a": {"x": 1, "y": 1}, "b": {"x": 1, "y": 3}}}
        variables[f"u{k}"] = {"given": f"c{k}", "utility": {"x": 4, "y": 0}}
    posterior = bp.solve(bp.Scenario.from_dict({"variables": variables}))
    assert posterior.expected_utilities == pytest.approx({"a": 2 * 435, "b": 435})


def test_option_that_contradicts_evidence_is_left_out():
    posterior = bp.solve(bp.load(SAMPLES / "oil.net").do({"Drill": "yes"}).observe({"Seismic": "closed"}))
    assert posterior.expected_utilities == pytest.approx({"yes": 77.5})
    assert "The evidence is impossible under no." in repr(posterior)


def test_solve_command_lists_options(cli):
    arguments = ["solve", str(SAMPLES / "oil.net"), "--do", "Drill=yes"]
    rows = [line.split() for line in cli(*arguments).out.splitlines()]
    assert ["yes", "10", "-10", "20"] in rows and ["no", "20", "0", "20"] in rows
    assert json.loads(cli(*arguments, "--json").out)["expected_utilities"] == pytest.approx({"yes": 10, "no": 20})


def test_open_decisions_are_rejected():
    scenario = bp.load(SAMPLES / "oil.net")
    with pytest.raises(bp.BayespplError, match="decisions Test, Drill are open.*--do Test=yes"):
        bp.solve(scenario)
    with pytest.raises(bp.BayespplError, match="Drill is a decision.*set it with `do`"):
        scenario.observe({"Drill": "yes"})
    calls = [
        bp.explain,
        lambda scenario: bp.solve(scenario).joint("Oil", "Seismic"),
        lambda scenario: bp.solve(scenario).draw_arrays(10, np.random.default_rng(0)),
        lambda scenario: bp.Updater(scenario).predict([{"Seismic": "closed"}]),
        lambda scenario: bp.sweep(scenario, "Oil.p.dry", [0.1, 0.2]),
    ]
    for call in calls:
        with pytest.raises(bp.BayespplError, match="the decision Drill is open"):
            call(scenario.do({"Test": "yes"}))


def test_utility_expression_reads_continuous_variable():
    variables = {
        "size": {"decision": ["small", "large"]},
        "demand": {"given": "size", "dist": {"small": "Normal(mu=3, sigma=1)", "large": "Normal(mu=5, sigma=1)"}},
        "revenue": {"utility": "2 * demand"},
        "rent": {"given": "size", "utility": {"small": -1, "else": "-9/2"}},
    }
    posterior = bp.solve(bp.Scenario.from_dict({"variables": variables}))
    assert posterior.expected_utilities == pytest.approx({"small": 5, "large": 5.5})


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ({"decision": "yes"}, "`decision` needs its options"),
        ({"decision": ["a"], "states": ["a"]}, "remove `states`"),
        ({"decision": ["a"], "utility": 1}, "has both `decision` and `utility`"),
        ({"utility": "x == 'a'"}, "a utility must be a number"),
        ({"given": "x", "utility": {"a": 1}}, "no row for x=b"),
        ({"given": "x", "utility": {"a": 1, "b": "high"}}, "x=b: needs a number"),
        ({"given": "n", "utility": 1}, "n is numeric"),
        ({"given": ["x", *(f"w{k}" for k in range(13))], "utility": 1}, "16,384 cells, over the limit"),
    ],
)
def test_invalid_definition_is_rejected(definition, message):
    variables = {name: {"p": {"a": 0.5, "b": 0.5}} for name in ("x", *(f"w{k}" for k in range(13)))}
    with pytest.raises(bp.BayespplError, match=message):
        bp.Scenario.from_dict({"variables": {**variables, "n": {"dist": "Binomial(n=2, p=0.5)"}, "y": definition}})
