"""Every back end implements every declared operator, and the declared properties hold."""

import math
from fractions import Fraction
from importlib import import_module
from itertools import product

import numpy as np
import pytest

import bayesppl as bp
from bayesppl.exact.hybrid.model.evaluator import ARRAY_OPERATIONS
from bayesppl.spec.ir.expressions import NumericValue, Operation, Reference
from bayesppl.spec.ir.external import EXTERNAL_KEY
from bayesppl.spec.ir.operators import OPERATORS
from bayesppl.spec.parser import constant_folding
from bayesppl.spec.parser.ir_syntax import build_syntax_tree

IMPLEMENTATION_TABLES = {
    "constant folding": ("bayesppl.spec.parser.constant_folding", "OPERATIONS"),
    "array evaluator": ("bayesppl.exact.hybrid.model.evaluator", "ARRAY_OPERATIONS"),
    "rational evaluator": ("bayesppl.exact.hybrid.queries.rational_evaluator", "OPERATIONS"),
    "interval arithmetic": ("bayesppl.exact.hybrid.model.intervals", "INTERVAL_OPERATIONS"),
    "PyMC model builder": ("bayesppl.mcmc.model.expressions", "OPERATIONS"),
}
SAMPLE_VALUES = [Fraction(value) for value in ("-3", "-1", "-1/2", "0", "1/4", "1", "2")]

parametrize_operator = pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)


def evaluate_on_domain(operator):
    """Return the folded result for each tuple of sample operands in the operator's domain."""
    operand_values = [[value for value in SAMPLE_VALUES if value in constraint] for constraint in operator.domain]
    return {operands: constant_folding.OPERATIONS[operator.name](*operands) for operands in product(*operand_values)}


@pytest.mark.parametrize("backend", IMPLEMENTATION_TABLES)
def test_implementation_table_is_complete(backend):
    module_name, table_name = IMPLEMENTATION_TABLES[backend]
    assert getattr(import_module(module_name), table_name).keys() - {EXTERNAL_KEY} == OPERATORS.keys()


@parametrize_operator
def test_declared_properties_hold(operator):
    assert len(operator.domain) == len(operator.monotonicity) == operator.arity
    results = evaluate_on_domain(operator)
    assert all(map(math.isfinite, results.values()))
    assert (set(results.values()) == {0, 1}) == operator.is_boolean
    integer_results = [
        result
        for operands, result in results.items()
        if all(operand.denominator == 1 for operand in operands[operator.condition_count :])
    ]
    assert all(result % 1 == 0 for result in integer_results) == operator.preserves_integers
    for (operands, result), (index, sign) in product(results.items(), enumerate(operator.monotonicity)):
        for larger_value in (value for value in SAMPLE_VALUES if value > operands[index]):
            larger_operands = (*operands[:index], larger_value, *operands[index + 1 :])
            assert sign * (results.get(larger_operands, result) - result) >= 0


@parametrize_operator
def test_array_evaluator_matches_constant_folding(operator):
    results = evaluate_on_domain(operator)
    actual = ARRAY_OPERATIONS[operator.name](*np.array(list(results), dtype=float).T)
    np.testing.assert_allclose(actual, np.array(list(results.values()), dtype=float), rtol=1e-14)


@parametrize_operator
def test_parser_accepts_operator(operator):
    names = ["a", "b", "c"][: operator.arity]
    operation = Operation(operator.name, tuple(Operation("exp", (NumericValue(Reference(name)),)) for name in names))
    variables = {name: {"dist": "Normal()"} for name in names} | {"x": {"is": build_syntax_tree(operation).text}}
    variable = bp.Scenario.from_dict({"variables": variables}).variables["x"]
    assert variable.cpd.expression == operation
    assert bool(variable.states) == operator.is_boolean
