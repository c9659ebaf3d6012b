"""Additive decomposition of a log-probability term into summands whose elements have few dependencies."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.shape import Reshape
from pytensor.tensor.variable import TensorVariable

from bayesppl.mcmc.graph.dispatch import IDENTITY_OPS, get_scalar_op_name, is_soft_check, split_conjunction
from bayesppl.mcmc.graph.evaluator import VariableValues

# A tensor and its scalar coefficient, with None for 1.
type WeightedOperand = tuple[TensorVariable, TensorVariable | np.float64 | None]


def split_summands(term: TensorVariable, values: VariableValues, discrete: set[TensorVariable]) -> list[TensorVariable]:
    """Return tensors whose elements have the same total as those of `term`.

    Args:
        term: The tensor to decompose.
        values: The value of every graph variable in any one state, for their sizes.
        discrete: The graph variables that depend on a site.
    """
    if term.owner is None or term not in discrete:
        return [term]
    op, inputs = term.owner.op, term.owner.inputs
    if isinstance(op, CAReduce) and get_scalar_op_name(op) == "Add":
        return split_summands(inputs[0], values, discrete)
    if is_soft_check(op):
        return split_summands(inputs[0], values, discrete) + build_constraint_terms(inputs[1:])
    splits = [
        (operand, coefficient, split_summands(operand, values, discrete))
        for operand, coefficient in _match_linear_combination(term, values, discrete)
    ]
    if all(len(summands) == 1 and summands[0] is operand for operand, _, summands in splits):
        return [term]
    return [
        summand if coefficient is None else summand * coefficient
        for _, coefficient, summands in splits
        for summand in summands
    ]


def _match_linear_combination(
    term: TensorVariable, values: VariableValues, discrete: set[TensorVariable]
) -> list[WeightedOperand]:
    """Return operands whose weighted totals add up to the total of `term`, or [] if its operation is not linear."""
    op, inputs = term.owner.op, term.owner.inputs
    op_name = "" if isinstance(op, CAReduce) else get_scalar_op_name(op)

    def weight_by_broadcast(operand: TensorVariable, sign: int = 1) -> WeightedOperand:
        coefficient = sign * np.size(values[term]) / max(1, np.size(values[operand]))
        return operand, None if coefficient == 1 else np.float64(coefficient)

    if isinstance(op, (Alloc, DimShuffle, Reshape, *IDENTITY_OPS)) or op_name == "Identity":
        return [weight_by_broadcast(inputs[0])]
    if isinstance(op, Join | MakeVector):
        return [(operand, None) for operand in inputs]
    if op_name in ("Add", "Sub", "Neg"):
        *leading, last = inputs
        return [*map(weight_by_broadcast, leading), weight_by_broadcast(last, 1 if op_name == "Add" else -1)]
    varying = [operand for operand in inputs if operand in discrete]
    coefficients = [operand for operand in inputs if operand not in discrete]
    if len(varying) == 1 and coefficients and all(np.size(values[operand]) == 1 for operand in coefficients):
        if op_name == "Mul":
            return [(varying[0], pt.prod([operand.sum() for operand in coefficients]))]
        if op_name == "TrueDiv" and varying[0] is inputs[0]:
            return [(varying[0], np.float64(1) / coefficients[0].sum())]
    return []


def build_constraint_terms(conditions: Sequence[TensorVariable]) -> list[TensorVariable]:
    """Return a log-indicator tensor for each conjunct of `conditions`: 0 where it is true, and -inf elsewhere."""
    return [pt.switch(condition, 0.0, -np.inf) for condition in split_conjunction(conditions)]
