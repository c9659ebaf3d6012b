"""Test of the most extreme draws by the union bound, which holds under any autocorrelation.

One of N stationary draws falls in an event of probability p with probability at most N p.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bayesppl.comparison.array_types import FloatArray
from bayesppl.comparison.report import Cause
from bayesppl.comparison.statistics.quantities import Quantity, find_numeric_indices
from bayesppl.comparison.statistics.support import RELATIVE_TOLERANCE
from bayesppl.exact.posterior import Posterior

# Safety factors on the exact solver's results, which are least accurate in far tails.
ERROR_FACTOR, SD_FACTOR = 10, 3
MIN_TAIL_PROBABILITY = 1e-14  # The rounding error of 1 - cdf.

# If the exact error precludes a rejection, a draw that adds this fraction to the variance still prevents "agree".
MAX_VARIANCE_FRACTION = 0.01

REMEDY = (
    "Look for warm-up draws that were kept, for overflow, or for a placeholder value that stands for a failed step."
)


class _Extreme(NamedTuple):
    """An extreme `value`, its `bound` under rounding, 1 or -1 for its side, and the probability beyond `bound`."""

    key: str
    value: float
    bound: float
    direction: int
    probability: float


class TailChecker:
    """Tracks the minimum and the maximum of each numeric quantity."""

    def __init__(self, posterior: Posterior, quantities: Sequence[Quantity]) -> None:
        self._posterior = posterior
        self._quantities = [quantities[index] for index in find_numeric_indices(quantities)]
        self._minima, self._maxima = np.full(len(self._quantities), np.inf), np.full(len(self._quantities), -np.inf)

    def add_draws(self, values: FloatArray) -> None:
        """Add `values[numeric quantity, draw]`."""
        np.fmin(self._minima, np.fmin.reduce(values, axis=1), out=self._minima)
        np.fmax(self._maxima, np.fmax.reduce(values, axis=1), out=self._maxima)

    def iter_outliers(self, draw_count: int, alpha: float) -> Iterator[tuple[Cause, bool]]:
        """Yield each extreme that is improbable at the overall level `alpha`, and whether that is proven."""
        threshold = alpha / (2 * max(len(self._quantities), 1) * draw_count)
        for quantity, minimum, maximum in zip(self._quantities, self._minima, self._maxima, strict=True):
            # The rounding of a computed quantity's inputs may have any effect on its extremes.
            if quantity.error or (quantity.detail_cuts[0] < minimum and maximum <= quantity.detail_cuts[-1]):
                continue
            extremes = np.nan_to_num([minimum, maximum])
            absolute_error = quantity.resolution + (quantity.rounding.absolute_error if quantity.rounding else 0.0)
            bounds = extremes + np.array([1, -1]) * (RELATIVE_TOLERANCE * np.abs(extremes) + absolute_error + 1e-300)
            lower_tail, cdf = self._posterior[quantity.key].cdf(bounds)
            for side, probability in enumerate((float(lower_tail), float(1 - cdf))):
                if probability < max(threshold, MIN_TAIL_PROBABILITY):
                    extreme = _Extreme(
                        quantity.key, float(extremes[side]), float(bounds[side]), 2 * side - 1, probability
                    )
                    yield from self._test_extreme(extreme, threshold, draw_count)

    def _test_extreme(self, extreme: _Extreme, threshold: float, draw_count: int) -> Iterator[tuple[Cause, bool]]:
        key, value, bound, direction, probability = extreme
        marginal = self._posterior[key]
        upper_bound, squared_score = probability + ERROR_FACTOR * self._posterior.error + MIN_TAIL_PROBABILITY, 0.0
        if marginal.mean is not None and marginal.sd:
            squared_score = min(max(direction * (bound - marginal.mean) / marginal.sd, 0.0), 1e100) ** 2
            upper_bound = min(upper_bound, 1 / (1 + squared_score / SD_FACTOR**2))  # Cantelli's inequality.
        is_proven = upper_bound < threshold
        if is_proven or squared_score > MAX_VARIANCE_FRACTION * draw_count:
            text = (
                f"A draw {'is' if is_proven else 'may be'} too far in a tail: {key}={value:g} occurs among "
                f"{draw_count:,} draws, but a value that {'large' if direction > 0 else 'small'} has a probability of "
                f"at most {upper_bound:.1g}."
            )
            yield Cause("tail", (key,), text, REMEDY), is_proven
