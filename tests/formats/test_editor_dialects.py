"""What the files of Hugin, GeNIe, Netica and JavaBayes hold besides plain tables."""

from fractions import Fraction

import numpy as np
import pytest

import bayesppl as bp
from bayesppl.formats import dne, net, uai, xdsl
from bayesppl.formats.unsupported import UNSUPPORTED_FORMATS
from tests.formats.lawn import SAMPLES, assert_same_network, build_lawn_scenario, write_edited_sample


def test_xmlbif_before_version_3_varies_child_slowest():
    assert_same_network(bp.load(SAMPLES / "lawn_old.xml"), build_lawn_scenario())


@pytest.mark.parametrize(
    ("body", "expected", "warning"),
    [
        ("data = (1 2 4);", [1, 2, 4], "normalized as in Hugin"),
        ("model_nodes = (); model_data = ( );", [1, 1, 1], "read as uniform"),
        ("", [1, 1, 1], "read as uniform"),
    ],
)
def test_net_table_is_completed_as_in_hugin(caplog, body, expected, warning):
    scenario = net.parse_network(f'node A {{ states = ("a" "b" "c"); }} potential (A) {{ {body} }}', "f")
    assert list(bp.solve(scenario, fractions=True)["A"].values()) == [Fraction(k, sum(expected)) for k in expected]
    assert warning in caplog.text


@pytest.mark.parametrize("data", ["0 0", "2 -1", "inf 1", "nan 1"])
def test_net_row_without_positive_sum_is_rejected(data):
    with pytest.raises(bp.BayespplError, match="^f:1: A"):
        net.parse_network(f'node A {{ states = ("a" "b"); }} potential (A) {{ data = ({data}); }}', "f")


def test_noisy_max_without_strengths_keeps_state_order(tmp_path):
    path = write_edited_sample(tmp_path, "gates.xdsl", "<strengths>1 2 0 0 1</strengths>", "")
    table = bp.load(path).variables["damage"].cpd.values
    # With the strengths 1 2 0, the parameter rows belong to the states 1, 2 and 0.
    np.testing.assert_allclose(table, bp.load(SAMPLES / "gates.xdsl").variables["damage"].cpd.values[[1, 2, 0]])


def test_xdsl_equations_match_closed_form_moments():
    posterior = bp.solve(bp.load(SAMPLES / "equations.xdsl"))
    assert (posterior["heat"].mean, posterior["heat"].sd ** 2) == pytest.approx((3 - 2 / 3 + 8, 36 + 1 + 4))
    assert posterior["fuel"].mean == pytest.approx(0.25 * 1 + 0.75 * 5)
    assert (posterior["loss"].mean, posterior["loss"].sd) == pytest.approx((-3, 2))


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("y=Normal(0,1)*Normal(0,1)", "multiplies two random terms"),
        ("y=Exp(Normal(0,1))", "random term inside a function"),
        ("y=1+Uniform(0,1)", "Uniform inside an expression"),
        ("y=Triangular(0,1,2)", "uses Triangular with 3"),
        ("y=Normal(0)", "with 2 argument"),
        ("y=-x^2", "add brackets"),
        ("y=x^2^3", "add brackets"),
        ("y=z", "z, which is not a parent"),
        ("y=x+", "not a complete expression"),
        ("y=__import__('os')", 'contains "\'"'),
        ("x=1", "must begin with `y=`"),
    ],
)
def test_xdsl_equation_without_translation_is_rejected(equation, message):
    text = f"""<smile><nodes><equation id="x"><definition>x=Normal(0,1)</definition></equation>
    <equation id="y"><parents>x</parents><definition>{equation}</definition></equation></nodes></smile>"""
    with pytest.raises(bp.BayespplError, match=f"^f:2: y: .*{message}"):
        xdsl.parse_network(text.encode(), "f")


def test_dne_levels_and_function_tables():
    posterior = bp.solve(bp.load(SAMPLES / "tank.dne"))
    assert posterior["valve"] == pytest.approx({"0": 0.2, "2.5": 0.3, "10": 0.5})
    assert posterior["flow"] == pytest.approx({"0": 0.2, "0 to 5": 0.3, "5 to infinity": 0.5})
    assert posterior["lamp"] == pytest.approx({"0": 0.45, "1": 0.55})


def test_dne_findings_and_impossible_rows_are_reported(caplog):
    text = """bnet n { node a { states = (x, y); probs = (1, 0); evidence = x; };
    node b { states = (x, y); parents = (a); probs = ((0.2, 0.8), (@imposs, @imposs)); }; };"""
    scenario = dne.parse_network(text, "f")
    assert (scenario.evidence, scenario.variables["b"].cpd.values.tolist()) == ({}, [[0.2, 0.8], [0.5, 0.5]])
    assert "findings saved on a are ignored" in caplog.text and "b: rows marked as impossible" in caplog.text


def test_uai_markov_tables_vary_last_variable_fastest():
    posterior = bp.solve(bp.load(SAMPLES / "ring.uai"))
    joint = 0.5 * np.einsum(
        "ab,cb,ac,d->abcd", [[1, 2, 3], [4, 5, 0]], [[1, 1, 2], [3, 1, 1]], [[2, 1], [1, 2]], [1, 1]
    )
    assert posterior.evidence_probability == pytest.approx(joint.sum())
    assert posterior.joint_tables([("0", "1", "2", "3")])[0] == pytest.approx(joint / joint.sum())


def test_uai_unnormalized_rows_become_factors(caplog):
    posterior = bp.solve(uai.parse_network("BAYES 2 2 2 2 1 0 2 0 1 2 0.5 0.5 4 0 0 0.6 1.4", "f"))
    assert (posterior["0"], posterior["1"]) == ({"0": 0, "1": 1}, pytest.approx({"0": 0.3, "1": 0.7}))
    assert posterior.evidence_probability == pytest.approx(1)
    assert "read as the factors of a Markov network" in caplog.text


@pytest.mark.parametrize("extension", UNSUPPORTED_FORMATS)
def test_unsupported_format_is_named(extension):
    with pytest.raises(
        bp.BayespplError, match=rf"^model\{extension.upper()}: \w.* format \(\{extension}\) is not supp"
    ):
        bp.load(f"model{extension.upper()}")


def test_unsupported_xml_format_is_named_by_root_element(tmp_path):
    (tmp_path / "model.xml").write_text("<ProbModelXML/>")
    with pytest.raises(bp.BayespplError, match="OpenMarkov"):
        bp.load(tmp_path / "model.xml")


@pytest.mark.parametrize("extension", ["dsc", "dne"])
def test_read_only_format_is_not_written(tmp_path, extension):
    with pytest.raises(bp.BayespplError, match="can be read but not written"):
        bp.save(build_lawn_scenario(), tmp_path / f"lawn.{extension}")
