"""Base classes of the parametric families.

A subclass is registered under its class name, which is the family's name in `spec/ir/families.py`. It must define
`from_parameters` and the log density. Quantiles and moments default to `scipy.stats`. Tails are computed in
logarithms, and are zero only where the support ends.
"""

from abc import abstractmethod
from collections.abc import Mapping
from fractions import Fraction
from functools import reduce
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special

from bayesppl.exact.hybrid.distributions.base import BatchDistribution, MeanAndVariance, Numeric
from bayesppl.exact.hybrid.distributions.inversion import search_integer_quantile, solve_log_tail
from bayesppl.exact.hybrid.distributions.log_tails import UNDERFLOW_PROBABILITY, integrate_log_tail, replace_masked

# Parameter arrays by PyMC keyword, for one parameterization.
type Parameters = Mapping[str, np.ndarray]

FAMILY_CLASSES: dict[str, type[ParametricFamily]] = {}

# An interval with less than this fraction of its tail's mass uses the midpoint rule, because the tails would cancel.
_MIN_RELATIVE_INTERVAL_MASS = 1e-5
_MAX_CHUNK_CELLS = 2**18
# SciPy's inverse functions are not used below this log probability.
_MIN_SCIPY_LOG_LEVEL = -100.0


def are_positive(*arrays: Numeric) -> np.ndarray:
    """Return the elementwise mask of where all `arrays` are strictly positive and finite."""
    return reduce(np.logical_and, [np.greater(array, 0) & np.less(array, np.inf) for array in arrays])


def convert_raw_moments(first: np.ndarray, second: np.ndarray, log_mass: np.ndarray) -> MeanAndVariance:
    """Return the mean and variance from E[X] and E[X^2], or NaN where the variance is lost to cancellation.

    The moments are ratios to a probability with logarithm `log_mass`, whose magnitude scales their rounding error.
    """
    variance = second - first**2
    is_accurate = (variance >= 1e-8 * (1 - log_mass) * first**2) | np.isposinf(second)
    return np.where(is_accurate, first, np.nan), np.where(np.isposinf(second), np.inf, variance)


class ParametricFamily(BatchDistribution):
    """A distribution family.

    Attributes:
        name: The class name.
        scipy_name: The name of the `scipy.stats` distribution. It receives as many leading `shapes` as it accepts.
            If it is empty, quantiles are found by root finding, and the class defines its tails and moments.
        quantile_cost: The relative cost of one quantile evaluation.
    """

    name: ClassVar[str]
    scipy_name: ClassVar[str] = ""
    quantile_cost: ClassVar[int] = 1

    def __init_subclass__(cls) -> None:
        cls.name = cls.__name__
        FAMILY_CLASSES[cls.name] = cls

    @classmethod
    @abstractmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        """Build the distribution from the PyMC keywords of any declared parameterization."""

    @classmethod
    def evaluate_log_density(cls, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        """Return the log density at `x`. A family overrides this where it is cheaper than building the distribution."""
        return cls.from_parameters(parameters).compute_log_density(x)

    @abstractmethod
    def _compute_raw_log_density(self, x: np.ndarray) -> np.ndarray:
        """Return the log density in a new array. It may be NaN outside the support, and arbitrary where invalid."""

    def compute_log_density(self, x: np.ndarray) -> np.ndarray:
        raw = self._compute_raw_log_density(x)
        log_density = np.asarray(raw if self.is_valid.all() else np.where(self.is_valid, raw, -np.inf))
        return np.fmax(log_density, -np.inf, out=log_density)

    def compute_log_mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        if np.isposinf(high).all():
            log_mass = self.compute_log_sf(low - self.is_integer)
        elif np.isneginf(low).all():
            log_mass = self.compute_log_cdf(high)
        else:
            log_mass = self._subtract_log_tails(low - self.is_integer, high)
        return np.fmax(np.where(self.is_valid, log_mass, -np.inf), -np.inf)

    def _subtract_log_tails(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Return log P(low < X <= high) from the smaller tail, which avoids cancellation."""
        log_upper, log_lower = self.compute_log_sf(low), self.compute_log_cdf(high)
        log_tail = np.minimum(log_upper, log_lower)
        log_ratio = log_tail - np.where(log_upper < log_lower, self.compute_log_sf(high), self.compute_log_cdf(low))
        log_mass = log_tail + np.log(-np.expm1(-log_ratio))
        if np.any(is_narrow := log_ratio < _MIN_RELATIVE_INTERVAL_MASS):
            midpoint = np.ceil((low + high) / 2) if self.is_integer else (low + high) / 2
            log_mass = np.where(is_narrow, self.compute_log_density(midpoint) + np.log(high - low), log_mass)
        return log_mass

    @abstractmethod
    def compute_log_tail(self, x: np.ndarray, is_upper: bool) -> np.ndarray:
        """Return log P(X > x) if `is_upper`, else log P(X <= x), for any `x`."""

    def compute_log_cdf(self, x: np.ndarray) -> np.ndarray:
        """Return log P(X <= x)."""
        return self.compute_log_tail(x, False)

    def compute_log_sf(self, x: np.ndarray) -> np.ndarray:
        """Return log P(X > x)."""
        return self.compute_log_tail(x, True)

    def compute_cdf(self, x: np.ndarray) -> np.ndarray:
        return np.exp(self.compute_log_cdf(x))

    def compute_quantile(self, level: Numeric) -> np.ndarray:
        if self.scipy_name:
            return self._call_scipy("ppf", level)
        if self.is_integer:
            return search_integer_quantile(self, level)
        from_lower = self.invert_log_tail(np.where(level <= 0.5, np.log(level), np.nan), False, self.loc)
        from_upper = self.invert_log_tail(np.where(level > 0.5, np.log1p(-level), np.nan), True, self.loc)
        return np.where(level <= 0.5, from_lower, from_upper)

    def invert_log_tail(self, log_level: np.ndarray, is_upper: bool, start: np.ndarray) -> np.ndarray:
        """Invert `compute_log_tail` of a continuous family, searching from `start`. NaN levels are skipped."""

        def find_roots(log_level: np.ndarray, start: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
            compute_log_tail = type(self).compute_log_sf if is_upper else type(self).compute_log_cdf
            return solve_log_tail(self.replace_parameters(parameters), compute_log_tail, is_upper, log_level, start)

        x = np.where(np.isneginf(log_level), self.get_support()[is_upper], np.nan)
        if self.scipy_name:
            level = np.where(log_level > _MIN_SCIPY_LOG_LEVEL, np.exp(log_level), np.nan)
            x = np.where(np.isnan(level), x, self._call_scipy("isf" if is_upper else "ppf", level))
        is_pending = np.isnan(x) & np.isfinite(log_level) & self.is_valid
        return replace_masked(x, is_pending, find_roots, log_level, start, *self.parameters)

    def get_cusp(self) -> np.ndarray:
        """Return the only point inside the support at which the density may not be smooth."""
        return self.loc

    def compute_moments(self) -> MeanAndVariance:
        return self._call_scipy("stats")

    def compute_truncated_moments(self, low: np.ndarray, high: np.ndarray) -> MeanAndVariance | None:
        """Return the moments given low <= X <= high in closed form, or None. A NaN mean is computed numerically."""
        return None

    def compute_tail_moments(self, low: np.ndarray, high: np.ndarray) -> MeanAndVariance | None:
        """Like `compute_truncated_moments`, for intervals on which the truncated support is unbounded."""
        return None

    @classmethod
    def compute_rational_mass(cls, value: Fraction, **parameters: Fraction) -> Fraction | None:
        """Return the exact probability of `value`, or None if it is not a rational function of `parameters`."""
        return None

    @classmethod
    def compute_rational_hyperparameters(cls, **parameters: Fraction) -> tuple[Fraction, Fraction]:
        """Return the exact (alpha, beta) of a family that can be a conjugate prior for a probability."""
        raise NotImplementedError(f"family {cls.name} is not a conjugate prior for a probability")

    def _call_scipy(self, method: str, *arguments: Numeric) -> Any:
        from scipy import stats  # Importing scipy.stats takes longer than a small solve.

        distribution = getattr(stats, self.scipy_name)
        keywords = {} if self.is_integer else {"loc": self.loc, "scale": self.scale}
        return getattr(distribution, method)(*arguments, *self.shapes[: distribution.numargs], **keywords)


class ContinuousFamily(ParametricFamily):
    """A location-scale family, defined by the log density of z = (x - loc) / scale.

    Attributes:
        standard_support: The bounds of z.
    """

    standard_support: ClassVar[tuple[float, float]] = (-np.inf, np.inf)

    @classmethod
    def from_standard_form(cls, *shapes: np.ndarray, loc: Numeric = 0.0, scale: Numeric = 1.0) -> Self:
        """Build a distribution that is valid where `scale` and all `shapes` are positive."""
        return cls(shapes, loc, scale, are_positive(scale, *shapes))

    def standardize_value(self, x: np.ndarray) -> np.ndarray:
        """Return (x - loc) / scale."""
        return (x - self.loc) / self.scale

    def get_support(self) -> tuple[Numeric, Numeric]:
        low, high = self.standard_support
        return self.loc + self.scale * low, self.loc + self.scale * high

    @abstractmethod
    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        """Return the log density at `z` for loc=0 and scale=1. It may be NaN outside the support."""

    def _compute_raw_log_density(self, x: np.ndarray) -> np.ndarray:
        return self.compute_standard_log_density(self.standardize_value(x)) - np.log(self.scale)

    def compute_log_tail(self, x: np.ndarray, is_upper: bool) -> np.ndarray:
        z, (low, high) = self.standardize_value(x), self.standard_support
        log_below, log_above = (0.0, -np.inf) if is_upper else (-np.inf, 0.0)
        return np.where(
            z <= low, log_below, np.where(z >= high, log_above, self.compute_standard_log_tail(z, is_upper))
        )

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        """Like `compute_log_tail`, for loc=0 and scale=1. It is arbitrary outside the interior of the support."""
        tail = type(self)(self.shapes)._call_scipy("sf" if is_upper else "cdf", z)
        return self._refine_small_tails(tail, UNDERFLOW_PROBABILITY, z, is_upper)

    def _refine_small_tails(self, tail: np.ndarray, threshold: float, z: np.ndarray, is_upper: bool) -> np.ndarray:
        """Return log `tail`, by integration of the density where `tail` is below `threshold`."""

        def integrate_density(z: np.ndarray, *shapes: np.ndarray) -> np.ndarray:
            return integrate_log_tail(type(self)(shapes).compute_standard_log_density, z, is_upper)

        return replace_masked(np.log(tail), tail < threshold, integrate_density, z, *self.shapes)


class DiscreteFamily(ParametricFamily):
    """A family on the integers, defined by its log probability mass function. It uses `shapes` only.

    Its tails are sums over the support, which must then be finite, unless it is an `AnalyticCountFamily`.
    """

    is_integer = True
    has_fast_cdf = False

    @abstractmethod
    def compute_log_pmf(self, k: np.ndarray) -> np.ndarray:
        """Return log P(X = k) for integer `k`. It may be NaN outside the support."""

    def _compute_raw_log_density(self, x: np.ndarray) -> np.ndarray:
        return self.compute_log_pmf(x)

    def compute_log_tail(self, x: np.ndarray, is_upper: bool) -> np.ndarray:
        infinity = np.asarray(np.inf)
        return self.compute_log_mass(np.floor(x) + 1, infinity) if is_upper else self.compute_log_mass(-infinity, x)

    def compute_log_mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        if self.has_fast_cdf:
            return super().compute_log_mass(low, high)
        log_mass = np.full(np.broadcast(low, high, *self.shapes).shape, -np.inf)
        support_low, support_high = self.get_support()
        first = max(np.min(low, initial=np.inf), np.min(np.where(self.is_valid, support_low, np.inf), initial=np.inf))
        last = min(np.max(high, initial=-np.inf), np.max(np.where(self.is_valid, support_high, -1), initial=-1))
        chunk_size = max(1, _MAX_CHUNK_CELLS // max(log_mass.size, 1))
        for start in range(int(first), int(last) + 1, chunk_size) if first <= last else ():
            k = np.arange(start, min(start + chunk_size, int(last) + 1), dtype=float).reshape(-1, *[1] * log_mass.ndim)
            log_terms = np.where((k >= low) & (k <= high), self.compute_log_density(k), -np.inf)
            log_mass = np.logaddexp(log_mass, special.logsumexp(log_terms, axis=0))
        return log_mass


class AnalyticCountFamily(DiscreteFamily):
    """A family on the integers whose tails have a closed form."""

    has_fast_cdf = True

    @abstractmethod
    def compute_interior_log_tail(self, k: np.ndarray, is_upper: bool) -> np.ndarray:
        """Like `compute_log_tail`, for integers `k` in the support, except its upper bound."""

    def compute_log_tail(self, x: np.ndarray, is_upper: bool) -> np.ndarray:
        k, (low, high) = np.floor(x), self.get_support()
        log_below, log_above = (0.0, -np.inf) if is_upper else (-np.inf, 0.0)
        return np.where(k < low, log_below, np.where(k >= high, log_above, self.compute_interior_log_tail(k, is_upper)))
