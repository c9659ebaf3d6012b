"""Numba back end: encodes a plan as integer arrays for the compiled kernels, and decides when to load them."""

import math
import threading
from collections.abc import Callable
from functools import cache
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesppl.exact.contraction import batch_kernels, kernels, scaled_kernels
from bayesppl.exact.contraction.plan import ContractionPlan
from bayesppl.ordering import annealing
from bayesppl.utils.jit import compile_kernel, is_kernel_loaded

# Approximate costs. They select the back end and do not affect results.
NUMBA_LOAD_SECONDS = 0.7
SECONDS_PER_STEP = 3e-5
SECONDS_PER_ELEMENT = 5e-9
SECONDS_PER_LOG_TERM = 5e-8
MAX_CACHED_ARENA_SIZE = 2**26
# A step is dense, and goes to BLAS, if its multiplications in all, in each matrix product and along each of the three
# dimensions reach these counts.
MIN_DENSE_STEP_FLOPS = 2**18
MIN_DENSE_MATRIX_FLOPS = 2**10
MIN_DENSE_DIMENSION = 4
# The scaled passes are accepted if they bound the absolute error of every marginal by this value.
MAX_SCALED_ERROR = 1e-101

_estimated_numpy_seconds = 0.0
_thread_state = threading.local()


def should_use_numba(plan: ContractionPlan, run_count: int, log_space: bool = False) -> bool:
    """Add the estimated NumPy cost of `run_count` evaluations to a process-wide total, and select the back end.

    Returns True once the kernels are loaded or the total exceeds the cost of loading them.
    """
    global _estimated_numpy_seconds
    if is_kernel_loaded(kernels.build_memory_layout) or is_kernel_loaded(annealing.run_sweeps):
        return True
    arithmetic_seconds = (
        SECONDS_PER_LOG_TERM * plan.flop_count if log_space else SECONDS_PER_ELEMENT * sum(plan.tensor_sizes)
    )
    _estimated_numpy_seconds += run_count * (SECONDS_PER_STEP * len(plan.steps) + arithmetic_seconds)
    return _estimated_numpy_seconds > NUMBA_LOAD_SECONDS


class CompiledContraction:
    """A plan in the array encoding described in `kernels`. It is immutable, so threads can share it.

    Attributes:
        dense_flop_count: Multiplications that a forward pass of `compute_scaled_marginals` leaves to BLAS.
    """

    def __init__(self, plan: ContractionPlan) -> None:
        self._steps = np.fromiter(chain.from_iterable(plan.steps), np.uint64, 6 * len(plan.steps)).reshape(-1, 6)
        self._tensors, self._offsets = compile_kernel(kernels.build_memory_layout, [kernels.fill_offsets])(
            self._steps,
            np.array(plan.sizes, np.int64),
            np.fromiter(map(len, plan.axes), np.int64, len(plan.axes)),
            np.fromiter(chain.from_iterable(plan.axes), np.int64),
            np.fromiter(chain.from_iterable(plan.layouts), np.int64),
        )
        self._plan, self._arena_size = plan, 2 * sum(plan.tensor_sizes)
        self._dense_steps = _find_dense_steps(self._steps) if plan.flop_count >= MIN_DENSE_STEP_FLOPS else []
        self.dense_flop_count = sum(math.prod(plan.steps[step][2:]) for step in self._dense_steps)

    def compute_marginals(
        self, values: np.ndarray, factor_indices: np.ndarray, log_space: bool = False
    ) -> tuple[float, np.ndarray]:
        """Return the log total and the concatenated marginals. `values` are logarithms if `log_space` is set."""
        kernel = _get_kernel(kernels.contract_log if log_space else kernels.contract_linear)
        return kernel(self._steps, self._tensors, self._offsets, values, factor_indices, _get_arena(self._arena_size))

    def compute_scaled_marginals(self, inputs: np.ndarray, factor_indices: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the result of `compute_marginals` from rescaled passes, with the dense steps in BLAS.

        Raises:
            FloatingPointError: If underflow may have changed a marginal by more than `MAX_SCALED_ERROR`.
        """
        steps, tensors, size = self._steps, self._tensors, self._arena_size // 2
        arena = _get_arena(self._arena_size)
        values, gradients = arena[:size], arena[size : 2 * size]
        is_dense, scales, floors = np.zeros(len(steps), bool), np.ones(len(steps)), np.zeros(len(steps))
        is_dense[self._dense_steps] = True
        state = steps, tensors, self._offsets, values, gradients, is_dense, scales, floors
        # Each range after the first begins with a dense step.
        step_ranges, minima = list(pairwise([-1, *self._dense_steps, len(steps)])), np.empty(len(tensors))
        for begin, end in step_ranges:
            if begin >= 0:
                left, right, _ = self._view_matrices(values, begin)
                np.matmul(left, right, out=self._view_matrices(gradients, begin)[2])
            _get_kernel(scaled_kernels.run_scaled_forward)(*state, begin, end, inputs, minima)
        total = values[-1]
        if total == 0:
            return -math.inf, np.zeros(int(tensors[factor_indices, kernels.SIZE].sum()))
        # The error bound needs the gradient of every result with a floor.
        required_leaves = np.arange(self._plan.leaf_count) if floors.any() else factor_indices
        required = _get_kernel(kernels.mark_required_tensors)(steps, tensors, required_leaves)
        gradients[-1], error_bound = 1 / total, 0.0
        with np.errstate(over="ignore", invalid="ignore"):  # The gradient at a zero entry can overflow.
            for begin, end in reversed(step_ranges):
                error_bound += _get_kernel(scaled_kernels.run_scaled_reverse)(*state, begin, end, required)
                if begin >= 0:
                    self._backpropagate_dense_step(values, gradients, begin, required)
            gradients[: len(inputs)] *= values[: len(inputs)]
        marginals = _get_kernel(kernels.read_marginals)(tensors, self._offsets, factor_indices, gradients)
        if not (error_bound <= MAX_SCALED_ERROR and np.isfinite(marginals).all()):
            raise FloatingPointError(f"the error bound of the scaled passes is {error_bound}")
        marginals[marginals <= 2 * error_bound] = 0.0  # The floors must not make an impossible state possible.
        return math.log(total) - math.fsum(np.log(scales)), marginals

    def _backpropagate_dense_step(
        self, values: np.ndarray, gradients: np.ndarray, step: int, required: np.ndarray
    ) -> None:
        left, right, product_gradient = self._view_matrices(values, step)
        left_gradient, right_gradient, _ = self._view_matrices(gradients, step)
        if required[self._plan.steps[step].left]:
            np.matmul(product_gradient, right.mT, out=left_gradient)
        if required[self._plan.steps[step].right]:
            np.matmul(left.mT, product_gradient, out=right_gradient)

    def _view_matrices(self, array: np.ndarray, step: int) -> list[np.ndarray]:
        """Return the segments of `array` for the operands and the result of `step`, as stacks of matrices."""
        left, right, batch, rows, inner, columns = self._plan.steps[step]
        shapes = {left: (rows, inner), right: (inner, columns), self._plan.leaf_count + step: (rows, columns)}
        return [
            array[self._tensors[tensor, kernels.START] :][: self._plan.tensor_sizes[tensor]].reshape(batch, *shape)
            for tensor, shape in shapes.items()
        ]

    def compute_batch_marginals(
        self,
        values: np.ndarray,
        factor_indices: np.ndarray,
        observed_factors: np.ndarray,
        codes: np.ndarray,
        counts: np.ndarray | None,
        totals: np.ndarray,
        marginals: np.ndarray,
    ) -> None:
        """Write the results for each evidence row to `totals` and `marginals`; see `batch_kernels.contract_batch`."""
        plan = self._steps, self._tensors, self._offsets
        arena = _get_arena(self._arena_size * int(batch_kernels.BATCH_WIDTH))
        counts = np.empty(0) if counts is None else counts
        kernel = _get_kernel(batch_kernels.contract_batch)
        kernel(*plan, values, factor_indices, arena, observed_factors, codes, counts, totals, marginals)


def _find_dense_steps(steps: np.ndarray) -> list[int]:
    matrix_flops = steps[:, 3:].prod(axis=1)
    return np.flatnonzero(
        (matrix_flops * steps[:, 2] >= MIN_DENSE_STEP_FLOPS)
        & (matrix_flops >= MIN_DENSE_MATRIX_FLOPS)
        & (steps[:, 3:].min(axis=1) >= MIN_DENSE_DIMENSION)
    ).tolist()


@cache
def _get_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    # Vectorization needs reassociation. The other fastmath flags stay off because log space relies on infinities.
    helpers = (*batch_kernels.HELPERS, scaled_kernels.find_positive_range)
    return compile_kernel(function, helpers, fastmath={"reassoc", "contract"}, error_model="numpy")


def _get_arena(size: int) -> NDArray[np.float64]:
    """Return thread-local scratch memory of at least `size` floats. Reuse avoids page faults on every call."""
    arena = getattr(_thread_state, "arena", None)
    if arena is None or len(arena) < size:
        _thread_state.arena = None
        arena = np.empty(size + 8)
        arena = arena[-arena.ctypes.data % 64 // 8 :]  # Align to a 64-byte cache line.
        if size <= MAX_CACHED_ARENA_SIZE:
            _thread_state.arena = arena
    return arena
