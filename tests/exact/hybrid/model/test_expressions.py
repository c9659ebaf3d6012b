"""Interval bounds and affine forms of expressions, against direct evaluation."""

from fractions import Fraction
from itertools import product

import numpy as np
import pytest

from bayesppl.exact.hybrid.model.affine import extract_affine, is_affine
from bayesppl.exact.hybrid.model.evaluator import ARRAY_OPERATIONS
from bayesppl.exact.hybrid.model.interval_arithmetic import INTERVAL_OPERATIONS, Enclosure
from bayesppl.spec.ir.expressions import Constant, NumericValue, Operation, Reference
from bayesppl.spec.ir.operators import OPERATORS, Monotonicity

INTERVALS = [
    Enclosure(*ends)
    for ends in [(-3.0, -0.5), (-1.0, 2.0), (0.0, 1.0), (2.0, 2.0), (0.5, 4.0), (-1.0, -1.0), (3.0, 3.0)]
]
X, Y, C = (NumericValue(Reference(name)) for name in "xyc")
TWO = Constant(Fraction(2))


def build_operation(name, *operands):
    return Operation(name, operands)


@pytest.mark.parametrize("name", OPERATORS)
def test_interval_operation_encloses_values(name):
    operator = OPERATORS[name]
    for operands in product(INTERVALS, repeat=operator.arity):
        with np.errstate(all="ignore"):
            values = ARRAY_OPERATIONS[name](*np.meshgrid(*(np.linspace(*operand, 7) for operand in operands)))
            bounds = INTERVAL_OPERATIONS[name](*operands)
        finite_values = values[np.isfinite(values)]
        assert ((bounds.low <= finite_values) & (finite_values <= bounds.high)).all()
        if Monotonicity.NONE not in operator.monotonicity and not np.isnan(values).any():
            assert bounds == (values.min(), values.max())


def test_affine_coefficients():
    # where(c, 2 * x - y, 2) / c + -x, at c = 4
    difference = build_operation("-", build_operation("*", TWO, X), Y)
    quotient = build_operation("/", build_operation("where", C, difference, TWO), C)
    expression = build_operation("+", quotient, build_operation("neg", X))
    leaves = {X: {X.reference: 1.0, None: 0.0}, Y: {Y.reference: 1.0, None: 0.0}, C: {None: 4.0}, TWO: {None: 2.0}}
    assert is_affine(expression, [X.reference, Y.reference])
    assert extract_affine(expression, leaves.get) == {X.reference: -0.5, Y.reference: -0.25, None: 0.0}


@pytest.mark.parametrize("operands", [("*", X, Y), ("/", C, X), ("exp", X), ("where", X, C, TWO), ("**", X, TWO)])
def test_nonlinear_operation_is_not_affine(operands):
    assert not is_affine(build_operation(*operands), [X.reference, Y.reference])
    assert is_affine(build_operation(*operands), [])
