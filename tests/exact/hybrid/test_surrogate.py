"""Interpolation of a log density, against the function itself."""

import numpy as np
import pytest

from bayesppl.exact.hybrid.quadrature.mode_search import Mode
from bayesppl.exact.hybrid.quadrature.surrogate import SurrogateDensity

MODE = Mode(np.zeros(2), np.array([[0.02, 0.0], [0.01, 0.03]]), 0.0)


def compute_smooth(points):
    return -2500 * np.log(np.cosh(MODE.standardize_prefixes(points) / 50)).sum(axis=1)


@pytest.mark.parametrize(
    ("log_density", "is_smooth"),
    [
        (compute_smooth, True),
        (lambda points: compute_smooth(points) - np.abs(points[:, 0] - 0.01), False),
        (lambda points: np.where(points[:, 1] < 0.06, compute_smooth(points), -np.inf), False),
    ],
    ids=["smooth", "kink", "boundary"],
)
def test_interpolates_only_where_accurate(log_density, is_smooth):
    evaluation_counts = []

    def count_evaluations(points):
        evaluation_counts.append(len(points))
        return log_density(points)

    points = np.random.default_rng(0).normal(scale=3, size=(10_000, 2)) @ MODE.cholesky.T
    values = SurrogateDensity(count_evaluations, MODE).compute_log_density(points)
    assert np.exp(values) == pytest.approx(np.exp(log_density(points)), abs=1e-9)
    assert (sum(evaluation_counts) < 2000) == is_smooth
