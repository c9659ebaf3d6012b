"""Truncated distributions, for the family `Truncated` and as the conditional distributions of censored values."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from bayesppl.errors import build_no_exact_answer_error
from bayesppl.exact.hybrid.distributions.base import (
    SUPPORT_PENALTY_SLOPE,
    BatchDistribution,
    MeanAndVariance,
    Numeric,
    PointMass,
)
from bayesppl.exact.hybrid.distributions.inversion import search_integer_quantile
from bayesppl.exact.hybrid.distributions.parametric import ParametricFamily

MAX_SUMMED_VALUES = 100_000
# Limit for moments without a closed form: the number of distributions times the evaluations of each.
MAX_EVALUATIONS = 30_000_000
_TANH_SINH_STEP = 1 / 5
_TANH_SINH_NODES = np.arange(-5, 5 + _TANH_SINH_STEP, _TANH_SINH_STEP)


def truncate_distribution(base: BatchDistribution, low: np.ndarray, high: np.ndarray) -> BatchDistribution:
    """Return `base` given low <= X <= high. A point mass is unchanged, since outside the interval it has no weight."""
    return base if isinstance(base, PointMass) else TruncatedDistribution(base, low, high)


class TruncatedDistribution(BatchDistribution):
    """The distribution of X given low <= X <= high.

    Args:
        base: The distribution of X, which must be a ParametricFamily or a truncation of one.
        low: Inclusive lower bounds, possibly -inf.
        high: Inclusive upper bounds, possibly inf.
    """

    def __init__(self, base: BatchDistribution, low: np.ndarray, high: np.ndarray) -> None:
        if isinstance(base, TruncatedDistribution):
            low, high = np.maximum(low, base.low), np.minimum(high, base.high)
            base = base.base
        assert isinstance(base, ParametricFamily)
        super().__init__(base.shapes, base.loc, base.scale, base.is_valid)
        self.base: ParametricFamily = base
        self.low: np.ndarray = low
        self.high: np.ndarray = high
        self.is_integer, self.has_fast_cdf = base.is_integer, base.has_fast_cdf

    @property
    def parameters(self) -> tuple[np.ndarray, ...]:
        return (self.low, self.high, *self.base.parameters)

    def replace_parameters(self, parameters: Sequence[np.ndarray]) -> Self:
        return type(self)(self.base.replace_parameters(parameters[2:]), parameters[0], parameters[1])

    @cached_property
    def _log_normalizer(self) -> np.ndarray:
        return self.base.compute_log_mass(self.low, self.high)

    @property
    def has_mass(self) -> np.ndarray:
        """The mask of the batch members whose interval has positive probability."""
        return self._log_normalizer > -np.inf

    def compute_log_density(self, x: np.ndarray) -> np.ndarray:
        log_density = self.base.compute_log_density(x) - self._log_normalizer
        distance = np.maximum(self.low - x, x - self.high)
        log_outside = -np.inf if self.is_integer else -SUPPORT_PENALTY_SLOPE * (1e-40 + distance)
        return np.where(self.has_mass, np.where(distance > 0, log_outside, log_density), -np.inf)

    def compute_log_mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        low, high = np.maximum(low, self.low), np.minimum(high, self.high)
        log_mass = self.base.compute_log_mass(low, high) - self._log_normalizer
        return np.where((high >= low) & self.has_mass, log_mass, -np.inf)

    def compute_cdf(self, x: np.ndarray) -> np.ndarray:
        if np.isposinf(self.high).all():  # One tail evaluation, where a bounded interval needs four.
            return np.fmax(-np.expm1(self.base.compute_log_sf(x) - self._log_normalizer), 0.0) * (x >= self.low)
        return np.exp(self.compute_log_mass(self.low, x))

    def get_support(self) -> tuple[np.ndarray, np.ndarray]:
        start, end = self.base.get_support()
        return np.maximum(start, self.low), np.minimum(end, self.high)

    def find_enumeration_range(self) -> tuple[float, float]:
        return self.base.find_enumeration_range()

    def compute_quantile(self, level: Numeric) -> np.ndarray:
        return search_integer_quantile(self, level) if self.is_integer else self._build_inverse_cdf()(level, 1 - level)

    def _build_inverse_cdf(self) -> Callable[[Numeric, Numeric], np.ndarray]:
        """Return the quantile function of a level and its complement, which inverts the smaller tail."""
        base, log_mass = self.base, self._log_normalizer
        log_below, log_above = base.compute_log_cdf(np.nextafter(self.low, -np.inf)), base.compute_log_sf(self.high)

        def invert_cdf(level: Numeric, complement: Numeric) -> np.ndarray:
            log_lower = np.logaddexp(log_below, np.log(level) + log_mass)
            log_upper = np.logaddexp(log_above, np.log(complement) + log_mass)
            is_lower = log_lower < log_upper
            from_lower = base.invert_log_tail(
                np.where(is_lower, log_lower, np.nan), False, np.fmin(self.high, base.loc + base.scale)
            )
            from_upper = base.invert_log_tail(np.where(is_lower, np.nan, log_upper), True, np.fmax(self.low, base.loc))
            return np.clip(np.where(is_lower, from_lower, from_upper), self.low, self.high)

        return invert_cdf

    def compute_moments(self) -> MeanAndVariance:
        mean, variance = self.base.compute_truncated_moments(self.low, self.high) or (np.asarray(np.nan),) * 2
        if not np.isnan(mean).any():
            return mean, variance
        is_pending, mean, variance, *columns = np.broadcast_arrays(
            np.isnan(mean) & self.has_mass, mean, variance, *self.parameters
        )
        moments, columns = np.stack([mean, variance]), [column[is_pending] for column in columns]
        if is_pending.any():
            table = np.column_stack(columns).astype(float)
            row_keys = table.view(f"V{table[0].nbytes}").ravel()
            _, unique_indices, inverse = np.unique(row_keys, return_index=True, return_inverse=True)
            unique = self.replace_parameters(columns).select_members(unique_indices)
            moments[:, is_pending] = unique._compute_flat_moments()[:, inverse]
        return moments[0], moments[1]

    def _compute_flat_moments(self) -> np.ndarray:
        """Return the moments with axes (2, batch), for one-dimensional parameters of equal length."""
        start, end = self.get_support()
        is_unbounded = np.isinf(start) | np.isinf(end)
        moments, tails = np.full((2, len(self.low)), np.nan), self.select_members(is_unbounded)
        is_divergent = np.zeros(moments.shape, dtype=bool)
        if is_unbounded.any():
            is_divergent[:] = is_unbounded & ~np.isfinite(np.broadcast_arrays(*self.base.compute_moments(), start)[:2])
            if (tail_moments := tails.base.compute_tail_moments(tails.low, tails.high)) is not None:
                moments[:, is_unbounded] = tail_moments
        if (is_pending := np.isnan(moments[0]) & ~is_divergent[0]).any():
            pending = self.select_members(is_pending)
            moments[:, is_pending] = pending._sum_moments() if self.is_integer else pending._integrate_moments()
        return np.where(is_divergent, np.inf, moments)

    def _check_evaluation_count(self, count_per_member: int) -> None:
        if count_per_member * np.size(self.low) > MAX_EVALUATIONS:
            raise build_no_exact_answer_error(
                f"the mean of a censored or truncated value would take too long (over {MAX_EVALUATIONS:,} "
                "evaluations); leave it out of `ask`"
            )

    def _integrate_moments(self) -> MeanAndVariance:
        """Tanh-sinh quadrature of the quantile function, split where the base density may have a cusp."""
        self._check_evaluation_count(2 * len(_TANH_SINH_NODES) * self.base.quantile_cost)
        invert_cdf = self._build_inverse_cdf()
        median, split = invert_cdf(0.5, 0.5), np.clip(self.compute_cdf(self.base.get_cusp()), 0, 1)
        moments = np.zeros((2, len(median)))
        for t in np.array_split(_TANH_SINH_NODES[:, None], min(1 + len(median) // 2_000, len(_TANH_SINH_NODES))):
            level, complement = special.expit(np.pi * np.sinh(t)), special.expit(-np.pi * np.sinh(t))
            for mass_below, width, mass_above in ((0.0, split, 1 - split), (split, 1 - split, 0.0)):
                if not np.any(width > 0):
                    continue
                value = invert_cdf(mass_below + width * level, mass_above + width * complement)
                deviation = np.nan_to_num(value - median, posinf=0, neginf=0)
                weighted = deviation * width * _TANH_SINH_STEP * np.pi * np.cosh(t) * level * complement
                moments += weighted.sum(axis=0), (weighted * deviation).sum(axis=0)
        return median + moments[0], moments[1] - moments[0] ** 2

    def _sum_moments(self) -> MeanAndVariance:
        """Sum upward from the first value with non-negligible mass."""
        start, end = self.get_support()
        if self.has_fast_cdf:
            start = self.compute_quantile(1e-15)
        remaining_mass, first_moment, second_moment = np.ones(len(start)), np.zeros(len(start)), np.zeros(len(start))
        for offset in range(MAX_SUMMED_VALUES):
            self._check_evaluation_count(offset)
            probability = np.exp(self.compute_log_density(start + offset))
            remaining_mass -= probability
            first_moment += offset * probability
            second_moment += offset**2 * probability
            is_significant = (remaining_mass > 1e-4) | (probability * (1 + offset**2) > 1e-15)
            if not (is_significant & (start + offset < end)).any():
                mean_offset = first_moment / (1 - remaining_mass)
                return start + mean_offset, second_moment / (1 - remaining_mass) - mean_offset**2
        raise build_no_exact_answer_error(
            f"a censored or truncated count ranges over more than {MAX_SUMMED_VALUES:,} values"
        )
