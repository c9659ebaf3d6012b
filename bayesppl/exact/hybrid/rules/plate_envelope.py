"""Rejection sampling from many univariate densities, under step envelopes that their trapezoidal rules define."""

from collections.abc import Callable

import numpy as np

# An unresolved density can reject every proposal. Its last proposal is then the draw.
_MAX_ROUNDS = 60
_MAX_PEAK_FACTOR = 8.0


def draw_under_envelope(
    compute_log_density: Callable[[np.ndarray, np.ndarray], np.ndarray],
    nodes: np.ndarray,
    terms: np.ndarray,
    log_scales: np.ndarray,
    is_requested: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return one draw from each density, with axes (row, column).

    Args:
        compute_log_density: Maps row indices, and points with axes (selected row, column), to their log densities.
        nodes: Equally spaced points that resolve every density.
        terms: The positive densities at `nodes` over exp(`log_scales`), with axes (node, row, column).
        log_scales: Axes (row, column).
        is_requested: The mask of the densities to draw from. The other draws are 0.
        rng: The source of randomness.
    """
    heights = terms.reshape(len(nodes), -1).copy()
    # A parabola exceeds its highest node by at most 1/8 of its second difference. The envelope allows twice that.
    peaks, densities = np.nonzero((heights[1:-1] > heights[:-2]) & (heights[1:-1] >= heights[2:]))
    before, peak, after = (heights[peaks + offset, densities] for offset in range(3))
    heights[peaks + 1, densities] *= np.minimum((peak / before * peak / after) ** 0.25, _MAX_PEAK_FACTOR)
    heights = np.maximum(heights[:-1], heights[1:])
    cumulative_heights = np.cumsum(heights, axis=0)
    draws, pending = np.zeros(is_requested.shape), np.flatnonzero(is_requested & np.isfinite(log_scales))
    for _ in range(_MAX_ROUNDS):
        if not len(pending):
            break
        thresholds = cumulative_heights.take(pending, axis=1)
        cells = np.add.reduce(thresholds[:-1] < rng.random(len(pending)) * thresholds[-1], axis=0, dtype=np.int16)
        draws.put(pending, nodes[cells] + (nodes[1] - nodes[0]) * rng.random(len(pending)))
        pending_rows, columns = np.divmod(pending, draws.shape[1])
        is_first = np.diff(pending_rows, prepend=-1) > 0
        rows = pending_rows[is_first]
        log_densities = compute_log_density(rows, draws[rows])[np.cumsum(is_first) - 1, columns]
        ratios = np.exp(log_densities - log_scales.take(pending)) / heights[cells, pending]
        pending = pending[~(rng.random(len(pending)) < ratios)]
    return draws
