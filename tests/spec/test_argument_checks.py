"""Public functions reject an argument of the wrong type, and name the parameter."""

import numpy as np
import pandas as pd
import pytest

import bayesppl as bp

OFFICE = bp.example("office")
PATH = "sweater.p.Alex.red"

SCENARIO_FUNCTIONS = {
    "solve": bp.solve,
    "Updater": bp.Updater,
    "check": bp.check,
    "compare": lambda scenario: bp.compare(scenario, {}),
    "summarize": lambda scenario: bp.summarize(scenario, {}),
    "explain": bp.explain,
    "sample": bp.sample,
    "to_pymc": bp.to_pymc,
    "save": lambda scenario: bp.save(scenario, "s.yaml"),
    "to_pgmpy": bp.to_pgmpy,
    "to_pyagrum": bp.to_pyagrum,
    "sweep": lambda scenario: bp.sweep(scenario, PATH, [0.5]),
}


@pytest.mark.parametrize("name", SCENARIO_FUNCTIONS)
@pytest.mark.parametrize("argument", ["office.yaml", None, {"variables": {}}])
def test_scenario_argument_type(name, argument):
    with pytest.raises(bp.BayespplError, match=r"^scenario: .*bp\.load"):
        SCENARIO_FUNCTIONS[name](argument)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("^executor: ", lambda: bp.sample(OFFICE, executor=4)),
        ("^executor: ", lambda: bp.check(OFFICE, executor=4)),
        ("^executor: ", lambda: bp.sweep(OFFICE, PATH, [0.5], executor=4)),
        ("^executor: ", lambda: bp.Updater(OFFICE).predict([{"sweater": "red"}], executor=4)),
        ("^progress: ", lambda: bp.sample(OFFICE, progress=True)),
        ("^progress: ", lambda: bp.check(OFFICE, progress=True)),
        ("^progress: ", lambda: bp.sweep(OFFICE, PATH, [0.5], progress=True)),
        ("^index_base: ", lambda: bp.check(OFFICE, index_base=1)),
        ("^path: ", lambda: bp.load(None)),
        ("^path: ", lambda: bp.save_draws({}, 3)),
        ("no example", lambda: bp.example([])),
        ("no variable '1'", lambda: bp.solve(OFFICE).most_probable(1)),
        ("needs a name", lambda: bp.solve(OFFICE)[[]]),
        ("^most: ", lambda: bp.explain(OFFICE, most=-1)),
        ("^report: ", lambda: bp.save_report(OFFICE, "page.html")),
        ("^path: ", lambda: bp.save_report(bp.compare(OFFICE, {"person": [0, 1]}), None)),
        ("^draws: hold none", lambda: bp.summarize(OFFICE, {"other": np.zeros((2, 10))})),
        ("^model: ", lambda: bp.BlockGibbs()),
        ("^vars: ", lambda: bp.BlockGibbs(["person"], model=bp.to_pymc(OFFICE))),
        ("^Scenario: .*from_dict", lambda: bp.Scenario(OFFICE.to_dict())),
        ("no variable '1'", lambda: OFFICE.set(1, 0.5)),
        ("no variable 'nobody'", lambda: OFFICE.get_element_labels("nobody")),
        ("needs a mapping", lambda: OFFICE.observe(np.array([1, 2]))),
    ],
)
def test_invalid_argument(message, call):
    with pytest.raises(bp.BayespplError, match=message):
        call()


def test_repeated_rejects_integer_indexed_series():
    variables = {"rate": {"dist": "Gamma(alpha=1, beta=1)"}, "calls": {"dist": "Poisson(mu=rate)"}}
    scenario, column = bp.Scenario.from_dict({"variables": variables, "ask": "rate"}), pd.Series([3, 5, 2])
    with pytest.raises(bp.BayespplError, match=r"series\.tolist\(\)"):
        scenario.observe({"calls": {"repeated": column}})
    for repeats in (column.tolist(), column.value_counts().to_dict()):
        assert bp.solve(scenario.observe({"calls": {"repeated": repeats}}))["rate"].mean == pytest.approx(11 / 4)


def test_updater_repr_contains_title():
    assert "Who walked past?" in repr(bp.Updater(OFFICE))
