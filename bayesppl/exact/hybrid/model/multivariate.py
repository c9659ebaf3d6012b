"""Lowering of multivariate variables to univariate conditionals, by the chain rule.

A MvNormal component is Normal with a mean that is linear in the earlier ones, a Multinomial component is Binomial,
and a Dirichlet vector is a function of independent Beta fractions. The elimination rules then apply unchanged.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import reduce
from itertools import islice

import numpy as np

from bayesppl.errors import build_no_exact_answer_error
from bayesppl.exact.hybrid.model.evaluator import ARRAY_OPERATIONS
from bayesppl.exact.hybrid.model.inlining import (
    MAX_OPERATIONS,
    NAME_SEPARATOR,
    ONE,
    ZERO,
    ElementContext,
    ExpressionInliner,
    build_sum,
    get_stick_node_name,
)
from bayesppl.exact.hybrid.model.nodes import LoweredCPD, Node
from bayesppl.spec.ir.expressions import Constant, Expression, NumericValue, Operation, iter_leaves
from bayesppl.spec.ir.external import get_implementation
from bayesppl.spec.ir.multivariate import SIMPLEX_TOLERANCE
from bayesppl.spec.ir.plates import Plate, compute_coordinates, count_elements
from bayesppl.spec.ir.variables import DeterministicCPD, Distribution, MultivariateCPD, ParametricCPD, Variable

# A float is a constant. Folding floats keeps the factorization of a constant matrix fast.
type _Entry = float | Expression


def lower_multivariate(variable: Variable, node: Node, inliner: ExpressionInliner) -> list[Node]:
    """Return the nodes of a multivariate variable in topological order. `node` has its values, but no CPDs."""
    assert isinstance(variable.cpd, MultivariateCPD)
    return _LOWERINGS[variable.cpd.family](_Components(variable, variable.axes, inliner), node)


class _Components:
    """Expressions in the context of a node whose elements run over the variable's plates and then over `axes[-1]`."""

    def __init__(self, variable: Variable, axes: tuple[Plate, ...], inliner: ExpressionInliner) -> None:
        assert isinstance(variable.cpd, MultivariateCPD)
        self.variable, self.cpd, self.inliner, self.size = variable, variable.cpd, inliner, variable.shape[-1]
        self.rows = np.arange(count_elements(axes)) // axes[-1].size if variable.plates else np.asarray(0)
        self.context = ElementContext(axes, self.rows, compute_coordinates(variable.plates, self.rows), None)

    def inline_entries(self, entries: Sequence[Expression]) -> list[Expression]:
        self.inliner.operation_count = -len(entries)
        return [self.inliner.inline_expression(entry, self.context) for entry in entries]

    def read_component(self, component: int) -> Expression:
        indices = np.asarray(self.rows * self.size + component)
        return self.inliner.gather_node(self.variable.name, self.context.node_plate, indices, self.context)

    def build_cpd(self, family: str, **parameters: _Entry) -> LoweredCPD:
        arguments = {name: _convert_to_expression(value) for name, value in parameters.items()}
        if any(next(islice(iter_leaves(item), MAX_OPERATIONS, None), None) for item in arguments.values()):
            raise build_no_exact_answer_error(
                f"the parameters of {self.variable.name} are too large to factorize (the limit is "
                f"{MAX_OPERATIONS:,} operations for a component)"
            )
        return LoweredCPD(ParametricCPD((), (Distribution(family, arguments),)))


def _convert_to_expression(entry: _Entry) -> Expression:
    return Constant(Fraction(entry)) if isinstance(entry, float) else entry


def _convert_to_entry(expression: Expression) -> _Entry:
    return float(expression.value) if isinstance(expression, Constant) else expression


def _apply_operator(name: str, *operands: _Entry) -> _Entry:
    """Build an operation, with constants folded and identity elements dropped."""
    if all(isinstance(operand, float) for operand in operands):
        value = float(get_implementation(ARRAY_OPERATIONS, name)(*operands))
        return value if np.isfinite(value) else Operation("/", (ZERO, ZERO))
    left, right = operands[0], operands[-1]
    if (name == "*" and 0.0 in operands) or (name == "/" and left == 0.0):
        return 0.0
    if (name in ("+", "-") and right == 0.0) or (name in ("*", "/") and right == 1.0):
        return left
    if (name == "+" and left == 0.0) or (name == "*" and left == 1.0):
        return right
    return Operation(name, tuple(map(_convert_to_expression, operands)))


def _subtract_multiple(row: list[_Entry], factor: _Entry, other: list[_Entry]) -> list[_Entry]:
    if factor == 0.0:
        return row
    return [_apply_operator("-", a, _apply_operator("*", factor, b)) for a, b in zip(row, other, strict=True)]


def _compute_innovations(name: str, matrix: list[list[_Entry]]) -> tuple[list[list[_Entry]], list[_Entry]]:
    """Return a unit lower triangular B and scales, such that B (x - mu) has independent entries with those scales.

    `matrix` is the parameter `name` of a MvNormal. A scale is invalid wherever `matrix` is.
    """
    size = len(matrix)
    if name == "tau":
        for pivot in reversed(range(size)):
            for row in range(pivot):
                factor = _apply_operator("/", matrix[pivot][row], matrix[pivot][pivot])
                matrix[row] = _subtract_multiple(matrix[row][:pivot], factor, matrix[pivot][:pivot])
        weights = [
            [_apply_operator("/", entry, matrix[row][row]) for entry in matrix[row][:row]] for row in range(size)
        ]
        return weights, [_apply_operator("/", 1.0, _apply_operator("sqrt", matrix[row][row])) for row in range(size)]
    weights = [[float(row == column) for column in range(size)] for row in range(size)]
    for pivot in range(size):
        for row in range(pivot + 1, size):
            factor = _apply_operator("/", matrix[row][pivot], matrix[pivot][pivot])
            weights[row][: pivot + 1] = _subtract_multiple(
                weights[row][: pivot + 1], factor, weights[pivot][: pivot + 1]
            )
            if name == "cov":
                matrix[row][pivot + 1 :] = _subtract_multiple(
                    matrix[row][pivot + 1 :], factor, matrix[pivot][pivot + 1 :]
                )
    diagonal = [matrix[row][row] for row in range(size)]
    return weights, [_apply_operator("abs" if name == "chol" else "sqrt", entry) for entry in diagonal]


def _lower_normal(components: _Components, node: Node) -> list[Node]:
    size, parameters = components.size, components.cpd.parameters
    (matrix_name,) = parameters.keys() - {"mu"}
    means, entries = (
        [*map(_convert_to_entry, components.inline_entries(parameters[key]))] for key in ("mu", matrix_name)
    )
    weights, scales = _compute_innovations(matrix_name, [entries[row * size : (row + 1) * size] for row in range(size)])
    deviations = [_apply_operator("-", components.read_component(index), mean) for index, mean in enumerate(means)]
    cpds = []
    for index in range(size):
        products = [_apply_operator("*", weights[index][earlier], deviations[earlier]) for earlier in range(index)]
        shift = build_sum([term for term in products if not isinstance(term, float)])
        mean = _apply_operator("-", means[index], _convert_to_entry(shift))
        cpds.append(components.build_cpd("Normal", mu=mean, sigma=scales[index]))
    return [replace(node, cpds=tuple(cpds), component_count=size)]


def _lower_multinomial(components: _Components, node: Node) -> list[Node]:
    (total,) = components.inline_entries(components.cpd.parameters["n"])
    counts = [components.read_component(index) for index in range(components.size - 1)]
    cpds = []
    for index, fraction in enumerate(_build_fractions(components, components.cpd.parameters["p"])):
        remainder = Operation("-", (total, build_sum(counts[:index]))) if index else total
        cpds.append(components.build_cpd("Binomial", n=remainder, p=fraction))
    return [replace(node, cpds=tuple(cpds), component_count=components.size)]


def _build_fractions(components: _Components, entries: Sequence[Expression]) -> list[Expression]:
    """Return each probability divided by the sum of it and the later ones. The last is 1, or 2 if they are invalid."""
    selections = [entry.operands for entry in entries if isinstance(entry, Operation) and entry.name == "where"]
    if len(selections) == len(entries) and len({operands[0] for operands in selections}) == 1:
        (condition,) = components.inline_entries(selections[0][:1])
        sides = (_build_fractions(components, [operands[side] for operands in selections]) for side in (1, 2))
        return [a if a == b else Operation("where", (condition, a, b)) for a, b in zip(*sides, strict=True)]
    if sticks := _match_dirichlet_vector(components, entries):
        return [*sticks, ONE]
    probabilities = components.inline_entries(entries)
    numbers = [item.value for item in probabilities if isinstance(item, Constant) and item.value >= 0]
    if len(numbers) == len(entries) and abs(float(sum(numbers)) - 1) <= SIMPLEX_TOLERANCE:
        return [*(Constant(number and number / sum(numbers[k:])) for k, number in enumerate(numbers[:-1])), ONE]
    fractions: list[Expression] = []
    for index, probability in enumerate(probabilities[:-1]):
        ratio = Operation("/", (probability, build_sum(probabilities[index:])))
        fractions.append(Operation("where", (probability, ratio, ZERO)))
    total, tolerance = build_sum(probabilities), Fraction(SIMPLEX_TOLERANCE)
    is_valid = Operation(">=", (probabilities[-1], ZERO))
    for comparison, bound in ((">=", 1 - tolerance), ("<=", 1 + tolerance)):
        is_valid = Operation("and", (is_valid, Operation(comparison, (total, Constant(bound)))))
    return [*fractions, Operation("where", (is_valid, ONE, Constant(Fraction(2))))]


def _match_dirichlet_vector(components: _Components, entries: Sequence[Expression]) -> list[Expression] | None:
    """Return the stick-breaking fractions if `entries` are the components of one Dirichlet vector, in order."""
    references = [entry.reference for entry in entries if isinstance(entry, NumericValue)]
    inliner, context, size = components.inliner, components.context, len(entries)
    if len(references) < size or len({reference.name for reference in references}) > 1:
        return None
    parent = inliner.scenario.variables.get(references[0].name)
    if parent is None or not inliner.has_sticks(parent) or parent.event_shape != (size,):
        return None
    rows = np.asarray(context.get_input_indices(references[0]) // size)
    if any((context.get_input_indices(item) != rows * size + index).any() for index, item in enumerate(references)):
        return None
    return inliner.gather_sticks(parent, rows, context)


def _lower_dirichlet(components: _Components, node: Node) -> list[Node]:
    variable, size, inliner = components.variable, components.size, components.inliner
    name = get_stick_node_name(variable.name)
    sticks = _Components(variable, (*variable.plates, Plate(name, range(size - 1))), inliner)
    concentrations = sticks.inline_entries(components.cpd.parameters["a"])
    suffix_sums = (
        reduce(lambda a, b: _apply_operator("+", a, b), map(_convert_to_entry, later))
        if all(isinstance(item, Constant) for item in later)
        else build_sum(later)
        for later in (concentrations[index:] for index in range(1, size))
    )
    cpds = tuple(sticks.build_cpd("Beta", alpha=a, beta=b) for a, b in zip(concentrations, suffix_sums, strict=False))
    vectors = node.known_values.reshape(-1, size)
    remainders = np.cumsum(vectors[:, ::-1], axis=1)[:, :0:-1]
    known_values = (vectors[:, :-1] / remainders).ravel()
    nodes = [Node(name, cpds, known_values, sticks.context.node_plate, component_count=size - 1)]
    if len(observed := remainders[~np.isnan(remainders)]):
        # The density of a vector is that of its fractions divided by the remainders: a uniform density for each.
        jacobian_name = f"{variable.name}{NAME_SEPARATOR}jacobian"
        cpd = sticks.build_cpd("Uniform", lower=0.0, upper=inliner.intern_column(observed))
        nodes.append(Node(jacobian_name, (cpd,), observed / 2, jacobian_name))
    else:
        nodes[0] = replace(nodes[0], table_shape=vectors.shape)
    values = (
        inliner.inline_stick_product(variable, np.asarray(components.rows * size + index), components.context)
        for index in range(size)
    )
    value_cpds = tuple(LoweredCPD(DeterministicCPD(value)) for value in values)
    return [*nodes, replace(node, cpds=value_cpds, known_values=np.full(node.size, np.nan), component_count=size)]


_LOWERINGS: dict[str, Callable[[_Components, Node], list[Node]]] = {
    "MvNormal": _lower_normal,
    "Multinomial": _lower_multinomial,
    "Dirichlet": _lower_dirichlet,
}
