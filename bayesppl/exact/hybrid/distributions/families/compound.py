"""Families that are defined in terms of another: truncated, zero-modified and ordered ones."""

from fractions import Fraction
from functools import cache, cached_property
from typing import ClassVar, Self

import numpy as np

from bayesppl.exact.hybrid.distributions.base import BatchDistribution, MeanAndVariance, Numeric
from bayesppl.exact.hybrid.distributions.families.discrete import Binomial, NegativeBinomial, Poisson
from bayesppl.exact.hybrid.distributions.families.positive import Gamma, LogNormal
from bayesppl.exact.hybrid.distributions.families.real import Logistic, Normal
from bayesppl.exact.hybrid.distributions.parametric import (
    FAMILY_CLASSES,
    ContinuousFamily,
    DiscreteFamily,
    Parameters,
    ParametricFamily,
    are_positive,
)
from bayesppl.exact.hybrid.distributions.rational_math import require_integer
from bayesppl.exact.hybrid.distributions.truncated import TruncatedDistribution
from bayesppl.spec.ir.families import FAMILIES, TRUNCATION_KEYS

_INFINITY = np.asarray(np.inf)


class Truncated(TruncatedDistribution):
    """A truncated family. It is invalid where the interval has probability zero."""

    base_class: ClassVar[type[ParametricFamily]]

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        """Build the distribution from the base family's keywords and `TRUNCATION_KEYS`."""
        base = cls.base_class.from_parameters({k: v for k, v in parameters.items() if k not in TRUNCATION_KEYS})
        low, high = parameters.get(TRUNCATION_KEYS[0], -_INFINITY), parameters.get(TRUNCATION_KEYS[1], _INFINITY)
        truncated = cls(base, np.ceil(low), np.floor(high)) if base.is_integer else cls(base, low, high)
        truncated.is_valid = base.is_valid = truncated.has_mass
        return truncated

    @classmethod
    def evaluate_log_density(cls, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        """Return the log density at `x`."""
        return cls.from_parameters(parameters).compute_log_density(x)

    @classmethod
    def compute_rational_mass(cls, value: Fraction, **parameters: Fraction) -> Fraction | None:
        """Return the exact probability of `value`, or None unless the base family's masses are rational."""
        low, high = parameters.pop(TRUNCATION_KEYS[0], -np.inf), parameters.pop(TRUNCATION_KEYS[1], np.inf)
        if (mass := cls.base_class.compute_rational_mass(value, **parameters)) is None:
            return None
        if not (mass and low <= value <= high):
            return Fraction(0)
        base = cls.base_class.from_parameters({key: np.asarray(float(number)) for key, number in parameters.items()})
        start, end = map(float, base.get_support())
        is_bounded = min(end, high) < np.inf
        values = range(int(start), require_integer(min(end, high) // 1 if is_bounded else low // 1) + 1)
        total = sum(
            cls.base_class.compute_rational_mass(Fraction(k), **parameters) or 0
            for k in values
            if (k >= low) == is_bounded
        )
        return mass / (total if is_bounded else 1 - total)


@cache
def get_truncated_class(base_name: str) -> type[Truncated]:
    """Return the class of the truncations of the family `base_name`."""
    base_class = FAMILY_CLASSES[FAMILIES[base_name].template_name]
    return type(f"Truncated{base_class.name}", (Truncated,), {"base_class": base_class})


class ZeroModifiedFamily(ParametricFamily):
    """A mass at zero, and a multiple of a base family on the positive values.

    The shapes are the log of the mass at zero, the log of that multiple, and the base family's `parameters`.

    Attributes:
        is_hurdle: Whether `psi` is the probability of a positive value, as opposed to that of the base family.
    """

    base_class: ClassVar[type[ParametricFamily]]
    is_hurdle: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.is_integer, cls.quantile_cost = cls.base_class.is_integer, cls.base_class.quantile_cost

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        base, psi, zero = cls.base_class.from_parameters(parameters), parameters["psi"], np.zeros(())
        log_zero, log_weight = np.log1p(-psi), np.log(psi)
        is_valid = base.is_valid & (psi >= 0) & (psi <= 1)
        if cls.is_hurdle:
            log_positive = base.compute_log_sf(zero)
            log_weight, is_valid = log_weight - log_positive, is_valid & (log_positive > -np.inf)
        else:
            log_zero = np.logaddexp(log_zero, log_weight + base.compute_log_density(zero))
        return cls((log_zero, log_weight, *base.parameters), is_valid=is_valid)

    @cached_property
    def _base(self) -> ParametricFamily:
        return self.base_class(self.shapes[5:], *self.shapes[2:5])

    def _compute_raw_log_density(self, x: np.ndarray) -> np.ndarray:
        return np.where(x == 0, self.shapes[0], self.shapes[1] + self._base.compute_log_density(x))

    def _split_log_mass(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log masses of zero and of the positive values in [low, high]."""
        log_positive = self.shapes[1] + self._base.compute_log_mass(np.maximum(low, float(self.is_integer)), high)
        return np.where((low <= 0) & (high >= 0), self.shapes[0], -np.inf), log_positive

    def compute_log_mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.where(self.is_valid, np.logaddexp(*self._split_log_mass(low, high)), -np.inf)

    def compute_log_tail(self, x: np.ndarray, is_upper: bool) -> np.ndarray:
        if is_upper:
            return np.where(x < 0, 0.0, self.shapes[1] + self._base.compute_log_sf(x))
        return self.compute_log_mass(-_INFINITY, np.floor(x) if self.is_integer else x)

    def invert_log_tail(self, log_level: np.ndarray, is_upper: bool, start: np.ndarray) -> np.ndarray:
        log_zero, log_weight = self.shapes[:2]
        is_zero = log_level >= log_weight if is_upper else log_level <= log_zero
        log_base_level = (log_level if is_upper else log_level + np.log1p(-np.exp(log_zero - log_level))) - log_weight
        return np.where(
            is_zero, 0.0, self._base.invert_log_tail(np.where(is_zero, np.nan, log_base_level), is_upper, start)
        )

    def get_support(self) -> tuple[Numeric, Numeric]:
        return self._base.get_support()

    def compute_moments(self) -> MeanAndVariance:
        weight, (mean, variance) = np.exp(self.shapes[1]), self._base.compute_moments()
        return weight * mean, np.maximum(weight * (variance + (1 - weight) * mean**2), 0)

    def compute_truncated_moments(self, low: np.ndarray, high: np.ndarray) -> MeanAndVariance:
        log_zero, log_positive = self._split_log_mass(low, high)
        weight = np.exp(log_positive - np.logaddexp(log_zero, log_positive))
        positive: BatchDistribution = TruncatedDistribution(self._base, np.maximum(low, float(self.is_integer)), high)
        mean, variance = (np.where(weight > 0, moment, 0.0) for moment in positive.compute_moments())
        return weight * mean, weight * (variance + (1 - weight) * mean**2)


class ZeroInflatedPoisson(ZeroModifiedFamily):
    """Poisson with probability psi, and otherwise zero."""

    base_class = Poisson


class ZeroInflatedBinomial(ZeroModifiedFamily):
    """Binomial with probability psi, and otherwise zero."""

    base_class = Binomial

    @classmethod
    def compute_rational_mass(cls, value: Fraction, **parameters: Fraction) -> Fraction | None:
        psi, mass = parameters["psi"], Binomial.compute_rational_mass(value, **parameters)
        if mass is None:
            return None
        is_valid = 0 <= psi <= 1 and 0 <= parameters["p"] <= 1 and parameters["n"] >= 0
        return (psi * mass + (1 - psi) * (value == 0)) * is_valid


class ZeroInflatedNegativeBinomial(ZeroModifiedFamily):
    """Negative binomial with probability psi, and otherwise zero."""

    base_class = NegativeBinomial


class HurdlePoisson(ZeroModifiedFamily):
    """A positive Poisson count with probability psi, and otherwise zero."""

    base_class, is_hurdle = Poisson, True


class HurdleNegativeBinomial(ZeroModifiedFamily):
    """A positive negative binomial count with probability psi, and otherwise zero."""

    base_class, is_hurdle = NegativeBinomial, True


class HurdleGamma(ZeroModifiedFamily):
    """Gamma with probability psi, and otherwise zero."""

    base_class, is_hurdle = Gamma, True


class HurdleLogNormal(ZeroModifiedFamily):
    """Log-normal with probability psi, and otherwise zero."""

    base_class, is_hurdle = LogNormal, True


class OrderedLogistic(DiscreteFamily):
    """The number of cutpoints below a latent variable. The shapes are the standardized cutpoints."""

    latent_class: ClassVar[type[ContinuousFamily]] = Logistic

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        sigma, count = parameters.get("sigma", 1.0), sum(key.startswith("cutpoints") for key in parameters)
        cutpoints = [(parameters[f"cutpoints[{k}]"] - parameters["eta"]) / sigma for k in range(count)]
        is_valid = are_positive(sigma) & np.isfinite(cutpoints[0])
        for first, second in zip(cutpoints, cutpoints[1:], strict=False):
            is_valid = is_valid & (first <= second)
        return cls(cutpoints, is_valid=is_valid)

    def _select_cutpoint(self, index: np.ndarray) -> np.ndarray:
        selected = np.where(index < 0, -np.inf, np.inf)
        for k, cutpoint in enumerate(self.shapes):
            selected = np.where(index == k, cutpoint, selected)
        return selected

    def compute_log_mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        start, end = self._select_cutpoint(low - 1), self._select_cutpoint(np.floor(high))
        return self.latent_class(is_valid=self.is_valid).compute_log_mass(start, end)

    def compute_log_pmf(self, k: np.ndarray) -> np.ndarray:
        return self.compute_log_mass(k, k)

    def get_support(self) -> tuple[Numeric, Numeric]:
        return 0.0, float(len(self.shapes))

    def compute_moments(self) -> MeanAndVariance:
        tails = [np.exp(self.latent_class().compute_log_sf(cutpoint)) for cutpoint in self.shapes]
        mean = np.asarray(sum(tails))
        return mean, np.maximum(sum((2 * k + 1) * tail for k, tail in enumerate(tails)) - mean**2, 0)


class OrderedProbit(OrderedLogistic):
    """Like OrderedLogistic, with a normal latent variable."""

    latent_class = Normal
