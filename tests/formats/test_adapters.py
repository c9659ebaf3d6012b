"""Interoperability with pyAgrum and pgmpy. pgmpy has no build for Python 3.15, so its tests use importorskip."""

import sys
import warnings

import numpy as np
import pytest

from bayesppl.errors import BayespplError
from bayesppl.formats.adapters import from_pgmpy, from_pyagrum, to_pgmpy, to_pyagrum
from bayesppl.formats.linear_gaussian import extract_linear_gaussians
from bayesppl.formats.registry import load, write_scenario
from bayesppl.formats.xdsl import MAX_PYAGRUM_VERSION
from bayesppl.spec.scenario import Scenario
from tests.formats.lawn import SAMPLES, WET_PROBABILITIES, assert_same_network, build_lawn_scenario

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # From its SWIG bindings.
    import pyagrum

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

# P(season, rain, grass=wet), with axes (season, rain).
JOINT_PROBABILITIES = np.array([0.5, 0.3, 0.2])[:, None] * [0.2, 0.8] * WET_PROBABILITIES
SEASON_POSTERIOR = JOINT_PROBABILITIES.sum(axis=1) / JOINT_PROBABILITIES.sum()
PGMPY_FORMATS = {"bif": "BIF", "xml": "XMLBIF", "net": "NET", "xdsl": "XDSL"}


def query_pyagrum(network):
    return pyagrum.getPosterior(network, evs={"grass": "wet"}, target="season").toarray()


def query_pgmpy(model):
    inference = pytest.importorskip("pgmpy.inference").VariableElimination(model)
    factor = inference.query(["season"], {"grass": "wet"}, show_progress=False)
    return [factor.get_value(season=state) for state in ("spring", "summer", "winter")]


@pytest.fixture(params=["pgmpy", "pyagrum"])
def adapter(request):
    """The export, import and query functions of one library."""
    if request.param == "pyagrum":
        return to_pyagrum, from_pyagrum, query_pyagrum
    pytest.importorskip("pgmpy")
    return to_pgmpy, from_pgmpy, query_pgmpy


@pytest.mark.parametrize("extension", ["bif", "bifxml", "net"])
def test_pyagrum_file_round_trip(tmp_path, extension):
    write_scenario(build_lawn_scenario(), tmp_path / f"bayesppl.{extension}")
    network = pyagrum.loadBN(str(tmp_path / f"bayesppl.{extension}"))
    np.testing.assert_allclose(query_pyagrum(network), SEASON_POSTERIOR, atol=1e-7)
    pyagrum.saveBN(network, str(tmp_path / f"pyagrum.{extension}"))
    assert_same_network(load(tmp_path / f"pyagrum.{extension}"), build_lawn_scenario(), 1e-6)


def write_pyagrum_xdsl(directory, version):
    """Write the lawn network in pyAgrum's row order: the first parent, season, varies fastest."""
    path = directory / "pyagrum.xdsl"
    path.write_text(f"""<smile id="Lawn"><nodes>
        <cpt id="rain"><state id="yes"/><state id="no"/><probabilities>0.2 0.8</probabilities></cpt>
        <cpt id="season"><state id="spring"/><state id="summer"/><state id="winter"/>
          <probabilities>0.5 0.3 0.2</probabilities></cpt>
        <cpt id="grass"><state id="wet"/><state id="dry"/><parents>season rain</parents>
          <probabilities>0.9 0.1  0.7 0.3  0.95 0.05  0.3 0.7  0.1 0.9  0.4 0.6</probabilities></cpt>
        </nodes><extensions><genie app="aGrUM {version}"/></extensions></smile>""")
    return path


@pytest.mark.parametrize("version", ["2.1.0", "3.3.1"])
def test_xdsl_from_known_pyagrum_version_uses_reversed_order(tmp_path, caplog, version):
    assert_same_network(load(write_pyagrum_xdsl(tmp_path, version)), build_lawn_scenario())
    assert "pyAgrum's order" in caplog.text


@pytest.mark.parametrize("version", ["3.4.0", "3.10.0", "9.0.0"])
def test_xdsl_from_unknown_pyagrum_version_is_rejected(tmp_path, version):
    with pytest.raises(BayespplError, match="save it from pyAgrum as BIF"):
        load(write_pyagrum_xdsl(tmp_path, version))


def test_xdsl_from_installed_pyagrum_is_never_misread(tmp_path):
    path = tmp_path / "pyagrum.xdsl"
    pyagrum.saveBN(to_pyagrum(build_lawn_scenario()), str(path))
    if tuple(map(int, pyagrum.__version__.split(".")[:2])) <= MAX_PYAGRUM_VERSION:
        assert_same_network(load(path), build_lawn_scenario(), 1e-6)
    else:
        with pytest.raises(BayespplError, match="save it from pyAgrum as BIF"):
            load(path)


def test_uai_from_pyagrum_is_rejected(tmp_path):
    pyagrum.saveBN(to_pyagrum(build_lawn_scenario()), str(tmp_path / "pyagrum.uai"))
    with pytest.raises(BayespplError, match="save it from pyAgrum as BIF"):
        load(tmp_path / "pyagrum.uai")


def test_uai_from_pgmpy_is_rejected(tmp_path):
    readwrite = pytest.importorskip("pgmpy.readwrite")
    readwrite.UAIWriter(to_pgmpy(build_lawn_scenario())).write(str(tmp_path / "pgmpy.uai"))
    with pytest.raises(BayespplError, match="as pgmpy writes UAI"):
        load(tmp_path / "pgmpy.uai")


@pytest.mark.parametrize(("extension", "format_name"), PGMPY_FORMATS.items())
def test_pgmpy_file_round_trip(tmp_path, extension, format_name):
    readwrite = pytest.importorskip("pgmpy.readwrite")
    write_scenario(build_lawn_scenario(), tmp_path / f"bayesppl.{extension}")
    model = getattr(readwrite, f"{format_name}Reader")(str(tmp_path / f"bayesppl.{extension}")).get_model()
    np.testing.assert_allclose(query_pgmpy(model), SEASON_POSTERIOR)
    getattr(readwrite, f"{format_name}Writer")(model).write(str(tmp_path / f"pgmpy.{extension}"))
    assert_same_network(load(tmp_path / f"pgmpy.{extension}"), build_lawn_scenario(), 1e-8)


def test_object_round_trip_preserves_posterior(caplog, adapter):
    export_network, import_network, query_network = adapter
    network = export_network(build_lawn_scenario().observe({"rain": "no"}))
    assert "the evidence (rain=no)" in caplog.text
    np.testing.assert_allclose(query_network(network), SEASON_POSTERIOR)
    assert_same_network(import_network(network), build_lawn_scenario())
    assert import_network(network).title == "Lawn"


def test_object_round_trip_preserves_special_names(adapter):
    export_network, import_network, _ = adapter
    rows = {"<5": {"only": 1}, "1": {"only": 1}, "0": {"only": 1}}
    scenario = Scenario.from_dict(
        {"variables": {"1": {"counts": {"<5": 1, "1": 2, "0": 4}}, "a/b, é": {"given": "1", "p": rows}}}
    )
    assert_same_network(import_network(export_network(scenario)), scenario)


def test_export_rejects_hybrid_network(adapter):
    export_network, _, _ = adapter
    with pytest.raises(BayespplError, match="fuel, which is a numeric variable"):
        export_network(load(SAMPLES / "boiler.net"))


@pytest.mark.parametrize("import_network", [from_pgmpy, from_pyagrum])
def test_import_rejects_wrong_type(import_network):
    with pytest.raises(BayespplError, match="but was given a str"):
        import_network("lawn.bif")


def test_pyagrum_range_and_interval_labels_become_states():
    network = pyagrum.fastBN("a[1,3]->c{u|v}<-b[0,0.5,1]")
    network.cpt("c")[{"a": 2, "b": 0}] = [0.125, 0.875]
    variables = from_pyagrum(network).variables
    assert (variables["a"].states, variables["b"].states) == (("1", "2", "3"), ("[0;0.5[", "[0.5;1]"))
    row = tuple({"a": 2, "b": 0}[parent] for parent in variables["c"].parents)
    assert variables["c"].cpd.values[row].tolist() == [0.125, 0.875]


def test_pyagrum_aggregator_becomes_table():
    network = pyagrum.fastBN("a;b")
    network.addOR(pyagrum.LabelizedVariable("either", "", 2))
    network.addArc("a", "either")
    network.addArc("b", "either")
    assert from_pyagrum(network).variables["either"].cpd.values[..., 1].tolist() == [[0, 1], [1, 1]]


def build_pgmpy_model(parent_states_in_child, edges=((0, "b"),)):
    cpd_class = pytest.importorskip("pgmpy.factors.discrete").TabularCPD
    model = pytest.importorskip("pgmpy.models").DiscreteBayesianNetwork(edges)
    model.add_nodes_from([0, "b"])
    model.add_cpds(
        cpd_class(0, 2, [[0.5], [0.5]], state_names={0: [True, False]}),
        cpd_class("b", 2, [[0.1, 0.7], [0.9, 0.3]], [0], [2], state_names={"b": [1, 2], 0: parent_states_in_child}),
    )
    return model


def test_pgmpy_rows_match_by_state_name():
    variables = from_pgmpy(build_pgmpy_model([False, True])).variables
    assert (variables["0"].states, variables["b"].states) == (("true", "false"), ("1", "2"))
    assert variables["b"].cpd.values[:, 0].tolist() == [0.7, 0.1]


def test_inconsistent_pgmpy_model_is_rejected():
    with pytest.raises(BayespplError, match="same state_names"):
        from_pgmpy(build_pgmpy_model(["x", "y"]))
    with pytest.raises(BayespplError, match=r"parents \[0\] but the graph has \[\]"):
        from_pgmpy(build_pgmpy_model([True, False], edges=()))
    with pytest.raises(BayespplError, match="c has no CPD"):
        from_pgmpy(build_pgmpy_model([True, False], edges=[(0, "b"), (0, "c")]))


@pytest.mark.parametrize("parent", ["x 1", "not", "a.p"])
def test_pgmpy_linear_gaussian_round_trip(parent):
    pytest.importorskip("pgmpy")
    variables = {parent: {"dist": "Normal(mu=1, sigma=2)"}, "y": {"dist": f"Normal(mu=3 - 0.5 * `{parent}`, sigma=3)"}}
    model = to_pgmpy(Scenario.from_dict({"variables": variables}))
    mean, covariance = model.to_joint_gaussian()
    np.testing.assert_allclose(mean, [1, 2.5])
    np.testing.assert_allclose(covariance, [[4, -2], [-2, 10]])
    assert extract_linear_gaussians(from_pgmpy(model).variables["y"]) == [({"": 3, parent: -0.5}, 9)]


def test_pgmpy_nonfinite_coefficient_is_rejected():
    pytest.importorskip("pgmpy")
    model = to_pgmpy(Scenario.from_dict({"variables": {"x": {"dist": "Normal(mu=0, sigma=1)"}}}))
    model.get_cpds("x").beta[0] = np.inf
    with pytest.raises(BayespplError, match="from_pgmpy: x: the parameter value inf is out of range"):
        from_pgmpy(model)


def test_missing_library_error_has_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyagrum", None)
    with pytest.raises(BayespplError, match="pip install pyagrum"):
        to_pyagrum(build_lawn_scenario())
