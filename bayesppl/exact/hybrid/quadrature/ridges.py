"""Ridges along which a density decays as a power of the distance from its mode.

In many dimensions, such a ridge is too thin for a sample to reach. The weights then show nothing of its mass.
"""

import math
from typing import NamedTuple

import numpy as np

from bayesppl.exact.hybrid.quadrature.mode_search import LogDensity, Mode

# In standard deviations: the distance of the first probe. The second is twice as far.
_PROBE_DISTANCE = 8.0
# The drop in log density at the first probe: below which it is refined, and within which it lies on a ridge.
_MAX_INITIAL_DROP, _MIN_DROP, _MAX_DROP = 25.0, 1.5, 9.0
_MIN_EXPONENT, _MAX_EXPONENT = 1.2, 5.0
_NEWTON_STEP_COUNT, _DIFFERENCE_STEP = 3, 0.1


class Ridge(NamedTuple):
    """A tail of `mode` in one standardized coordinate. The density drops by `drop` in log at the first probe."""

    mode: Mode
    axis: int
    sign: float
    drop: float
    exponent: float

    def estimate_log_mass_beyond(self, points: np.ndarray) -> float:
        """Return the log of the extrapolated integral beyond the farthest of `points` (point, axis)."""
        z_scores = (points - self.mode.center) @ np.linalg.inv(self.mode.cholesky)[self.axis]
        ratio = (self.sign * z_scores).max(initial=_PROBE_DISTANCE) / _PROBE_DISTANCE
        length = _PROBE_DISTANCE * ratio ** (1 - self.exponent) / (self.exponent - 1)
        return self.mode.log_mass - self.drop + math.log(length * (2 * math.pi) ** ((points.shape[1] - 1) / 2))


def find_ridges(log_density: LogDensity, mode: Mode, axes: np.ndarray) -> list[Ridge]:
    """Return the power-law tails of the profile of `log_density` in the standardized coordinates `axes` of `mode`."""

    def compute_drops(z_scores: np.ndarray) -> np.ndarray:
        points = mode.center + z_scores.reshape(-1, len(mode.center)) @ mode.cholesky.T
        return mode.log_density - log_density(points).reshape(z_scores.shape[:-1])

    def maximize_profile(z_scores: np.ndarray, is_free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Take Newton steps with the mode's curvature in the coordinates `is_free`. Return the points and drops."""
        drops, offsets = compute_drops(z_scores), _DIFFERENCE_STEP * np.eye(len(mode.center))
        for _ in range(_NEWTON_STEP_COUNT):
            forward, backward = compute_drops(z_scores[:, None] + np.stack([offsets, -offsets])[:, None])
            steps = np.nan_to_num((backward - forward) / (2 * _DIFFERENCE_STEP)).clip(-3, 3) * is_free
            trials = z_scores + np.array([0.0, 0.3, 1.0])[:, None, None] * steps
            best = (trial_drops := compute_drops(trials)).argmin(axis=0), np.arange(len(z_scores))
            z_scores, drops = trials[best], trial_drops[best]
        return z_scores, drops

    directions = np.vstack([sign * np.eye(len(mode.center))[axes] for sign in (1, -1)])
    if len(directions):
        directions = directions[compute_drops(_PROBE_DISTANCE * directions) < _MAX_INITIAL_DROP]
    if not len(directions):
        return []
    near_points, near_drops = maximize_profile(_PROBE_DISTANCE * directions, directions == 0)
    exponents = (maximize_profile(2 * near_points, directions == 0)[1] - near_drops) / math.log(2)
    return [
        Ridge(mode, int(np.abs(direction).argmax()), direction.sum(), drop, max(exponent, _MIN_EXPONENT))
        for direction, drop, exponent in zip(directions, near_drops, exponents, strict=True)
        if _MIN_DROP < drop < _MAX_DROP and _MIN_EXPONENT / 2 < exponent < _MAX_EXPONENT
    ]
