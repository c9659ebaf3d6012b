"""Draws under the step envelope of a coarse trapezoidal rule follow the density, not its interpolant."""

import numpy as np
from scipy import stats

from bayesppl.exact.hybrid.rules.plate_envelope import draw_under_envelope


def test_draws_from_coarse_nodes_are_exact():
    nodes, locations, count = np.arange(-8.0, 17), np.array([0.0, 0.5]), 100_000
    terms = np.maximum(stats.gumbel_r.pdf(nodes[:, None, None], locations), 1e-90) * np.ones((count, 1))
    draws = draw_under_envelope(
        lambda rows, points: stats.gumbel_r.logpdf(points, locations),
        nodes,
        terms,
        np.zeros((count, 2)),
        np.ones((count, 2), dtype=bool),
        np.random.default_rng(0),
    )
    assert stats.kstest((draws - locations).ravel(), stats.gumbel_r.cdf).pvalue > 0.001
