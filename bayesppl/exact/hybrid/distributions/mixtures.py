"""CDFs, densities and quantiles of finite mixtures."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Protocol

import numpy as np
from scipy.special import logit

from bayesppl.errors import build_no_exact_answer_error
from bayesppl.exact.hybrid.distributions.base import BatchDistribution, PointMass
from bayesppl.utils.progress import check_deadline

_MAX_CHUNK_CELLS = 2**20
_MIN_WEIGHT = 1e-18
_MAX_ABSOLUTE_VALUE = 1e250
_MAX_ENUMERATED_VALUES = 2**22
_MAX_ENUMERATED_CELLS = 10**8
# A quadrature mixture with more components is pruned, and its quantile search starts from a subsample.
_LARGE_COMPONENT_COUNT = 10_000
_SUBSAMPLE_SIZE = 15
_MAX_NEWTON_ITERATIONS = 10
_ERROR_PROBE_LEVELS = np.array([0.02, 0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 0.97])

# Weights with axes (2, component), and distributions of one family with parameter axes (component,).
type ComponentGroup = tuple[np.ndarray, BatchDistribution]


class RootResult(Protocol):
    """The attributes used from the result of `scipy.optimize.elementwise.find_root`."""

    x: np.ndarray
    f_x: np.ndarray
    bracket: tuple[np.ndarray, np.ndarray]


def find_bracketed_root(
    function: Callable[..., np.ndarray],
    low: np.ndarray,
    high: np.ndarray,
    *args: np.ndarray,
    value_tolerance: float = 0.0,
) -> RootResult:
    """Find a sign change of `function(x, *args)` in [low, high], elementwise, by Chandrupatla's method.

    Args:
        function: An elementwise function.
        low: Lower ends of the brackets.
        high: Upper ends of the brackets.
        *args: Further arguments of `function`, which broadcast with the brackets.
        value_tolerance: The absolute function value at which the search stops.

    Returns:
        SciPy's result. `x` is NaN where the bracket has no sign change.
    """
    from scipy.optimize.elementwise import find_root

    tolerances = {"xrtol": 1e-14, "fatol": value_tolerance}
    return find_root(function, (low, high), args=args, tolerances=tolerances, maxiter=70)


class UnivariateDistribution(ABC):
    """One distribution, defined by its CDF. All methods map one-dimensional arrays elementwise.

    Attributes:
        error: The estimated absolute error of the CDF.
        single_component: The parametric distribution that this one equals, if there is one.
    """

    error = 0.0
    single_component: BatchDistribution | None = None

    @abstractmethod
    def compute_cdf(self, x: np.ndarray) -> np.ndarray:
        """Return P(X <= x)."""

    @abstractmethod
    def compute_density(self, x: np.ndarray) -> np.ndarray:
        """Return the density at `x`."""

    @abstractmethod
    def bracket_quantile(self, levels: np.ndarray, /) -> tuple[np.ndarray, np.ndarray]:
        """Return inclusive lower and upper bounds on the quantiles at `levels`."""

    def compute_quantile(self, levels: np.ndarray, is_integer: bool) -> np.ndarray:
        """Return the smallest x with P(X <= x) >= level, which is an integer if `is_integer`."""
        low, high = self.bracket_quantile(levels)
        if (low == high).all():
            return low
        search = self._bisect_integer_quantile if is_integer else self._find_real_quantile
        return search(levels, low, high)

    def compute_cdf_and_density(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return both functions at `x`. A subclass overrides this if they share work."""
        return self.compute_cdf(x), self.compute_density(x)

    def refine_quantiles(self, quantiles: np.ndarray, levels: np.ndarray, tolerance: float) -> np.ndarray:
        """Update `quantiles` in place until their log odds are within `tolerance`. Return the indices that fail."""
        pending, steps = np.arange(len(levels)), np.zeros(len(levels))
        previous_residuals = np.zeros(len(levels))
        for _ in range(_MAX_NEWTON_ITERATIONS):
            cdf, density = self.compute_cdf_and_density(quantiles[pending])
            residuals = logit(levels[pending]) - logit(cdf)
            newton_steps, sizes = residuals * cdf * (1 - cdf) / density, np.abs(residuals)
            # After a step out of the support, half of it is undone.
            is_valid, is_pending = np.isfinite(newton_steps), ~(sizes <= tolerance)
            steps[pending] = np.where(is_valid, newton_steps, steps[pending] / 2)
            quantiles[pending] += np.where(is_pending, np.where(is_valid, steps[pending], -steps[pending]), 0)
            # The convergence is quadratic, so two residuals predict the next one, which then needs no evaluation.
            is_pending &= ~(is_valid & (sizes < 1e-3) & (10 * sizes**3 < tolerance * previous_residuals[pending] ** 2))
            previous_residuals[pending] = np.where(is_valid & (sizes < 0.3), sizes, 0)
            if not len(pending := pending[is_pending]):
                break
        return pending

    def _bisect_integer_quantile(self, levels: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Bisect, geometrically while a bracket is wide. The stopping rule is relative, for values above 2**53."""
        while len(pending := np.flatnonzero(high - low > 1e-15 * np.abs(high))):
            start, end = low[pending], high[pending]
            magnitude = np.abs(start) + 1
            middle = np.floor(np.where(end > 100 * magnitude, np.sqrt(magnitude) * np.sqrt(end), (start + end) / 2))
            unique_values, inverse = np.unique(middle, return_inverse=True)
            is_above = self.compute_cdf(unique_values)[inverse] >= levels[pending] * (1 - 1e-13)
            low[pending], high[pending] = np.where(is_above, start, middle + 1), np.where(is_above, middle, end)
        return high

    def _find_real_quantile(self, levels: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        # In arcsinh coordinates, a bracket that spans many orders of magnitude converges as fast as a narrow one.
        is_wide = high - low > 1e3 * np.minimum(np.abs(low), np.abs(high))
        unit = np.where(is_wide, np.minimum(high - low, 1) * 1e-30, 0)
        tolerance = min(self.error, 1e-7)  # The CDF itself is no more accurate.
        start, end = _apply_arcsinh(low, unit), _apply_arcsinh(high, unit)
        result = find_bracketed_root(self._compute_residual, start, end, levels, unit, value_tolerance=tolerance)
        root = _invert_arcsinh(np.where(result.f_x >= -max(tolerance, 1e-10), result.x, result.bracket[1]), unit)
        return np.where(self.compute_cdf(low) >= levels, low, np.where(np.isnan(result.x), high, root))

    def _compute_residual(self, coordinates: np.ndarray, levels: np.ndarray, unit: np.ndarray) -> np.ndarray:
        """Return CDF - level, relative to the smaller tail probability."""
        return (self.compute_cdf(_invert_arcsinh(coordinates, unit)) - levels) / np.minimum(levels, 1 - levels)


def _apply_arcsinh(x: np.ndarray, unit: np.ndarray) -> np.ndarray:
    return np.where(unit > 0, np.arcsinh(x / unit), x)


def _invert_arcsinh(coordinates: np.ndarray, unit: np.ndarray) -> np.ndarray:
    return np.where(unit > 0, unit * np.sinh(coordinates), coordinates)


class Mixture(UnivariateDistribution):
    """A finite mixture of parametric distributions.

    Args:
        components: Groups of (weights, distributions). Row 0 of the weights comes from the full quadrature rule and
            row 1 from the embedded coarse rule; their difference gives `error`.
        tolerance: The target error of the quadrature, or 0 if the weights are exact.
    """

    def __init__(self, components: Sequence[ComponentGroup], tolerance: float = 0.0) -> None:
        self._groups: list[ComponentGroup] = []
        self._tolerance, pruned_mass = tolerance, 0.0
        self.single_component = None if tolerance else _find_single_component(components)
        for weights, distribution in components:
            weights, distribution = _select_components(weights, distribution, weights.max(axis=0) > _MIN_WEIGHT)
            if tolerance and weights.shape[1] > _LARGE_COMPONENT_COUNT:
                pruned_mass += weights[0].sum()
                weights, distribution = _prune_components(*_merge_duplicates(weights, distribution), tolerance / 100)
                pruned_mass -= weights[0].sum()
            if weights[0].any():
                group = weights, distribution
                self._groups.append(group if distribution.has_fast_cdf else _enumerate_values(*group))
        self.component_count = sum(weights.shape[1] for weights, _ in self._groups)
        if tolerance:
            subsamples = self._resample_components(len(_ERROR_PROBE_LEVELS))
            probes = np.concatenate([subsample.compute_quantile(_ERROR_PROBE_LEVELS) for subsample in subsamples])
            full_cdf, coarse_cdf = self._sum_cdfs(probes)
            self.error = float(np.abs(full_cdf - coarse_cdf).max() + abs(pruned_mass))
            self._groups = [_select_components(*group, group[0][0] > 0) for group in self._groups]

    def compute_quantile(self, levels: np.ndarray, is_integer: bool) -> np.ndarray:
        """For a quadrature mixture of densities, use Newton's method on the log odds, and bracket only if it fails."""
        has_point_mass = any(isinstance(distribution, PointMass) for _, distribution in self._groups)
        if is_integer or has_point_mass or not self._tolerance:
            return super().compute_quantile(levels, is_integer)
        subsamples = self._resample_components(_SUBSAMPLE_SIZE)
        quantiles = np.median(np.hstack([item.compute_quantile(levels[:, None]) for item in subsamples]), axis=1)
        if self.component_count > _LARGE_COMPONENT_COUNT:
            size = _LARGE_COMPONENT_COUNT // 10
            weights = (np.full((2, size), group[0][0].sum() / size) for group in self._groups)
            surrogate, start = (
                Mixture(list(zip(weights, self._resample_components(size), strict=True))),
                quantiles.copy(),
            )
            failed = surrogate.refine_quantiles(quantiles, levels, 1e-3)
            quantiles[failed] = start[failed]
        if len(failed := self.refine_quantiles(quantiles, levels, self._tolerance / 10)):
            quantiles[failed] = super().compute_quantile(levels[failed], False)
        return quantiles

    def _resample_components(self, count: int) -> list[BatchDistribution]:
        """Select `count` components from each group by systematic resampling."""
        subsamples = []
        for weights, distribution in self._groups:
            cumulative = np.cumsum(weights[0])
            indices = np.searchsorted(cumulative, cumulative[-1] * (np.arange(count) + 0.5) / count)
            subsamples.append(distribution.map_parameters(itemgetter(indices)))
        return subsamples

    def _sum_components(
        self, evaluate: Callable[[BatchDistribution, np.ndarray], np.ndarray], x: np.ndarray
    ) -> np.ndarray:
        """Return the weighted sums of `evaluate(distribution, x)`, with axes (2, len(x))."""
        total = np.zeros((2, len(x)))
        check_deadline()
        for weights, distribution in self._groups:
            chunk_size = max(1, _MAX_CHUNK_CELLS // weights.shape[1])
            for start in range(0, len(x), chunk_size):
                chunk = slice(start, start + chunk_size)
                total[:, chunk] += weights @ evaluate(distribution, x[chunk, None]).T
        return total

    def _sum_cdfs(self, x: np.ndarray) -> np.ndarray:
        return self._sum_components(lambda distribution, chunk: distribution.compute_cdf(chunk), x)

    def compute_cdf(self, x: np.ndarray) -> np.ndarray:
        return self._sum_cdfs(x)[0]

    def compute_density(self, x: np.ndarray) -> np.ndarray:
        return self._sum_components(lambda distribution, chunk: np.exp(distribution.compute_log_density(chunk)), x)[0]

    def bracket_quantile(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distributions = [distribution for _, distribution in self._groups]
        if all(isinstance(distribution, PointMass) for distribution in distributions):
            values = np.concatenate([distribution.loc for distribution in distributions]).astype(float)
            order = np.argsort(values)
            cumulative = np.cumsum(np.concatenate([weights[0] for weights, _ in self._groups])[order])
            return (values[order[np.searchsorted(cumulative, levels * cumulative[-1] * (1 - 1e-13))]],) * 2
        if self.component_count <= 200:
            return _compute_quantile_range(distributions, levels)
        # A quantile costs much more than a CDF, so the bracket starts from a subsample and is expanded as needed.
        supports = [distribution.get_support() for distribution in distributions]
        minimum = max(min(np.min(start) for start, _ in supports), -_MAX_ABSOLUTE_VALUE)
        maximum = min(max(np.max(end) for _, end in supports), _MAX_ABSOLUTE_VALUE)
        low, high = _compute_quantile_range(self._resample_components(64), levels)
        for growth in (1, 1e2, 1e6, 1e15, 1e60, np.inf):
            is_too_high = (self.compute_cdf(low) > levels) & (low > minimum)
            is_too_low = (self.compute_cdf(high) < levels) & (high < maximum)
            if not (is_too_high | is_too_low).any():
                break
            expansion = growth * np.where(high > low, high - low, np.abs(high) + 1)
            low = np.where(is_too_high, np.maximum(low - expansion, minimum), low)
            high = np.where(is_too_low, np.minimum(high + expansion, maximum), high)
        return low, high


def _enumerate_values(weights: np.ndarray, distribution: BatchDistribution) -> ComponentGroup:
    """Convert a mixture of integer distributions to the equivalent mixture of point masses."""
    low, high = distribution.find_enumeration_range()
    first, last, component_count = np.floor(low), np.ceil(high), weights.shape[1]
    if last - first > _MAX_ENUMERATED_VALUES or (last - first) * component_count > _MAX_ENUMERATED_CELLS:
        raise build_no_exact_answer_error(
            f"a count with no closed-form CDF ranges over {last - first + 1:,.0f} values, too many to list"
        )
    values = np.arange(first, last + 1)
    chunks = np.array_split(values, min(1 + len(values) * component_count // _MAX_CHUNK_CELLS, len(values)))
    masses = np.hstack([weights @ np.exp(distribution.compute_log_density(chunk[:, None])).T for chunk in chunks])
    points = PointMass(loc=values).map_parameters(lambda parameter: np.broadcast_to(parameter, values.shape))
    return masses * weights.sum(axis=1, keepdims=True) / masses.sum(axis=1, keepdims=True), points


def _find_single_component(components: Sequence[ComponentGroup]) -> BatchDistribution | None:
    """Return the only component of a mixture, or None if it has several."""
    if sum(np.count_nonzero(weights[0]) for weights, _ in components) != 1:
        return None
    return next(_select_components(*group, group[0][0] > 0)[1] for group in components if group[0][0].any())


def _select_components(weights: np.ndarray, distribution: BatchDistribution, index: np.ndarray) -> ComponentGroup:
    return weights[:, index], distribution.map_parameters(itemgetter(index))


def _merge_duplicates(weights: np.ndarray, distribution: BatchDistribution) -> ComponentGroup:
    """Merge components with equal parameters, which arise from axes and states that the variable does not read."""
    weights, distribution = _select_components(weights, distribution, np.lexsort(distribution.parameters))
    is_changed = np.any([parameter[1:] != parameter[:-1] for parameter in distribution.parameters], axis=0)
    starts = np.flatnonzero(np.append(True, is_changed))
    return np.add.reduceat(weights, starts, axis=1), distribution.map_parameters(itemgetter(starts))


def _prune_components(weights: np.ndarray, distribution: BatchDistribution, max_pruned_mass: float) -> ComponentGroup:
    """Drop the components with the smallest weights, up to a total weight of `max_pruned_mass`."""
    masses = np.where(weights[0] > 0, weights[0], weights[1])  # A compressed grid has points of the coarse rule alone.
    order = np.argsort(masses)
    return _select_components(weights, distribution, np.sort(order[np.cumsum(masses[order]) > max_pruned_mass]))


def _compute_quantile_range(
    distributions: Sequence[BatchDistribution], levels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    quantiles = np.hstack([distribution.compute_quantile(levels[:, None]) for distribution in distributions])
    quantiles = np.clip(quantiles, -_MAX_ABSOLUTE_VALUE, _MAX_ABSOLUTE_VALUE)
    return np.fmin.reduce(quantiles, axis=1), np.fmax.reduce(quantiles, axis=1)


class NestedMixture(UnivariateDistribution):
    """A finite mixture of arbitrary univariate distributions.

    Args:
        components: Pairs of (probability, distribution).
    """

    def __init__(self, components: Sequence[tuple[float, UnivariateDistribution]]) -> None:
        self._components = components
        self.error = sum(weight * distribution.error for weight, distribution in components)

    def compute_cdf(self, x: np.ndarray) -> np.ndarray:
        return np.sum([weight * distribution.compute_cdf(x) for weight, distribution in self._components], axis=0)

    def compute_density(self, x: np.ndarray) -> np.ndarray:
        return np.sum([weight * distribution.compute_density(x) for weight, distribution in self._components], axis=0)

    def bracket_quantile(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lows, highs = zip(*(distribution.bracket_quantile(levels) for _, distribution in self._components), strict=True)
        return np.min(lows, axis=0), np.max(highs, axis=0)
