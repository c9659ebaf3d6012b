"""Elementwise dependency analysis: the discrete elements on which each element of a graph variable depends.

The dependency array of a variable has axes (slot, *shape) and holds element indices, with EMPTY_SLOT as padding.
The slot axis acts as a batch axis, so operations that only rearrange elements reuse their NumPy implementations.
The result is conservative: it may contain elements that have no effect.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import Reshape, Shape, Shape_i
from pytensor.tensor.special import LogSoftmax, Softmax
from pytensor.tensor.subtensor import AdvancedIncSubtensor, IncSubtensor

from bayesppl.mcmc.graph.dispatch import IDENTITY_OPS, INDEXING_OPS, NodeFunction, get_core_axes, wrap_inputs
from bayesppl.mcmc.graph.errors import UnsupportedGraphError
from bayesppl.mcmc.graph.evaluator import GraphEvaluator, VariableValues
from bayesppl.mcmc.graph.indexing import BatchedArray, apply_index, build_index, expand_index, gather_elements, get_ndim

EMPTY_SLOT = -1
MAX_SLOTS = 22
# Operations whose output equals their first input.
PASS_THROUGH_OPS = (CheckAndRaise, *IDENTITY_OPS)


def propagate_dependencies(
    evaluator: GraphEvaluator, values: VariableValues, sources: Mapping[Variable, np.ndarray], dynamic: set[Variable]
) -> dict[Variable, np.ndarray]:
    """Compute the dependency array of every variable downstream of `sources`, ignoring the conditions of checks.

    Args:
        evaluator: The graph.
        values: The value of every graph variable in any one state.
        sources: The dependency arrays of inputs.
        dynamic: The graph variables that depend on other free variables, and so are not constant.

    Raises:
        UnsupportedGraphError: If an element depends on more than MAX_SLOTS elements, or a shape is not constant.
    """
    analysis = _DependencyAnalysis(values, dict(sources), dynamic)
    for function, node in evaluator.steps:
        operands = node.inputs[:1] if isinstance(node.op, PASS_THROUGH_OPS) else node.inputs
        if isinstance(node.op, Shape | Shape_i) or not any(operand in analysis.dependencies for operand in operands):
            continue
        for output in node.outputs:
            slots = analysis.propagate_node(function, node, output)
            analysis.dependencies[output] = np.broadcast_to(slots, (len(slots), *np.shape(values[output])))
    return analysis.dependencies


@dataclass(frozen=True)
class _DependencyAnalysis:
    values: VariableValues
    dependencies: dict[Variable, np.ndarray]
    dynamic: set[Variable]

    def propagate_node(self, function: NodeFunction, node: Apply, output: Variable) -> np.ndarray:
        """Return the dependency array of `output`, up to broadcasting."""
        op, first_input, ndim, dependencies = node.op, node.inputs[0], get_ndim(output), self.dependencies
        input_slots = [dependencies[operand] for operand in node.inputs if operand in dependencies]
        if isinstance(op, PASS_THROUGH_OPS):
            return dependencies[first_input]
        if isinstance(op, Elemwise):
            return _merge_slots(input_slots)
        if isinstance(op, CAReduce):
            axes = get_core_axes(op, get_ndim(first_input))
            return _merge_along_axes(dependencies[first_input], axes).squeeze(axes)
        if isinstance(op, Softmax | LogSoftmax | CumOp) and ndim == get_ndim(first_input):
            return _merge_along_axes(dependencies[first_input], get_core_axes(op, ndim))
        if isinstance(op, DimShuffle | Reshape | Alloc) and first_input in dependencies:
            return function(dependencies[first_input], *[self.values[operand] for operand in node.inputs[1:]])
        if isinstance(op, Join | MakeVector):
            return self._propagate_join(function, node)
        if isinstance(op, INDEXING_OPS):
            return self._propagate_indexing(node)
        if isinstance(op, IncSubtensor | AdvancedIncSubtensor) and all(map(self._is_constant, node.inputs[2:])):
            return self._propagate_assignment(node)
        if isinstance(op, Blockwise):
            batch_ndim = op.batch_ndim(node)
            cores = [_merge_along_axes(slots, tuple(range(batch_ndim + 1 - slots.ndim, 0))) for slots in input_slots]
            core_shape = (1,) * (ndim - batch_ndim)
            return _merge_slots([slots.reshape(slots.shape[: batch_ndim + 1] + core_shape) for slots in cores])
        if isinstance(op, OpFromGraph) and (inner_slots := self._propagate_inner_graph(node, output)) is not None:
            return inner_slots
        # For any other operation, each output element may depend on every input element.
        return _merge_slots([_deduplicate_slots(np.unique(slots)).reshape(-1, *[1] * ndim) for slots in input_slots])

    def _is_constant(self, variable: Variable) -> bool:
        return variable not in self.dependencies and variable not in self.dynamic

    def _propagate_join(self, function: NodeFunction, node: Apply) -> np.ndarray:
        dependencies = self.dependencies
        slot_count = max(len(dependencies[operand]) for operand in node.inputs if operand in dependencies)
        padded = [np.full((slot_count, *np.shape(self.values[operand])), EMPTY_SLOT) for operand in node.inputs]
        for slots, operand in zip(padded, node.inputs, strict=True):
            if operand in dependencies:
                slots[slot_count - len(dependencies[operand]) :] = dependencies[operand]
        # The implementation of MakeVector would cast the element indices to the dtype of the values.
        return np.stack(padded, axis=-1) if isinstance(node.op, MakeVector) else function(*padded)

    def _propagate_indexing(self, node: Apply) -> np.ndarray:
        """Merge the dependencies of the indices with those of every array element that they can select."""
        array, *indices = node.inputs
        shape = np.shape(self.values[array])
        if any(getattr(index, "dtype", "") == "bool" and not self._is_constant(index) for index in indices):
            raise UnsupportedGraphError("a shape depends on a free variable")
        # A non-constant index is replaced by its dependency array, whose slot axis then marks it as batched.
        operands = [BatchedArray(self._get_slots_or_value(index), get_ndim(index)) for index in indices]
        positions, ndim = expand_index(build_index(node.op, operands), shape)
        varying_axes = [axis for axis, position in enumerate(positions) if position.ndim > ndim]
        parts = [positions[axis] for axis in varying_axes]
        if array in self.dependencies:
            slots = self.dependencies[array]
            if varying_axes:
                slots = _merge_along_axes(slots, tuple(axis - len(shape) for axis in varying_axes))
            origin = np.zeros((1,) * ndim, int)
            fixed = [origin if axis in varying_axes else position for axis, position in enumerate(positions)]
            parts.append(gather_elements(BatchedArray(slots, len(shape)), fixed, ndim))
        return _merge_slots(parts)

    def _get_slots_or_value(self, index: Variable) -> np.ndarray:
        if index in self.dependencies:
            return self.dependencies[index]
        return np.full((1, *np.shape(self.values[index])), EMPTY_SLOT) if index in self.dynamic else self.values[index]

    def _propagate_assignment(self, node: Apply) -> np.ndarray:
        """Handle `array[index] = update` and `array[index] += update`, for a constant index."""
        array, update, *index = wrap_inputs(node, [self.values[operand] for operand in node.inputs])
        parts = [self.dependencies[node.inputs[0]]] if node.inputs[0] in self.dependencies else []
        if node.inputs[1] in self.dependencies:
            flat_indices = np.arange(np.size(array.value)).reshape(array.core_shape)
            targets = apply_index(BatchedArray(flat_indices, array.core_ndim), build_index(node.op, index))
            if len(np.unique(targets)) < targets.size:
                raise UnsupportedGraphError("an element is assigned more than once")
            update_slots = BatchedArray(self.dependencies[node.inputs[1]], update.core_ndim)
            aligned = update_slots.expand_core_dims(targets.ndim - update.core_ndim)
            slots = np.full((len(aligned), flat_indices.size), EMPTY_SLOT)
            slots[:, targets] = aligned
            parts.append(slots.reshape(-1, *array.core_shape))
        return _merge_slots(parts)

    def _propagate_inner_graph(self, node: Apply, output: Variable) -> np.ndarray | None:
        """Recurse into an OpFromGraph. Return None if it contains a check, which cannot become a separate term."""
        bindings = dict(zip(node.op.inner_inputs, node.inputs, strict=True))
        inner_output = node.op.inner_outputs[output.index]
        evaluator = GraphEvaluator([inner_output], bindings)
        if any(isinstance(inner_node.op, CheckAndRaise) for _, inner_node in evaluator.steps):
            return None
        values = evaluator.evaluate_all({inner: self.values[outer] for inner, outer in bindings.items()})
        sources = {inner: self.dependencies[outer] for inner, outer in bindings.items() if outer in self.dependencies}
        dynamic = evaluator.find_dependents(inner for inner, outer in bindings.items() if outer in self.dynamic)
        return propagate_dependencies(evaluator, values, sources, dynamic).get(inner_output)


def _deduplicate_slots(slots: np.ndarray) -> np.ndarray:
    """Sort along the slot axis, and remove duplicates and unneeded padding."""
    slots = np.sort(slots, axis=0)
    slots[1:][slots[1:] == slots[:-1]] = EMPTY_SLOT
    slot_count = max(1, int((slots != EMPTY_SLOT).sum(axis=0).max(initial=0)))
    if slot_count > MAX_SLOTS:
        raise UnsupportedGraphError(f"an element depends on {slot_count:,} discrete values; the limit is {MAX_SLOTS}")
    return np.sort(slots, axis=0)[-slot_count:]


def _merge_slots(parts: list[np.ndarray]) -> np.ndarray:
    """Return the elementwise union of dependency arrays, with broadcasting."""
    if len(parts) == 1:
        return parts[0]
    shape = np.broadcast_shapes(*(part.shape[1:] for part in parts))
    return _deduplicate_slots(np.concatenate([np.broadcast_to(part, (len(part), *shape)) for part in parts]))


def _merge_along_axes(slots: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Return the union along `axes`, which are kept with length 1."""
    transposed = np.moveaxis(slots, axes, range(len(axes)))
    return np.expand_dims(_deduplicate_slots(transposed.reshape(-1, *transposed.shape[len(axes) + 1 :])), axes)
