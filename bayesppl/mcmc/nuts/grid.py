"""The log density on a grid of logistic quantiles, which shows all peaks of a posterior in a few dimensions.

The grid is uniform over a variable with two bounds. Few random starts lie in the basin of a narrow peak.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

from bayesppl.mcmc.logdensity.kernels import evaluate_logdensities
from bayesppl.mcmc.logdensity.program import FloatArray, LogDensityProgram, allocate_density_workspace

# Beyond this many dimensions an affordable grid is too coarse. The cost is in the units of `LogDensityProgram.cost`.
MAX_GRID_DIMENSIONS = 3
MAX_GRID_POINTS = 1 << 16
MAX_GRID_COST = 30_000_000
MAX_GRID_PEAKS = 64
# The share of the proposals that are uniform over the cells, so that a chain can leave any cell.
UNIFORM_PROPOSAL_FRACTION = 0.1


class DensityGrid(NamedTuple):
    """`positions`, shape (cell, position), are the centers of the cells of `logdensities`, in row-major order."""

    positions: FloatArray
    logdensities: FloatArray

    def find_peaks(self, min_logdensity: float) -> list[tuple[FloatArray, float]]:
        """Return the highest local maxima above `min_logdensity`, with their log densities, in decreasing order."""
        values = self.logdensities.ravel()
        is_peak = (values == ndimage.maximum_filter(self.logdensities, 3).ravel()) & (values > min_logdensity)
        indices = np.flatnonzero(is_peak)[np.argsort(-values[is_peak], kind="stable")[:MAX_GRID_PEAKS]]
        return list(zip(self.positions[indices], values[indices].tolist(), strict=True))

    def compute_proposal_cdf(self) -> FloatArray:
        """Return `MetropolisMoves.grid_cdf`, in which each cell has about its posterior mass."""
        log_volumes = (np.logaddexp(0, self.positions) + np.logaddexp(0, -self.positions)).sum(axis=1)
        masses = special.softmax(self.logdensities.ravel() + log_volumes)
        cdf = np.cumsum(np.append(0, masses + UNIFORM_PROPOSAL_FRACTION / len(masses)))
        return cdf / cdf[-1]


def evaluate_grid(program: LogDensityProgram, position_size: int) -> DensityGrid | None:
    """Return the grid, or None if the position has counts or too many dimensions."""
    if position_size != program.continuous_size or not 0 < position_size <= MAX_GRID_DIMENSIONS:
        return None
    axis_size = max(int(min(MAX_GRID_POINTS, MAX_GRID_COST // program.cost) ** (1 / position_size)), 1)
    shape = (axis_size,) * position_size
    positions = special.logit((np.indices(shape).reshape(position_size, -1).T + 0.5) / axis_size)
    logdensities = evaluate_logdensities(program, allocate_density_workspace(program), positions)
    return DensityGrid(positions, np.where(np.isfinite(logdensities), logdensities, -np.inf).reshape(shape))
