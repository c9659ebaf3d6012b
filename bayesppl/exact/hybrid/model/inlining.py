"""Translation of the spec's expressions into elementwise expressions over one node's elements.

Deterministic variables are inlined and reductions are expanded. Every constant array becomes a column, and every
chain of gathers becomes one index from the node's elements to an input's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial

import numpy as np

from bayesppl.errors import build_no_exact_answer_error
from bayesppl.exact.hybrid.model.evaluator import ARRAY_OPERATIONS
from bayesppl.spec.ir.expressions import (
    ArrayLeaf,
    Constant,
    Expression,
    Leaf,
    NumericValue,
    Operation,
    Reduction,
    Reference,
    StateLookup,
    evaluate_expression,
    iter_references,
)
from bayesppl.spec.ir.plates import ConstantArray, Coordinates, Index, Plate, compute_coordinates, count_elements
from bayesppl.spec.ir.rounding import Precision, PrecisionTable, resolve_outer_tie
from bayesppl.spec.ir.variables import DeterministicCPD, MultivariateCPD, Variable
from bayesppl.spec.scenario import Scenario

MAX_OPERATIONS = 20_000
MAX_EXPRESSION_DEPTH = 150

ZERO, ONE = Constant(Fraction(0)), Constant(Fraction(1))
# Separates a variable's name from the suffix of an auxiliary node. It cannot occur in a variable's name.
NAME_SEPARATOR = "\0"


def get_stick_node_name(name: str) -> str:
    """Return the name of the node that holds the stick-breaking fractions of the Dirichlet variable `name`."""
    return f"{name}{NAME_SEPARATOR}sticks"


@dataclass(frozen=True, eq=False)
class ElementContext:
    """Where an expression is evaluated, for each element of the node that is being lowered.

    Attributes:
        node_plates: The plates of that node.
        element_indices: The element of the expression's own variable, with axes (element,), or () if it is constant.
        coordinates: The position along that variable's plates and along each enclosing sum, with the same axes.
        shift: 0 or 1 if `element_indices` is the node's own element minus this; None for any other gather.
        suffix: Added to the name of an input on the node's own plate.
    """

    node_plates: tuple[Plate, ...]
    element_indices: np.ndarray
    coordinates: Coordinates
    shift: int | None = 0
    suffix: str = ""

    @classmethod
    def from_plates(cls, plates: tuple[Plate, ...]) -> ElementContext:
        """Return the context of a variable's own CPD."""
        element_indices = np.arange(count_elements(plates)) if plates else np.asarray(0)
        return cls(plates, element_indices, compute_coordinates(plates, element_indices))

    @cached_property
    def node_plate(self) -> str:
        """The value of `Node.plate`, or "" for a scalar."""
        return ",".join(plate.name for plate in self.node_plates)

    def get_input_indices(self, reference: Reference) -> np.ndarray:
        """Return the element or data row that a reference to a plated input reads."""
        if reference.index is not None:
            return reference.index.get_values(self.coordinates)
        return self.element_indices - 1 if reference.kind == "previous" else self.element_indices

    def follow_reference(self, reference: Reference, variable: Variable) -> ElementContext:
        """Return the context of the CPD of `variable`, at the elements that `reference` reads."""
        if not variable.axes:
            return ElementContext(self.node_plates, np.asarray(0), {}, None)
        element_indices, shift = self.get_input_indices(reference), self.shift
        if reference.index is not None:
            is_same_plate = variable.axes == self.node_plates
            shift = 0 if is_same_plate and np.array_equal(element_indices, np.arange(variable.size)) else None
        elif reference.kind == "previous":
            shift = 1 if shift == 0 else None
        return ElementContext(
            self.node_plates, element_indices, compute_coordinates(variable.axes, element_indices), shift, self.suffix
        )

    def bind_plate(self, plate: Plate, positions: np.ndarray) -> ElementContext:
        """Return the context within a sum over `plate`."""
        return replace(self, coordinates={**self.coordinates, plate.name: positions})


class ExpressionInliner:
    """Lowers expressions of `scenario`, and collects the columns that they read.

    Attributes:
        variables: The scenario's variables. The caller may add auxiliary ones, and redefine one in terms of them.
        columns: Numeric constants with axes (element,), by name.
        total_precisions: The precision of the sum of each node of terms.
        operation_count: The size of the output so far. The caller resets it for each CPD.
    """

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.variables = dict(scenario.variables)
        self.columns: dict[str, np.ndarray] = {}
        self.total_precisions: dict[str, Precision] = {}
        self._precisions = PrecisionTable(self.variables, self.columns)
        self.operation_count = 0
        self._column_names: dict[ConstantArray, str] = {}
        self._group_indices: dict[tuple[str, str], Index] = {}

    def inline_expression(self, expression: Expression, context: ElementContext, depth: int = 0) -> Expression:
        """Return the elementwise form of `expression`, which reads only nodes and columns."""
        self.operation_count += 1
        if self.operation_count > MAX_OPERATIONS or depth > MAX_EXPRESSION_DEPTH:
            raise build_no_exact_answer_error(
                f"the derived quantities and sums are too large to write out (the limits are {MAX_OPERATIONS:,} "
                f"operations and depth {MAX_EXPRESSION_DEPTH})"
            )
        if isinstance(expression, Constant):
            return expression
        if isinstance(expression, Operation):
            return self._inline_operation(expression, context, depth + 1)
        if isinstance(expression, Reduction) and not self.is_known(expression):
            contexts = (context.bind_plate(expression.plate, np.asarray(k)) for k in range(expression.plate.size))
            return build_sum([self.inline_expression(expression.operand, item, depth + 1) for item in contexts])
        if isinstance(expression, ConstantArray | Reduction) or expression.reference.kind in ("column", "row"):
            return self.intern_column(self._evaluate_known_leaf(context, 1, expression))
        value = self.inline_reference(expression.reference, context, depth)
        if isinstance(expression, NumericValue):
            return value
        variable = self.variables[expression.reference.name]
        if isinstance(value, NumericValue) and variable.states:
            return StateLookup(value.reference, expression.numbers)
        return _build_state_lookup(value, variable, expression.numbers)

    def _inline_operation(self, operation: Operation, context: ElementContext, depth: int) -> Expression:
        first = self.inline_expression(operation.operands[0], context, depth)
        if operation.name == "where" and isinstance(first, Constant):
            return self.inline_expression(operation.operands[1 if first.value else 2], context, depth)
        others = [self.inline_expression(operand, context, depth) for operand in operation.operands[1:]]
        result = build_operation(operation.name, first, *others)
        return resolve_outer_tie(result, self.get_precision) if isinstance(result, Operation) else result

    def get_precision(self, reference: Reference) -> Precision:
        """Return the precision of a lowered reference. An auxiliary node has that of the variable it belongs to."""
        if reference.kind == "total":
            return self.total_precisions[reference.name]
        if reference.kind != "column" and reference.name not in self.variables:
            reference = reference._replace(name=reference.name.split(NAME_SEPARATOR)[0])
        return self._precisions(reference)

    def inline_reference(self, reference: Reference, context: ElementContext, depth: int = 0) -> Expression:
        """Return the value of a variable: its inlined expression if it is deterministic, else a node's value."""
        variable = self.variables[reference.name]
        context = context.follow_reference(reference, variable)
        is_intervened = variable.name in self.scenario.interventions
        if isinstance(variable.cpd, DeterministicCPD) and variable.initial_cpd is None and not is_intervened:
            return convert_truth_to_state(variable, self.inline_expression(variable.cpd.expression, context, depth + 1))
        if self.has_sticks(variable):
            return self.inline_stick_product(variable, context.element_indices, context)
        if variable.plate is None or context.shift is not None:
            return NumericValue(
                Reference(variable.name + context.suffix, (), "previous" if context.shift else "variable")
            )
        return self.gather_node(variable.name, variable.plate, context.element_indices, context)

    @staticmethod
    def has_sticks(variable: Variable) -> bool:
        """Return whether `variable` is lowered to stick-breaking fractions."""
        return isinstance(variable.cpd, MultivariateCPD) and variable.cpd.family == "Dirichlet"

    def gather_sticks(self, variable: Variable, rows: np.ndarray, context: ElementContext) -> list[Expression]:
        """Return each stick-breaking fraction of the vectors `rows` of a Dirichlet variable."""
        name, count = get_stick_node_name(variable.name), variable.shape[-1] - 1
        return [self.gather_node(name, context.node_plate, np.asarray(rows * count + k), context) for k in range(count)]

    def inline_stick_product(
        self, variable: Variable, element_indices: np.ndarray, context: ElementContext
    ) -> Expression:
        """Return elements of a Dirichlet variable: a fraction times the complements of the earlier ones."""
        rows, components = np.divmod(element_indices, variable.shape[-1])
        sticks = self.gather_sticks(variable, np.asarray(rows), context)

        def select_product(candidates: list[int]) -> Expression:
            if len(candidates) > 1:
                middle = len(candidates) // 2
                is_below = self.intern_column(components < candidates[middle])
                return Operation(
                    "where", (is_below, select_product(candidates[:middle]), select_product(candidates[middle:]))
                )
            factors: list[Expression] = [Operation("-", (ONE, stick)) for stick in sticks[: candidates[0]]]
            self.operation_count += len(factors)
            return _build_balanced_tree("*", factors + sticks[candidates[0] :][:1])

        return select_product(np.unique(components).tolist())

    def gather_node(self, name: str, plate: str, element_indices: np.ndarray, context: ElementContext) -> NumericValue:
        """Return the value of the node `name`, on `plate`, at `element_indices`.

        The first gather between two different plates defines the groups of the reading plate, and has the kind
        "variable". Any other gather has the kind "element".
        """
        index = Index((context.node_plate,) * element_indices.ndim, element_indices.astype(np.intp, copy=False))
        is_group = (
            element_indices.ndim == 1
            and plate != context.node_plate
            and self._group_indices.setdefault((context.node_plate, plate), index) == index
        )
        return NumericValue(Reference(name, (), "variable" if is_group else "element", index))

    def intern_column(self, values: np.ndarray) -> Expression:
        """Return the expression for `values`, which has axes (element,), or () if it is constant."""
        if values.ndim == 0 and np.isfinite(values):
            return Constant(Fraction(repr(float(values))))
        if values.ndim == 0:
            return Operation("/", (ZERO if np.isnan(values) else Constant(Fraction(int(np.sign(values)))), ZERO))
        array = ConstantArray((), values.astype(float, copy=False))
        name = self._column_names.setdefault(array, f"{NAME_SEPARATOR}column{len(self._column_names)}")
        self.columns.setdefault(name, array.values)
        return NumericValue(Reference(name, (), "column"))

    def read_state_codes(self, reference: Reference, context: ElementContext) -> np.ndarray:
        """Return the index into `reference.states` of each cell that a reference to a categorical column reads."""
        assert self.scenario.data is not None
        levels = self.scenario.data.levels[reference.name]
        state_indices = {state: index for index, state in enumerate(reference.states)}
        codes = levels.codes[context.get_input_indices(reference)]
        return np.asarray(np.array([state_indices[label] for label in levels.labels])[codes])

    def is_known(self, expression: Expression) -> bool:
        """Return whether `expression` reads only data, and plated variables whose elements are all observed."""
        return all(
            reference.kind in ("column", "row") or reference.name in self._observed_values
            for reference in iter_references(expression)
        )

    @cached_property
    def _observed_values(self) -> Mapping[str, np.ndarray]:
        return {
            name: observations.values
            for name, observations in self.scenario.observations.items()
            if not np.isnan(observations.values).any()
        }

    def _evaluate_known_leaf(self, context: ElementContext, ndim: int, leaf: Leaf | ArrayLeaf) -> np.ndarray:
        """Evaluate a leaf that `is_known`. The result has at most `ndim` axes: the enclosing sums, then the element."""
        if isinstance(leaf, Constant):
            return np.asarray(float(leaf.value))
        if isinstance(leaf, ConstantArray):
            return leaf.get_values(context.coordinates)
        if isinstance(leaf, Reduction):
            positions = np.arange(leaf.plate.size).reshape(-1, *[1] * ndim)
            evaluate_leaf = partial(self._evaluate_known_leaf, context.bind_plate(leaf.plate, positions), ndim + 1)
            with np.errstate(all="ignore"):
                terms = evaluate_expression(leaf.operand, evaluate_leaf, ARRAY_OPERATIONS)
            total = np.broadcast_arrays(terms, positions)[0].sum(axis=0, dtype=float)
            return total.reshape(()) if total.size == 1 else total
        reference, indices = leaf.reference, context.get_input_indices(leaf.reference)
        if reference.kind == "row":
            return indices.astype(float)
        if reference.kind == "column" and isinstance(leaf, StateLookup):
            return np.asarray(np.array(leaf.numbers, dtype=float)[self.read_state_codes(reference, context)])
        if reference.kind == "column":
            assert self.scenario.data is not None
            return np.asarray(self.scenario.data.numbers[reference.name][indices])
        values = np.asarray(self._observed_values[reference.name][indices])
        if isinstance(leaf, NumericValue):
            return values
        return evaluate_expression(
            _build_state_lookup(NumericValue(reference), self.variables[reference.name], leaf.numbers),
            lambda item: np.asarray(float(item.value)) if isinstance(item, Constant) else values,
            ARRAY_OPERATIONS,
        )


def build_operation(name: str, *operands: Expression) -> Expression:
    """Build an operation, with complements normalized so that they keep precision and match conjugate patterns."""
    if name == "neg" and isinstance(operands[0], Constant):
        return Constant(-operands[0].value)
    if name == "-" and operands[0] == ONE and isinstance(subtrahend := operands[1], Operation):
        if subtrahend.name in ("logistic", "Phi"):
            return Operation(subtrahend.name, (Operation("neg", subtrahend.operands),))
        if subtrahend.name == "-" and subtrahend.operands[0] == ONE:
            return subtrahend.operands[1]
    return Operation(name, operands)


def build_sum(terms: Sequence[Expression]) -> Expression:
    """Return the sum of `terms` as a balanced tree."""
    return _build_balanced_tree("+", terms) if terms else ZERO


def _build_balanced_tree(name: str, operands: Sequence[Expression]) -> Expression:
    if len(operands) == 1:
        return operands[0]
    middle = len(operands) // 2
    return Operation(
        name, (_build_balanced_tree(name, operands[:middle]), _build_balanced_tree(name, operands[middle:]))
    )


def convert_truth_to_state(variable: Variable, expression: Expression) -> Expression:
    """Convert the truth value of a boolean variable to its state index, where state 0 is true."""
    return Operation("where", (expression, ZERO, ONE)) if variable.states else expression


def _build_state_lookup(value: Expression, variable: Variable, numbers: tuple[Fraction, ...]) -> Expression:
    """Return the expression that equals `numbers[k]` where `value` is the k-th value of `variable`."""
    start = 0 if variable.states or not variable.support else variable.support.start
    lookup: Expression = ZERO
    for index, number in enumerate(numbers):
        if number:
            is_state = Operation("==", (value, Constant(Fraction(start + index))))
            lookup = Operation("where", (is_state, Constant(number), lookup))
    return lookup
