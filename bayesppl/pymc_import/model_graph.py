"""The tensors of a model as IR expressions: translated, or as external functions of the elements that they read."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from bayesppl.errors import build_no_exact_answer_error, format_name_list
from bayesppl.pymc_import.batched_function import BatchedFunction
from bayesppl.pymc_import.scalar_ops import UntranslatableError
from bayesppl.pymc_import.static_values import StaticEvaluator, get_op_name
from bayesppl.pymc_import.translator import GraphTranslator, build_array_constant, build_reference
from bayesppl.spec.ir.expressions import Expression, Operation
from bayesppl.spec.ir.external import ExternalFunction
from bayesppl.spec.ir.plates import Index, Plate
from bayesppl.spec.ir.variables import Variable

# The parser counts each operand as one level of nesting.
MAX_OPERANDS = 80
# About this many elementwise operations take as long as one cell of a log density.
_ELEMENTS_PER_CELL = 8


class _ElementLookup:
    """The implementation of an ExternalFunction. Its last operand selects one element of the graph's output."""

    def __init__(self, function: BatchedFunction, variable_name: str) -> None:
        self._function, self._variable_name = function, variable_name
        self._last_call = np.zeros(0), np.zeros(0)

    def __call__(self, *operands: np.ndarray) -> np.ndarray:
        # An input is the same for all elements of the reader, which are on the last axis.
        inputs = [x[..., :1] if x.ndim and (x == x[..., :1]).all() else x for x in operands[:-1]]
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
        points = np.empty((*shape, len(inputs)))
        for position, values in enumerate(inputs):
            points[..., position] = values
        points = points.reshape(int(np.prod(shape)), len(inputs))
        is_defined = ~np.isnan(points).any(axis=1)
        if not is_defined.any():
            return np.full(np.broadcast_shapes(shape, operands[-1].shape), np.nan)
        points = points[is_defined]
        last_points, table = self._last_call
        if not np.array_equal(points, last_points):
            try:
                table = self._function(points)
            except UntranslatableError as error:
                raise build_no_exact_answer_error(f"{self._variable_name} uses {error}") from None
            self._last_call = points, table
        rows = (np.cumsum(is_defined) - 1).reshape(shape)
        return np.where(is_defined.reshape(shape), table[rows, operands[-1].astype(np.intp)], np.nan)


class ModelGraph:
    """Converts the tensors of a frozen model.

    Attributes:
        evaluator: Shapes and constants.
        records: The IR variable of each tensor at which translation stops. The caller adds to it.
        data: The value of each observed variable.
        owner_name: The PyMC variable that is being imported, for messages.
        allows_translation: Whether `build_expression` tries to translate, before it resorts to an external function.
        opaque_names: The values of `owner_name` for which an external function was built.
    """

    def __init__(self, model: pm.Model) -> None:
        self.evaluator = StaticEvaluator(model.basic_RVs)
        self.records: dict[TensorVariable, Variable] = {}
        self.data: dict[TensorVariable, np.ndarray] = {}
        for rv in model.observed_RVs:
            try:
                self.data[rv] = self.evaluator.compute_value(model.rvs_to_values[rv])
            except UntranslatableError:
                raise build_no_exact_answer_error(f"{rv.name} observes random data, such as a Minibatch") from None
        self.owner_name, self.allows_translation = "", True
        self.opaque_names: dict[str, None] = {}
        self._random_variables = set(model.basic_RVs)
        self._translator = GraphTranslator(self.evaluator, self.records)
        self._placeholders: dict[TensorVariable, TensorVariable] = {}
        self._sources: dict[TensorVariable, TensorVariable] = {}
        self._external_calls: dict[TensorVariable, tuple[ExternalFunction, list[Expression]]] = {}

    def create_input(self, shape: tuple[int, ...]) -> TensorVariable:
        """Return a tensor that stands for an auxiliary continuous variable."""
        tensor = pt.tensor(dtype="float64", shape=shape)
        self.evaluator.declare_random(tensor)
        self._placeholders[tensor] = self._sources[tensor] = tensor
        return tensor

    def get_placeholder(self, tensor: TensorVariable) -> TensorVariable:
        """Return the graph input that stands for the value of a random variable, or of a tensor in `records`."""
        if tensor not in self._placeholders:
            placeholder = pt.tensor(dtype=tensor.dtype, shape=self.evaluator.compute_shape(tensor))
            self._placeholders[tensor], self._sources[placeholder] = placeholder, tensor
        return self._placeholders[tensor]

    def find_parents(self, tensors: Sequence[TensorVariable]) -> list[TensorVariable]:
        """Return the nearest random variables, and tensors in `records`, among `tensors` and their ancestors."""
        blockers = self._random_variables.union(self.records)
        return [item for item in ancestors(tensors, blockers) if item in blockers]

    def _replace_parents(self, tensor: TensorVariable, parents: Sequence[TensorVariable]) -> TensorVariable:
        replacements = {parent: self.get_placeholder(parent) for parent in parents if parent.owner}
        return replacements[tensor] if tensor in replacements else graph_replace(tensor, replacements, strict=False)

    def build_logp(self, rv: TensorVariable, value: TensorVariable | None = None) -> TensorVariable:
        """Return PyMC's elementwise log-probability of `rv`, at `value` or else at its placeholder."""
        conditional = self._replace_parents(rv, self.find_parents(rv.owner.inputs))
        try:
            return pm.logp(conditional, self.get_placeholder(rv) if value is None else value, warn_rvs=False)
        except NotImplementedError, RuntimeError, ValueError, TypeError:
            name = get_op_name(rv.owner).removesuffix("RV")
            raise UntranslatableError(f"the distribution {name}, which has no log-probability of its own") from None

    def build_function(
        self, tensor: TensorVariable, is_stabilized: bool = True, max_observed_size: float = np.inf
    ) -> tuple[list[Variable], BatchedFunction]:
        """Return the IR variables that `tensor` reads, and its function of their concatenated elements.

        An observed variable is a constant if it has no record, or more than `max_observed_size` elements.
        """
        tensor = self._replace_parents(tensor, self.find_parents([tensor]))
        sources = {item: self._sources[item] for item in ancestors([tensor]) if item in self._sources}
        constants = {
            item: pt.constant(np.broadcast_to(self.data[rv], item.type.shape).astype(item.dtype))
            for item, rv in sources.items()
            if rv in self.data and (rv not in self.records or self.records[rv].size > max_observed_size)
        }
        inputs = [item for item in sources if item not in constants]
        function = BatchedFunction(inputs, graph_replace(tensor, constants, strict=False), is_stabilized)
        return [self.records[sources[item]] for item in inputs], function

    def build_expression(self, tensor: TensorVariable, plates: Sequence[Plate], *core_position: int) -> Expression:
        """Return `tensor[..., *core_position]`, broadcast to the shape of `plates`."""
        index, cause = self._translator.build_broadcast_index(tensor, plates, core_position), "its PyTensor graph"
        if tensor not in self._external_calls and (self.allows_translation or not self.evaluator.is_random(tensor)):
            try:
                with suppress(RecursionError):
                    return self._translator.translate_tensor(tensor, index, plates)
            except UntranslatableError as error:
                cause = str(error)
        return self.build_external_call(tensor, index, cause)

    def build_external_call(self, tensor: TensorVariable, index: Index, cause: str) -> Expression:
        """Return the elements `index` of `tensor` as an external function. `cause` is the untranslatable operation."""
        if tensor not in self._external_calls:
            records, function = self.build_function(tensor, max_observed_size=MAX_OPERANDS // 4)
            if (count := sum(record.size for record in records)) > MAX_OPERANDS:
                raise UntranslatableError(
                    f"{cause}, which has no translation and reads {count:,} values of "
                    f"{format_name_list(record.name for record in records)}; the limit is {MAX_OPERANDS}"
                )
            operands = [
                build_reference(record, Index((), np.asarray(k))) for record in records for k in range(record.size)
            ]
            cost = 1 + function.measure_cost() // _ELEMENTS_PER_CELL
            name = ExternalFunction(_ElementLookup(function, self.owner_name), count + 1, cost)
            self._external_calls[tensor] = name, operands
        self.opaque_names[self.owner_name] = None
        name, operands = self._external_calls[tensor]
        return Operation(name, (*operands, build_array_constant(index.plates, index.values)))

    def evaluate_tensor(self, tensor: TensorVariable, points: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return `tensor` with axes (point, element), given each IR variable with axes (point, ...)."""
        records, function = self.build_function(tensor)
        count = len(next(iter(points.values())))
        return function(np.hstack([np.zeros((count, 0)), *(points[item.name].reshape(count, -1) for item in records)]))
