"""Numba kernels that interpret a `LogDensityProgram`: the log density and its gradient."""

import numpy as np

from bayesppl.mcmc.logdensity import elimination, instructions, opcodes, vector_math
from bayesppl.mcmc.logdensity.elimination import differentiate_elimination, eliminate_variables
from bayesppl.mcmc.logdensity.instructions import run_forward_pass, run_reverse_pass
from bayesppl.mcmc.logdensity.program import DensityWorkspace, FloatArray, LogDensityProgram
from bayesppl.mcmc.logdensity.vector_math import KERNEL_OPTIONS, copy_vector
from bayesppl.utils.jit import compile_kernel


def compute_logdensity(program: LogDensityProgram, workspace: DensityWorkspace, position: FloatArray) -> float:
    """Return the marginal log density at `position`, and keep the intermediate results in `workspace`."""
    slots, cells = workspace.slots, workspace.cells
    copy_vector(slots, position)
    run_forward_pass(program, slots, workspace.partial_derivatives)

    constants, cumulative_sums, terms = program.cell_constants, program.cumulative_sums, slots[program.cell_start :]
    for cell in range(len(constants)):
        total = constants[cell] + terms[cell]
        cells[cell] = total if total < np.inf else -np.inf
    for addition in range(len(cumulative_sums)):
        cells[cumulative_sums[addition, 0]] += cells[cumulative_sums[addition, 1]]
    return eliminate_variables(program, workspace) if len(program.elimination_steps) else cells[0]


def compute_gradient(program: LogDensityProgram, workspace: DensityWorkspace, gradient: FloatArray) -> None:
    """Fill `gradient`, shape (continuous,), by reverse-mode differentiation of the last `compute_logdensity`."""
    differentiate_elimination(program, workspace)
    cell_adjoints, cumulative_sums = workspace.cell_adjoints, program.cumulative_sums
    for addition in range(len(cumulative_sums) - 1, -1, -1):
        cell_adjoints[cumulative_sums[addition, 1]] += cell_adjoints[cumulative_sums[addition, 0]]
    slot_adjoints = workspace.slot_adjoints
    slot_adjoints[:] = 0.0
    copy_vector(slot_adjoints[program.cell_start :], cell_adjoints[: len(program.cell_constants)])
    run_reverse_pass(program, slot_adjoints, workspace.partial_derivatives)
    copy_vector(gradient, slot_adjoints[: len(gradient)])


HELPERS = (
    *vector_math.HELPERS,
    *opcodes.HELPERS,
    *instructions.HELPERS,
    *elimination.HELPERS,
    compute_logdensity,
    compute_gradient,
)


def _evaluate_positions(
    program: LogDensityProgram,
    workspace: DensityWorkspace,
    positions: FloatArray,
    logdensities: FloatArray,
    gradient: FloatArray,
) -> None:
    for index in range(len(positions)):
        logdensities[index] = compute_logdensity(program, workspace, positions[index])
    if len(gradient):
        compute_gradient(program, workspace, gradient)


def evaluate_logdensities(
    program: LogDensityProgram, workspace: DensityWorkspace, positions: FloatArray, gradient: FloatArray | None = None
) -> FloatArray:
    """Return the log density of each row of `positions`, and fill `gradient` with its derivatives at the last row."""
    kernel = compile_kernel(_evaluate_positions, HELPERS, **KERNEL_OPTIONS)
    positions, logdensities = np.ascontiguousarray(positions), np.empty(len(positions))
    kernel(program, workspace, positions, logdensities, np.zeros(0) if gradient is None else gradient)
    return logdensities


def evaluate_logdensity(
    program: LogDensityProgram, workspace: DensityWorkspace, position: FloatArray, gradient: FloatArray | None = None
) -> float:
    """Return the log density from Python, and fill `gradient` with its derivatives in the first inputs."""
    return float(evaluate_logdensities(program, workspace, position[None], gradient)[0])
