"""Elementwise graphs for small linear algebra Ops, which the tracer can record and batch like any other arithmetic."""

from collections.abc import Callable
from functools import lru_cache, reduce

import numpy as np

from bayesppl.mcmc.libraries import pt  # isort: split

from pytensor.graph.op import Op
from pytensor.tensor import TensorVariable

MAX_FACTORIZED_SIZE = 16

type _Matrix = list[list[TensorVariable]]


def _split_matrix(tensor: TensorVariable) -> _Matrix:
    size = tensor.type.shape[-1]
    return [[tensor[..., row, column] for column in range(size)] for row in range(size)]


def _stack_matrix(matrix: _Matrix) -> TensorVariable:
    return pt.stack([pt.stack(row, axis=-1) for row in matrix], axis=-2)


def _subtract_products(
    start: TensorVariable, left: list[TensorVariable], right: list[TensorVariable]
) -> TensorVariable:
    return reduce(lambda total, pair: total - pair[0] * pair[1], zip(left, right, strict=False), start)


def _expand_cholesky(op: Op, tensor: TensorVariable) -> TensorVariable:
    """The Cholesky-Banachiewicz recurrence. The diagonal has a NaN or a zero unless the matrix is positive definite."""
    matrix, factor = _split_matrix(tensor if op.lower else tensor.mT), list[list[TensorVariable]]()
    for row, entries in enumerate(matrix):
        factor.append([])
        for column in range(row + 1):
            value = _subtract_products(entries[column], factor[row], factor[column])
            factor[row].append(pt.sqrt(value) if column == row else value / factor[column][column])
    lower = _stack_matrix([row + [pt.zeros_like(row[0])] * (len(matrix) - len(row)) for row in factor])
    return lower if op.lower else lower.mT


def _expand_triangular_solve(op: Op, tensor: TensorVariable, values: TensorVariable) -> TensorVariable | None:
    if not op.lower or op.unit_diagonal or op.b_ndim != 1:
        return None
    solution: list[TensorVariable] = []
    for row, entries in enumerate(_split_matrix(tensor)):
        solution.append(_subtract_products(values[..., row], entries, solution) / entries[row])
    return pt.stack(solution, axis=-1)


def _expand_dot(op: Op, left: TensorVariable, right: TensorVariable) -> TensorVariable | None:
    return (left[..., :, :, None] * right[..., None, :, :]).sum(axis=-2) if min(left.ndim, right.ndim) > 1 else None


def _expand_diagonal(op: Op, tensor: TensorVariable) -> TensorVariable | None:
    if op.offset or {op.axis1, op.axis2} != {tensor.ndim - 2, tensor.ndim - 1}:
        return None
    return pt.stack([tensor[..., index, index] for index in range(min(tensor.type.shape[-2:]))], axis=-1)


def _expand_cumulative(op: Op, tensor: TensorVariable) -> TensorVariable:
    """A prefix scan with linear work and logarithmic depth."""
    combine = pt.add if op.mode == "add" else pt.mul

    def scan_first_axis(values: TensorVariable, length: int) -> TensorVariable:
        if length < 2:
            return values
        half, indices = length // 2, np.arange(length)
        odd = scan_first_axis(combine(values[: 2 * half : 2], values[1::2]), half)
        later_even = [combine(odd[: length - half - 1], values[2::2])] if length > 2 else []
        return pt.concatenate([values[:1], *later_even, odd])[indices // 2 + indices % 2 * (length - half)]

    return pt.moveaxis(scan_first_axis(pt.moveaxis(tensor, op.axis, 0), tensor.type.shape[op.axis]), 0, op.axis)


_EXPANSIONS: dict[str, Callable[..., TensorVariable | None]] = {
    "Cholesky": _expand_cholesky,
    "SolveTriangular": _expand_triangular_solve,
    "CumOp": _expand_cumulative,
    "Dot": _expand_dot,
    "ExtractDiag": _expand_diagonal,
    "SpecifyAssumptions": lambda op, tensor: tensor,
}


@lru_cache(maxsize=256)
def expand_linear_algebra(op: Op, *shapes: tuple[int, ...]) -> tuple[list[TensorVariable], TensorVariable] | None:
    """Return placeholders of `shapes` and the elementwise graph of `op` on them, or None if `op` has no such graph."""
    core_op = getattr(op, "core_op", op)
    name = type(core_op).__name__
    if name == "CumOp" and core_op is not op:  # Its axis is relative to the core.
        return None
    if name not in _EXPANSIONS or (name in ("Cholesky", "SolveTriangular") and shapes[0][-1] > MAX_FACTORIZED_SIZE):
        return None
    inputs = [pt.tensor(dtype="float64", shape=shape) for shape in shapes]
    output = _EXPANSIONS[name](core_op, *inputs)
    return None if output is None else (inputs, output)
