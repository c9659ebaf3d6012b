"""The forward-backward and Viterbi algorithms for discrete variables that read the previous row."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from bayesppl.exact.hybrid.model.evaluator import Assignment, compute_log_sum_exp
from bayesppl.exact.hybrid.model.nodes import ElementIndices, Factor, LoweredModel, convert_to_slice, find_indices
from bayesppl.exact.hybrid.rules.base import Cost, FactorInputs
from bayesppl.exact.hybrid.rules.kernels import (
    draw_backward_paths,
    run_log_forward,
    run_scaled_forward_backward,
    run_two_state_forward_backward,
    select_kernel,
)
from bayesppl.exact.hybrid.rules.sum_blocks import Marginals, PlateSum, StateDraws
from bayesppl.spec.ir.expressions import Reference

# If all log transition weights are smaller in magnitude, a state that underflows cannot become significant again.
_MAX_SCALED_LOG_TRANSITION = 100.0


class ChainSum(PlateSum):
    """A hidden Markov chain whose state is the joint state of all variables in a row.

    Log emission weights have axes (state, batch, row). Log transition weights have axes (batch, row, from, to), where
    `row` is the destination row, and `batch` and `row` have length 1 if the weights are constant along them.
    """

    def __init__(self, model: LoweredModel, element_indices: ElementIndices, factors: FactorInputs) -> None:
        super().__init__(model, element_indices, factors)
        self._state_count = state_count = math.prod(self.cardinalities.values())
        self._transition_factors = [
            factor for factor, inputs in factors.items() if any(reference.kind == "previous" for reference in inputs)
        ]
        row_count = len(self.rows)
        matrix_count = 1 if all(map(self._is_homogeneous, self._transition_factors)) else row_count
        cell_count = state_count * (4 * row_count + state_count * matrix_count)
        self.cost = Cost(cell_count + state_count**2 * row_count // 8, cell_count)

    def _is_homogeneous(self, factor: Factor) -> bool:
        """Return whether the transition `factor` is the same for all rows."""
        has_uniform_inputs = all(
            (find_indices(self.element_indices[reference.name], indices) >= 0).all()
            if reference.name in self.element_indices
            else len(indices) == 1
            for reference, indices in factor.input_indices.items()
        )
        return has_uniform_inputs and not factor.columns and len(factor.element_indices) == len(self.rows) - 1

    def _compute_joint_table(
        self, factor: Factor, assignment: Assignment, kinds: Sequence[Literal["previous", "variable"]]
    ) -> np.ndarray:
        """Return the log factor with one joint-state axis for each of `kinds`, followed by (batch, element)."""
        axes = [Reference(name, (), kind) for kind in kinds for name in self.cardinalities]
        log_table = self._compute_log_table(factor, assignment)
        inputs = [reference._replace(index=None) for reference in self.factors[factor]]
        log_table = log_table.reshape(*[1] * (len(axes) - len(inputs)), *log_table.shape)
        current_order = [axis for axis in axes if axis not in inputs] + list(inputs)
        log_table = log_table.transpose(*map(current_order.index, axes), -2, -1)
        trailing_shape = log_table.shape[-2:]
        log_table = np.broadcast_to(log_table, (*(self.cardinalities[axis.name] for axis in axes), *trailing_shape))
        return log_table.reshape(*[self._state_count] * len(kinds), *trailing_shape)

    def _compute_log_weights(self, assignment: Assignment) -> tuple[np.ndarray, np.ndarray]:
        """Return the log emission and log transition weights."""
        emissions = np.zeros((self._state_count, assignment.batch_size, len(self.rows)))
        transitions = np.zeros((self._state_count, self._state_count, 1, 1))
        for factor in self.factors:
            if factor not in self._in_plate:
                emissions += self._sum_by_row(factor, self._compute_joint_table(factor, assignment, ["variable"]))
            elif factor not in self._transition_factors:
                rows = convert_to_slice(self._row_positions[factor])
                emissions[..., rows] += self._compute_joint_table(factor, assignment, ["variable"])
            else:
                log_table = self._compute_joint_table(factor, assignment, ["previous", "variable"])
                is_homogeneous = log_table.shape[-1] == 1 and len(factor.element_indices) == len(self.rows) - 1
                transitions = transitions + (log_table if is_homogeneous else self._sum_by_row(factor, log_table))
        return emissions, np.ascontiguousarray(transitions.transpose(2, 3, 0, 1))

    def compute_sum(self, assignment: Assignment, compute_marginals: bool) -> tuple[np.ndarray, Marginals]:
        emissions, transitions = self._compute_log_weights(assignment)
        log_scales = emissions.max(axis=0, initial=-1e300)
        emissions -= log_scales
        is_moderate = transitions.min() > -_MAX_SCALED_LOG_TRANSITION and transitions.max() < _MAX_SCALED_LOG_TRANSITION
        run_scan = self._run_scaled_scan if is_moderate else self._run_log_scan
        log_sum = log_scales.sum(axis=-1)
        smoothed = run_scan(emissions, transitions, log_sum, compute_marginals)
        marginals = {}
        for axis, name in enumerate(self.cardinalities if compute_marginals else ()):
            joint = smoothed.reshape(*self.cardinalities.values(), *smoothed.shape[1:])
            other_axes = tuple(other for other in range(len(self.cardinalities)) if other != axis)
            marginals[name] = self._remove_padding(name, joint.sum(axis=other_axes) if other_axes else joint)
        return log_sum - self._compute_log_padding(), marginals

    def _run_scaled_scan(
        self, emissions: np.ndarray, transitions: np.ndarray, log_sum: np.ndarray, smooth: bool
    ) -> np.ndarray:
        """Add the log normalizer to `log_sum` in place. Return the smoothed probabilities, valid only if `smooth`."""
        step_count = emissions.size * self._state_count
        np.exp(emissions, out=emissions)
        if self._state_count == 2 and transitions.shape[1] == 1:
            select_kernel(run_two_state_forward_backward, step_count)(emissions, np.exp(transitions), log_sum, smooth)
            return emissions
        smoothed = np.empty((self._state_count, len(log_sum) * smooth, len(self.rows)))
        select_kernel(run_scaled_forward_backward, step_count)(emissions, np.exp(transitions), log_sum, smoothed)
        return smoothed

    def _run_log_scan(
        self, emissions: np.ndarray, transitions: np.ndarray, log_sum: np.ndarray, smooth: bool
    ) -> np.ndarray:
        """Like `_run_scaled_scan`, in log space."""
        log_joint = self._compute_messages(emissions, transitions) + emissions
        log_sum += compute_log_sum_exp(log_joint[..., -1], 0)
        if not smooth:
            return log_joint
        reversed_transitions = np.roll(transitions[:, ::-1], 1, axis=1).swapaxes(2, 3)
        log_joint += self._compute_messages(emissions[..., ::-1], reversed_transitions)[..., ::-1]
        return np.exp(log_joint - compute_log_sum_exp(log_joint, 0))

    def _compute_messages(self, emissions: np.ndarray, transitions: np.ndarray, maximize: bool = False) -> np.ndarray:
        """Return the log forward messages (state, batch, row), which exclude each row's own emission."""
        messages = np.empty(emissions.shape)
        kernel = select_kernel(run_log_forward, emissions.size * self._state_count)
        kernel(np.ascontiguousarray(emissions), np.ascontiguousarray(transitions), messages, maximize)
        return messages

    def draw_states(self, assignment: Assignment, members: np.ndarray, rng: np.random.Generator) -> StateDraws:
        """Forward filtering and backward sampling."""
        emissions, transitions = self._compute_log_weights(assignment)
        log_filtered = self._compute_messages(emissions, transitions) + emissions
        paths = np.empty((len(members), len(self.rows)), np.intp)
        kernel = select_kernel(draw_backward_paths, paths.size * self._state_count)
        kernel(log_filtered, transitions, members, rng.random(paths.shape), paths)
        return self._split_joint_states(paths)

    def _split_joint_states(self, paths: np.ndarray) -> dict[str, np.ndarray]:
        """Convert joint states (..., row) to the state indices of each variable's summed elements."""
        states = np.unravel_index(paths, list(self.cardinalities.values()))
        return {name: self._remove_padding(name, state) for name, state in zip(self.cardinalities, states, strict=True)}

    def find_viterbi_path(self, assignment: Assignment) -> tuple[float, dict[str, np.ndarray]]:
        """Find the most probable state sequence.

        Args:
            assignment: The values of the conditioned elements, with a batch size of 1.

        Returns:
            The log posterior probability of the path, and each variable's state index by summed element.
        """
        emissions, transitions = self._compute_log_weights(assignment)
        scores = (self._compute_messages(emissions, transitions, maximize=True) + emissions)[:, 0].T
        path = [int(scores[-1].argmax())]
        for row in range(len(self.rows) - 1, 0, -1):
            incoming = transitions[0, min(row, transitions.shape[1] - 1), :, path[-1]]
            path.append(int((scores[row - 1] + incoming).argmax()))
        paths = self._split_joint_states(np.array(path[::-1]))
        return float(scores[-1].max() - self.compute_sum(assignment, False)[0][0]), paths
