"""Compilation of the spec's expressions and parent references into PyTensor graphs."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from bayesppl.mcmc.libraries import pt
from bayesppl.mcmc.model.log_tails import build_log_normal_cdf
from bayesppl.mcmc.names import make_auxiliary_name
from bayesppl.spec.ir.expressions import (
    ArrayLeaf,
    Constant,
    Dot,
    Expression,
    Leaf,
    NumericValue,
    Operation,
    Reduction,
    Reference,
    StateLookup,
    evaluate_expression,
)
from bayesppl.spec.ir.plates import ConstantArray, Coordinates, Plate, compute_coordinates
from bayesppl.spec.ir.rounding import resolve_ties
from bayesppl.spec.scenario import Scenario


def make_float_constant(values: ArrayLike) -> pt.TensorVariable:
    """Return a float64 constant. By default, PyTensor stores a value such as 0.5 as float32."""
    return pt.constant(np.asarray(values, dtype=np.float64))


def make_covariate_key(column: str, is_categorical: bool) -> str:
    """Return the key in `ExpressionCompiler.values` of a column's level indices or numbers."""
    return make_auxiliary_name(column, "level" if is_categorical else "data")


def _wrap_predicate(predicate: Callable[..., pt.TensorVariable]) -> Callable[..., pt.TensorVariable]:
    return lambda *operands: predicate(*operands).astype("float64")


def _build_normal_cdf(x: pt.TensorVariable) -> pt.TensorVariable:
    """Return Phi(x) as the sigmoid of its log odds, so that log(p) and log(1 - p) are rewritten to stable forms."""
    return pt.sigmoid(build_log_normal_cdf(x) - build_log_normal_cdf(-x))


# The implementation of each entry of `spec.ir.operators.OPERATORS`, on float64 tensors.
OPERATIONS: Mapping[str, Callable[..., pt.TensorVariable]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
    "neg": operator.neg,
    "<": _wrap_predicate(pt.lt),
    "<=": _wrap_predicate(pt.le),
    ">": _wrap_predicate(pt.gt),
    ">=": _wrap_predicate(pt.ge),
    "==": _wrap_predicate(pt.eq),
    "!=": _wrap_predicate(pt.neq),
    "and": _wrap_predicate(lambda left, right: pt.neq(left, 0) & pt.neq(right, 0)),
    "or": _wrap_predicate(lambda left, right: pt.neq(left, 0) | pt.neq(right, 0)),
    "not": _wrap_predicate(lambda operand: pt.eq(operand, 0)),
    "exp": pt.exp,
    "log": pt.log,
    "sqrt": pt.sqrt,
    "abs": pt.abs,
    "logistic": pt.sigmoid,
    "Phi": _build_normal_cdf,
    "sin": pt.sin,
    "cos": pt.cos,
    "tanh": pt.tanh,
    "log1p": pt.log1p,
    "expm1": pt.expm1,
    "floor": pt.floor,
    "min": pt.minimum,
    "max": pt.maximum,
    "where": lambda condition, if_true, if_false: pt.switch(pt.neq(condition, 0), if_true, if_false),
}


@dataclass(frozen=True)
class UndefinedFlag(NumericValue):
    """A leaf that is 1 where the referenced value is undefined, and 0 elsewhere."""


@dataclass(frozen=True, eq=False)
class ExpressionCompiler:
    """Builds tensors in the context of a scalar variable, or of some elements of a plate.

    A result has a leading element axis, unless it is the same for all elements.

    Attributes:
        scenario: The source of variable declarations and data columns.
        values: The tensor of each variable and Dirichlet table, with all its elements.
        plates: The plates of the context; empty for a scalar variable.
        element_indices: The selected elements of `plates`, in increasing order.
        overrides: Replacement tensors for single references, by (kind, name).
        summed_plates: The plates of the enclosing sums, outermost first. Each adds a leading axis to the results.
        undefined_flags: The tensors that an UndefinedFlag reads, by variable name.
    """

    scenario: Scenario
    values: Mapping[str, pt.TensorVariable]
    plates: tuple[Plate, ...] = ()
    element_indices: np.ndarray | None = None
    overrides: Mapping[tuple[str, str], pt.TensorVariable] = field(default_factory=dict)
    summed_plates: tuple[Plate, ...] = ()
    undefined_flags: Mapping[str, pt.TensorVariable] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.element_indices is None else self.element_indices.shape

    def select_elements(self, element_indices: np.ndarray) -> Self:
        return replace(self, element_indices=element_indices)

    def compile_expression(self, expression: Expression) -> pt.TensorVariable:
        return evaluate_expression(
            resolve_ties(expression, self.scenario.network.precisions), self._compile_leaf, OPERATIONS
        )

    def compile_state_index(self, reference: Reference) -> pt.TensorVariable:
        """Return the index of the referenced value in `reference.states`."""
        if reference.kind == "column":
            return self._compile_column(reference, is_categorical=True)
        value = self._compile_reference(reference)
        support = self.scenario.variables[reference.name].support
        index = value - support.start if support and support.start else value
        # PyMC's Metropolis proposes values outside the support. Their prior rejects them, but indexing must not fail.
        return pt.clip(index, 0, len(reference.states) - 1) if support or len(reference.states) == 1 else index

    def index_table(self, table: pt.TensorVariable, parents: Sequence[Reference]) -> pt.TensorVariable:
        """Index the leading axes of `table` by the states of `parents`."""
        return table[tuple(map(self.compile_state_index, parents))] if parents else table

    def compile_selection(self, expressions: Sequence[Expression], parents: Sequence[Reference]) -> pt.TensorVariable:
        """Select among `expressions`, which has one entry per configuration of `parents`, in C order."""
        sizes = [len(parent.states) for parent in parents]
        if all(expression == expressions[0] for expression in expressions):
            return self.compile_expression(expressions[0])
        constants = [float(expression.value) for expression in expressions if isinstance(expression, Constant)]
        if len(constants) == len(expressions):
            return self.index_table(make_float_constant(np.reshape(constants, sizes)), parents)
        flat_index = self.compile_state_index(parents[0])
        for size, parent in zip(sizes[1:], parents[1:], strict=True):
            flat_index = flat_index * size + self.compile_state_index(parent)
        stacked = self.stack_results([self.compile_expression(expression) for expression in expressions])
        return stacked[flat_index] if stacked.ndim == 1 else stacked[np.arange(self.shape[0]), flat_index]

    def stack_results(self, tensors: Sequence[pt.TensorVariable]) -> pt.TensorVariable:
        """Stack scalar or per-element results along a new last axis."""
        if any(tensor.ndim for tensor in tensors):
            tensors = [self.broadcast_to_elements(tensor) for tensor in tensors]
        return pt.stack(tensors, axis=-1)

    def broadcast_to_elements(self, tensor: pt.TensorVariable, *event_shape: int) -> pt.TensorVariable:
        """Return `tensor` with axes (element, *event_shape), adding the element axis if it is absent."""
        shape = (*self.shape, *event_shape)
        return tensor if tensor.ndim == len(shape) else pt.broadcast_to(tensor, shape)

    def iter_input_elements(
        self, parents: Iterable[Reference], expressions: Iterable[Expression]
    ) -> Iterator[tuple[Reference, np.ndarray]]:
        """Yield each reference to a variable in `parents` and `expressions`, with the elements that it reads."""
        references, stack = list(parents), list(expressions)
        while stack:
            node = stack.pop()
            if isinstance(node, Operation):
                stack += node.operands
            elif isinstance(node, Reduction):
                inner = replace(self, summed_plates=(*self.summed_plates, node.plate))
                yield from inner.iter_input_elements((), [node.operand])
            elif isinstance(node, NumericValue | StateLookup):
                references.append(node.reference)
        for reference in dict.fromkeys(references):
            if reference.kind in ("variable", "previous"):
                is_scalar = self.scenario.variables[reference.name].plate is None
                yield reference, np.zeros(1, dtype=np.int64) if is_scalar else self.get_input_indices(reference)

    def _compile_leaf(self, leaf: Leaf | ArrayLeaf) -> pt.TensorVariable:
        if isinstance(leaf, Constant):
            return make_float_constant(float(leaf.value))
        if isinstance(leaf, ConstantArray):
            return make_float_constant(leaf.get_values(self._coordinates))
        if isinstance(leaf, Reduction):
            return self._compile_reduction(leaf)
        if isinstance(leaf, UndefinedFlag):
            return replace(self, values=self.undefined_flags)._compile_reference(leaf.reference).astype("float64")
        if isinstance(leaf, StateLookup):
            return self.index_table(make_float_constant([float(number) for number in leaf.numbers]), [leaf.reference])
        if leaf.reference.kind == "row":
            return make_float_constant(self.get_input_indices(leaf.reference))
        if leaf.reference.kind == "column":
            return self._compile_column(leaf.reference, is_categorical=False)
        return self._compile_reference(leaf.reference).astype("float64")

    def _compile_reduction(self, reduction: Reduction) -> pt.TensorVariable:
        inner, size = replace(self, summed_plates=(*self.summed_plates, reduction.plate)), reduction.plate.size
        ndim = len(inner.summed_plates) + len(self.shape)
        if isinstance(reduction, Dot):
            left, right = map(inner.compile_expression, (reduction.left, reduction.right))
            for matrix, vector in ((left, right), (right, left)):
                is_matrix = isinstance(matrix, pt.TensorConstant) and matrix.type.shape == (size, *self.shape)
                if is_matrix and vector.type.shape == (size, 1) and self.shape and not self.summed_plates:
                    return pt.dot(make_float_constant(matrix.data.T), vector[:, 0])
            terms = left * right
        else:
            terms = inner.compile_expression(reduction.operand)
        total = terms.sum(axis=0) if terms.ndim == ndim and terms.type.shape[0] != 1 else terms * size
        total = total[0] if total.ndim == ndim else total
        return total.reshape(()) if total.ndim and set(total.type.shape) == {1} else total

    @cached_property
    def _coordinates(self) -> Coordinates:
        coordinates = {} if self.element_indices is None else compute_coordinates(self.plates, self.element_indices)
        for depth, plate in enumerate(self.summed_plates):
            coordinates[plate.name] = np.arange(plate.size).reshape(-1, *[1] * (depth + len(self.shape)))
        return coordinates

    def get_input_indices(self, reference: Reference) -> np.ndarray:
        """Return the elements or data rows that a reference to a plated input reads."""
        if reference.index is not None:
            return reference.index.get_values(self._coordinates).astype(np.int64, copy=False)
        assert self.element_indices is not None
        return self.element_indices - (reference.kind == "previous")

    def _compile_reference(self, reference: Reference) -> pt.TensorVariable:
        if reference.index is None and (reference.kind, reference.name) in self.overrides:
            return self.overrides[reference.kind, reference.name]
        value, variable = self.values[reference.name], self.scenario.variables[reference.name]
        if variable.plate is None:
            return value
        indices = self.get_input_indices(reference)
        if indices.shape[:1] == (variable.size,) and np.array_equal(indices.ravel(), np.arange(variable.size)):
            return (
                value
                if indices.ndim == 1
                else pt.shape_padright(pt.specify_shape(value, variable.size), indices.ndim - 1)
            )
        return value[indices] if indices.ndim < 2 else pt.specify_shape(value[indices], indices.shape)

    def _compile_column(self, reference: Reference, is_categorical: bool) -> pt.TensorVariable:
        """Return the numbers or level indices of a column: from its `pm.Data` if `values` has one, else constants."""
        data, rows = self.scenario.data, self.get_input_indices(reference)
        assert data is not None
        if (column := self.values.get(make_covariate_key(reference.name, is_categorical))) is not None:
            is_identity = np.array_equal(rows, np.arange(data.row_count))
            return column if is_identity else pt.specify_shape(column[rows], rows.shape)
        if is_categorical:
            return pt.constant(data.levels[reference.name].codes.astype(np.int64)[rows])
        return make_float_constant(data.numbers[reference.name][rows])
