"""EM estimates match closed forms and brute-force enumeration."""

from itertools import product

import numpy as np
import pytest

import bayesppl as bp
from bayesppl.preprocess import parameter_learning
from bayesppl.preprocess.pipeline import preprocess_scenario
from bayesppl.spec.ir.variables import DirichletCPD
from tests import bnlearn

BINARY = {"states": ["y", "n"]}
PAIR = {"a": BINARY, "b": {**BINARY, "given": "a"}}


def make_scenario(variables, **counts):
    """Build a scenario with cases: `y_=3` is three cases with the first variable y and the second missing."""
    cases = [
        {name: cell for name, cell in zip(variables, cells, strict=True) if cell != "_"} | {"count": count}
        for cells, count in counts.items()
    ]
    return bp.Scenario.from_dict({"variables": variables, "cases": cases})


def get_fitted_table(scenario, name):
    return preprocess_scenario(scenario).variables[name].cpd.values


def test_missing_child_uses_complete_counts():
    scenario = make_scenario(PAIR, yy=3, yn=1, ny=1, nn=4, y_=6)
    assert get_fitted_table(scenario, "b")[:, 0] == pytest.approx([3 / 4, 1 / 5], abs=1e-8)


def test_missing_parent_matches_closed_form():
    """The joint is P(b), from all cases, times P(a | b), from the complete ones."""
    scenario = make_scenario(PAIR, yy=3, yn=1, ny=1, nn=4, _y=10, _n=1)
    joint = np.array([[3 / 4, 1 / 5], [1 / 4, 4 / 5]]) * [14 / 20, 6 / 20]
    assert list(bp.solve(scenario).joint("a", "b").values()) == pytest.approx(joint.ravel(), abs=1e-8)
    assert bp.solve(scenario.observe({"b": "y"}))["a"]["y"] == pytest.approx(3 / 4, abs=1e-8)
    assert bp.solve(scenario.do({"a": "n"}).asking(["b"]))["b"]["y"] == pytest.approx(joint[1, 0] / joint[1].sum())


def test_latent_class_is_recovered_deterministically():
    prior, conditionals = np.array([0.3, 0.7]), np.array([[0.9, 0.2], [0.8, 0.1], [0.7, 0.4]])
    counts = {
        "_" + "".join(cells): 1000
        * prior
        @ np.where(np.c_[list(cells)] == "y", conditionals, 1 - conditionals).prod(axis=0)
        for cells in product("yn", repeat=3)
    }
    variables = {"class": BINARY} | {name: {**BINARY, "given": "class"} for name in "abc"}
    scenario = make_scenario(variables, **counts)
    order = get_fitted_table(scenario, "class").argsort()
    assert get_fitted_table(scenario, "class")[order] == pytest.approx(prior, abs=1e-5)
    assert np.array([get_fitted_table(scenario, name)[order, 0] for name in "abc"]) == pytest.approx(
        conditionals, abs=1e-5
    )
    assert (get_fitted_table(make_scenario(variables, **counts), "a") == get_fitted_table(scenario, "a")).all()


def test_fixed_noisy_or_informs_parent():
    """P(effect) = 0.1 + 0.45 p, so a frequency of 0.28 gives p = 0.4."""
    effect = {**BINARY, "noisy_or": {"causes": {"a": 0.5}, "leak": 0.1}}
    assert get_fitted_table(make_scenario({"a": BINARY, "b": effect}, _y=28, _n=72), "a")[0] == pytest.approx(
        0.4, abs=1e-6
    )


def test_dirichlet_table_enters_em_unchanged():
    scenario = make_scenario(
        {"a": {**BINARY, "dirichlet": {"y": 1e9, "n": 3e9}}, "b": PAIR["b"]}, yy=3, yn=1, _y=5, ny=1, nn=4
    )
    fixed = make_scenario({"a": {**BINARY, "p": {"y": 0.25}}, "b": PAIR["b"]}, yy=3, yn=1, _y=5, ny=1, nn=4)
    assert isinstance(preprocess_scenario(scenario).variables["a"].cpd, DirichletCPD)
    assert get_fitted_table(scenario, "b") == pytest.approx(get_fitted_table(fixed, "b"), abs=1e-6)


def test_continuous_parent_must_be_decoupled():
    variables = {"a": {**BINARY, "p": {"y": "bias"}}, "b": PAIR["b"], "bias": {"dist": "Beta(alpha=1, beta=1)"}}
    assert get_fitted_table(make_scenario(variables, yy_=3, yn_=1, nn_=1, y__=2), "b")[0, 0] == pytest.approx(3 / 4)
    with pytest.raises(bp.BayespplError, match="a: EM works with tables only"):
        preprocess_scenario(make_scenario(variables, yy_=3, nn_=1, _y_=2))


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"yy": 2, "y_": 1}, "no case observes a=n"),
        ({"yy": 2, "n_": 1}, "no case observes a=n"),
        ({"yy": 2, "_n": 1}, "no case observes a=n"),
        ({"y_": 2, "n_": 1}, "no case observes it or any of its descendants"),
    ],
)
def test_unobserved_row_suggests_dirichlet(counts, message):
    with pytest.raises(bp.BayespplError, match=f"b: {message}.*dirichlet"):
        bp.solve(make_scenario(PAIR, **counts))


def test_impossible_case():
    variables = {"a": BINARY, "b": {**BINARY, "given": "a", "is": {"y": "y", "n": "y"}}}
    with pytest.raises(bp.ImpossibleEvidenceError, match="this case impossible: b=n"):
        bp.solve(make_scenario(variables, yy=1, _n=1))


def test_fitted_tables_have_no_exact_fractions():
    with pytest.raises(bp.NoExactAnswerError, match="omit `fractions`"):
        bp.solve(make_scenario(PAIR, yy=1, nn=1, _y=1), fractions=True)


def test_em_runs_once_per_network(monkeypatch):
    runs, learn_tables = [], parameter_learning.learn_tables
    monkeypatch.setattr(parameter_learning, "learn_tables", lambda scenario: runs.append(1) or learn_tables(scenario))
    scenario = make_scenario(PAIR, yy=2, nn=1, _y=1)
    assert (
        preprocess_scenario(scenario.observe({"b": "y"})).network
        is preprocess_scenario(scenario.do({"a": "n"})).network
    )
    assert len(runs) == 1


def test_estimate_is_fixed_point_of_enumerated_em():
    true_network = bnlearn.load_network("survey")
    frame = bnlearn.sample_with_missing_values(
        true_network, list(true_network.variables), 3000, 0.3, np.random.default_rng(0)
    )
    variables = {
        name: {"states": list(v.states), "given": list(v.parents)} for name, v in true_network.variables.items()
    }
    fitted = preprocess_scenario(bp.Scenario.from_dict({"variables": variables}).with_cases(frame)).variables
    axes = {name: [list(fitted).index(item) for item in (*v.parents, name)] for name, v in fitted.items()}
    joint = np.einsum(*[item for name, v in fitted.items() for item in (v.cpd.values, axes[name])], range(6))
    expected = np.zeros_like(joint)
    for codes in zip(*[frame[name].cat.codes for name in fitted], strict=True):
        cell_slice = tuple(slice(None) if code < 0 else code for code in codes)
        expected[cell_slice] += joint[cell_slice] / joint[cell_slice].sum()
    for name, variable in fitted.items():
        counts = np.einsum(expected, range(6), axes[name])
        assert variable.cpd.values == pytest.approx(counts / counts.sum(axis=-1, keepdims=True), abs=1e-5)
