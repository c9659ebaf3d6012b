"""Latent first-order time series as variables that read their previous row."""

from pytensor.tensor import TensorVariable

from bayesppl.pymc_import.distributions import build_distribution
from bayesppl.pymc_import.model_graph import ModelGraph
from bayesppl.pymc_import.scalar_ops import ZERO, UntranslatableError, apply_operator
from bayesppl.pymc_import.static_values import get_op_name
from bayesppl.spec.ir.expressions import Expression, NumericValue, Reference, iter_leaves
from bayesppl.spec.ir.plates import ROW_PLATE, ConstantArray, Plate
from bayesppl.spec.ir.variables import Distribution, ExpressionCPD, ParametricCPD, Variable

SEQUENCE_OPS = ("RandomWalkRV", "AutoRegressiveRV", "MarkovChainRV")

_LOCATION_FAMILIES = {"Normal": "mu", "StudentT": "mu", "Laplace": "mu", "Logistic": "mu", "Cauchy": "alpha"}


def build_sequence(graph: ModelGraph, name: str, tensor: TensorVariable, states: tuple[str, ...]) -> Variable:
    """Translate a random vector in `SEQUENCE_OPS`, whose transitions must be the same at every step."""
    op, op_name, inputs = tensor.owner.op, get_op_name(tensor.owner), tensor.owner.inputs
    plates = (Plate(ROW_PLATE, range(graph.evaluator.compute_shape(tensor)[-1]), is_from_data=True),)
    if tensor.ndim != 1 or plates[0].size < 2 or getattr(op, "ar_order", 1) != 1:
        raise UntranslatableError(f"a batched or higher-order {op_name.removesuffix('RV')}")
    if op_name == "MarkovChainRV":
        return _build_markov_chain(graph, name, tensor, plates, states)
    previous: Expression = NumericValue(Reference(name, (), "previous"))
    if op_name == "RandomWalkRV":
        initial, step = inputs[0], build_distribution(graph, inputs[1], _build_step_plates(plates))
    else:
        coefficients, sigma, initial = inputs[:3]
        intercept = graph.build_expression(coefficients, (), 0) if op.constant_term else ZERO
        step = Distribution("Normal", {"mu": intercept, "sigma": graph.build_expression(sigma, ())})
        previous = apply_operator("*", graph.build_expression(coefficients, (), int(op.constant_term)), previous)
    if (key := _LOCATION_FAMILIES.get(step.family)) is None:
        raise UntranslatableError(f"a RandomWalk with {step.family} steps")
    _require_homogeneous(*step.parameters.values())
    row = Distribution(step.family, {**step.parameters, key: apply_operator("+", previous, step.parameters[key])})
    initial_cpd = ParametricCPD((), (build_distribution(graph, initial, ()),))
    return Variable(name, (), ParametricCPD((), (row,)), plates, initial_cpd)


def _build_step_plates(plates: tuple[Plate]) -> tuple[Plate]:
    return (Plate("~step", range(plates[0].size - 1)),)


def _require_homogeneous(*expressions: Expression) -> None:
    for leaf in (leaf for expression in expressions for leaf in iter_leaves(expression)):
        array = getattr(getattr(leaf, "reference", None), "index", leaf)
        if isinstance(array, ConstantArray) and "~step" in array.plates:
            raise UntranslatableError("a time series whose transitions vary")


def _build_markov_chain(
    graph: ModelGraph, name: str, tensor: TensorVariable, plates: tuple[Plate], states: tuple[str, ...]
) -> Variable:
    """Translate the Markov chain that `to_pymc` builds."""
    initial, transitions = tensor.owner.inputs[-1][0, 0], tensor.owner.inputs[-1][1:]
    indices = range(graph.evaluator.compute_shape(transitions)[-1])
    states, step_plates = states or tuple(map(str, indices)), _build_step_plates(plates)
    rows = tuple(tuple(graph.build_expression(transitions, step_plates, i, j) for j in indices) for i in indices)
    _require_homogeneous(*(cell for row in rows for cell in row))
    initial_cpd = ExpressionCPD((), (tuple(graph.build_expression(initial, (), j) for j in indices),))
    return Variable(name, states, ExpressionCPD((Reference(name, states, "previous"),), rows), plates, initial_cpd)
