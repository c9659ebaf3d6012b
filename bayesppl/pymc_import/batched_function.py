"""Evaluation of a PyTensor graph at many points: `vectorize_graph`, then one NumPy call per node, with no compiler."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.basic import node_rewriter, out2in
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.rewriting.shape import ShapeFeature
from pytensor.tensor.utils import import_func_from_string

from bayesppl.pymc_import.scalar_ops import UntranslatableError
from bayesppl.pymc_import.static_values import get_op_name

# Points are evaluated in chunks whose largest intermediate array has about this many elements.
MAX_CHUNK_ELEMENTS = 1_000_000
# Where terms above this magnitude cancel to below this fraction of it, the rounding error exceeds 1e-3.
MAX_CANCELLED_MAGNITUDE = 1e13
CANCELLATION_RATIO = 1e-7

type NodeFunction = Callable[..., Sequence[np.ndarray]]

# The scalar Ops for which PyTensor declares no NumPy function that takes all operands.
_SCALAR_FUNCTIONS: Mapping[str, Callable[..., np.ndarray]] = {
    "Add": lambda *operands: reduce(np.add, operands),
    "Mul": lambda *operands: reduce(np.multiply, operands),
    "Cast": np.asarray,
    "Identity": np.asarray,
    "Clip": np.clip,
    "Second": lambda template, value: np.broadcast_arrays(template, value)[1],
    "Reciprocal": lambda x: 1.0 / x,
    "Softplus": partial(np.logaddexp, 0.0),
    "Log1mexp": lambda x: np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
}


@node_rewriter([OpFromGraph, CheckAndRaise])
def _inline_node(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    """Inline a subgraph, turn a failed parameter check into -inf as PyMC does, and drop other assertions."""
    if isinstance(node.op, OpFromGraph):
        return node.op.fgraph.bind(node.inputs)
    value, *conditions = node.inputs
    if isinstance(node.op, CheckParameterValue) and node.op.can_be_replaced_by_ninf:
        return [pt.switch(pt.all(conditions), value, -np.inf).astype(value.dtype)]
    return [value]


def _rewrite_outputs(outputs: Sequence[Variable], phases: Sequence[str]) -> list[Variable]:
    graph = FunctionGraph(outputs=list(outputs), features=[ShapeFeature()], copy_inputs=False)
    while any(isinstance(node.op, OpFromGraph | CheckAndRaise) for node in graph.apply_nodes):
        out2in(_inline_node).rewrite(graph)
    return rewrite_graph(graph, include=phases).outputs if phases else graph.outputs


class _Program:
    """The graph from `inputs` to `outputs`, with a leading point axis on every input and output."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable], is_stabilized: bool) -> None:
        self._inputs = [pt.tensor(dtype=item.dtype, shape=(None, *item.type.shape)) for item in inputs]
        outputs = _rewrite_outputs(outputs, ("canonicalize", "stabilize") if is_stabilized else ())
        for node in toposort(outputs):
            if any(isinstance(item.type, RandomType) for item in node.inputs):
                raise UntranslatableError(f"the random operation {get_op_name(node)}")
        self._ranks = [output.ndim + 1 for output in outputs]
        self._outputs = vectorize_graph(outputs, dict(zip(inputs, self._inputs, strict=True)))
        if any("Subtensor" in get_op_name(node) and isinstance(node.op, Blockwise) for node in toposort(self._outputs)):
            self._outputs = _rewrite_outputs(self._outputs, ("stabilize",))  # Replaces a loop over the points.
        self._steps = [(_build_node_function(node), node.inputs, node.outputs) for node in toposort(self._outputs)]
        self._constants = {
            item: item.data if isinstance(item, Constant) else item.get_value()
            for item in ancestors(self._outputs)
            if isinstance(item, Constant | SharedVariable)
        }
        self.max_elements_per_point = self.total_elements_per_point = 1

    def evaluate_outputs(self, arrays: Sequence[np.ndarray], point_count: int) -> list[np.ndarray]:
        values = self._constants | dict(zip(self._inputs, arrays, strict=True))
        for function, inputs, outputs in self._steps:
            values.update(zip(outputs, function(*map(values.__getitem__, inputs)), strict=True))
        if point_count == 1:
            self.max_elements_per_point = max(map(np.size, values.values()))
            self.total_elements_per_point = sum(map(np.size, values.values())) + sum(
                function.element_count for function, _, _ in self._steps if isinstance(function, _ScanFunction)
            )
        results = [np.asarray(values[output]) for output in self._outputs]
        return [
            x
            if x.ndim == rank and len(x) == point_count
            else np.broadcast_to(x, (point_count, *x.shape[x.ndim - rank + 1 :]))
            for x, rank in zip(results, self._ranks, strict=True)
        ]


class BatchedFunction:
    """Evaluates `output` at many values of `inputs`, which have static shapes.

    Args:
        inputs: The leaves of the graph.
        output: The tensor to compute.
        is_stabilized: Whether to apply PyTensor's numerical stabilization, as compilation would.

    Raises:
        UntranslatableError: If the graph draws random numbers, or an Op fails. A call raises it too.
    """

    def __init__(self, inputs: Sequence[Variable], output: Variable, is_stabilized: bool = True) -> None:
        self._arguments = list(inputs), output, is_stabilized
        self._types = [item.type for item in inputs]
        self._program = _Program(inputs, [output], is_stabilized)
        self._is_measured = False

    def __reduce__(self) -> tuple[type[BatchedFunction], tuple[object, ...]]:
        return BatchedFunction, self._arguments

    def measure_cost(self) -> int:
        """Return the number of intermediate elements per point, from an evaluation at an arbitrary point."""
        values = [np.full(item.shape, item.dtype.startswith("float"), float).ravel() for item in self._types]
        with suppress(UntranslatableError):
            self(np.concatenate([np.zeros(0), *values])[None])
        return self._program.total_elements_per_point

    @np.errstate(all="ignore")
    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Map the concatenated inputs, with axes (point, element), to the output with axes (point, element)."""
        if not self._is_measured:
            self._evaluate_chunk(points[:1])
            self._is_measured = True
        size = max(1, MAX_CHUNK_ELEMENTS // self._program.max_elements_per_point)
        return np.vstack([self._evaluate_chunk(points[start : start + size]) for start in range(0, len(points), size)])

    def _evaluate_chunk(self, points: np.ndarray) -> np.ndarray:
        offsets = np.cumsum([np.prod(item.shape, dtype=int) for item in self._types])
        arrays = [
            columns.reshape(len(points), *item.shape).astype(item.dtype)
            for columns, item in zip(np.split(points, offsets, axis=1), self._types, strict=False)
        ]
        return self._program.evaluate_outputs(arrays, len(points))[0].reshape(len(points), -1).astype(float)


def _build_node_function(node: Apply) -> NodeFunction:
    op, name = node.op, get_op_name(node)
    if isinstance(op, Elemwise) and len(node.outputs) == 1:
        spec, dtype = getattr(op.scalar_op, "nfunc_spec", None), node.outputs[0].dtype
        function = _SCALAR_FUNCTIONS.get(name) or (
            spec and spec[1] == len(node.inputs) and import_func_from_string(spec[0])
        )
        if function and name in ("Add", "Sub") and dtype == "float64":
            function = partial(_add_terms, function)
        if function:
            return lambda *operands: (np.asarray(function(*operands), dtype),)
    if isinstance(op, Blockwise):
        core_op = op.core_op
        if isinstance(core_op, Scan) and op.batch_ndim(node) == 1:
            info = core_op.info
            if not (info.as_while or info.n_mit_mot) and node.inputs[0].type.shape == (1,):
                return _ScanFunction(core_op)
        if name == "Cholesky" and core_op.lower:
            return lambda matrices: (_factorize_matrices(matrices),)
        if name == "SolveTriangular" and core_op.lower and not core_op.unit_diagonal:
            return lambda matrices, b: (_substitute_forward(matrices, b, core_op.b_ndim),)
        op.prepare_node(node, None, None, impl="py")
    return partial(_perform_node, node)


def _add_terms(function: Callable[..., np.ndarray], *terms: np.ndarray) -> np.ndarray:
    """Add or subtract. A result that is rounding noise is NaN, since the mode search would take it for a peak."""
    result = function(*terms)
    if not any((np.abs(term) > MAX_CANCELLED_MAGNITUDE).any() for term in terms[1:]):
        return result
    magnitude = reduce(np.maximum, map(np.abs, terms))
    return np.where(
        (magnitude > MAX_CANCELLED_MAGNITUDE) & (np.abs(result) < CANCELLATION_RATIO * magnitude), np.nan, result
    )


def _perform_node(node: Apply, *operands: np.ndarray) -> list[np.ndarray]:
    storage: list[list] = [[None] for _ in node.outputs]
    try:
        node.op.perform(node, list(operands), storage)
    except Exception as error:  # A user's Op may raise anything.
        raise UntranslatableError(f"{get_op_name(node)}, which failed with {type(error).__name__}: {error}") from None
    return [cell[0] for cell in storage]


def _factorize_matrices(matrices: np.ndarray) -> np.ndarray:
    """Return lower Cholesky factors. Unlike NumPy, give NaN for a matrix that is not positive definite."""
    factors = np.zeros(matrices.shape)
    for k in range(matrices.shape[-1]):
        column = matrices[..., k:, k] - np.matvec(factors[..., k:, :k], factors[..., k, :k])
        factors[..., k:, k] = column / np.sqrt(column[..., :1])
    return np.where(np.isfinite(factors).all(axis=(-2, -1), keepdims=True), factors, np.nan)


def _substitute_forward(matrices: np.ndarray, b: np.ndarray, b_ndim: int) -> np.ndarray:
    """Solve lower triangular systems."""
    b = b[..., None] if b_ndim == 1 else b
    x = np.zeros((*np.broadcast_shapes(matrices.shape[:-2], b.shape[:-2]), *b.shape[-2:]))
    for k in range(matrices.shape[-1]):
        x[..., k, :] = (b[..., k, :] - np.vecmat(matrices[..., k, :k], x[..., :k, :])) / matrices[..., k, k, None]
    return x[..., 0] if b_ndim == 1 else x


class _ScanFunction:
    """The batched form of a Scan. `element_count` is the number of intermediate elements per point in the last call."""

    def __init__(self, op: Scan) -> None:
        inputs = [item.type() for item in op.inner_inputs]
        self._op, self._step = op, _Program(inputs, op.fgraph.bind(inputs), is_stabilized=True)
        self.element_count = 0

    def __call__(self, *operands: np.ndarray) -> list[np.ndarray]:
        """Run a Scan once for all points. Each operand has a leading axis of length 1 or the number of points."""
        step_count, point_count = int(operands[0][0]), max(map(len, operands))
        op, step = self._op, self._step
        operands = tuple(np.broadcast_to(x, (point_count, *x.shape[1:])) for x in operands)
        taps = op.info.mit_sot_in_slices + op.info.sit_sot_in_slices
        buffers = [*op.outer_mitsot(operands), *op.outer_sitsot(operands)]
        histories = [list(buffer.swapaxes(0, 1)[: -min(lags)]) for buffer, lags in zip(buffers, taps, strict=True)]
        lengths = [buffer.shape[1] for buffer in buffers] + [int(length[0]) for length in op.outer_nitsot(operands)]
        histories += [[] for _ in range(op.info.n_nit_sot)]
        states, sequences = op.outer_untraced_sit_sot(operands), op.outer_seqs(operands)
        constants = op.outer_non_seqs(operands)
        for time in range(step_count):
            lagged = [history[lag] for history, lags in zip(histories, taps, strict=False) for lag in lags]
            outputs = step.evaluate_outputs(
                [*(x[:, time] for x in sequences), *lagged, *states, *constants], point_count
            )
            for history, output in zip(histories, outputs, strict=False):
                history.append(output)
            states = outputs[len(histories) :]
        self.element_count = step_count * step.total_elements_per_point
        return [
            *(np.stack(history[-length:], axis=1) for history, length in zip(histories, lengths, strict=True)),
            *states,
        ]
