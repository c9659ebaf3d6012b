"""Continuous families on a bounded interval."""

from collections.abc import Mapping
from fractions import Fraction
from functools import cache
from typing import Self

import numpy as np
from scipy import special

from bayesppl.exact.hybrid.distributions.base import SUPPORT_PENALTY_SLOPE, MeanAndVariance, Numeric
from bayesppl.exact.hybrid.distributions.conjugacy import ConjugatePrior, PriorCandidate
from bayesppl.exact.hybrid.distributions.log_math import compute_log_rising_factorial, mask_negative
from bayesppl.exact.hybrid.distributions.log_tails import (
    compute_log_beta_tail,
    compute_log_complement,
    compute_log_hazard_cdf,
)
from bayesppl.exact.hybrid.distributions.parametric import ContinuousFamily, Parameters, are_positive
from bayesppl.spec.ir.expressions import Constant, Expression

_UNIT_BOUNDS = {"lower": Constant(Fraction(0)), "upper": Constant(Fraction(1))}


def _get_beta_shapes[T: (np.ndarray, Fraction)](parameters: Mapping[str, T]) -> tuple[T, T]:
    if "alpha" in parameters:
        return parameters["alpha"], parameters["beta"]
    mu = parameters["mu"]
    concentration = parameters["nu"] if "nu" in parameters else mu * (1 - mu) / parameters["sigma"] ** 2 - 1
    return mu * concentration, (1 - mu) * concentration


class Beta(ConjugatePrior):
    """The beta distribution, with shapes (alpha, beta)."""

    scipy_name = "beta"
    standard_support = (0.0, 1.0)
    quantile_cost = 4
    is_probability = True
    reference_value = 0.5

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls.from_standard_form(*_get_beta_shapes(parameters))

    @classmethod
    def from_hyperparameters(cls, alpha: np.ndarray, beta: np.ndarray) -> Self:
        return cls((alpha, beta))

    def draw_variates(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return rng.beta(self.shapes[0], self.shapes[1], shape)

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        alpha, beta = self.shapes
        log_kernel = special.xlogy(alpha - 1, z) + special.xlog1py(beta - 1, -z)
        return mask_negative(z * (1 - z), log_kernel - special.betaln(alpha, beta))

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        (alpha, beta), log_z, log_complement = self.shapes, np.log(z), np.log1p(-z)
        if is_upper:
            return compute_log_beta_tail(beta, alpha, log_complement, log_z)
        return compute_log_beta_tail(alpha, beta, log_z, log_complement)

    def get_hyperparameters(self) -> tuple[Numeric, Numeric]:
        return self.shapes[0], self.shapes[1]

    @classmethod
    def compute_rational_hyperparameters(cls, **parameters: Fraction) -> tuple[Fraction, Fraction]:
        return _get_beta_shapes(parameters)

    @staticmethod
    def compute_log_kernel_mean(
        alpha: np.ndarray, beta: np.ndarray, successes: Numeric, failures: Numeric
    ) -> np.ndarray:
        """Return log E[v^successes (1 - v)^failures] for v ~ Beta(alpha, beta)."""
        return (
            compute_log_rising_factorial(alpha, successes)
            + compute_log_rising_factorial(beta, failures)
            - compute_log_rising_factorial(alpha + beta, successes + failures)
        )

    @classmethod
    def integrate_kernel(cls, prior: np.ndarray, statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (alpha, beta), (successes, failures) = prior, statistics
        value = np.clip((successes + 1) / (successes + failures + 2), 0, 1)
        log_kernel = special.xlogy(successes, value) + special.xlog1py(failures, -value)
        return cls.compute_log_kernel_mean(alpha, beta, successes, failures) - log_kernel, value


class Uniform(PriorCandidate):
    """The uniform distribution on [loc, loc + scale]. On [0, 1] it is the prior Beta(1, 1)."""

    scipy_name = "uniform"
    standard_support = (0.0, 1.0)

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls.from_standard_form(loc=parameters["lower"], scale=parameters["upper"] - parameters["lower"])

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        return -SUPPORT_PENALTY_SLOPE * np.maximum(np.maximum(-z, z - 1), 0)

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        return np.log1p(-z) if is_upper else np.log(z)

    def compute_truncated_moments(self, low: np.ndarray, high: np.ndarray) -> MeanAndVariance:
        start, end = np.maximum(self.loc, low), np.minimum(self.loc + self.scale, high)
        return (start + end) / 2, (end - start) ** 2 / 12

    @classmethod
    def match_conjugate_prior(cls, parameters: Mapping[str, Expression]) -> type[ConjugatePrior] | None:
        return Beta if parameters == _UNIT_BOUNDS else None

    def get_hyperparameters(self) -> tuple[Numeric, Numeric]:
        return 1.0, 1.0

    @classmethod
    def compute_rational_hyperparameters(cls, **parameters: Fraction) -> tuple[Fraction, Fraction]:
        return Fraction(1), Fraction(1)


class Triangular(ContinuousFamily):
    """The triangular distribution on [loc, loc + scale], with shapes (mode,) in standard form."""

    scipy_name = "triang"
    standard_support = (0.0, 1.0)

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        lower, width = parameters["lower"], parameters["upper"] - parameters["lower"]
        mode = (parameters["c"] - lower) / width
        return cls((mode,), lower, width, are_positive(width) & (mode >= 0) & (mode <= 1))

    def get_cusp(self) -> np.ndarray:
        return self.loc + self.scale * self.shapes[0]

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        (mode,), distance = self.shapes, np.maximum(-z, z - 1)
        log_density = np.log(2 * np.fmin(z / mode, (1 - z) / (1 - mode)))
        return np.where(distance > 0, -SUPPORT_PENALTY_SLOPE * distance, log_density)

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        z, mode = (1 - z, 1 - self.shapes[0]) if is_upper else (z, self.shapes[0])
        return np.where(z <= mode, 2 * np.log(z) - np.log(mode), np.log((z * (2 - z) - mode) / (1 - mode)))


class Kumaraswamy(ContinuousFamily):
    """The Kumaraswamy distribution, with shapes (a, b)."""

    standard_support = (0.0, 1.0)

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls.from_standard_form(parameters["a"], parameters["b"])

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        a, b = self.shapes
        log_kernel = special.xlogy(a - 1, z) + special.xlogy(b - 1, -np.expm1(a * np.log(z)))
        return mask_negative(z * (1 - z), np.log(a * b) + log_kernel)

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        b, log_power = self.shapes[1], self.shapes[0] * np.log(z)
        log_sf = b * compute_log_complement(log_power)
        return (
            log_sf
            if is_upper
            else compute_log_hazard_cdf(np.where(log_power < -40, np.log(b) + log_power, np.log(-log_sf)))
        )

    def invert_log_tail(self, log_level: np.ndarray, is_upper: bool, start: np.ndarray) -> np.ndarray:
        (a, b), log_sf = self.shapes, log_level if is_upper else compute_log_complement(log_level)
        log_hazard = np.where((log_level < -40) & (not is_upper), log_level, np.log(-log_sf))
        return np.exp(compute_log_hazard_cdf(log_hazard - np.log(b)) / a)

    def compute_moments(self) -> MeanAndVariance:
        a, b = self.shapes
        first, second = (b * special.beta(1 + k / a, b) for k in (1, 2))
        return first, second - first**2


class VonMises(ContinuousFamily):
    """The von Mises distribution on [-pi, pi], with shapes (mu, kappa). Its moments are linear, not circular."""

    standard_support = (-np.pi, np.pi)
    quantile_cost = 300

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        mu, kappa = (parameters["mu"] + np.pi) % (2 * np.pi) - np.pi, parameters["kappa"]
        return cls((mu, kappa), is_valid=are_positive(kappa) & np.isfinite(mu))

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        mu, kappa = self.shapes
        log_density = -2 * kappa * np.sin((z - mu) / 2) ** 2 - np.log(2 * np.pi * special.i0e(kappa))
        return mask_negative(np.pi - np.abs(z), log_density)

    def _build_quadrature(self, low: Numeric, high: Numeric) -> tuple[np.ndarray, np.ndarray]:
        """Return Gauss-Legendre nodes on [low, high] and their log masses, with axes (node, *batch).

        Each piece on which the density is monotone is cut where the density has fallen by a factor of exp(36).
        """
        mu, kappa, low, high = np.broadcast_arrays(*self.shapes, np.maximum(low, -np.pi), np.minimum(high, np.pi))
        unit_nodes, weights = (array.reshape(-1, *[1] * mu.ndim) for array in _build_legendre_rule())
        nodes, log_masses = [], []
        antimode_side = np.where(mu > 0, -1, 1)
        for peak, direction in ((mu, 1), (mu, -1), (mu + 2 * np.pi * antimode_side, -antimode_side)):
            distances = np.clip([direction * (low - peak), direction * (high - peak)], 0, np.pi)
            near, far = distances.min(axis=0), distances.max(axis=0)
            far = np.fmin(far, 2 * np.arcsin(np.sqrt(np.sin(near / 2) ** 2 + 18 / kappa)))
            nodes.append(np.clip(peak + direction * (near + (far - near) * (unit_nodes + 1) / 2), -np.pi, np.pi))
            log_masses.append(self.compute_standard_log_density(nodes[-1]) + np.log((far - near) / 2 * weights))
        return np.concatenate(nodes), np.concatenate(log_masses)

    def compute_log_mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        log_mass = special.logsumexp(self._build_quadrature(low, high)[1], axis=0)
        return np.where(self.is_valid & (low < high), log_mass, -np.inf)

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        return self.compute_log_mass(*((z, np.asarray(np.pi)) if is_upper else (np.asarray(-np.pi), z)))

    def compute_truncated_moments(self, low: Numeric, high: Numeric) -> MeanAndVariance:
        nodes, log_masses = self._build_quadrature(low, high)
        probabilities = special.softmax(log_masses, axis=0)
        mean = (probabilities * nodes).sum(axis=0)
        return mean, (probabilities * (nodes - mean) ** 2).sum(axis=0)

    def compute_moments(self) -> MeanAndVariance:
        return self.compute_truncated_moments(-np.pi, np.pi)


@cache
def _build_legendre_rule() -> tuple[np.ndarray, np.ndarray]:
    return np.polynomial.legendre.leggauss(24)
