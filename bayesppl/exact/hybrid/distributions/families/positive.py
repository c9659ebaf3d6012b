"""Continuous families on the positive half-line."""

from collections.abc import Mapping
from typing import Self

import numpy as np
from scipy import special

from bayesppl.errors import build_improper_posterior_error
from bayesppl.exact.hybrid.distributions.base import SUPPORT_PENALTY_SLOPE, MeanAndVariance, Numeric
from bayesppl.exact.hybrid.distributions.conjugacy import (
    ConjugateLikelihood,
    ConjugatePrior,
    PriorCandidate,
    SufficientStatistics,
    register_conjugate_prior,
)
from bayesppl.exact.hybrid.distributions.families.real import StudentT, TransformedNormal, get_sigma
from bayesppl.exact.hybrid.distributions.log_math import (
    LOG_SQRT_2PI,
    compute_log_rising_factorial,
    mask_negative,
    multiply_log,
)
from bayesppl.exact.hybrid.distributions.log_tails import (
    combine_normal_tails,
    compute_log_complement,
    compute_log_gamma_tail,
    compute_log_hazard_cdf,
)
from bayesppl.exact.hybrid.distributions.parametric import (
    ContinuousFamily,
    Parameters,
    are_positive,
    convert_raw_moments,
)
from bayesppl.spec.ir.expressions import Expression


def _compute_generalized_gamma_moments(
    low: np.ndarray, high: np.ndarray, scale: np.ndarray, shape: Numeric = 1.0, power: Numeric = 1.0
) -> MeanAndVariance | None:
    """Return the moments of X given X >= low, where (X / scale)^power is Gamma(shape). None if `high` is finite."""
    if not np.isposinf(high).all():
        return None
    start = (np.maximum(low, 0) / scale) ** power
    log_mass = compute_log_gamma_tail(shape, start, True)
    first, second = (
        scale**k
        * special.poch(shape, k / power)
        * np.exp(compute_log_gamma_tail(shape + k / power, start, True) - log_mass)
        for k in (1, 2)
    )
    return convert_raw_moments(first, second, log_mass)


def _convert_log_sf(log_sf: np.ndarray, is_upper: bool) -> np.ndarray:
    return log_sf if is_upper else compute_log_complement(log_sf)


class PositiveFamily(ContinuousFamily):
    """A family whose standard form is supported on the positive half-line."""

    standard_support = (0.0, np.inf)


@register_conjugate_prior("Gamma", tau=1, sigma=-0.5)
@register_conjugate_prior("InverseGamma", tau=-1, sigma=0.5)
class HalfNormal(PositiveFamily, ConjugateLikelihood):
    """The absolute value of a zero-mean normal variable."""

    scipy_name = "halfnorm"

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls.from_standard_form(scale=get_sigma(parameters))

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        return mask_negative(z, np.log(2) - 0.5 * z * z - LOG_SQRT_2PI)

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        return np.log(2) + special.log_ndtr(-z) if is_upper else np.log(special.erf(z / np.sqrt(2)))

    def compute_statistics(self, x: np.ndarray) -> SufficientStatistics:
        return 0.5, (x / self.scale) ** 2 / 2


@register_conjugate_prior("Gamma", tau=1, sigma=-0.5)
@register_conjugate_prior("InverseGamma", tau=-1, sigma=0.5)
class LogNormal(PositiveFamily, TransformedNormal, ConjugateLikelihood):
    """The log-normal distribution, with shapes (sigma,) and scale exp(mu)."""

    scipy_name = "lognorm"

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls.from_standard_form(get_sigma(parameters), scale=np.exp(parameters["mu"]))

    @staticmethod
    def transform_to_normal(x: Numeric) -> tuple[Numeric, Numeric]:
        log_x = np.log(x)
        return log_x, -log_x

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        (sigma,) = self.shapes
        return -0.5 * (np.log(z) / sigma) ** 2 - np.log(z * sigma) - LOG_SQRT_2PI

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        return special.log_ndtr(np.log(z) / (-self.shapes[0] if is_upper else self.shapes[0]))

    def compute_truncated_moments(self, low: np.ndarray, high: np.ndarray) -> MeanAndVariance | None:
        if not np.isposinf(high).all():
            return None
        (sigma,), log_mass, moments = self.shapes, self.compute_log_mass(low, high), []
        for k in (1, 2):  # x^k times the density is proportional to another log-normal density.
            size_biased = LogNormal(self.shapes, 0.0, self.scale * np.exp(k * sigma**2), self.is_valid)
            log_ratio = size_biased.compute_log_mass(low, high) - log_mass
            moments.append(self.scale**k * np.exp((k * sigma) ** 2 / 2 + log_ratio))
        return convert_raw_moments(moments[0], moments[1], log_mass)

    def compute_statistics(self, x: np.ndarray) -> SufficientStatistics:
        return 0.5, (np.log(x / self.scale) / self.shapes[0]) ** 2 / 2


class HalfStudentT(PositiveFamily):
    """The absolute value of a Student t variable, with shapes (nu,)."""

    quantile_cost = 10

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls.from_standard_form(parameters["nu"], scale=parameters["sigma"])

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        return mask_negative(z, np.log(2) + StudentT(self.shapes).compute_standard_log_density(z))

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        return StudentT(self.shapes).compute_absolute_log_tail(z, is_upper)

    def invert_log_tail(self, log_level: np.ndarray, is_upper: bool, start: np.ndarray) -> np.ndarray:
        if is_upper:
            return StudentT(self.shapes, 0.0, self.scale).invert_log_tail(log_level - np.log(2), True, start)
        return super().invert_log_tail(log_level, False, start)

    def compute_moments(self) -> MeanAndVariance:
        (nu,) = self.shapes
        mean = np.where(nu > 1, 2 * np.sqrt(nu) / (nu - 1) / special.beta(nu / 2, 0.5), np.inf)
        return self.scale * mean, self.scale**2 * np.where(nu > 2, nu / (nu - 2) - mean**2, np.inf)


class HalfCauchy(PositiveFamily):
    """The absolute value of a Cauchy variable with location zero."""

    scipy_name = "halfcauchy"

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls.from_standard_form(scale=parameters["beta"])

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        return mask_negative(z, np.log(2 / np.pi) - np.log(1 + z * z))

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        return np.log(2 / np.pi * np.arctan(1 / z if is_upper else z))


@register_conjugate_prior("Gamma", lam=1, scale=-1)
@register_conjugate_prior("InverseGamma", lam=-1, scale=1)
class Exponential(PositiveFamily, PriorCandidate, ConjugateLikelihood):
    """The exponential distribution. As a prior it is Gamma with alpha=1."""

    scipy_name = "expon"
    has_predictive = True
    has_survival_statistics = True

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls.from_standard_form(scale=parameters["scale"] if "scale" in parameters else 1 / parameters["lam"])

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        return mask_negative(z, -z)

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        return _convert_log_sf(-z, is_upper)

    def compute_truncated_moments(self, low: np.ndarray, high: np.ndarray) -> MeanAndVariance | None:
        return (np.maximum(low, 0) + self.scale, self.scale**2) if np.isposinf(high).all() else None

    @classmethod
    def match_conjugate_prior(cls, parameters: Mapping[str, Expression]) -> type[ConjugatePrior]:
        return Gamma

    def get_hyperparameters(self) -> tuple[Numeric, Numeric]:
        return 1.0, 1 / self.scale

    def compute_statistics(self, x: np.ndarray) -> SufficientStatistics:
        return 1.0, x / self.scale

    def compute_survival_statistics(self, low: np.ndarray) -> SufficientStatistics:
        return 0.0, np.maximum(low, 0) / self.scale

    def build_predictive(self, alpha: np.ndarray, beta: np.ndarray) -> Lomax:
        return Lomax.from_parameters({"alpha": alpha, "scale": self.scale * beta})


@register_conjugate_prior("Gamma", beta=1)
@register_conjugate_prior("InverseGamma", beta=-1)
class Gamma(PositiveFamily, ConjugatePrior, ConjugateLikelihood):
    """The gamma distribution, with shapes (alpha,) and scale 1 / beta."""

    scipy_name = "gamma"
    quantile_cost = 4

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        if "alpha" in parameters:
            return cls.from_hyperparameters(parameters["alpha"], parameters["beta"])
        mu, sigma = parameters["mu"], parameters["sigma"]
        return cls.from_hyperparameters((mu / sigma) ** 2 * np.sign(sigma), mu / sigma**2)

    @classmethod
    def from_hyperparameters(cls, alpha: np.ndarray, beta: np.ndarray) -> Self:
        return cls.from_standard_form(alpha, scale=1 / beta)

    def draw_variates(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return self.scale * rng.standard_gamma(self.shapes[0], shape)

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        (alpha,) = self.shapes
        return mask_negative(z, special.xlogy(alpha - 1, z) - z - special.gammaln(alpha))

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        return compute_log_gamma_tail(self.shapes[0], z, is_upper)

    def compute_truncated_moments(self, low: np.ndarray, high: np.ndarray) -> MeanAndVariance | None:
        return _compute_generalized_gamma_moments(low, high, self.scale, shape=self.shapes[0])

    def get_hyperparameters(self) -> tuple[Numeric, Numeric]:
        return self.shapes[0], 1 / self.scale

    @classmethod
    def integrate_kernel(cls, prior: np.ndarray, statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (alpha, beta), (count, exposure) = prior, statistics
        if np.any((beta == 0) & (exposure == 0) & (count == 0)):
            raise build_improper_posterior_error(["a rate"], "in some case, no observation depends on it")
        rate = np.where(exposure > 0, (count + 1) / exposure, 1.0)
        # A prior with beta=0 is improper, and has no normalizing factor beta^alpha.
        log_shrinkage = np.where(beta > 0, np.log1p(exposure / beta), np.log(exposure))
        log_integral = compute_log_rising_factorial(alpha, count) - alpha * log_shrinkage
        log_integral -= count * np.log(beta + exposure)
        return log_integral - (special.xlogy(count, rate) - exposure * rate), rate

    def compute_statistics(self, x: np.ndarray) -> SufficientStatistics:
        return self.shapes[0], x / self.scale


@register_conjugate_prior("Gamma", beta=1)
@register_conjugate_prior("InverseGamma", beta=-1)
class InverseGamma(PositiveFamily, ConjugatePrior, ConjugateLikelihood):
    """The reciprocal of a gamma variable, with shapes (alpha,) and scale beta."""

    scipy_name = "invgamma"
    quantile_cost = 4

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        if "alpha" in parameters:
            return cls.from_hyperparameters(parameters["alpha"], parameters["beta"])
        mu, sigma = parameters["mu"], parameters["sigma"]
        return cls.from_hyperparameters((2 + (mu / sigma) ** 2) * np.sign(sigma), mu * (1 + (mu / sigma) ** 2))

    @classmethod
    def from_hyperparameters(cls, alpha: np.ndarray, beta: np.ndarray) -> Self:
        return cls.from_standard_form(alpha, scale=beta)

    def draw_variates(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return self.scale / rng.standard_gamma(self.shapes[0], shape)

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        (alpha,) = self.shapes
        return -(alpha + 1) * np.log(z) - 1 / z - special.gammaln(alpha)

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        return compute_log_gamma_tail(self.shapes[0], 1 / z, not is_upper)

    def get_hyperparameters(self) -> tuple[Numeric, Numeric]:
        return self.shapes[0], self.scale

    @classmethod
    def integrate_kernel(cls, prior: np.ndarray, statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_ratio, rate = Gamma.integrate_kernel(prior, statistics)
        return log_ratio, 1 / rate

    def compute_statistics(self, x: np.ndarray) -> SufficientStatistics:
        return self.shapes[0], self.scale / x


class Weibull(PositiveFamily):
    """The Weibull distribution, with shapes (alpha,) and scale beta."""

    scipy_name = "weibull_min"

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls.from_standard_form(parameters["alpha"], scale=parameters["beta"])

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        (alpha,) = self.shapes
        log_z = np.log(z)
        return mask_negative(z, np.log(alpha) + multiply_log(alpha - 1, log_z) - np.exp(alpha * log_z))

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        (alpha,) = self.shapes
        return -(z**alpha) if is_upper else compute_log_hazard_cdf(alpha * np.log(z))

    def compute_truncated_moments(self, low: np.ndarray, high: np.ndarray) -> MeanAndVariance | None:
        return _compute_generalized_gamma_moments(low, high, self.scale, power=self.shapes[0])


class Pareto(ContinuousFamily):
    """The Pareto distribution, with shapes (alpha,) and scale m."""

    scipy_name = "pareto"
    standard_support = (1.0, np.inf)

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls.from_standard_form(parameters["alpha"], scale=parameters["m"])

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        (alpha,) = self.shapes
        return np.where(z >= 1, np.log(alpha) - (alpha + 1) * np.log(z), SUPPORT_PENALTY_SLOPE * (z - 1))

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        return _convert_log_sf(-self.shapes[0] * np.log(z), is_upper)

    def compute_tail_moments(self, low: np.ndarray, high: np.ndarray) -> MeanAndVariance:
        return Pareto(self.shapes, 0.0, np.maximum(self.scale, low)).compute_moments()


class Lomax(PositiveFamily):
    """The gamma mixture of exponential distributions, with shapes (alpha,). It occurs only as a predictive."""

    scipy_name = "lomax"

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls.from_standard_form(parameters["alpha"], scale=parameters["scale"])

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        (alpha,) = self.shapes
        return mask_negative(z, np.log(alpha) - (alpha + 1) * np.log1p(z))

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        return _convert_log_sf(-self.shapes[0] * np.log1p(z), is_upper)


class ChiSquared(Gamma):
    """The gamma distribution with alpha = nu / 2 and beta = 1 / 2."""

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls.from_standard_form(parameters["nu"] / 2, scale=2.0)

    @classmethod
    def match_conjugate_prior(cls, parameters: Mapping[str, Expression]) -> type[ConjugatePrior]:
        return Gamma


class Wald(PositiveFamily):
    """The inverse Gaussian distribution, with shapes (lam / mu,) and scale mu, shifted by `loc`."""

    quantile_cost = 10

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        mu = parameters["mu"] if "mu" in parameters else parameters["lam"] / parameters["phi"]
        phi = parameters["phi"] if "phi" in parameters else parameters["lam"] / mu
        return cls((phi,), parameters["alpha"], mu, are_positive(mu, phi) & (parameters["alpha"] >= 0))

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        (phi,) = self.shapes
        return 0.5 * np.log(phi) - 1.5 * np.log(z) - LOG_SQRT_2PI - phi * (z - 1) ** 2 / (2 * z)

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        root = np.sqrt(self.shapes[0] / z)
        return combine_normal_tails(root * (z - 1 if is_upper else 1 - z), root * (z + 1), is_sum=not is_upper)

    def compute_moments(self) -> MeanAndVariance:
        return self.loc + self.scale, self.scale**2 / self.shapes[0]
