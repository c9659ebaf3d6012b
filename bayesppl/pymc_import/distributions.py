"""The conditional distribution of one PyMC random variable as an IR record."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import product

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayesppl.pymc_import.families import CONVERTERS
from bayesppl.pymc_import.model_graph import ModelGraph
from bayesppl.pymc_import.scalar_ops import UntranslatableError
from bayesppl.pymc_import.static_values import get_op_name
from bayesppl.spec.ir.expressions import Expression, Reference
from bayesppl.spec.ir.families import TRUNCATION_KEYS
from bayesppl.spec.ir.plates import Plate
from bayesppl.spec.ir.variables import Distribution, ExpressionCPD, MultivariateCPD, TabularCPD, Variable

MAX_TABLE_CELLS = 1_000_000
# The exact side factorizes a random covariance symbolically, which is slower than PyTensor's graph beyond this size.
MAX_RANDOM_COVARIANCE_SIZE = 4

# The family, and the keyword and rank of each of the Op's parameters.
MULTIVARIATE_PARAMETERS = {
    "MvNormalRV": ("MvNormal", {"mu": 1, "cov": 2}),
    "DirichletRV": ("Dirichlet", {"a": 1}),
    "MultinomialRV": ("Multinomial", {"n": 0, "p": 1}),
}


def build_distribution(
    graph: ModelGraph, tensor: TensorVariable, axes: Sequence[Plate], *core_position: int
) -> Distribution:
    """Translate a univariate random variable, or the slice of it at `core_position` along its last axis."""
    node, op_name = tensor.owner, get_op_name(tensor.owner)
    bounds: Sequence[TensorVariable] = ()
    if op_name == "TruncatedNormalRV":
        op_name, (*parameters, lower, upper) = "NormalRV", node.op.dist_params(node)
        bounds = lower, upper
    elif op_name == "TruncatedRV":
        base_node = node.op.base_rv_op.make_node(*node.inputs[:-2])
        op_name, parameters, bounds = get_op_name(base_node), base_node.op.dist_params(base_node), node.inputs[-2:]
    elif op_name in CONVERTERS:
        parameters = node.op.dist_params(node)
    if op_name not in CONVERTERS:
        raise UntranslatableError(f"the distribution {op_name.removesuffix('RV')}")

    def translate_parameter(parameter: TensorVariable) -> Expression:
        return graph.build_expression(pt.atleast_1d(parameter) if core_position else parameter, axes, *core_position)

    distribution = CONVERTERS[op_name](*map(translate_parameter, parameters))
    limits = {
        key: translate_parameter(bound)
        for key, bound in zip(TRUNCATION_KEYS, bounds, strict=False)
        if graph.evaluator.is_random(bound) or not np.isinf(graph.evaluator.compute_value(bound)).all()
    }
    if op_name == "DiracDeltaRV" and not tensor.dtype.startswith("float"):
        return Distribution("DiscreteUniform", dict.fromkeys(("lower", "upper"), distribution.parameters["c"]))
    if limits:
        return Distribution(f"Truncated[{distribution.family}]", {**distribution.parameters, **limits})
    return distribution


def build_multivariate(graph: ModelGraph, name: str, tensor: TensorVariable, axes: tuple[Plate, ...]) -> Variable:
    """Translate a random variable in `MULTIVARIATE_PARAMETERS`."""
    family, ranks = MULTIVARIATE_PARAMETERS[get_op_name(tensor.owner)]
    tensors, size = tensor.owner.op.dist_params(tensor.owner), axes[-1].size
    if family == "MvNormal" and size > MAX_RANDOM_COVARIANCE_SIZE and graph.evaluator.is_random(tensors[1]):
        raise UntranslatableError(f"an MvNormal with a random covariance of size {size}")
    parameters = {
        keyword: tuple(
            graph.build_expression(parameter, axes[:-1], *position) for position in product(range(size), repeat=rank)
        )
        for (keyword, rank), parameter in zip(ranks.items(), tensors, strict=True)
    }
    return Variable(name, (), MultivariateCPD(family, parameters), axes[:-1], event_plate=axes[-1])


def build_categorical(
    graph: ModelGraph, name: str, probabilities: TensorVariable, axes: tuple[Plate, ...], states: tuple[str, ...] = ()
) -> Variable:
    """Return a variable whose state index has `probabilities`. Its states default to those indices."""
    states = states or tuple(map(str, range(graph.evaluator.compute_shape(probabilities)[-1])))
    if not axes and (table := _tabulate_probabilities(graph, probabilities, len(states))):
        return Variable(name, states, table)
    cells = tuple(graph.build_expression(probabilities, axes, state) for state in range(len(states)))
    return Variable(name, states, ExpressionCPD((), (cells,)), axes)


def _list_scalar_states(record: Variable | None) -> tuple[str, ...]:
    if record is None or record.axes:
        return ()
    return ("0", "1") if {row.family for row in record.distributions} == {"Bernoulli"} else record.states


def _tabulate_probabilities(graph: ModelGraph, probabilities: TensorVariable, state_count: int) -> TabularCPD | None:
    """Tabulate `probabilities` over its parents, if they are finite scalars and each row is valid."""
    sizes = [len(_list_scalar_states(graph.records.get(parent))) for parent in graph.find_parents([probabilities])]
    if not sizes or not 0 < math.prod(sizes) * state_count <= MAX_TABLE_CELLS:
        return None
    with suppress(UntranslatableError):
        records, function = graph.build_function(probabilities, is_stabilized=False)
        given = tuple(Reference(record.name, _list_scalar_states(record)) for record in records)
        shape = [len(parent.states) for parent in given]
        weights = function(np.indices(shape).reshape(len(shape), -1).T).reshape(*shape, state_count)
        if (weights >= 0).all() and np.isclose(weights.sum(axis=-1), 1).all():
            return TabularCPD.from_weights(given, weights)
    return None
