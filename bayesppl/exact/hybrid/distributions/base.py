"""The interface of a batch of univariate distributions, and the point mass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

# Outside a support bound that depends on a parameter, the log density is -SUPPORT_PENALTY_SLOPE times the distance to
# the bound. It underflows to zero in any sum, but gives the mode search a gradient toward the support.
SUPPORT_PENALTY_SLOPE = 1e100
# A log density below this value represents a density of zero.
LOG_DENSITY_FLOOR = -1e50

type Numeric = np.ndarray | float
type MeanAndVariance = tuple[np.ndarray, np.ndarray]
# A mixture weight and its distribution. The weight broadcasts with the distribution's parameters.
type Component = tuple[Numeric, BatchDistribution]


class BatchDistribution(ABC):
    """A batch of distributions of one family. Parameters and method arguments broadcast together.

    Args:
        shapes: Shape parameters, in SciPy's order.
        loc: Location parameter.
        scale: Scale parameter.
        is_valid: Mask of the batch members whose parameters are valid. The others have density zero.

    Attributes:
        is_integer: Whether the support contains integers only.
        has_fast_cdf: False if the CDF is a sum over the support, so that callers should enumerate values instead.
    """

    is_integer = False
    has_fast_cdf = True

    def __init__(
        self, shapes: Sequence[Numeric] = (), loc: Numeric = 0.0, scale: Numeric = 1.0, is_valid: Numeric = True
    ) -> None:
        self.shapes = tuple(map(np.asarray, shapes))
        self.loc, self.scale, self.is_valid = np.asarray(loc), np.asarray(scale), np.asarray(is_valid)

    @property
    def parameters(self) -> tuple[np.ndarray, ...]:
        """All parameter arrays, in the order that `replace_parameters` accepts."""
        return (self.loc, self.scale, self.is_valid, *self.shapes)

    def replace_parameters(self, parameters: Sequence[np.ndarray]) -> Self:
        """Return a distribution of the same family with the given `parameters`."""
        return type(self)(parameters[3:], *parameters[:3])

    def map_parameters(self, function: Callable[..., np.ndarray], *others: BatchDistribution) -> Self:
        """Apply `function` to each parameter, with the corresponding parameters of `others` as further arguments."""
        return self.replace_parameters(
            list(map(function, self.parameters, *(other.parameters for other in others), strict=True))
        )

    def select_members(self, index: np.ndarray) -> Self:
        """Apply `index`, a mask or an index array, to each parameter. The parameters must have equal shapes."""
        return self.map_parameters(lambda parameter: parameter[index])

    @abstractmethod
    def compute_log_density(self, x: np.ndarray) -> np.ndarray:
        """Return the log density or log probability mass at `x`. The result is never NaN for valid parameters."""

    @abstractmethod
    def compute_log_mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Return log P(low <= X <= high)."""

    @abstractmethod
    def compute_cdf(self, x: np.ndarray) -> np.ndarray:
        """Return P(X <= x)."""

    @abstractmethod
    def compute_quantile(self, level: Numeric) -> np.ndarray:
        """Return the smallest x with P(X <= x) >= level."""

    @abstractmethod
    def get_support(self) -> tuple[Numeric, Numeric]:
        """Return the lower and upper bounds of the support."""

    @abstractmethod
    def compute_moments(self) -> MeanAndVariance:
        """Return the mean and the variance. A moment that does not exist is infinite or NaN."""

    def draw_variates(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Return independent variates as floats, by inverting the CDF. A family may override this for speed.

        The parameters are valid, and broadcast to `shape`.
        """
        return self.compute_quantile(np.maximum(rng.random(shape), 2.0**-54))

    def find_enumeration_range(self) -> tuple[float, float]:
        """Return an interval outside which every batch member has negligible mass."""
        low, high = self.get_support()
        return float(np.min(low)), float(np.max(high))


class PointMass(BatchDistribution):
    """The degenerate distribution at `loc`."""

    def compute_log_density(self, x: np.ndarray) -> np.ndarray:
        return np.where(x == self.loc, 0.0, -np.inf)

    def compute_log_mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        distance = np.maximum(np.maximum(low - self.loc, self.loc - high), 0)
        return np.fmax(-SUPPORT_PENALTY_SLOPE * distance, -np.inf)

    def compute_cdf(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(x >= self.loc, dtype=float)

    def compute_quantile(self, level: Numeric) -> np.ndarray:
        return self.loc + np.zeros_like(level)

    def draw_variates(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return np.broadcast_to(self.loc, shape)

    def get_support(self) -> tuple[Numeric, Numeric]:
        return self.loc, self.loc

    def compute_moments(self) -> MeanAndVariance:
        return self.loc, np.zeros_like(self.scale)
