"""Parsing, constant folding and tabulation of expressions."""

import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayesppl as bp
from bayesppl.spec.ir.variables import DeterministicCPD, ExpressionCPD

DIE = {"states": [1, 2, 3, 4, 5, 6], "counts": 1}


def parse_variable(definition, **other_variables):
    return bp.Scenario.from_dict({"variables": {"x": definition, **other_variables}}).variables["x"]


def evaluate_constant(text):
    return parse_variable({"is": text}).cpd.expression.value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("0.1 + 0.2", Fraction(3, 10)),
        ("-2**2 + 2**-1", Fraction(-7, 2)),
        ("10 - 4 - 3", 3),
        ("12 / 4 / 3 + 50%", Fraction(3, 2)),
        ("where(1 < 2 < 3, 5, 1/0)", 5),
        ("where(1 < 3 < 2 or not 1, 5, 6)", 6),
        ("(2 and 3) + (0 or 4) + (2 == 2) + (2 != 2)", 3),
        ("abs(-3) * sqrt(4) + logistic(0) + log(exp(2))", Fraction(17, 2)),
        ("logistic(-2)", pytest.approx(1 / (1 + math.e**2))),
    ],
)
def test_arithmetic(text, value):
    assert evaluate_constant(text) == value


TEXTS_WITH_VALUES = st.recursive(
    st.integers(0, 9).map(lambda n: (str(n), Fraction(n))),
    lambda inner: st.one_of(
        st.builds(lambda left, right: (f"({left[0]} - {right[0]})", left[1] - right[1]), inner, inner),
        st.builds(lambda left, right: (f"{left[0]}*{right[0]}", left[1] * right[1]), inner, inner),
        inner.map(lambda operand: (f"(-{operand[0]}/7)", -operand[1] / 7)),
    ),
    max_leaves=12,
)


@given(TEXTS_WITH_VALUES)
def test_arithmetic_is_exact(text_with_value):
    text, expected = text_with_value
    assert evaluate_constant(text) == expected


def test_keyword_and_quoted_identifiers():
    other_variables = {
        "lambda": {"dist": "Exponential()"},
        "wait time": {"dist": "Normal()"},
        "größe": {"dist": "Normal()"},
    }
    assert parse_variable({"is": "lambda * `wait time` + größe"}, **other_variables).parents == tuple(other_variables)


def test_finite_sum_is_tabulated():
    total = parse_variable({"is": "a + b"}, a=DIE, b={"dist": "DiscreteUniform(lower=1, upper=6)"})
    assert total.states == tuple(map(str, range(2, 13)))
    assert total.cpd.values.sum(axis=(0, 1)).tolist() == [1, 2, 3, 4, 5, 6, 5, 4, 3, 2, 1]


def test_states_are_compared_by_name():
    equality = parse_variable({"is": "a == b"}, a={"counts": {"u": 1, "v": 1}}, b={"counts": {"w": 1, "v": 1, "u": 1}})
    assert equality.states == ("yes", "no")
    assert equality.cpd.values[..., 0].tolist() == [[0, 0, 1], [0, 1, 0]]


def test_boolean_value_ignores_state_order():
    conjunction = parse_variable(
        {"is": "a and not b"}, a={"counts": {"no": 1, "yes": 1}}, b={"counts": {"yes": 1, "no": 1}}
    )
    assert conjunction.cpd.values[..., 0].tolist() == [[0, 0], [0, 1]]


def test_cells_over_finite_inputs_are_tabulated():
    rows = {"u": {"h": "die / 6"}, "v": {"h": 0.5}}
    flip = parse_variable({"states": ["h", "t"], "given": "g", "p": rows}, die=DIE, g={"counts": {"u": 1, "v": 1}})
    assert flip.parents == ("g", "die")
    assert flip.cpd.fractions[..., 0].tolist() == [[Fraction(k, 6) for k in range(1, 7)], [Fraction(1, 2)] * 6]
    with pytest.raises(bp.BayespplError, match="x, given die=6: t: -0.2 is not a probability"):
        parse_variable({"states": ["h", "t"], "p": {"h": "die / 5"}}, die=DIE)


def test_continuous_input_prevents_tabulation():
    other_variables = {"bias": {"dist": "Beta(alpha=1, beta=1)"}, "n": {"dist": "Poisson(mu=2)"}}
    assert isinstance(parse_variable({"states": ["h", "t"], "p": {"h": "bias"}}, **other_variables).cpd, ExpressionCPD)
    assert isinstance(parse_variable({"is": "bias > 0.5"}, **other_variables).cpd, DeterministicCPD)
    assert parse_variable({"is": "2 * n + (bias > 0.5)"}, **other_variables).is_integer
    assert not parse_variable({"is": "n / 2"}, **other_variables).is_integer
