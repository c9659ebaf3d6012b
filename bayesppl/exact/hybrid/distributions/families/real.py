"""Continuous families on the real line."""

from abc import abstractmethod
from typing import Self

import numpy as np
from scipy import special

from bayesppl.exact.hybrid.distributions.base import MeanAndVariance, Numeric
from bayesppl.exact.hybrid.distributions.conjugacy import (
    ConjugateLikelihood,
    SufficientStatistics,
    register_conjugate_prior,
)
from bayesppl.exact.hybrid.distributions.log_math import LOG_SQRT_2PI
from bayesppl.exact.hybrid.distributions.log_tails import (
    combine_normal_tails,
    compute_log_beta_tail,
    compute_log_complement,
    compute_log_hazard_cdf,
    compute_log_mills_ratio,
)
from bayesppl.exact.hybrid.distributions.parametric import (
    ContinuousFamily,
    Parameters,
    are_positive,
    convert_raw_moments,
)

# In standard deviations.
_FAR_NORMAL_TAIL = 15


def get_sigma(parameters: Parameters, precision_key: str = "tau") -> np.ndarray:
    """Return the parameter `sigma`, or its equivalent from the precision parameter."""
    return parameters["sigma"] if "sigma" in parameters else parameters[precision_key] ** -0.5


class TransformedNormal(ContinuousFamily):
    """A family in which a fixed increasing function of the value is Normal(mu, sigma)."""

    mean_parameter = "mu"

    @staticmethod
    @abstractmethod
    def transform_to_normal(x: Numeric) -> tuple[Numeric, Numeric]:
        """Return the normally distributed function of `x`, and the log of its derivative."""

    @staticmethod
    def compute_normal_scale(parameters: Parameters) -> np.ndarray:
        """Return sigma, or NaN where it is invalid. `parameters` need not contain the mean."""
        sigma = get_sigma(parameters)
        return np.where(sigma > 0, sigma, np.nan)

    @classmethod
    def from_normal_parameters(cls, mean: np.ndarray, scale: np.ndarray) -> Self:
        """Build the distribution from the mean and standard deviation of the underlying normal distribution."""
        return cls.from_parameters({"mu": mean, "sigma": scale})


@register_conjugate_prior("Gamma", tau=1, sigma=-0.5)
@register_conjugate_prior("InverseGamma", tau=-1, sigma=0.5)
class Normal(TransformedNormal, ConjugateLikelihood):
    """The normal distribution with mean `loc` and standard deviation `scale`."""

    scipy_name = "norm"
    has_predictive = True

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls.from_standard_form(loc=parameters["mu"], scale=get_sigma(parameters))

    @staticmethod
    def transform_to_normal(x: Numeric) -> tuple[Numeric, Numeric]:
        return x, 0.0

    def draw_variates(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return self.loc + self.scale * rng.standard_normal(shape)

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        return -0.5 * z * z - LOG_SQRT_2PI

    def _compute_raw_log_density(self, x: np.ndarray) -> np.ndarray:
        # Computed in a single buffer, because this dominates the time of long sequences and mixtures.
        buffer = np.empty(np.broadcast_shapes(np.shape(x), self.loc.shape, self.scale.shape))
        np.subtract(x, self.loc, out=buffer)
        buffer *= np.sqrt(0.5) / self.scale
        return np.subtract(-np.log(self.scale) - LOG_SQRT_2PI, np.square(buffer, out=buffer), out=buffer)

    def compute_cdf(self, x: np.ndarray) -> np.ndarray:
        return special.ndtr(self.standardize_value(x))

    def compute_log_tail(self, x: np.ndarray, is_upper: bool) -> np.ndarray:
        return special.log_ndtr((self.loc - x if is_upper else x - self.loc) / self.scale)

    def compute_quantile(self, level: Numeric) -> np.ndarray:
        return self.loc + self.scale * special.ndtri(level)

    def compute_moments(self) -> MeanAndVariance:
        return self.loc, self.scale**2

    def compute_truncated_moments(self, low: np.ndarray, high: np.ndarray) -> MeanAndVariance:
        log_mass = self.compute_log_mass(low, high)
        z_low, z_high = (np.clip(self.standardize_value(bound), -1e100, 1e100) for bound in (low, high))
        density_low, density_high = (
            np.exp(self.compute_log_density(bound) - log_mass) * self.scale for bound in (low, high)
        )
        mean = density_low - density_high
        variance = 1 + z_low * density_low - z_high * density_high - mean**2
        # On a narrow interval these terms cancel, and the density is linear to within rounding.
        width, midpoint = (high - low) / self.scale, (z_low + z_high) / 2
        is_narrow = width * (1 + np.abs(midpoint)) < 3e-3
        mean = np.where(is_narrow, midpoint * (1 - width**2 / 12), mean)
        variance = np.where(is_narrow, width**2 / 12, variance)
        # In a far tail they cancel too. There, the continued fraction of the Mills ratio gives both moments.
        if (is_far := (distance := np.maximum(z_low, -z_high)) > _FAR_NORMAL_TAIL).any():
            excess = ratio = np.zeros(())
            for k in range(12, 0, -1):
                excess, ratio = k / (distance + excess), excess
            far_mean = np.where(width * distance > 40, np.sign(z_low) * (distance + excess), np.nan)
            mean, variance = np.where(is_far, far_mean, mean), np.where(is_far, excess * (ratio - excess), variance)
        return self.loc + self.scale * mean, self.scale**2 * variance

    def compute_statistics(self, x: np.ndarray) -> SufficientStatistics:
        return 0.5, self.standardize_value(x) ** 2 / 2

    def build_predictive(self, alpha: np.ndarray, beta: np.ndarray) -> StudentT:
        return StudentT((2 * alpha,), self.loc, self.scale * np.sqrt(beta / alpha))


class StudentT(ContinuousFamily):
    """Student's t distribution, with shapes (nu,)."""

    scipy_name = "t"
    quantile_cost = 4

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls.from_standard_form(parameters["nu"], loc=parameters["mu"], scale=get_sigma(parameters, "lam"))

    def draw_variates(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return self.loc + self.scale * rng.standard_t(self.shapes[0], shape)

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        (nu,) = self.shapes
        return -0.5 * np.log(nu) - special.betaln(nu / 2, 0.5) - (nu + 1) / 2 * np.log1p(z * z / nu)

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        log_tail = self.compute_absolute_log_tail(z, True) - np.log(2)
        return np.where((z > 0) == is_upper, log_tail, compute_log_complement(log_tail))

    def compute_absolute_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        """Return log P(|Z| > |z|) if `is_upper`, else log P(|Z| <= |z|)."""
        (nu,) = self.shapes
        log_odds = (2 * np.log(np.abs(z)) - np.log(nu)) * (-1 if is_upper else 1)
        a, b = (nu / 2, 0.5) if is_upper else (0.5, nu / 2)
        return compute_log_beta_tail(a, b, special.log_expit(log_odds), special.log_expit(-log_odds))

    def compute_tail_moments(self, low: np.ndarray, high: np.ndarray) -> MeanAndVariance:
        # Integration by parts reduces both moments to the density at the finite bound.
        (nu,), is_upper_tail = self.shapes, np.isfinite(low)
        bound = np.where(is_upper_tail, low, high)
        z, log_mass = self.standardize_value(bound), self.compute_log_mass(low, high)
        density = np.exp(self.compute_log_density(bound) - log_mass) * self.scale
        boundary_term = np.where(is_upper_tail, 1, -1) * (nu + z * z) * density
        mean = np.where(nu > 1, boundary_term / (nu - 1), np.inf)
        mean, variance = convert_raw_moments(
            mean, np.where(nu > 2, (nu + z * boundary_term) / (nu - 2), np.inf), log_mass
        )
        return self.loc + self.scale * mean, self.scale**2 * variance


class Cauchy(ContinuousFamily):
    """The Cauchy distribution."""

    scipy_name = "cauchy"

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls.from_standard_form(loc=parameters["alpha"], scale=parameters["beta"])

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        return -np.log(np.pi) - np.log(1 + z * z)

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        return np.log(np.arctan2(1, z if is_upper else -z) / np.pi)


@register_conjugate_prior("Gamma", b=-1)
@register_conjugate_prior("InverseGamma", b=1)
class Laplace(ContinuousFamily, ConjugateLikelihood):
    """The Laplace (double exponential) distribution."""

    scipy_name = "laplace"

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls.from_standard_form(loc=parameters["mu"], scale=parameters["b"])

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        return -np.abs(z) - np.log(2)

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        log_tail = -np.abs(z) - np.log(2)
        return np.where((z > 0) == is_upper, log_tail, np.log1p(-np.exp(log_tail)))

    def compute_statistics(self, x: np.ndarray) -> SufficientStatistics:
        return 1.0, np.abs(x - self.loc) / self.scale


class Logistic(ContinuousFamily):
    """The logistic distribution."""

    scipy_name = "logistic"

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls.from_standard_form(loc=parameters["mu"], scale=parameters["s"])

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        return special.log_expit(z) + special.log_expit(-z)

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        return special.log_expit(-z if is_upper else z)


class Gumbel(ContinuousFamily):
    """The Gumbel distribution of maxima."""

    scipy_name = "gumbel_r"

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls.from_standard_form(loc=parameters["mu"], scale=parameters["beta"])

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        return -z - np.exp(-z)

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        return compute_log_hazard_cdf(-z) if is_upper else -np.exp(-z)


class SkewNormal(ContinuousFamily):
    """The skew-normal distribution, with shapes (alpha,). SciPy's tails integrate one element at a time."""

    quantile_cost = 20

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        alpha, sigma = parameters["alpha"], get_sigma(parameters)
        return cls((alpha,), parameters["mu"], sigma, are_positive(sigma) & np.isfinite(alpha))

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        return np.log(2) - 0.5 * z * z - LOG_SQRT_2PI + special.log_ndtr(self.shapes[0] * z)

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        sign = -1 if is_upper else 1
        tail = special.ndtr(sign * z) - 2 * sign * special.owens_t(z, self.shapes[0])
        return self._refine_small_tails(tail, 1e-6, z, is_upper)  # The two terms cancel in the thin tail.

    def compute_moments(self) -> MeanAndVariance:
        mean = np.sqrt(2 / np.pi) * self.shapes[0] / np.hypot(1, self.shapes[0])
        return self.loc + self.scale * mean, self.scale**2 * (1 - mean**2)


class ExGaussian(ContinuousFamily):
    """The sum of a normal and an exponential variable, with shapes (sigma / nu,): the standardized rate."""

    quantile_cost = 10

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        sigma = parameters["sigma"]
        return cls.from_standard_form(sigma / parameters["nu"], loc=parameters["mu"], scale=sigma)

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        (rate,) = self.shapes
        return np.log(rate) + np.where(
            z < rate, compute_log_mills_ratio(rate - z) - z * z / 2, special.log_ndtr(z - rate) + rate * (rate / 2 - z)
        )

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        return combine_normal_tails(z if is_upper else -z, self.shapes[0] - z, is_sum=is_upper)

    def compute_moments(self) -> MeanAndVariance:
        nu = self.scale / self.shapes[0]
        return self.loc + nu, self.scale**2 + nu**2
