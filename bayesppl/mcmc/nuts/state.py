"""The records of arrays that the NUTS kernels read and write.

The axis `position` covers the continuous values and then the counts; the axis `continuous` only the former.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesppl.mcmc.logdensity.program import (
    DensityWorkspace,
    FloatArray,
    LogDensityProgram,
    allocate_density_workspace,
)

# The rows of an integrator state, shape (5, position). MOMENTUM and FORCE are in whitened coordinates.
POSITION, MOMENTUM, GRADIENT, FORCE, VELOCITY = range(5)
# The rows of a checkpoint, shape (3, position), which describes the start of a subtree: the sum of the earlier momenta,
# its first momentum, and the momentum one step before that.
PRECEDING_SUM, FIRST_MOMENTUM, PREVIOUS_MOMENTUM = range(3)
# The rows of `ChainWorkspace.vectors`.
TRAJECTORY_SUM, SUBTREE_SUM, ZEROS, CANDIDATE, WHITENED, SAVED_POSITION = range(6)
# The rows of `ChainWorkspace.evaluations`.
CURRENT, PROPOSED = range(2)
# The columns of `ChainTrace.statistics`, and PyMC's names for them.
ACCEPTANCE_RATE, ENERGY, ENERGY_ERROR, LOGDENSITY, STEP_SIZE, TREE_DEPTH = range(6)
STATISTIC_NAMES = ("acceptance_rate", "energy", "energy_error", "lp", "step_size", "tree_depth")


class ModeParameters(NamedTuple):
    """The metric and the step size of each mode of the posterior.

    The square root of a mode's inverse mass matrix is diag(inverse_mass_sqrt) @ (I + U.T @ diag(s - 1) @ U), where U
    holds its first `ranks` eigenvectors and s its `low_rank_scales`.

    Attributes:
        centers: Shape (mode, position).
        inverse_mass_sqrt: Shape (mode, position).
        ranks: Shape (mode,).
        eigenvectors: Shape (mode, rank, continuous), orthonormal.
        low_rank_scales: Shape (mode, rank).
        step_sizes: Shape (mode,).
        integration_times: Shape (mode,): the mean duration of an HMC trajectory, or 0 if all transitions are NUTS.
        log_determinants: Shape (mode,): those of the square roots, over the continuous values.
        mean_logdensities: Shape (mode,).
        max_count_steps: Shape (position,): the longest random-walk step of each count, in all modes.
    """

    centers: FloatArray
    inverse_mass_sqrt: FloatArray
    ranks: NDArray[np.int64]
    eigenvectors: FloatArray
    low_rank_scales: FloatArray
    step_sizes: FloatArray
    integration_times: FloatArray
    log_determinants: FloatArray
    mean_logdensities: FloatArray
    max_count_steps: FloatArray


class ChainSettings(NamedTuple):
    """The options of one call of the chain kernel.

    Attributes:
        target_acceptance_rate: The target of step size adaptation during warmup, or 0 after it.
        thinning: The number of transitions for each recorded draw.
        max_step_count: The number of integration steps after which the chain stops.
        stop_flag: Shape (1,). Another thread sets it to interrupt the chain.
    """

    target_acceptance_rate: float
    thinning: int
    max_step_count: int
    stop_flag: NDArray[np.bool_]


class ChainWorkspace(NamedTuple):
    """The preallocated memory of one chain.

    Attributes:
        density: The workspace of the log density.
        trajectory_ends: Shape (2, 5, position): the integrator states at the backward and forward ends.
        checkpoints: Shape (max tree depth, 3, position): a stack with one entry for each incomplete subtree.
        vectors: Shape (6, position).
        evaluations: Shape (2, position + output + 1): the gradient, the program's outputs, and the log density, which
            is NaN in a stale row.
        log_responsibilities: Shape (mode,).
    """

    density: DensityWorkspace
    trajectory_ends: FloatArray
    checkpoints: FloatArray
    vectors: FloatArray
    evaluations: FloatArray
    log_responsibilities: FloatArray


def allocate_chain_workspace(
    program: LogDensityProgram, position_size: int, mode_count: int, max_tree_depth: int
) -> ChainWorkspace:
    return ChainWorkspace(
        allocate_density_workspace(program),
        trajectory_ends=np.zeros((2, 5, position_size)),
        checkpoints=np.zeros((max_tree_depth, 3, position_size)),
        vectors=np.zeros((6, position_size)),
        evaluations=np.zeros((2, position_size + len(program.output_slots) + 1)),
        log_responsibilities=np.zeros(mode_count),
    )


class ChainTrace(NamedTuple):
    """The draws of one chain and their statistics. The first axis of each array is the draw.

    `discrete_states` and `outputs` are empty during warmup, and the fields from `logdensities` on are empty after it.

    Attributes:
        positions: Shape (draw, position).
        discrete_states: Shape (draw, marginalized variable).
        outputs: Shape (draw, output): the values of `LogDensityProgram.output_slots`.
        statistics: Shape (draw, STATISTIC_NAMES): those of the last Hamiltonian transition of each draw.
        gradients: Shape (draw, continuous).
        hit_boundary: Whether the trajectory ended by leaving the support.
    """

    positions: FloatArray
    discrete_states: NDArray[np.int32]
    outputs: FloatArray
    is_divergent: NDArray[np.bool_]
    num_integration_steps: NDArray[np.int64]
    statistics: FloatArray
    logdensities: FloatArray
    gradients: FloatArray
    step_sizes: FloatArray
    mode_indices: NDArray[np.int64]
    hit_boundary: NDArray[np.bool_]

    def select_draws(self, index: slice | NDArray[np.bool_]) -> ChainTrace:
        fields: list[NDArray] = [field[index] if len(field) else field for field in self]
        return ChainTrace(*fields)

    @property
    def final_step_size(self) -> float:
        """The geometric mean of the step sizes in the second half of a warmup window."""
        return float(np.exp(np.log(self.step_sizes[len(self.step_sizes) // 2 :]).mean()))

    @property
    def evaluations_per_draw(self) -> float:
        """Log density evaluations for each warmup draw: those of trajectories and counts, and 2 for other moves."""
        return float(self.num_integration_steps.mean()) + 2


def concatenate_traces(traces: Sequence[ChainTrace]) -> ChainTrace:
    return ChainTrace(*map(np.concatenate, zip(*traces, strict=True)))


def allocate_trace(program: LogDensityProgram, position_size: int, draw_count: int, is_warmup: bool) -> ChainTrace:
    warmup_count = draw_count if is_warmup else 0
    return ChainTrace(
        positions=np.zeros((draw_count, position_size)),
        discrete_states=np.zeros((draw_count - warmup_count, len(program.elimination_steps)), dtype=np.int32),
        outputs=np.zeros((draw_count - warmup_count, len(program.output_slots))),
        is_divergent=np.zeros(draw_count, dtype=bool),
        num_integration_steps=np.zeros(draw_count, dtype=np.int64),
        statistics=np.zeros((draw_count, len(STATISTIC_NAMES))),
        logdensities=np.zeros(warmup_count),
        gradients=np.zeros((warmup_count, program.continuous_size)),
        step_sizes=np.ones(warmup_count),
        mode_indices=np.zeros(warmup_count, dtype=np.int64),
        hit_boundary=np.zeros(warmup_count, dtype=bool),
    )
