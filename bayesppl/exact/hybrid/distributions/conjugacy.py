"""Conjugate priors, conjugate likelihoods, and the registry that pairs them.

As a function of a conjugate variable v, a likelihood is a constant times a kernel with sufficient statistics (A, B):
v^A (1 - v)^B if v is a probability, and w^A exp(-B w) if w = v or w = 1 / v is a rate. The posterior hyperparameters
are the prior's plus (A, B).
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple, Self

import numpy as np

from bayesppl.exact.hybrid.distributions.base import BatchDistribution, Numeric
from bayesppl.exact.hybrid.distributions.parametric import ContinuousFamily, ParametricFamily
from bayesppl.spec.ir.expressions import Expression

type SufficientStatistics = tuple[Numeric, Numeric]


class ConjugatePair(NamedTuple):
    """A prior family that is conjugate for one parameter of a likelihood family. All three are names."""

    prior: str
    likelihood: str
    parameter: str


# The power of the conjugate variable to which the parameter must be proportional.
CONJUGATE_PAIRS: dict[ConjugatePair, float] = {}


def register_conjugate_prior[T: type[ConjugateLikelihood]](prior: str, **powers: float) -> Callable[[T], T]:
    """Return a class decorator that registers `prior` as conjugate for parameters of the decorated likelihood.

    Args:
        prior: The name of a ConjugatePrior family.
        **powers: For each parameter, the power of the prior's variable to which it must be proportional. A
            probability has power 1, and must be the variable itself or its complement.

    Returns:
        The decorator, which returns the class unchanged.
    """

    def register_likelihood(likelihood: T) -> T:
        for parameter, power in powers.items():
            CONJUGATE_PAIRS[ConjugatePair(prior, likelihood.name, parameter)] = power
        return likelihood

    return register_likelihood


class PriorCandidate(ContinuousFamily):
    """A family that is a conjugate prior, or a special case of one."""

    @classmethod
    @abstractmethod
    def match_conjugate_prior(cls, parameters: Mapping[str, Expression]) -> type[ConjugatePrior] | None:
        """Return the conjugate family that contains the distribution with these `parameters`, if any."""

    @abstractmethod
    def get_hyperparameters(self) -> tuple[Numeric, Numeric]:
        """Return (alpha, beta) of this distribution as a member of its conjugate family."""


class ConjugatePrior(PriorCandidate):
    """A conjugate prior with hyperparameters (alpha, beta).

    Attributes:
        is_probability: Whether the likelihood kernel is v^A (1 - v)^B.
        reference_value: The value of v at which likelihoods are evaluated to obtain their sufficient statistics.
    """

    is_probability: ClassVar[bool] = False
    reference_value: ClassVar[float] = 1.0

    @classmethod
    def match_conjugate_prior(cls, parameters: Mapping[str, Expression]) -> type[ConjugatePrior]:
        return cls

    @classmethod
    @abstractmethod
    def from_hyperparameters(cls, alpha: np.ndarray, beta: np.ndarray) -> Self:
        """Build the distribution from its hyperparameters."""

    @classmethod
    @abstractmethod
    def integrate_kernel(cls, prior: np.ndarray, statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Integrate the likelihood kernel against the prior.

        Args:
            prior: (alpha, beta), with axes (2, ...).
            statistics: (A, B), with axes (2, ...).

        Returns:
            log(E[kernel(v)] / kernel(v0)), and v0: a point near the kernel's mode, where it cannot underflow.
        """


class ConjugateLikelihood(ParametricFamily):
    """A family with a conjugate prior. Its methods are called on the distribution at the prior's `reference_value`.

    Attributes:
        has_predictive: Whether `build_predictive` is implemented.
        has_survival_statistics: Whether `compute_survival_statistics` is implemented.
    """

    has_predictive: ClassVar[bool] = False
    has_survival_statistics: ClassVar[bool] = False

    @abstractmethod
    def compute_statistics(self, x: np.ndarray) -> SufficientStatistics:
        """Return (A, B) for the observation `x`."""

    def compute_survival_statistics(self, low: np.ndarray) -> SufficientStatistics:
        """Return (A, B) for the right-censored observation X >= low."""
        raise NotImplementedError(f"family {self.name} is not conjugate under right censoring")

    def build_predictive(self, alpha: np.ndarray, beta: np.ndarray) -> BatchDistribution:
        """Return the posterior predictive distribution for the posterior hyperparameters (alpha, beta)."""
        raise NotImplementedError(f"family {self.name} has no closed-form posterior predictive distribution")
