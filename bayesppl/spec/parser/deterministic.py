"""Type inference and tabulation for deterministic variables."""

from collections.abc import Callable

import numpy as np

from bayesppl.spec.ir.expressions import Constant, Expression, Operation, Reduction, StateLookup
from bayesppl.spec.ir.plates import ConstantArray
from bayesppl.spec.ir.variables import DeterministicCPD, TabularCPD, collect_inputs
from bayesppl.spec.limits import MAX_CELLS
from bayesppl.spec.parser import constant_folding
from bayesppl.spec.parser.numbers import serialize_number


def tabulate_deterministic_cpd(
    cpd: DeterministicCPD, states: tuple[str, ...]
) -> tuple[tuple[str, ...], TabularCPD | DeterministicCPD]:
    """Convert `cpd` to a table if its inputs are finite, and return the variable's states and CPD.

    A numeric variable then gets its possible values, in increasing order, as states.
    """
    inputs = collect_inputs(cpd)
    if not constant_folding.can_fold(cpd) or not (inputs or states):
        return states, cpd
    values = [
        constant_folding.evaluate_assignment(cpd.expression, assignment)
        for assignment in constant_folding.enumerate_assignments(inputs)
    ]
    support = [1, 0] if states else sorted(set(values))
    if len(values) * len(support) > MAX_CELLS:
        return states, cpd
    index_by_value = {value: index for index, value in enumerate(support)}
    weights = np.zeros((len(values), len(support)))
    weights[np.arange(len(values)), [index_by_value[value] for value in values]] = 1
    table = TabularCPD.from_weights(inputs, weights.reshape(*constant_folding.get_cardinalities(inputs), -1))
    return states or tuple(str(serialize_number(value)) for value in support), table


def is_integer_valued(expression: Expression, is_integer_variable: Callable[[str], bool]) -> bool:
    """Return whether `expression` takes integer values only, given that property for each variable name."""
    if isinstance(expression, Constant):
        return expression.value.denominator == 1
    if isinstance(expression, ConstantArray):
        return not (expression.values % 1).any()
    if isinstance(expression, Reduction):
        return is_integer_valued(expression.operand, is_integer_variable)
    if isinstance(expression, StateLookup):
        return all(number.denominator == 1 for number in expression.numbers)
    if not isinstance(expression, Operation):
        return expression.reference.kind == "row" or is_integer_variable(expression.reference.name)
    operator = expression.operator
    operands = expression.operands[operator.condition_count :]
    return operator.is_boolean or (
        operator.preserves_integers and all(is_integer_valued(operand, is_integer_variable) for operand in operands)
    )
