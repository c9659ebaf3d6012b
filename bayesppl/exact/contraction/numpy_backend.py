"""NumPy back end: evaluates a contraction plan in any semiring, without compilation.

The last axis of every array indexes independent cases, and has length 1 where it is broadcast.
"""

from collections.abc import Collection, Sequence

import numpy as np

from bayesppl.exact.contraction.plan import Axes, ContractionPlan, ContractionStep
from bayesppl.exact.contraction.semirings import Semiring


class NumpyEvaluation:
    """Runs the forward pass on construction and keeps the intermediate tensors for the reverse pass.

    `factors` have shape (entry, case), and `total` has shape (case,). With `maximize`, the variables that
    the plan eliminates last are maximized instead of summed.
    """

    def __init__(
        self, plan: ContractionPlan, factors: Sequence[np.ndarray], semiring: Semiring, maximize: bool = False
    ) -> None:
        self._plan, self.semiring, self._factors = plan, semiring, factors
        self._tensors = tensors = [
            *factors,
            *map(semiring.make_ones, plan.tensor_sizes[len(factors) : plan.leaf_count]),
        ]
        for index, (left, right, batch, rows, inner, columns) in enumerate(plan.steps):
            if maximize and index == plan.sum_step_count:
                semiring = semiring._replace(add=np.maximum)
            tensors[left] = self._transpose_to_operand_layout(left).reshape(batch, rows, inner, -1)
            tensors[right] = self._transpose_to_operand_layout(right).reshape(batch, inner, columns, -1)
            tensors.append(semiring.multiply_matrices(tensors[left], tensors[right]))
        self.total: np.ndarray = tensors[-1].ravel()

    def get_operands(self, step: ContractionStep) -> tuple[np.ndarray, np.ndarray]:
        """Return the operands of `step`, with axes (batch, row, inner, case) and (batch, inner, column, case)."""
        return self._tensors[step.left], self._tensors[step.right]

    def compute_gradients(self, factor_indices: Sequence[int]) -> list[np.ndarray]:
        """Return the gradient of the total with respect to each requested factor, with shape (entry, case)."""
        plan, tensors, product = self._plan, self._tensors, self.semiring.multiply_matrices
        required = self._find_dependent_tensors(factor_indices)
        gradients = {len(tensors) - 1: self.semiring.make_ones(1)}
        for result in reversed(range(plan.leaf_count, len(tensors))):
            if result not in required:
                continue
            left, right, batch, rows, _, columns = plan.steps[result - plan.leaf_count]
            gradient = gradients.pop(result).reshape(batch, rows, columns, -1)
            if left in required:
                gradients[left] = self._transpose_to_result_layout(
                    left, product(gradient, tensors[right].swapaxes(1, 2))
                )
            if right in required:
                gradients[right] = self._transpose_to_result_layout(
                    right, product(tensors[left].swapaxes(1, 2), gradient)
                )
        return [gradients[leaf].reshape(plan.tensor_sizes[leaf], -1) for leaf in factor_indices]

    def compute_unnormalized_marginals(self, factor_indices: Sequence[int]) -> list[np.ndarray]:
        """Return each requested factor times its gradient, with shape (entry, case)."""
        gradients = zip(factor_indices, self.compute_gradients(factor_indices), strict=True)
        return [self.semiring.multiply(self._factors[leaf], gradient) for leaf, gradient in gradients]

    def decode_argmax(self) -> dict[int, int]:
        """Backtrack one maximized case to the optimal state of each maximized variable of cardinality above 1."""
        plan = self._plan
        states: dict[int, int] = {}
        for left, right, *_ in reversed(plan.steps[plan.sum_step_count :]):
            terms = self.semiring.multiply(self._slice_tensor(left, states), self._slice_tensor(right, states))
            inner = [axis for axis in plan.layouts[left] if axis not in states]
            if inner:
                states.update(zip(inner, map(int, np.unravel_index(terms.argmax(), terms.shape)), strict=True))
        return {plan.order[axis]: state for axis, state in states.items()}

    def _slice_tensor(self, tensor: int, states: dict[int, int]) -> np.ndarray:
        layout = self._plan.layouts[tensor]
        values = self._tensors[tensor].reshape([self._plan.sizes[axis] for axis in layout])
        return values[(*[states.get(axis, slice(None)) for axis in layout], ...)]

    def _find_dependent_tensors(self, leaves: Collection[int]) -> set[int]:
        required = set(leaves)
        for result, step in enumerate(self._plan.steps, self._plan.leaf_count):
            if step.left in required or step.right in required:
                required.add(result)
        return required

    def _transpose_to_operand_layout(self, tensor: int) -> np.ndarray:
        return self._transpose_axes(self._tensors[tensor], self._plan.axes[tensor], self._plan.layouts[tensor])

    def _transpose_to_result_layout(self, tensor: int, array: np.ndarray) -> np.ndarray:
        return self._transpose_axes(array, self._plan.layouts[tensor], self._plan.axes[tensor])

    def _transpose_axes(self, array: np.ndarray, source_axes: Axes, target_axes: Axes) -> np.ndarray:
        if source_axes == target_axes:
            return array
        shape = [self._plan.sizes[axis] for axis in source_axes]
        return array.reshape(*shape, -1).transpose(*map(source_axes.index, target_axes), len(source_axes))
