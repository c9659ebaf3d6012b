"""Discretizes a numeric marginal for plotting."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

DEFAULT_BIN_COUNT = 120


def compute_bin_edges(
    marginal: Any, bin_count: int = DEFAULT_BIN_COUNT, included_range: tuple[float, float] | None = None
) -> np.ndarray:
    """Return edges that cover all but the far tails, and `included_range`. A count's edges are half-integers."""
    low, lower, upper, high = (float(marginal.quantile(q)) for q in (0.001, 0.25, 0.75, 0.999))
    if upper > lower:
        low, high = max(low, lower - 4 * (upper - lower)), min(high, upper + 4 * (upper - lower))
    if included_range is not None:
        low, high = min(low, included_range[0]), max(high, included_range[1])
    if marginal.integer:
        # A bin that straddled the first or last possible value would look like a dip.
        inner = np.unique(np.linspace(math.floor(low), math.ceil(high) + 1, bin_count + 1).round()) - 0.5
        margin = math.ceil((high - low + 1) / 40)
        return np.array([inner[0] - margin, *inner, inner[-1] + margin])
    low = 0 if 0 < low < (high - low) / bin_count else low
    padding = 0 if high > low else max(abs(low), 1) / 10
    return np.linspace(low - padding, high + padding, bin_count + 1)


def compute_bin_densities(marginal: Any, edges: np.ndarray) -> np.ndarray:
    """Return the mean density in each bin, which is finite even at a point mass or a pole."""
    return np.maximum(np.diff(np.asarray(marginal.cdf(edges), float)), 0) / np.diff(edges)


def compute_density_curve(marginal: Any, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return x and y coordinates: a step function for a count, otherwise the bin midpoints."""
    values = compute_bin_densities(marginal, edges)
    if marginal.integer:
        return np.repeat(edges, 2)[1:-1], np.repeat(values, 2)
    return (edges[:-1] + edges[1:]) / 2, values


def format_density_axes(axes: Axes, edges: np.ndarray, is_integer: bool) -> None:
    """Set the limits and ticks of a density plot, which has no y scale."""
    axes.set(xlim=(edges[0], edges[-1]), yticks=[])
    axes.set_ylim(bottom=0)
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_formatter("{x:.12g}")
    has_long_labels = not 1e-3 < np.ptp(edges) < 1e5 or np.abs(edges).max() > 1e3 * np.ptp(edges)
    axes.xaxis.set_major_locator(MaxNLocator(3 if has_long_labels else 6, steps=[1, 2, 5, 10], integer=is_integer))
