"""Families on the integers."""

import math
from fractions import Fraction
from typing import Self

import numpy as np
from scipy import special

from bayesppl.exact.hybrid.distributions.base import MeanAndVariance, Numeric
from bayesppl.exact.hybrid.distributions.conjugacy import (
    ConjugateLikelihood,
    SufficientStatistics,
    register_conjugate_prior,
)
from bayesppl.exact.hybrid.distributions.families.bounded import Beta
from bayesppl.exact.hybrid.distributions.log_math import (
    compute_log_binomial_coefficient,
    compute_log_rising_factorial,
    mask_negative,
    multiply_log,
)
from bayesppl.exact.hybrid.distributions.log_tails import (
    compute_log_beta_tail,
    compute_log_complement,
    compute_log_gamma_tail,
)
from bayesppl.exact.hybrid.distributions.parametric import (
    AnalyticCountFamily,
    DiscreteFamily,
    Parameters,
    are_positive,
    convert_raw_moments,
)
from bayesppl.exact.hybrid.distributions.rational_math import (
    compute_rational_power,
    compute_rational_rising_factorial,
    require_integer,
)

_SINGLE_TRIAL = np.asarray(1.0)
# The fused logit form is faster from this array size. It has an absolute rounding error of about 1e-16 per trial.
_MIN_FUSED_SIZE = 1_000
_MAX_FUSED_TRIALS = 1_000
# NumPy's Poisson generator loses accuracy above this mean, where the normal approximation errs by less than 1e-7.
_MAX_POISSON_MEAN = 1e13


def _convert_odds(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return p, log p and log(1 - p) for p = first / (first + second), without cancellation."""
    return first / (first + second), -np.log1p(second / first), -np.log1p(first / second)


@register_conjugate_prior("Beta", p=1)
class Binomial(AnalyticCountFamily, ConjugateLikelihood):
    """The binomial distribution, with shapes (n, p, log p, log(1 - p)). The logarithms do not underflow."""

    scipy_name = "binom"
    has_predictive = True

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        if "p" in parameters:
            p = parameters["p"]
            log_p, log_q = np.log(p), np.log1p(-p)
        elif (logit := parameters.get("logit_p")) is not None:
            # Several times faster than two calls of `special.log_expit`.
            remainder = np.log1p(np.exp(-np.abs(logit)))
            log_p, log_q = np.minimum(logit, 0) - remainder, np.minimum(-logit, 0) - remainder
            p = np.exp(log_p)
        else:  # Lowering rewrites `p=Phi(x)` as `probit_p=x`.
            log_p, log_q = special.log_ndtr(parameters["probit_p"]), special.log_ndtr(-parameters["probit_p"])
            p = np.exp(log_p)
        n = parameters.get("n", _SINGLE_TRIAL)
        return cls((np.trunc(n), p, log_p, log_q), is_valid=(n >= 0) & (p >= 0) & (p <= 1))

    @classmethod
    def evaluate_log_density(cls, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        """With `logit_p`, use one exponential and one logarithm for each cell, which dominate a logistic regression."""
        logit, n = parameters.get("logit_p"), parameters.get("n", _SINGLE_TRIAL)
        if (
            logit is None
            or logit.size < _MIN_FUSED_SIZE
            or np.any(n > _MAX_FUSED_TRIALS)
            or not np.isfinite(logit).all()
        ):
            return super().evaluate_log_density(parameters, x)
        n, magnitude = np.where(n >= 0, np.trunc(n), np.nan), np.abs(logit)
        remainder = np.exp(-np.minimum(magnitude, 700))
        remainder += 1
        np.log(remainder, out=remainder)
        if is_bernoulli := np.all(n == 1):
            log_coefficient = np.where((x == 0) | (x == 1), 0.0, -np.inf)
        else:
            log_coefficient = np.where(x % 1 == 0, compute_log_binomial_coefficient(n, x), -np.inf)
        magnitude *= 0.5
        remainder += magnitude
        log_pmf = (x - n / 2) * logit
        log_pmf -= remainder if is_bernoulli else n * remainder
        return np.fmax(log_pmf + log_coefficient, -np.inf) if np.any(log_coefficient) else log_pmf

    def compute_log_pmf(self, k: np.ndarray) -> np.ndarray:
        n, _, log_p, log_q = self.shapes
        if np.all(n == 1):
            return np.where(k == 1, log_p, log_q + np.log(k == 0, dtype=float))
        return compute_log_binomial_coefficient(n, k) + multiply_log(k, log_p) + multiply_log(n - k, log_q)

    def get_support(self) -> tuple[Numeric, Numeric]:
        return 0.0, self.shapes[0]

    def compute_moments(self) -> MeanAndVariance:
        n, p, _, log_q = self.shapes
        mean = np.where(self.is_valid, n * p, np.nan)
        return mean, mean * np.exp(log_q)

    def compute_interior_log_tail(self, k: np.ndarray, is_upper: bool) -> np.ndarray:
        n, _, log_p, log_q = self.shapes
        if is_upper:
            return compute_log_beta_tail(k + 1, n - k, log_p, log_q)
        return compute_log_beta_tail(n - k, k + 1, log_q, log_p)

    @classmethod
    def compute_rational_mass(cls, value: Fraction, **parameters: Fraction) -> Fraction | None:
        if "p" not in parameters:
            return None
        n, p = parameters.get("n", Fraction(1)), parameters["p"]
        if not (0 <= value <= n and 0 <= p <= 1):
            return Fraction(0)
        coefficient = math.comb(require_integer(n), int(value))
        return coefficient * compute_rational_power(p, value) * compute_rational_power(1 - p, n - value)

    def compute_statistics(self, x: np.ndarray) -> SufficientStatistics:
        return x, self.shapes[0] - x

    def build_predictive(self, alpha: np.ndarray, beta: np.ndarray) -> BetaBinomial:
        return BetaBinomial((self.shapes[0], alpha, beta))


@register_conjugate_prior("Beta", p=1)
class Bernoulli(Binomial):
    """The binomial distribution with n = 1."""


class BetaBinomial(DiscreteFamily):
    """The beta mixture of binomial distributions, with shapes (n, alpha, beta)."""

    scipy_name = "betabinom"

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        n, alpha, beta = parameters["n"], parameters["alpha"], parameters["beta"]
        return cls((np.trunc(n), alpha, beta), is_valid=(n >= 0) & are_positive(alpha, beta))

    def draw_variates(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        n, alpha, beta = self.shapes
        return rng.binomial(n.astype(np.int64), rng.beta(alpha, beta, shape)).astype(float)

    def compute_log_pmf(self, k: np.ndarray) -> np.ndarray:
        n, alpha, beta = self.shapes
        return (
            compute_log_binomial_coefficient(n, k)
            + compute_log_rising_factorial(alpha, k)
            + compute_log_rising_factorial(beta, n - k)
            - compute_log_rising_factorial(alpha + beta, n)
        )

    def get_support(self) -> tuple[Numeric, Numeric]:
        return 0.0, self.shapes[0]

    def find_enumeration_range(self) -> tuple[float, float]:
        # Given the success probability p, the count is within 5 sqrt(n) of n p (Hoeffding's inequality).
        n, alpha, beta = self.shapes
        levels = np.array([[1e-16], [1 - 1e-16]])
        p_low, p_high = Beta((alpha, beta)).compute_quantile(levels) if n.max() > 1e3 else levels
        margin = 5 * np.sqrt(n)
        return max((n * p_low - margin).min(), 0), min((n * p_high + margin).max(), n.max())

    @classmethod
    def compute_rational_mass(cls, value: Fraction, **parameters: Fraction) -> Fraction:
        n, alpha, beta = parameters["n"], parameters["alpha"], parameters["beta"]
        if not (0 <= value <= n and min(alpha, beta) > 0):
            return Fraction(0)
        return (
            math.comb(require_integer(n), int(value))
            * compute_rational_rising_factorial(alpha, value)
            * compute_rational_rising_factorial(beta, n - value)
            / compute_rational_rising_factorial(alpha + beta, n)
        )


@register_conjugate_prior("Gamma", mu=1)
@register_conjugate_prior("InverseGamma", mu=-1)
class Poisson(AnalyticCountFamily, ConjugateLikelihood):
    """The Poisson distribution, with shapes (mu,)."""

    scipy_name = "poisson"
    has_predictive = True

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        return cls((parameters["mu"],), is_valid=parameters["mu"] >= 0)

    def draw_variates(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        (mu,) = self.shapes
        counts = rng.poisson(np.minimum(mu, _MAX_POISSON_MEAN), shape)
        if np.max(mu) <= _MAX_POISSON_MEAN:
            return counts.astype(float)
        return np.where(mu <= _MAX_POISSON_MEAN, counts, np.rint(mu + np.sqrt(mu) * rng.standard_normal(shape)))

    def compute_log_pmf(self, k: np.ndarray) -> np.ndarray:
        (mu,) = self.shapes
        return multiply_log(k, np.log(mu)) - mu - np.where(k >= 0, special.gammaln(k + 1), np.inf)

    def get_support(self) -> tuple[Numeric, Numeric]:
        return 0.0, np.inf

    def compute_interior_log_tail(self, k: np.ndarray, is_upper: bool) -> np.ndarray:
        return compute_log_gamma_tail(k + 1, self.shapes[0], not is_upper)

    def compute_tail_moments(self, low: np.ndarray, high: np.ndarray) -> MeanAndVariance:
        # The recurrence k p(k) = mu p(k - 1) reduces both moments about mu to the PMF at the bound.
        (mu,), log_mass, low = self.shapes, self.compute_log_mass(low, high), np.maximum(low, 0)
        shift = low * np.exp(self.compute_log_density(low) - log_mass)
        shift, variance = convert_raw_moments(shift, mu + shift * (low - mu), log_mass)
        return mu + shift, variance

    def compute_statistics(self, x: np.ndarray) -> SufficientStatistics:
        return x, self.shapes[0]

    def build_predictive(self, alpha: np.ndarray, beta: np.ndarray) -> NegativeBinomial:
        (exposure,) = self.shapes
        return NegativeBinomial((alpha, *_convert_odds(beta, exposure)))


@register_conjugate_prior("Beta", p=1)
class NegativeBinomial(AnalyticCountFamily, ConjugateLikelihood):
    """The number of failures before the n-th success, with shapes (n, p, log p, log(1 - p))."""

    scipy_name = "nbinom"

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        if "mu" in parameters:
            n = parameters["alpha"]
            p, log_p, log_q = _convert_odds(n, parameters["mu"])
        else:
            n, p = parameters["n"], parameters["p"]
            log_p, log_q = np.log(p), np.log1p(-p)
        return cls((n, p, log_p, log_q), is_valid=are_positive(n, p) & (log_q <= 0))

    def compute_log_pmf(self, k: np.ndarray) -> np.ndarray:
        n, _, log_p, log_q = self.shapes
        log_coefficient = compute_log_rising_factorial(n, k) - special.gammaln(k + 1)
        return mask_negative(k, log_coefficient + n * log_p + multiply_log(k, log_q))

    def get_support(self) -> tuple[Numeric, Numeric]:
        return 0.0, np.inf

    def compute_interior_log_tail(self, k: np.ndarray, is_upper: bool) -> np.ndarray:
        n, _, log_p, log_q = self.shapes
        if is_upper:
            return compute_log_beta_tail(k + 1, n, log_q, log_p)
        return compute_log_beta_tail(n, k + 1, log_p, log_q)

    def compute_moments(self) -> MeanAndVariance:
        n, p, _, log_q = self.shapes
        return n * np.exp(log_q) / p, n * np.exp(log_q) / p**2

    def compute_tail_moments(self, low: np.ndarray, high: np.ndarray) -> MeanAndVariance:
        # The k-th falling factorial of X times the PMF is proportional to the shifted PMF for n + k.
        (n, p, log_p, log_q), log_mass, moments = self.shapes, self.compute_log_mass(low, high), []
        for k in (1, 2):
            size_biased = NegativeBinomial((n + k, p, log_p, log_q), is_valid=self.is_valid)
            log_ratio = size_biased.compute_log_mass(low - k, high) - log_mass
            moments.append(special.poch(n, k) * np.exp(k * (log_q - log_p) + log_ratio))
        return convert_raw_moments(moments[0], moments[0] + moments[1], log_mass)

    def compute_statistics(self, x: np.ndarray) -> SufficientStatistics:
        return self.shapes[0], x


@register_conjugate_prior("Beta", p=1)
class Geometric(AnalyticCountFamily, ConjugateLikelihood):
    """The number of trials up to and including the first success, with shapes (p,)."""

    scipy_name = "geom"

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        p = parameters["p"]
        return cls((p,), is_valid=(p > 0) & (p <= 1))

    def compute_log_pmf(self, k: np.ndarray) -> np.ndarray:
        (p,) = self.shapes
        return mask_negative(k - 1, special.xlog1py(k - 1, -p) + np.log(p))

    def get_support(self) -> tuple[Numeric, Numeric]:
        return 1.0, np.inf

    def compute_interior_log_tail(self, k: np.ndarray, is_upper: bool) -> np.ndarray:
        log_sf = k * np.log1p(-self.shapes[0])
        return log_sf if is_upper else compute_log_complement(log_sf)

    def compute_quantile(self, level: Numeric) -> np.ndarray:
        return np.fmax(super().compute_quantile(level), 1)  # SciPy returns 0 for p = 1.

    def compute_tail_moments(self, low: np.ndarray, high: np.ndarray) -> MeanAndVariance:
        (p,) = self.shapes
        return np.maximum(low, 1) - 1 + 1 / p, (1 - p) / p**2  # The distribution is memoryless.

    @classmethod
    def compute_rational_mass(cls, value: Fraction, **parameters: Fraction) -> Fraction:
        p = parameters["p"]
        return p * compute_rational_power(1 - p, value - 1) if value >= 1 and 0 < p <= 1 else Fraction(0)

    def compute_statistics(self, x: np.ndarray) -> SufficientStatistics:
        return 1.0, x - 1


class DiscreteUniform(AnalyticCountFamily):
    """The uniform distribution on the integers in [start, stop), with shapes (start, stop)."""

    scipy_name = "randint"

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        start, upper = np.floor(parameters["lower"]), parameters["upper"]
        return cls((start, np.floor(upper) + 1), is_valid=start <= upper)

    def compute_log_pmf(self, k: np.ndarray) -> np.ndarray:
        start, stop = self.shapes
        return np.where((k >= start) & (k < stop), -np.log(stop - start), -np.inf)

    def get_support(self) -> tuple[Numeric, Numeric]:
        return self.shapes[0], self.shapes[1] - 1

    def compute_interior_log_tail(self, k: np.ndarray, is_upper: bool) -> np.ndarray:
        start, stop = self.shapes
        return np.log((stop - 1 - k if is_upper else k + 1 - start) / (stop - start))

    def compute_truncated_moments(self, low: np.ndarray, high: np.ndarray) -> MeanAndVariance:
        first, last = np.maximum(self.shapes[0], low), np.minimum(self.shapes[1] - 1, high)
        return (first + last) / 2, (last - first) * (last - first + 2) / 12

    @classmethod
    def compute_rational_mass(cls, value: Fraction, **parameters: Fraction) -> Fraction:
        first, last = math.floor(parameters["lower"]), math.floor(parameters["upper"])
        return Fraction(1, last - first + 1) if first <= value <= parameters["upper"] else Fraction(0)


class HyperGeometric(DiscreteFamily):
    """The number of successes in n draws without replacement from N items, with shapes (N, k, n)."""

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        total, successes, draws = (np.trunc(parameters[key]) for key in ("N", "k", "n"))
        is_valid = (np.minimum(successes, draws) >= 0) & (np.maximum(successes, draws) <= total)
        return cls((total, successes, draws), is_valid=is_valid)

    def compute_log_pmf(self, k: np.ndarray) -> np.ndarray:
        total, successes, draws = self.shapes
        return (
            compute_log_binomial_coefficient(successes, k)
            + compute_log_binomial_coefficient(total - successes, draws - k)
            - compute_log_binomial_coefficient(total, draws)
        )

    def get_support(self) -> tuple[Numeric, Numeric]:
        total, successes, draws = self.shapes
        return np.maximum(successes + draws - total, 0), np.minimum(successes, draws)

    def compute_moments(self) -> MeanAndVariance:
        total, successes, draws = self.shapes
        p = successes / np.maximum(total, 1)
        return draws * p, draws * p * (1 - p) * (total - draws) / np.maximum(total - 1, 1)

    @classmethod
    def compute_rational_mass(cls, value: Fraction, **parameters: Fraction) -> Fraction:
        total, successes, draws = (require_integer(parameters[key]) for key in ("N", "k", "n"))
        if not (0 <= value <= draws <= total and 0 <= successes <= total):
            return Fraction(0)
        count = math.comb(successes, int(value)) * math.comb(total - successes, draws - int(value))
        return Fraction(count, math.comb(total, draws))
