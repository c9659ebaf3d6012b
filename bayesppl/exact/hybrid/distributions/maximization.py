"""Elementwise maximization of a log density over one of its parameters, in which it is unimodal."""

from collections.abc import Callable

import numpy as np

from bayesppl.exact.hybrid.distributions.base import Numeric

_GRID = np.linspace(0, 1, 17)[:, None]
_ITERATION_COUNT = 15
_MAX_MAGNITUDE = 1e100
# The search grid is logarithmic in the magnitude of the parameter, down to this value.
_MIN_MAGNITUDE = 1e-30


def maximize_unimodal(
    function: Callable[[np.ndarray], np.ndarray], low: Numeric, high: Numeric
) -> tuple[np.ndarray, np.ndarray]:
    """Maximize `function` on [low, high] by repeated grid refinement.

    Args:
        function: Maps arguments (grid point, element) to values that broadcast with them.
        low: Lower bounds, which broadcast to (element,).
        high: Upper bounds, which broadcast to (element,).

    Returns:
        The arguments of the maxima and the maxima, each with axes (element,).
    """
    low, high = (np.clip(np.atleast_1d(bound), -_MAX_MAGNITUDE, _MAX_MAGNITUDE) for bound in (low, high))
    start, end = np.arcsinh(low / _MIN_MAGNITUDE), np.arcsinh(high / _MIN_MAGNITUDE)
    for _ in range(_ITERATION_COUNT):
        coordinates = start + (end - start) * _GRID
        arguments = np.clip(_MIN_MAGNITUDE * np.sinh(coordinates), low, high)
        coordinates, arguments, values = np.broadcast_arrays(coordinates, arguments, function(arguments))
        is_maximal, elements = values >= np.fmax.reduce(values, axis=0), np.arange(values.shape[1])
        # Rounding makes plateaus far from the peak, which can lie on either side of one.
        first, last = is_maximal.argmax(axis=0), len(_GRID) - 1 - is_maximal[::-1].argmax(axis=0)
        start = coordinates[np.maximum(first - 1, 0), elements]
        end = coordinates[np.minimum(last + 1, len(_GRID) - 1), elements]
    return arguments[first, elements], values[first, elements]
