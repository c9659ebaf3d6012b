"""`build_scenario` defines the same scenario as the equivalent spec, and rejects the same errors."""

import json
import pickle
from fractions import Fraction

import numpy as np
import pytest

import bayesppl as bp
from bayesppl.spec.builder import build_scenario
from bayesppl.spec.ir.expressions import Constant, NumericValue, Operation, Reference, StateLookup
from bayesppl.spec.ir.variables import (
    DeterministicCPD,
    DirichletCPD,
    Distribution,
    ExpressionCPD,
    NoisyOrCPD,
    ParametricCPD,
    TabularCPD,
    UnfittedCPD,
    Variable,
)
from bayesppl.spec.parser.cpt_arrays import TableEntry
from bayesppl.spec.parser.expressions import ParsedExpression

COLOR = Reference("color", ("red", "green", "blue"))
SIZE = NumericValue(Reference("size"))
BOOLEAN_STATES = ("yes", "no")


def make_constant(value):
    return Constant(Fraction(value))


def make_operation(name, *operands):
    return Operation(name, operands)


def make_parametric(name, family, **parameters):
    return Variable(name, (), ParametricCPD((), (Distribution(family, parameters),)))


def make_deterministic(expression, states=()):
    return Variable("x", states, DeterministicCPD(expression))


def make_tabular(weights, given=(), states=BOOLEAN_STATES):
    return Variable("x", states, TabularCPD(given, np.array(weights), np.array(weights)))


PARENTS = [
    TableEntry("color", COLOR.states, (), np.array([0.5, 0.25, 0.25])),
    make_parametric("size", "Normal", mu=make_constant(3), sigma=make_constant(2)),
]


def test_linear_gaussian_posterior_without_text_parsing(monkeypatch):
    """size ~ N(3, 4) and y ~ N(1 - size / 2, 1), so y = 2 gives a posterior of N(1/2, 2)."""
    monkeypatch.delattr(ParsedExpression, "from_text")
    mean = make_operation("+", make_constant(1), make_operation("*", make_constant("-1/2"), SIZE))
    scenario = build_scenario([make_parametric("y", "Normal", mu=mean), *PARENTS], title="Title", description="Text")
    marginal = bp.solve(scenario.observe({"y": 2}))["size"]
    assert (marginal.mean, marginal.sd**2) == pytest.approx((0.5, 2))
    assert (scenario.title, scenario.description) == ("Title", "Text")


@pytest.mark.parametrize(
    ("expression", "expected_text", "expected_mean"),
    [
        (make_operation("*", make_constant("1/3"), SIZE), "1 / 3 * size", 1),
        (make_operation("-", SIZE, make_operation("-", make_constant("0.1"), SIZE)), "size - (0.1 - size)", 5.9),
        (make_operation("*", make_operation("**", make_constant(-2), make_constant(2)), SIZE), "(-2) ** 2 * size", 12),
        (make_operation(">", SIZE, make_constant(3)), "(size > 3) * 1", 0.5),
        (
            make_operation("+", SIZE, StateLookup(COLOR, (Fraction(0), Fraction(1), Fraction(7)))),
            'size + ((color == "green") + 7 * (color == "blue"))',
            5,
        ),
    ],
)
def test_expression_serialization(expression, expected_text, expected_mean):
    scenario = build_scenario([*PARENTS, make_deterministic(expression)])
    spec = json.loads(json.dumps(scenario.to_dict()))
    assert spec["variables"]["x"] == {"is": expected_text}
    assert bp.solve(scenario)["x"].mean == pytest.approx(expected_mean)
    for copy in (bp.Scenario.from_dict(spec), pickle.loads(pickle.dumps(scenario))):
        assert copy.variables["x"].cpd.expression == scenario.variables["x"].cpd.expression


@pytest.mark.parametrize("name", ["wait time", "and", "lambda", "2nd", "größe", "exp", "_0"])
def test_name_quoting_round_trip(name):
    variables = [make_parametric(name, "Normal"), make_deterministic(NumericValue(Reference(name)))]
    assert bp.Scenario.from_dict(build_scenario(variables).to_dict()).variables["x"].parents == (name,)


@pytest.mark.parametrize("name", ["office", "rain", "coin_beta", "umbrella"])
def test_example_rebuilt_from_records(name):
    original = bp.example(name)
    spec = original.to_dict()
    rebuilt = build_scenario(reversed(list(original.variables.values())))
    if "data" in spec:
        rebuilt = rebuilt.with_data(spec["data"])
    rebuilt = rebuilt.observe(spec.get("observe"))
    for scenario in (rebuilt, bp.Scenario.from_dict(rebuilt.to_dict())):
        assert bp.solve(scenario).log_evidence == pytest.approx(bp.solve(original).log_evidence)


def test_table_axes_match_by_state_name():
    reversed_color = Reference("color", COLOR.states[::-1])
    scenario = build_scenario([*PARENTS, make_tabular([[1, 3], [1, 1], [1, 0]], (reversed_color,))])
    assert scenario.variables["x"].cpd.fractions[:, 0].tolist() == [1, Fraction(1, 2), Fraction(1, 4)]


def test_noisy_or_dirichlet_and_learned_tables():
    cause = Reference("cause", BOOLEAN_STATES)
    scenario = build_scenario(
        [
            Variable("cause", BOOLEAN_STATES, UnfittedCPD(())),
            Variable("effect", BOOLEAN_STATES, NoisyOrCPD((cause,), (Fraction(1, 3),), Fraction(1, 10))),
            Variable("coin", BOOLEAN_STATES, DirichletCPD((), np.array([1.0, 1.0]), np.array([2.0, 0.0]))),
        ]
    ).with_cases([{"cause": "yes", "count": 1}, {"cause": "no", "count": 3}])
    for copy in (scenario, bp.Scenario.from_dict(scenario.to_dict())):
        posterior = bp.solve(copy)
        assert posterior["effect"]["no"] == pytest.approx(0.9 * (1 - 1 / 12))
        assert posterior["coin"]["yes"] == pytest.approx(3 / 4)


def test_inferred_attributes_are_recomputed():
    variable = make_parametric("x", "Binomial", n=make_constant(4), p=make_constant("1/2"))
    built = build_scenario([variable]).variables["x"]
    assert (built.is_integer, built.support) == (True, range(5))


def test_boolean_variable_from_numeric_expression():
    lookup = StateLookup(COLOR, (Fraction(0), Fraction(1), Fraction(1)))
    scenario = build_scenario([*PARENTS, make_deterministic(lookup, BOOLEAN_STATES)])
    assert scenario.variables["x"].cpd.values[:, 0].tolist() == [0, 1, 1]


def test_set_parameter_of_record():
    scenario = build_scenario(PARENTS)
    assert scenario.get("size.dist.sigma") == 2
    assert bp.solve(scenario.set("size.dist.mu", 7))["size"].mean == pytest.approx(7)


def make_nested_expression(depth, operator_name, arity):
    expression = SIZE
    for _ in range(depth):
        expression = Operation(operator_name, (expression,) * arity)
    return expression


@pytest.mark.parametrize(
    ("variable", "definition"),
    [
        (make_parametric("x", "Normal", sigma=make_constant(-1)), {"dist": "Normal(sigma=-1)"}),
        (make_parametric("x", "Norml"), {"dist": "Norml()"}),
        (make_parametric("x", "Beta", alpha=make_constant(1)), {"dist": "Beta(alpha=1)"}),
        (make_deterministic(NumericValue(Reference("sise"))), {"is": "sise"}),
        (make_deterministic(NumericValue(Reference("color"))), {"is": "color"}),
        (make_deterministic(NumericValue(Reference("x"))), {"is": "x"}),
        (make_deterministic(NumericValue(Reference("row", kind="row"))), {"is": "row"}),
        (make_deterministic(make_operation("log", make_constant(0))), {"is": "log(0)"}),
        (make_deterministic(make_nested_expression(200, "neg", 1)), {"is": "-" * 200 + "size"}),
        (make_deterministic(make_nested_expression(50, "+", 2)), {"is": "size+" * 3000 + "1"}),
        (make_tabular([-1, 2]), {"counts": {"yes": -1, "no": 2}}),
        (make_tabular([np.nan, 1]), {"counts": {"yes": np.nan, "no": 1}}),
        (
            Variable("x", BOOLEAN_STATES, ExpressionCPD((), ((make_constant(1), make_constant(1)),))),
            {"p": {"yes": 1, "no": 1}},
        ),
    ],
)
def test_error_matches_equivalent_spec(variable, definition):
    spec = build_scenario(PARENTS).to_dict()
    spec["variables"]["x"] = definition
    with pytest.raises(bp.BayespplError) as expected:
        bp.Scenario.from_dict(spec, "model.net")
    with pytest.raises(bp.BayespplError) as actual:
        build_scenario([*PARENTS, variable], origin="model.net", lines={"x": 7})
    assert str(actual.value) == str(expected.value).replace("model.net:", "model.net:7:")


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        (make_deterministic(make_operation("sine", SIZE)), "there is no operator 'sine'"),
        (make_deterministic(make_operation("+", SIZE)), r"needs 2 operand\(s\), but has 1"),
        (make_deterministic(make_operation("+", SIZE, 1)), "a value of type int"),
        (make_deterministic(StateLookup(COLOR, (Fraction(1),))), r"one number per state of color \(3\), but has 1"),
        (make_deterministic(NumericValue(Reference("a`b"))), "contains a backtick"),
        (make_tabular([0.5, 0.5], (COLOR,)), r"has the shape \(2,\), but .* need \(3, 2\)"),
        (Variable("x", (), ParametricCPD((COLOR,), (Distribution("Normal", {}),))), r"states \(3\), but has 1"),
        (Variable("x", BOOLEAN_STATES, ExpressionCPD((), ((SIZE,),))), r"one cell per state \(2\), but has 1"),
        (Variable("x", BOOLEAN_STATES, NoisyOrCPD((COLOR,), (), Fraction(0))), "one strength per cause"),
        (Variable("x", BOOLEAN_STATES, NoisyOrCPD((COLOR, COLOR), (1, 1), 0)), "'color' is listed twice"),
        (Variable("x", (), "Normal()"), "cpd is of type str"),
        (PARENTS[1], "'size' is listed twice"),
        ({"x": {}}, "give a Variable or a TableEntry"),
    ],
)
def test_malformed_record(variable, message):
    with pytest.raises(bp.BayespplError, match=message):
        build_scenario([*PARENTS, variable])
