"""Families that have no probability density: the point mass, the improper priors, and the log-density factor."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Self

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.exact.hybrid.distributions.base import MeanAndVariance, Numeric, PointMass
from bayesppl.exact.hybrid.distributions.conjugacy import ConjugatePrior, PriorCandidate
from bayesppl.exact.hybrid.distributions.families.positive import Gamma
from bayesppl.exact.hybrid.distributions.parametric import Parameters
from bayesppl.spec.ir.expressions import Expression


class DiracDelta(PointMass):
    """The point mass at `c`, as a row of a continuous variable."""

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        """Build the distribution from PyMC's keyword."""
        return cls(loc=parameters["c"])

    @classmethod
    def evaluate_log_density(cls, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        """Return the log density at `x`."""
        return cls.from_parameters(parameters).compute_log_density(x)

    @classmethod
    def compute_rational_mass(cls, value: Fraction, **parameters: Fraction) -> Fraction:
        """Return the exact probability of `value`."""
        return Fraction(float(value) == float(parameters["c"]))

    def compute_log_mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.where((low <= self.loc) & (self.loc <= high), 0.0, -np.inf)


class Flat(PriorCandidate):
    """Lebesgue measure on the real line."""

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls()

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        return np.where(z < self.standard_support[0], -np.inf, 0.0)  # A rule passes NaN for a value that it eliminates.

    def compute_log_mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(high - np.maximum(low, self.standard_support[0]), 0))

    def compute_standard_log_tail(self, z: np.ndarray, is_upper: bool) -> np.ndarray:
        raise BayespplError(f"{self.name} is improper, so it has no tail probabilities")

    def compute_quantile(self, level: Numeric) -> np.ndarray:
        raise BayespplError(f"{self.name} is improper, so it has no quantiles")

    def compute_moments(self) -> MeanAndVariance:
        raise BayespplError(f"{self.name} is improper, so it has no moments")

    @classmethod
    def match_conjugate_prior(cls, parameters: Mapping[str, Expression]) -> type[ConjugatePrior] | None:
        return None

    def get_hyperparameters(self) -> tuple[Numeric, Numeric]:
        return 1.0, 0.0


class LogDensity(Flat):
    """A factor whose logarithm is its parameter at every value. An undefined or overflowing one has density zero."""

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls([parameters["logp"]])

    def compute_standard_log_density(self, z: np.ndarray) -> np.ndarray:
        return np.where(self.shapes[0] < np.inf, self.shapes[0], -np.inf) + np.zeros_like(z)


class HalfFlat(Flat):
    """Lebesgue measure on the positive half-line. As a prior it is Gamma with alpha=1 and beta=0."""

    standard_support = (0.0, np.inf)

    @classmethod
    def match_conjugate_prior(cls, parameters: Mapping[str, Expression]) -> type[ConjugatePrior]:
        return Gamma
