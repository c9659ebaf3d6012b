"""The dispatch from PyTensor Ops to NumPy functions on arrays with leading batch axes.

A batch axis runs over draws or over the states of a discrete variable, so one pass evaluates a graph at many points.
The class of a node's function states how the node maps input elements to output elements. The tracer relies on these
classes, so an Op that is registered here is supported there too.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, reduce, singledispatch
from math import prod

import numpy as np
from numpy.typing import DTypeLike, NDArray
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import ScalarOp
from pytensor.tensor.basic import Alloc, Join, MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from bayesppl.mcmc.graph.errors import UnsupportedGraphError
from bayesppl.mcmc.graph.indexing import BatchedArray, apply_index, build_index, concatenate_arrays, get_ndim
from bayesppl.mcmc.graph.scalar_ops import ScalarFunction, get_scalar_function

MAX_PERFORM_CALLS = 100_000
IDENTITY_OPS = (ScalarFromTensor, TensorFromScalar, SpecifyShape, ViewOp)
INDEXING_OPS = (Subtensor, AdvancedSubtensor)
# Scalar Ops whose operands keep their own dtypes, because they only convert or select values.
UNPROMOTED_OPS = ("Cast", "Clip", "Identity", "Second", "Switch")
# What NumPy and `Op.perform` raise for unsupported Ops and invalid operands.
EVALUATION_ERRORS = (ArithmeticError, LookupError, NotImplementedError, TypeError, ValueError)


def wrap_inputs(node: Apply, values: Sequence[NDArray]) -> list[BatchedArray]:
    """Pair the value of each input of `node` with its number of core axes."""
    return [BatchedArray(value, get_ndim(variable)) for value, variable in zip(values, node.inputs, strict=True)]


def get_scalar_op_name(op: Op) -> str:
    """Return the class name of the scalar Op of an Elemwise or a CAReduce, such as "Add", and otherwise ""."""
    return type(op.scalar_op).__name__ if isinstance(op, Elemwise | CAReduce) else ""


def get_core_axes(op: Op, core_ndim: int) -> tuple[int, ...]:
    """Return `op.axis` as negative indices, which are unaffected by batch axes."""
    axes = range(core_ndim) if op.axis is None else np.atleast_1d(op.axis).tolist()
    return tuple(axis % core_ndim - core_ndim for axis in axes)


def is_soft_check(op: Op) -> bool:
    """Return whether `op` is a parameter check whose failure gives a log-probability of minus infinity."""
    return isinstance(op, CheckParameterValue) and op.can_be_replaced_by_ninf


def split_conjunction(conditions: Sequence[Variable]) -> Iterator[Variable]:
    """Yield the elementwise operands of nested `all(...)` reductions, each of which depends on fewer variables."""
    for condition in conditions:
        op = condition.owner and condition.owner.op
        if isinstance(op, MakeVector):
            yield from split_conjunction(condition.owner.inputs)
        elif isinstance(op, IDENTITY_OPS) or (isinstance(op, CAReduce) and get_scalar_op_name(op) == "AND"):
            yield from split_conjunction(condition.owner.inputs[:1])
        else:
            yield condition


class NodeFunction:
    """The NumPy implementation of one Apply node."""

    def __init__(self, op: Op, node: Apply) -> None:
        self.op, self.node = op, node

    def __call__(self, *values: NDArray) -> NDArray:
        """Map the input values, with axes (*batch, *core), to the output value, or to a sequence of several."""
        raise NotImplementedError


class PerformFunction(NodeFunction):
    """The default for an unregistered Op: one call of `Op.perform` for each batch member."""

    def __call__(self, *values: NDArray) -> NDArray:
        operands = wrap_inputs(self.node, values)
        batch_shape = np.broadcast_shapes(*(operand.batch_shape for operand in operands))
        outputs = self._perform_batch(operands, batch_shape) if batch_shape else self._perform_once(values)
        return outputs if len(outputs) > 1 else outputs[0]  # type: ignore[return-value]

    def _perform_once(self, values: Sequence[NDArray]) -> list[NDArray]:
        storage: list[list] = [[None] for _ in self.node.outputs]
        self.op.perform(self.node, list(values), storage)
        return [output for (output,) in storage]

    def _perform_batch(self, operands: list[BatchedArray], batch_shape: tuple[int, ...]) -> list[NDArray]:
        if prod(batch_shape) > MAX_PERFORM_CALLS:
            raise UnsupportedGraphError(
                f"{self.op} is not vectorized and needs {prod(batch_shape):,} calls; the limit is {MAX_PERFORM_CALLS:,}"
            )
        values = [operand.value for operand in operands]
        batched_values = {
            input_index: np.broadcast_to(operand.value, batch_shape + operand.core_shape)
            for input_index, operand in enumerate(operands)
            if operand.batch_shape
        }
        results = []
        for batch_index in np.ndindex(batch_shape):
            for input_index, value in batched_values.items():
                values[input_index] = np.array(value[batch_index])
            results.append(self._perform_once(values))
        return [np.stack(output).reshape(batch_shape + np.shape(output[0])) for output in zip(*results, strict=True)]


@singledispatch
def build_node_function(op: Op, node: Apply) -> NodeFunction:
    """Return the NumPy implementation of `node`, selected by the class of its Op, `op`."""
    return PerformFunction(op, node)


@build_node_function.register(Elemwise | ScalarOp)
class ElementwiseFunction(NodeFunction):
    """A scalar Op, broadcast over its operands."""

    def __init__(self, op: Elemwise | ScalarOp, node: Apply) -> None:
        super().__init__(op, node)
        self.scalar_op = getattr(op, "scalar_op", op)
        self.op_name = type(self.scalar_op).__name__

    def __call__(self, *values: NDArray) -> NDArray:
        return self._typed_function(*values)

    @cached_property
    def _typed_function(self) -> ScalarFunction:
        node = self.node
        function, dtype = get_scalar_function(self.scalar_op, len(node.inputs)), np.dtype(node.outputs[0].dtype)
        if len(node.outputs) > 1:
            return function
        if self.op_name not in UNPROMOTED_OPS and any(np.dtype(variable.dtype) < dtype for variable in node.inputs):
            # Without promotion NumPy takes the logarithm of int8 in float16, and adds booleans by logical or.
            return lambda *values: np.asarray(function(*[np.asarray(value, dtype) for value in values]), dtype)
        return lambda *values: np.asarray(function(*values), dtype)


class ReductionFunction(NodeFunction):
    """A reduction by a NumPy ufunc along the core `axes`, which are negative indices."""

    def __init__(self, op: CAReduce, node: Apply, ufunc: np.ufunc) -> None:
        super().__init__(op, node)
        self.ufunc, self.op_name = ufunc, get_scalar_op_name(op)
        self.axes = get_core_axes(op, get_ndim(node.inputs[0]))

    def __call__(self, *values: NDArray) -> NDArray:
        return self.reduce_axes(values[0], self.axes, self.node.outputs[0].dtype)

    def reduce_axes(self, value: NDArray, axes: tuple[int, ...], dtype: DTypeLike | None = None) -> NDArray:
        return np.asarray(self.ufunc.reduce(value, axis=axes, dtype=dtype))


@build_node_function.register(CAReduce)
def _build_reduction(op: CAReduce, node: Apply) -> NodeFunction:
    function = get_scalar_function(op.scalar_op, 2)
    return ReductionFunction(op, node, function) if isinstance(function, np.ufunc) else PerformFunction(op, node)


class LayoutFunction(NodeFunction):
    """Rearranges or repeats the elements of its first operand. The other operands give the output shape."""


@build_node_function.register(DimShuffle)
class DimShuffleFunction(LayoutFunction):
    def __init__(self, op: DimShuffle, node: Apply) -> None:
        super().__init__(op, node)
        self._core_ndim = ndim = get_ndim(node.inputs[0])
        kept_axes = [axis - ndim for axis in op.new_order if axis != "x"]
        self._permutation = [*kept_axes, *(axis for axis in range(-ndim, 0) if axis not in kept_axes)]

    def __call__(self, *values: NDArray) -> NDArray:
        value = np.asarray(values[0])
        batch_ndim = value.ndim - self._core_ndim
        core_shape = [1 if axis == "x" else value.shape[batch_ndim + axis] for axis in self.op.new_order]
        transposed = value.transpose((*range(batch_ndim), *self._permutation))
        return transposed.reshape((*value.shape[:batch_ndim], *core_shape))


@build_node_function.register(Reshape)
class ReshapeFunction(LayoutFunction):
    def __call__(self, *values: NDArray) -> NDArray:
        source, shape = wrap_inputs(self.node, values)
        return np.reshape(source.value, (*source.batch_shape, *shape.require_unbatched()))


@build_node_function.register(Alloc)
class AllocFunction(LayoutFunction):
    def __call__(self, *values: NDArray) -> NDArray:
        source, *lengths = wrap_inputs(self.node, values)
        shape = tuple(int(length.require_unbatched()) for length in lengths)
        return np.broadcast_to(source.expand_core_dims(len(shape) - source.core_ndim), source.batch_shape + shape)


class IdentityFunction(NodeFunction):
    """Returns its first operand."""

    def __call__(self, *values: NDArray) -> NDArray:
        return values[0]


class IndexFunction(NodeFunction):
    """Basic or advanced indexing of its first operand by the others."""

    def __call__(self, *values: NDArray) -> NDArray:
        source, *index_operands = wrap_inputs(self.node, values)
        return apply_index(source, build_index(self.op, index_operands))


for _op_class in IDENTITY_OPS:
    build_node_function.register(_op_class, IdentityFunction)
for _op_class in INDEXING_OPS:
    build_node_function.register(_op_class, IndexFunction)


@build_node_function.register(Shape | Shape_i)
class ShapeFunction(NodeFunction):
    """The core shape of its operand, or one length of it."""

    def __call__(self, *values: NDArray) -> NDArray:
        return self.select_lengths(wrap_inputs(self.node, values)[0].core_shape)

    def select_lengths(self, core_shape: tuple[int, ...]) -> NDArray:
        return np.array(core_shape, dtype=np.int64)[getattr(self.op, "i", slice(None))]


@build_node_function.register(MakeVector)
class StackFunction(NodeFunction):
    """A vector of scalar operands."""

    def __call__(self, *values: NDArray) -> NDArray:
        if not values:
            return np.empty(0, self.op.dtype)
        return np.stack(np.broadcast_arrays(*values), axis=-1).astype(self.op.dtype, copy=False)


@build_node_function.register(Join)
class JoinFunction(NodeFunction):
    """The concatenation of its operands along `op.axis`."""

    def __call__(self, *values: NDArray) -> NDArray:
        return concatenate_arrays(wrap_inputs(self.node, values), self.op.axis)


@build_node_function.register(CheckAndRaise)
class CheckFunction(NodeFunction):
    """Returns its first operand where the other operands are true. Elsewhere a soft check gives minus infinity."""

    def __call__(self, *values: NDArray) -> NDArray:
        value, *conditions = values
        is_valid = reduce(np.logical_and, conditions)
        if np.all(is_valid):
            return value
        if not is_soft_check(self.op):
            raise UnsupportedGraphError(self.op.msg)
        return np.where(BatchedArray(is_valid, 0).expand_core_dims(get_ndim(self.node.outputs[0])), value, -np.inf)


@build_node_function.register(RandomVariable)
class RandomFunction(NodeFunction):
    """A random variable whose value is not given."""

    def __call__(self, *values: NDArray) -> NDArray:
        raise UnsupportedGraphError(
            f"the graph depends on the random variable {self.node.outputs[1]}, which has no value"
        )
