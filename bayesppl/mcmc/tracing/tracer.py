"""The tracer: executes the steps of a `GraphEvaluator` on `TracedArray` values."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial, reduce
from itertools import pairwise
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Split
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedIncSubtensor, BaseSubtensor, IncSubtensor

from bayesppl.mcmc.graph import dispatch
from bayesppl.mcmc.graph.errors import UnsupportedGraphError
from bayesppl.mcmc.graph.evaluator import GraphEvaluator, SubgraphFunction
from bayesppl.mcmc.graph.indexing import BatchedArray, build_index, compute_index_layout
from bayesppl.mcmc.graph.linear_algebra import expand_linear_algebra
from bayesppl.mcmc.graph.logp import build_logp_template, build_symbolic_logp
from bayesppl.mcmc.graph.scalar_ops import SCALAR_FUNCTIONS, ScalarFunction, get_scalar_function, promote_operands
from bayesppl.mcmc.libraries import pm  # noqa: F401  # isort: split
from bayesppl.mcmc.tracing.arrays import (
    BatchAxis,
    TracedArray,
    align_arrays,
    broadcast_core,
    concatenate_traced,
    expand_core_dims,
    index_traced,
    rearrange_elements,
)
from bayesppl.mcmc.tracing.thresholds import match_threshold_comparison

# Limits on one intermediate array while recording on a tape.
MAX_TAPED_ELEMENTS = 20_000_000
MAX_TAPED_NDIM = 24
MAX_JOINED_SOURCES = 20
# The longest axis that an index on the tape may select from.
MAX_SELECT_LENGTH = 1_000
MIN_PAIRWISE_LENGTH = 4
CAST_OPS = {"f": "ToFloat", "b": "ToBool", "i": "ToInteger", "u": "ToInteger"}


class OperationRecorder(Protocol):
    """A tape: records scalar operations on arrays of slots, and returns the slots of the results."""

    def record_constants(self, values: NDArray) -> NDArray[np.int32]: ...

    def record_scalar_op(self, op_name: str, operands: Sequence[NDArray[np.int32]]) -> NDArray[np.int32]: ...


class Tracer:
    """Evaluates graphs on named batch axes in 64-bit precision, and caches every intermediate value.

    Args:
        values: The values of the graphs' inputs.
        tape: Records the operations that have a taped operand.
        use_thresholds: Whether to trace change points on `ThresholdSource` axes.

    Attributes:
        values: The given and the computed values. Callers may add to it.
        conditions: The elementwise conditions of the parameter checks so far, which the caller must apply.
        sample_node: Draws a random variable that has no value, given its node and its operands.
    """

    def __init__(
        self,
        values: Mapping[Variable, TracedArray],
        tape: OperationRecorder | None = None,
        use_thresholds: bool = False,
    ) -> None:
        self.values = dict(values)
        self.conditions: list[TracedArray] = []
        self.sample_node: Callable[[Apply, list[TracedArray]], TracedArray] | None = None
        self._tape, self._use_thresholds = tape, use_thresholds

    def evaluate_variable(self, variable: Variable) -> TracedArray:
        """Return the value of `variable`.

        Raises:
            UnsupportedGraphError: If an Op cannot be applied to its operands, or a size limit is exceeded.
        """
        if variable not in self.values:
            self._run_steps(GraphEvaluator([variable], self.values, _get_required_inputs))
        return self.values[variable]

    def evaluate_with_values(self, variable: Variable, values: Mapping[Variable, TracedArray]) -> TracedArray:
        """Evaluate `variable` with other `values`, on which no cached value may depend. Nothing is cached."""
        tracer = copy.copy(self)
        tracer.values = {**self.values, **values}
        return tracer.evaluate_variable(variable)

    def compute_logp(self, variable: Variable, value: TracedArray) -> TracedArray:
        """Return PyMC's elementwise log-probability of the random `variable` at `value`, given its parents."""
        node = variable.owner
        if isinstance(node.op, RandomVariable):
            parameters = node.inputs[2:]
            inputs, logp = build_logp_template(node.op, variable.type, *(parameter.type for parameter in parameters))
            return self._evaluate_subgraph(inputs, [logp], [value, *map(self.evaluate_variable, parameters)])[0]
        placeholder = variable.type()
        self.values[placeholder] = value
        return self.evaluate_variable(build_symbolic_logp(variable, placeholder))

    def move_to_tape(self, operand: TracedArray) -> TracedArray:
        """Return `operand` as slots of the tape, recording it as constants if necessary."""
        if operand.is_taped:
            return operand
        assert self._tape is not None
        return TracedArray(self._tape.record_constants(operand.data), operand.batch_axes, is_taped=True)

    def _run_steps(self, evaluator: GraphEvaluator) -> None:
        values = self.values
        for constant, value in evaluator.constants.items():
            values[constant] = _wrap_value(constant, value)
        for function, node in evaluator.steps:
            # Evaluating the conditions of an earlier check may have computed this node.
            if not all(output in values for output in node.outputs):
                results = self._apply_node(function, node, [values.get(operand) for operand in node.inputs])
                for output, result in zip(node.outputs, results, strict=True):
                    values.setdefault(output, result)

    def _evaluate_subgraph(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], operands: Sequence[TracedArray]
    ) -> list:
        """Evaluate `outputs` in a scope with its own `values`, which shares `conditions` and the tape."""
        inner_tracer = copy.copy(self)
        inner_tracer.values = dict(zip(inputs, operands, strict=True))
        inner_tracer._run_steps(_build_subgraph_evaluator(tuple(inputs), tuple(outputs)))
        return [inner_tracer.values.get(output) for output in outputs]

    def _apply_node(self, function: dispatch.NodeFunction, node: Apply, operands: list) -> Sequence:
        """Return the values of `node.outputs`. Random generators, and operands that are not required, are None."""
        match function:
            case dispatch.ElementwiseFunction() if len(node.outputs) == 1:
                return [self._apply_elementwise(function, operands)]
            case dispatch.LayoutFunction():
                lengths = [operand.require_unbatched() for operand in operands[1:]]
                return [rearrange_elements(operands[0], lambda array: function(array, *lengths))]
            case dispatch.IdentityFunction():
                return operands[:1]
            case dispatch.CheckFunction():
                if isinstance(node.op, CheckParameterValue):
                    self.conditions += [*map(self.evaluate_variable, dispatch.split_conjunction(node.inputs[1:]))]
                return operands[:1]
            case dispatch.ReductionFunction():
                core_axes = sorted((axis + operands[0].core_ndim for axis in function.axes), reverse=True)
                return [reduce(partial(self._reduce_axis, function), core_axes, operands[0])]
            case dispatch.IndexFunction():
                return [self._apply_index(operands[0], _build_traced_index(node.op, node.inputs[1:], operands[1:]))]
            case dispatch.ShapeFunction():
                shape = node.inputs[0].type.shape if operands[0] is None else operands[0].core_shape
                return [TracedArray(np.asarray(function.select_lengths(shape)))]
            case dispatch.StackFunction() if operands:
                return [self._concatenate_operands([expand_core_dims(operand, 1) for operand in operands], 0)]
            case dispatch.JoinFunction():
                return [self._concatenate_operands(operands, node.op.axis)]
            case dispatch.RandomFunction() if self.sample_node is not None:
                return [None, self.sample_node(node, operands)]
            case SubgraphFunction():
                return self._evaluate_subgraph(node.op.inner_inputs, node.op.inner_outputs, operands)
        if None not in operands and any(operand.is_taped or operand.batch_axes for operand in operands):
            if isinstance(node.op, Split):
                bounds, leading = np.cumsum([0, *operands[1].require_unbatched()]), [slice(None)] * node.op.axis
                return [index_traced(operands[0], [*leading, slice(*pair)]) for pair in pairwise(bounds.tolist())]
            if isinstance(node.op, IncSubtensor | AdvancedIncSubtensor) and not any(
                operand.is_taped or operand.batch_axes for operand in operands[2:]
            ):
                return [self._update_elements(node, operands)]
            expansion = expand_linear_algebra(node.op, *(operand.core_shape for operand in operands))
            if expansion is not None:
                return self._evaluate_subgraph(expansion[0], [expansion[1]], operands)
        return _apply_opaque(function, node, operands)

    def _apply_elementwise(self, function: dispatch.ElementwiseFunction, operands: list[TracedArray]) -> TracedArray:
        match function.op_name:
            case "Cast":
                return self._apply_scalar_op(CAST_OPS[np.dtype(function.node.outputs[0].dtype).kind], *operands)
            case "Second":
                return broadcast_core(operands[1], np.broadcast_shapes(*(operand.core_shape for operand in operands)))
            case "Add" | "Mul":
                return reduce(partial(self._apply_scalar_op, function.op_name), operands)
        implementation = get_scalar_function(function.scalar_op, len(operands))
        return self._apply_scalar_op(function.op_name, *operands, implementation=implementation)

    def _apply_scalar_op(
        self, op_name: str, *operands: TracedArray, implementation: ScalarFunction | None = None
    ) -> TracedArray:
        """Compute or record a scalar Op on operands with equal `core_ndim`."""
        if any(operand.is_taped for operand in operands):
            assert self._tape is not None
            axes, slots = self._align_operands([self.move_to_tape(operand) for operand in operands])
            return TracedArray(self._tape.record_scalar_op(op_name, slots), axes, is_taped=True)
        if self._use_thresholds and (comparison := match_threshold_comparison(op_name, operands)) is not None:
            return comparison
        axes, arrays = self._align_operands(operands)
        result = (implementation or SCALAR_FUNCTIONS[op_name])(*promote_operands(op_name, arrays))
        return TracedArray(np.asarray(result), axes)

    def _align_operands(self, operands: Sequence[TracedArray]) -> tuple[tuple[BatchAxis, ...], list[NDArray]]:
        axes, arrays = align_arrays(operands)
        if self._tape is not None:
            shape = np.broadcast_shapes(*(array.shape for array in arrays))
            if math.prod(shape) > MAX_TAPED_ELEMENTS or len(shape) > MAX_TAPED_NDIM:
                raise UnsupportedGraphError(f"an intermediate array of shape {shape} is too large for the tape")
        return axes, arrays

    def _reduce_axis(self, function: dispatch.ReductionFunction, source: TracedArray, core_axis: int) -> TracedArray:
        length = source.core_shape[core_axis]
        if length and (source.is_taped or source.has_elementwise_axes):
            # Slots cannot be reduced numerically, and different element ids need separate batch axes: unroll.
            leading_slices = [slice(None)] * core_axis
            while length >= MIN_PAIRWISE_LENGTH and not source.has_elementwise_axes:
                half = length // 2
                first, second, rest = (
                    index_traced(source, [*leading_slices, part])
                    for part in (slice(half), slice(half, 2 * half), slice(2 * half, None))
                )
                source = self._concatenate_operands(
                    [self._apply_scalar_op(function.op_name, first, second), rest], core_axis
                )
                length -= half
            operands = [index_traced(source, [*leading_slices, TracedArray(np.asarray(k))]) for k in range(length)]
            return reduce(partial(self._apply_scalar_op, function.op_name, implementation=function.ufunc), operands)
        (data,) = promote_operands(function.op_name, [source.data])
        return TracedArray(function.reduce_axes(data, (len(source.batch_axes) + core_axis,)), source.batch_axes)

    def _apply_index(self, source: TracedArray, index: list[TracedArray | slice]) -> TracedArray:
        """Index `source`. An index on the tape, such as the state of `b > a`, becomes a chain of Switch operations."""
        for axis, entry in enumerate(index):
            if isinstance(entry, TracedArray) and entry.is_taped:
                return self._select_by_taped_index(source, index, axis, entry)
        return index_traced(source, index)

    def _select_by_taped_index(
        self, source: TracedArray, index: list[TracedArray | slice], axis: int, entry: TracedArray
    ) -> TracedArray:
        length = source.core_shape[axis]
        if length > MAX_SELECT_LENGTH:
            raise UnsupportedGraphError(
                f"an index that depends on a sampled value selects among {length:,} elements; "
                f"the limit is {MAX_SELECT_LENGTH:,}"
            )
        candidates = [TracedArray(np.full(entry.core_shape, k)) for k in range(length)]
        result, *branches = (
            self._apply_index(source, [*index[:axis], candidate, *index[axis + 1 :]]) for candidate in candidates
        )
        padding = compute_index_layout(index, source.core_ndim).get_padding(entry)
        for candidate, branch in zip(candidates[1:], branches, strict=True):
            is_selected = expand_core_dims(self._apply_scalar_op("EQ", entry, candidate), *padding)
            result = self._apply_scalar_op("Switch", is_selected, branch, result)
        return result

    def _update_elements(self, node: Apply, operands: list[TracedArray]) -> TracedArray:
        """Set or increment the elements at a constant index, by gathering one update for each element at a time."""
        target, update, *index_operands = operands
        shape, size = target.core_shape, math.prod(target.core_shape)
        index = _build_traced_index(node.op, node.inputs[2:], index_operands)
        targets = index_traced(TracedArray(np.arange(size).reshape(shape)), index).data
        sources = np.broadcast_to(np.arange(math.prod(update.core_shape)).reshape(update.core_shape), targets.shape)
        # Of repeated targets, an assignment keeps the last.
        targets, sources = targets.ravel()[::-1], sources.ravel()[::-1]
        is_assignment = node.op.set_instead_of_inc
        defaults = target if is_assignment else TracedArray(np.zeros(shape, dtype=np.int64))
        pool = self._concatenate_operands([_ravel_core(defaults), _ravel_core(update)], 0)
        while len(targets):
            unique_targets, first_indices = np.unique(targets, return_index=True)
            selection = np.arange(size)
            selection[unique_targets] = size + sources[first_indices]
            layer = index_traced(pool, [TracedArray(selection.reshape(shape))])
            if is_assignment:
                return layer
            target = self._apply_scalar_op("Add", target, layer)
            if getattr(node.op, "ignore_duplicates", False):
                break
            targets, sources = np.delete(targets, first_indices), np.delete(sources, first_indices)
        return target

    def _concatenate_operands(self, operands: list[TracedArray], core_axis: int) -> TracedArray:
        if any(operand.is_taped for operand in operands):
            operands = [self.move_to_tape(operand) for operand in operands]
        if self._tape is not None:
            length = sum(operand.core_shape[core_axis] for operand in operands)
            sizes = {axis.source: axis.size for operand in operands for axis in operand.batch_axes}
            if math.prod(sizes.values()) * length > MAX_TAPED_ELEMENTS or len(sizes) > MAX_JOINED_SOURCES:
                raise UnsupportedGraphError(
                    f"a concatenation that depends on {len(sizes)} discrete variables is too large for the tape"
                )
        return concatenate_traced(operands, core_axis)


def _get_required_inputs(node: Apply) -> Sequence[Variable]:
    """Omit what the tracer does not read: conditions of checks, operands with a static shape, and generators."""
    if isinstance(node.op, (*dispatch.IDENTITY_OPS, CheckAndRaise)):
        return node.inputs[:1]
    if isinstance(node.op, Shape | Shape_i) and None not in node.inputs[0].type.shape:
        return ()
    return _omit_generators(node.inputs)


def _omit_generators(variables: Sequence[Variable]) -> list[Variable]:
    return [variable for variable in variables if not isinstance(variable.type, RandomType)]


@lru_cache(maxsize=1024)
def _build_subgraph_evaluator(inputs: tuple[Variable, ...], outputs: tuple[Variable, ...]) -> GraphEvaluator:
    return GraphEvaluator(_omit_generators(outputs), set(inputs), _get_required_inputs)


def _wrap_value(variable: Variable, value: NDArray, batch_axes: tuple[BatchAxis, ...] = ()) -> TracedArray:
    """Convert a numeric value to a `TracedArray` with floats in float64. Other values, such as None, pass through."""
    if not hasattr(variable.type, "dtype"):
        return value  # type: ignore[return-value]
    array = np.asarray(value)
    return TracedArray(array.astype(np.float64, copy=False) if array.dtype.kind == "f" else array, batch_axes)


def _ravel_core(source: TracedArray) -> TracedArray:
    size = math.prod(source.core_shape)
    return rearrange_elements(source, lambda array: array.reshape(*array.shape[: array.ndim - source.core_ndim], size))


def _build_traced_index(
    op: BaseSubtensor, variables: Sequence[Variable], operands: list[TracedArray]
) -> list[TracedArray | slice]:
    # A mask is identified by its variable's dtype, since slots and promoted booleans are integers.
    index_operands = [
        TracedArray(operand.require_unbatched().astype(bool)) if variable.dtype == "bool" else operand
        for variable, operand in zip(variables, operands, strict=True)
    ]
    index = build_index(op, index_operands)
    return [TracedArray(entry.value) if isinstance(entry, BatchedArray) else entry for entry in index]


def _apply_opaque(function: dispatch.NodeFunction, node: Apply, operands: list) -> list[TracedArray]:
    """Evaluate a node in which any output element may depend on any input element."""
    arrays = {index: operand for index, operand in enumerate(operands) if isinstance(operand, TracedArray)}
    if any(array.is_taped or array.has_elementwise_axes for array in arrays.values()):
        raise UnsupportedGraphError(f"{node.op} cannot be recorded on the tape or applied to enumerated vectors")
    axes, aligned = align_arrays(list(arrays.values()))
    values = list(operands)
    for (index, array), data in zip(arrays.items(), aligned, strict=True):
        values[index] = data if array.batch_axes else array.data
    try:
        result = function(*values)
    except dispatch.EVALUATION_ERRORS as error:
        raise UnsupportedGraphError(f"evaluation of {node.op} failed: {error}") from error
    results = [result] if len(node.outputs) == 1 else result
    return [_wrap_value(output, value, axes) for output, value in zip(node.outputs, results, strict=True)]
