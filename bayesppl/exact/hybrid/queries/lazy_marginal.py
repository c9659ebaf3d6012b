"""The marginal posterior of one numeric element."""

import math
import reprlib
from collections.abc import Callable
from functools import cached_property, partial
from typing import overload

import numpy as np
from numpy.typing import ArrayLike

from bayesppl.errors import BayespplError
from bayesppl.exact.hybrid.distributions.base import BatchDistribution, PointMass
from bayesppl.exact.hybrid.distributions.mixtures import Mixture, UnivariateDistribution
from bayesppl.exact.hybrid.queries.named_marginals import format_named_distribution

# The mean and the standard deviation; None for one that does not exist.
type Moments = tuple[float | None, float | None]


class LazyMarginal:
    """A NumericMarginal whose moments and distribution function are each computed on first use."""

    def __init__(
        self,
        compute_moments: Callable[[], Moments],
        build_distribution: Callable[[], UnivariateDistribution],
        is_integer: bool,
        undefined_probability: float = 0.0,
        get_moment_errors: Callable[[], tuple[float, float] | None] = lambda: None,
    ) -> None:
        self._get_moment_errors = get_moment_errors
        self.undefined_probability = undefined_probability
        self._compute_moments, self._build_distribution, self.integer = compute_moments, build_distribution, is_integer

    @cached_property
    def _moments(self) -> Moments:
        return self._compute_moments()

    @cached_property
    def distribution(self) -> UnivariateDistribution:
        with np.errstate(all="ignore"):
            return self._build_distribution()

    def force_evaluation(self) -> tuple[Moments, UnivariateDistribution | None]:
        """Compute the moments and the distribution now, so that a NoExactAnswerError is not deferred."""
        return self._moments, self.distribution if self.undefined_probability < 1 else None

    @property
    def mean(self) -> float | None:
        return self._moments[0]

    @property
    def sd(self) -> float | None:
        return self._moments[1]

    @cached_property
    def moment_errors(self) -> tuple[float, float] | None:
        """Four standard errors of `mean` and of `sd` if they come from cubature, and otherwise None."""
        return None if self.mean is None else self._get_moment_errors()

    @property
    def closed_form(self) -> str | None:
        """The marginal as a call such as `Beta(alpha=601, beta=401)`, or None if it is not a named distribution."""
        component = self.distribution.single_component if self.undefined_probability < 1 else None
        return None if component is None else format_named_distribution(component)

    @overload
    def cdf(self, x: float) -> float: ...
    @overload
    def cdf(self, x: ArrayLike) -> float | np.ndarray: ...
    def cdf(self, x: ArrayLike) -> float | np.ndarray:
        """Evaluate the cumulative distribution function.

        Args:
            x: A number or an array of numbers.

        Returns:
            P(value <= x), as a float or an array of the shape of `x`.

        Raises:
            BayespplError: If `x` is not numeric or contains NaN.
        """
        return _apply_elementwise(self._compute_cdf, _convert_argument("cdf: x", x))

    def _compute_cdf(self, x: np.ndarray) -> np.ndarray:
        is_finite, probabilities = np.isfinite(x), (x > 0).astype(float)
        if is_finite.any():
            probabilities[is_finite] = self.distribution.compute_cdf(
                np.floor(x[is_finite]) if self.integer else x[is_finite]
            )
        return probabilities.clip(0, 1)

    def density(self, x: ArrayLike) -> float | np.ndarray:
        """Evaluate the probability density, or the probability mass of an integer variable.

        Args:
            x: A number or an array of numbers.

        Returns:
            A float, or an array of the shape of `x`.

        Raises:
            BayespplError: If `x` is not numeric or contains NaN.
        """
        return _apply_elementwise(self._compute_density, _convert_argument("density: x", x))

    def _compute_density(self, x: np.ndarray) -> np.ndarray:
        if self.integer:
            return np.where(x % 1 == 0, np.maximum(self._compute_cdf(x) - self._compute_cdf(x - 1), 0), 0.0)
        return np.where(np.isfinite(x), self.distribution.compute_density(np.where(np.isfinite(x), x, 0.0)), 0.0)

    def quantile(self, q: ArrayLike) -> float | np.ndarray:
        """Evaluate the quantile function.

        Args:
            q: A probability or an array of probabilities.

        Returns:
            The smallest x with cdf(x) >= q, as a float or an array of the shape of `q`.

        Raises:
            BayespplError: If `q` is not numeric or lies outside [0, 1].
        """
        levels = _convert_argument("quantile: q", q)
        if len(invalid_levels := levels[(levels < 0) | (levels > 1)]):
            raise BayespplError(f"quantile: q must lie between 0 and 1, not {invalid_levels[0]:g}")
        return _apply_elementwise(
            lambda flat: self.distribution.compute_quantile(flat.clip(1e-300, 1 - 1e-16), self.integer), levels
        )

    def __repr__(self) -> str:
        mean, sd = ("none" if value is None else f"{value:.6g}" for value in self._moments)
        undefined = f", undefined with probability {self.undefined_probability:.6g}" * bool(self.undefined_probability)
        return f"<mean {mean}, sd {sd}{undefined}>"


def build_mixture_marginal(
    weights: np.ndarray, distribution: BatchDistribution, is_integer: bool = False
) -> LazyMarginal:
    """Return the closed-form mixture of `distribution` with `weights` (component,). Both moments must exist."""
    components = distribution.map_parameters(lambda value: np.broadcast_to(value, weights.shape))
    build_distribution = partial(Mixture, [(np.stack([weights, weights]), components)])
    return LazyMarginal(partial(_compute_mixture_moments, weights, distribution), build_distribution, is_integer)


def build_tabular_marginal(support: range, probabilities: np.ndarray, errors: np.ndarray) -> LazyMarginal:
    """Return the marginal of a count from its `probabilities` (value,) and their cubature `errors`."""
    values = np.arange(support.start, support.stop, dtype=float)
    marginal = build_mixture_marginal(probabilities, PointMass(loc=values), is_integer=True)
    mean, sd = marginal.mean or 0.0, marginal.sd or 0.0
    variance_error = float(errors @ np.abs((values - mean) ** 2 - sd**2))
    marginal.moment_errors = float(errors @ np.abs(values - mean)), variance_error / (2 * sd) if sd else 0.0
    return marginal


def _compute_mixture_moments(weights: np.ndarray, distribution: BatchDistribution) -> Moments:
    means, variances = distribution.compute_moments()
    mean = float(np.sum(weights * means))
    return mean, math.sqrt(np.sum(weights * (variances + (means - mean) ** 2)))


def _convert_argument(argument_name: str, value: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(value, dtype=float) if np.asarray(value).dtype.kind in "biufO" else None
    except TypeError, ValueError, OverflowError:
        array = None
    if array is None or np.isnan(array).any():
        raise BayespplError(f"{argument_name} must be a number or an array of numbers, not {reprlib.repr(value)}")
    return array


def _apply_elementwise(function: Callable[[np.ndarray], np.ndarray], array: np.ndarray) -> float | np.ndarray:
    with np.errstate(all="ignore"):
        result = function(array.ravel()).reshape(array.shape) if array.size else array
    return result if array.ndim else float(result)
