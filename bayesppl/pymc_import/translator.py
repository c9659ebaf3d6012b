"""Translation of PyTensor tensors to IR expressions.

A tensor is translated at an Index, which gives its flat element for each element of the reader. An Op that only moves
elements is run on element numbers, so every kind of indexing, reshaping and joining becomes one gather.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import count
from types import EllipsisType

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import CAReduce, Elemwise

from bayesppl.pymc_import.scalar_ops import (
    BOOLEAN_TRANSLATIONS,
    SCALAR_TRANSLATIONS,
    ZERO,
    UntranslatableError,
    apply_operator,
    build_constant,
    reduce_balanced,
    select_branch,
)
from bayesppl.pymc_import.static_values import StaticEvaluator, get_op_name
from bayesppl.spec.ir.expressions import Expression, NumericValue, Operation, Reference, StateLookup, Sum
from bayesppl.spec.ir.plates import ConstantArray, Index, Plate
from bayesppl.spec.ir.variables import Variable
from bayesppl.spec.parser.deterministic import is_integer_valued

MAX_UNROLLED_SUM = 4
MAX_UNROLLED_REDUCTION = 64
MAX_BRANCHES = 1_000
MAX_INDEX_SIZE = 20_000_000

_IDENTITY_OPS = ("SpecifyShape", "SpecifyAssumptions", "TensorFromScalar", "ScalarFromTensor", "ViewOp", "DeepCopyOp")
_SCATTER_OPS = ("IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1")
_GATHER_OPS = ("Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1")
_LAYOUT_OPS = ("DimShuffle", "Reshape", "JoinDims", "SplitDims", "Alloc", "ExtractDiag", "Split", "Repeat")
_COMPARISON_OPS = ("LT", "LE", "GT", "GE", "Clip", "Maximum", "Minimum")
# In a comparison, this stands for an infinite bound, whose roots quadrature could not search for.
_LARGEST_BOUND = 1e300
# The IR has finite constants only.
_SPECIAL_VALUES = (
    (np.isnan, Operation("/", (ZERO, ZERO))),
    (np.isneginf, Operation("log", (ZERO,))),
    (np.isposinf, Operation("neg", (Operation("log", (ZERO,)),))),
)
_REDUCTION_NAMES = {"Add": "+", "Mul": "*", "Maximum": "max", "Minimum": "min", "AND": "and", "OR": "or"}


def build_element_index(plates: Sequence[Plate]) -> Index:
    """Return the index that numbers the elements over `plates` in C order."""
    return Index(tuple(plate.name for plate in plates), _number_elements([plate.size for plate in plates]))


def gather_index(table: np.ndarray, index: Index) -> Index:
    """Return the flat entries of `table` at `index`, without the plates along which they are constant."""
    return Index(*_drop_constant_axes(index.plates, np.asarray(table.ravel()[index.values])))


def build_array_constant(plates: tuple[str, ...], values: np.ndarray) -> Expression:
    """Return `values`, which has one axis per plate, as an expression."""
    for is_special, expression in _SPECIAL_VALUES:
        if (mask := is_special(values)).any():
            others = build_array_constant(plates, np.where(mask, 0, values))
            return apply_operator("where", build_array_constant(plates, mask), expression, others)
    plates, values = _drop_constant_axes(plates, np.asarray(values, float))
    return ConstantArray(plates, values) if plates else build_constant(float(values))


def _drop_constant_axes(plates: tuple[str, ...], values: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
    is_varying = [bool((values != values.take([0], axis)).any()) for axis in range(values.ndim)]
    selection = tuple(slice(None) if flag else 0 for flag in is_varying)
    return tuple(plate for plate, flag in zip(plates, is_varying, strict=True) if flag), np.asarray(values[selection])


def _number_elements(shape: Sequence[int], start: int = 0) -> np.ndarray:
    if math.prod(shape) > MAX_INDEX_SIZE:
        raise UntranslatableError(f"an intermediate array of more than {MAX_INDEX_SIZE:,} elements")
    return np.arange(start, start + math.prod(shape)).reshape(shape)


class GraphTranslator:
    """Translates tensors that read the variables in `records`.

    Args:
        evaluator: Shapes and constants of the graph.
        records: The IR variable of each random variable that has been translated. The caller adds to it.
    """

    def __init__(self, evaluator: StaticEvaluator, records: Mapping[TensorVariable, Variable]) -> None:
        self.evaluator, self._records = evaluator, records
        self._expansions: dict[TensorVariable, TensorVariable] = {}
        self._results: dict[tuple[TensorVariable, Index, frozenset[str]], Expression] = {}
        self._bound_plates: frozenset[str] = frozenset()

    def build_broadcast_index(
        self, tensor: TensorVariable, plates: Sequence[Plate], core_position: Sequence[int]
    ) -> Index:
        """Return the index of `tensor[..., *core_position]`, broadcast to the shape of `plates`."""
        numbers = _number_elements(self.evaluator.compute_shape(tensor))
        core_sizes = numbers.shape[numbers.ndim - len(core_position) :]
        core_index = (position if size > 1 else 0 for position, size in zip(core_position, core_sizes, strict=True))
        index: tuple[EllipsisType | int, ...] = (..., *core_index)
        numbers, shape = numbers[index], tuple(plate.size for plate in plates)
        numbers = numbers.reshape(numbers.shape[max(numbers.ndim - len(shape), 0) :])
        return gather_index(np.broadcast_to(numbers, shape), build_element_index(plates))

    def translate_tensor(self, tensor: TensorVariable, index: Index, plates: Sequence[Plate]) -> Expression:
        """Translate the elements `index` of `tensor`, for a reader with `plates`."""
        self._bound_plates = frozenset(plate.name for plate in plates)
        return self._translate_tensor(tensor, index)

    def _translate_tensor(self, tensor: TensorVariable, index: Index) -> Expression:
        key = tensor, index, self._bound_plates
        if key not in self._results:
            self._results[key] = self._dispatch_tensor(tensor, index)
        return self._results[key]

    def _dispatch_tensor(self, tensor: TensorVariable, index: Index) -> Expression:
        if tensor in self._records:
            return build_reference(self._records[tensor], index)
        if not self.evaluator.is_random(tensor):
            return build_array_constant(index.plates, np.ravel(self.evaluator.compute_value(tensor))[index.values])
        node, name = tensor.owner, get_op_name(tensor.owner)
        if name in _IDENTITY_OPS or isinstance(node.op, CheckAndRaise):
            return self._translate_tensor(node.inputs[0], index)
        if isinstance(node.op, Elemwise):
            return self._translate_elementwise(tensor, index)
        if isinstance(node.op, CAReduce):
            return self._translate_reduction(node, index)
        if name in (*_SCATTER_OPS, *_GATHER_OPS, *_LAYOUT_OPS, "Join", "MakeVector") and not hasattr(
            node.op, "core_op"
        ):
            return self._translate_movement(tensor, index, {})
        if tensor not in self._expansions:
            self._expansions[tensor] = self._expand_op(tensor)
        return self._translate_tensor(self._expansions[tensor], index)

    def _translate_elementwise(self, tensor: TensorVariable, index: Index) -> Expression:
        node, name, shape = tensor.owner, get_op_name(tensor.owner), self.evaluator.compute_shape(tensor)

        def translate_input(item: TensorVariable) -> Expression:
            numbers = np.broadcast_to(_number_elements(self.evaluator.compute_shape(item)), shape)
            item_index = gather_index(numbers, index)
            if name in _COMPARISON_OPS and not self.evaluator.is_random(item):
                values = np.ravel(self.evaluator.compute_value(item)).astype(float)[item_index.values]
                return build_array_constant(item_index.plates, values.clip(-_LARGEST_BOUND, _LARGEST_BOUND))
            return self._translate_tensor(item, item_index)

        if name == "Second":
            return translate_input(node.inputs[1])
        if name == "Cast":
            operand, is_float = translate_input(node.inputs[0]), node.inputs[0].dtype.startswith("float")
            if tensor.dtype == "bool":
                return apply_operator("!=", operand, ZERO)
            if is_float and not tensor.dtype.startswith("float") and not is_integer_valued(operand, self._is_integer):
                rounded = (SCALAR_TRANSLATIONS[rounding](operand) for rounding in ("Ceil", "Floor"))
                return apply_operator("where", apply_operator("<", operand, ZERO), *rounded)
            return operand
        if name in ("Floor", "Ceil") and not node.inputs[0].dtype.startswith("float"):
            return translate_input(node.inputs[0])
        translations = {**SCALAR_TRANSLATIONS, **(BOOLEAN_TRANSLATIONS if tensor.dtype == "bool" else {})}
        if name not in translations:
            raise UntranslatableError(name)
        return translations[name](*map(translate_input, node.inputs))

    def _is_integer(self, name: str) -> bool:
        return any(record.name == name and not rv.dtype.startswith("float") for rv, record in self._records.items())

    def _translate_reduction(self, node: Apply, index: Index) -> Expression:
        operand, operator = node.inputs[0], _REDUCTION_NAMES.get(type(node.op.scalar_op).__name__)
        numbers = _number_elements(self.evaluator.compute_shape(operand))
        axes = tuple(range(numbers.ndim)) if node.op.axis is None else node.op.axis
        size = math.prod(numbers.shape[axis] for axis in axes)
        if operator is None or not size or (operator != "+" and size > MAX_UNROLLED_REDUCTION):
            raise UntranslatableError(f"{get_op_name(node)} over {size:,} elements")
        table = np.moveaxis(numbers, axes, range(-len(axes), 0)).reshape(-1, size)
        if operator != "+" or size <= MAX_UNROLLED_SUM:
            terms = (self._translate_tensor(operand, gather_index(column, index)) for column in table.T)
            return reduce_balanced(operator, *terms)
        plate, outer_plates = self._select_summed_plate(size), self._bound_plates
        self._bound_plates |= {plate.name}
        inner_index = Index(*_drop_constant_axes((*index.plates, plate.name), table[index.values]))
        summand, self._bound_plates = self._translate_tensor(operand, inner_index), outer_plates
        return Sum(summand, plate)

    def _select_summed_plate(self, size: int) -> Plate:
        """Prefer a variable's own plate, since a sum over it needs no gather."""
        plates = [plate for record in self._records.values() for plate in record.axes if plate.size == size]
        plates = [plate for plate in plates if not plate.is_from_data]
        new_plate = Plate(f"summed_{size}_{len(self._bound_plates)}", range(size))
        return next((plate for plate in plates if plate.name not in self._bound_plates), new_plate)

    def _translate_movement(self, tensor: TensorVariable, index: Index, fixed: Mapping[int, np.ndarray]) -> Expression:
        """Translate an Op that only moves elements. `fixed` has values for its random subscripts, by input position."""
        node = tensor.owner
        data_positions = _find_data_positions(node)
        for position, item in enumerate(node.inputs):
            if position not in (*data_positions, *fixed) and self.evaluator.is_random(item):
                return self._translate_random_subscript(tensor, index, fixed, position)
        sources = gather_index(self._trace_sources(tensor, fixed), index)
        result, start = None, 0
        for item in (node.inputs[position] for position in data_positions):
            size = math.prod(self.evaluator.compute_shape(item))
            is_selected = (start <= sources.values) & (sources.values < start + size)
            if is_selected.any():
                positions = np.where(is_selected, sources.values, sources.values[is_selected].flat[0]) - start
                branch = self._translate_tensor(item, Index(*_drop_constant_axes(sources.plates, positions)))
                mask = build_array_constant(sources.plates, is_selected)
                if get_op_name(node) in _SCATTER_OPS and not node.op.set_instead_of_inc and start:
                    branch = apply_operator("+", self._translate_tensor(node.inputs[0], index), branch)
                result = branch if result is None else apply_operator("where", mask, branch, result)
            start += size
        assert result is not None
        return result

    def _trace_sources(self, tensor: TensorVariable, fixed: Mapping[int, np.ndarray]) -> np.ndarray:
        """Return the source of each output element, numbered consecutively over the Op's data inputs."""
        node, name = tensor.owner, get_op_name(tensor.owner)
        data_positions, arguments, start = _find_data_positions(node), [], 0
        for position, item in enumerate(node.inputs):
            if position in data_positions:
                arguments.append(_number_elements(self.evaluator.compute_shape(item), start))
                start += arguments[-1].size
            elif self.evaluator.is_random(item):
                arguments.append(fixed.get(position, np.zeros(self.evaluator.compute_shape(item), np.int64)))
            else:
                arguments.append(self.evaluator.compute_value(item))
        if name == "MakeVector":
            return np.array(arguments)
        if name == "Join":
            axis = int(arguments[0]) if data_positions[0] else node.op.axis
            return np.concatenate([arguments[position] for position in data_positions], axis)
        if name in _SCATTER_OPS and not node.op.set_instead_of_inc:
            counts = _run_op(tensor, [np.zeros_like(arguments[0]), np.ones_like(arguments[1]), *arguments[2:]])
            if counts.max() > 1:
                raise UntranslatableError("inc_subtensor with a repeated index")
            return np.where(counts, _run_op(tensor, [np.zeros_like(arguments[0]), *arguments[1:]]), arguments[0])
        return _run_op(tensor, arguments)

    def _translate_random_subscript(
        self, tensor: TensorVariable, index: Index, fixed: Mapping[int, np.ndarray], position: int
    ) -> Expression:
        """Branch on each value of the subscript at `position`."""
        subscript, name = tensor.owner.inputs[position], get_op_name(tensor.owner)
        if name not in _GATHER_OPS or subscript.dtype == "bool":
            raise UntranslatableError(f"{name} with a random shape or index")
        numbers = _number_elements(self.evaluator.compute_shape(subscript))

        def trace_sources(values: np.ndarray) -> np.ndarray:
            return self._trace_sources(tensor, {**fixed, position: np.broadcast_to(values, numbers.shape)})

        values = [np.full(numbers.shape, value) for value in _iter_valid_subscripts(trace_sources)]
        branches = [self._translate_movement(tensor, index, {**fixed, position: value}) for value in values]
        if len(branches) == 1:
            return branches[0]
        # Setting the subscript to one bit of its own element number shows that bit in each output that reads it.
        baseline = trace_sources(values[0])
        bits = range(int(numbers.max()).bit_length())
        elements = sum(((trace_sources(numbers >> bit & 1) != baseline) << bit for bit in bits), 0 * baseline)
        return select_branch(self._translate_tensor(subscript, gather_index(elements, index)), branches)

    def _expand_op(self, tensor: TensorVariable) -> TensorVariable:
        """Return an equivalent graph of simpler Ops."""
        node, name = tensor.owner, get_op_name(tensor.owner)
        if isinstance(node.op, OpFromGraph) and not hasattr(node.op, "rng_params"):
            return node.op.fgraph.bind(node.inputs)[tensor.index]
        if name == "Dot":
            return (node.inputs[0][..., None] * node.inputs[1][..., None, :, :]).sum(-2)
        if name in ("Softmax", "LogSoftmax"):
            shifted = node.inputs[0] - pt.log(pt.exp(node.inputs[0]).sum(node.op.axis, keepdims=True))
            return pt.exp(shifted) if name == "Softmax" else shifted
        if name == "CumOp" and node.op.axis is not None:
            moved = pt.moveaxis(node.inputs[0], node.op.axis, -1)[..., None, :]
            mask = np.tri(self.evaluator.compute_shape(tensor)[node.op.axis])
            result = (mask * moved).sum(-1) if node.op.mode == "add" else pt.where(mask, moved, 1).prod(-1)
            return pt.moveaxis(result, -1, node.op.axis)
        raise UntranslatableError(name)


def build_reference(record: Variable, index: Index) -> Expression:
    """Return the value of `record` at the elements in `index`. A categorical value is its state's index."""
    is_aligned = not record.axes or index == build_element_index(record.axes)
    reference = Reference(record.name, record.states, index=None if is_aligned else index)
    if record.states:
        return StateLookup(reference, tuple(map(Fraction, range(len(record.states)))))
    return NumericValue(reference)


def _find_data_positions(node: Apply) -> range:
    """Return the positions of the inputs whose elements an Op moves. The others are subscripts and shapes."""
    name = get_op_name(node)
    if name in ("Join", "MakeVector"):
        return range(name == "Join" and not hasattr(node.op, "axis"), len(node.inputs))
    return range(2 if name in _SCATTER_OPS else 1)


def _run_op(tensor: TensorVariable, arguments: Sequence[object]) -> np.ndarray:
    outputs: list[list[np.ndarray | None]] = [[None] for _ in tensor.owner.outputs]
    tensor.owner.op.perform(tensor.owner, arguments, outputs)
    return np.asarray(outputs[tensor.index][0], np.int64)


def _iter_valid_subscripts(trace_sources: Callable[[np.ndarray], np.ndarray]) -> Iterator[int]:
    """Yield 0, 1, ... until the subscript is out of range."""
    with suppress(IndexError):
        for value in count():
            trace_sources(np.asarray(value))
            if value == MAX_BRANCHES:
                raise UntranslatableError(f"a random index into more than {MAX_BRANCHES:,} elements")
            yield value
