"""Graphs of log tail probabilities, for the normalizers of truncated distributions.

PyMC's `logcdf` is missing for some families, and underflows in the tails of most. Each function here takes a value in
the interior of the support, whether the upper tail P(X > x) is meant, and the parameters of PyMC's random Op.
"""

from collections.abc import Callable, Mapping

import numpy as np

from bayesppl.mcmc.libraries import pt

type Tensor = pt.TensorVariable

# Below this probability, a continued fraction replaces the incomplete gamma or beta function. That is over 30 standard
# deviations out, where `_FRACTION_DEPTH` steps suffice.
_UNDERFLOW_PROBABILITY = 1e-200
_FRACTION_DEPTH = 5
_LOG_2, _SQRT_2 = np.log(2), np.sqrt(2)


def build_log_normal_cdf(x: Tensor) -> Tensor:
    """Return log Phi(x). Unlike `abs`, the explicit sign gives the right gradient at 0."""
    log_tail = pt.log(pt.erfcx(pt.switch(x < 0, -x, x) / _SQRT_2) / 2) - x * x / 2
    return pt.switch(x < 0, log_tail, pt.log1p(-pt.exp(log_tail)))


def build_log_scaled_normal_tail(a: Tensor, b: Tensor) -> Tensor:
    """Return log(exp((b^2 - a^2) / 2) Phi(-b)), without the cancellation of its two factors."""
    log_mills_ratio = pt.log(pt.erfcx(pt.maximum(b, 0) / _SQRT_2) / 2)
    return pt.switch(b > 0, log_mills_ratio - a * a / 2, build_log_normal_cdf(-b) + (b - a) * (b + a) / 2)


def add_log_values(first: Tensor, second: Tensor) -> Tensor:
    """Return log(exp(first) + exp(second)), where either may be -inf."""
    larger, smaller = pt.switch(first > second, first, second), pt.switch(first > second, second, first)
    return larger + pt.softplus(pt.switch(smaller > -np.inf, smaller - larger, -np.inf))


def subtract_log_values(larger: Tensor, smaller: Tensor) -> Tensor:
    """Return log(exp(larger) - exp(smaller)), or -inf unless the difference is positive."""
    is_positive = larger > smaller
    return pt.switch(is_positive, larger + pt.log1mexp(pt.switch(is_positive, smaller - larger, -1.0)), -np.inf)


def _select_tail(log_tail: Tensor, is_requested: Tensor | bool) -> Tensor:
    """Return `log_tail` where `is_requested`, and the log of its complement elsewhere."""
    if isinstance(is_requested, bool):
        return log_tail if is_requested else pt.log1mexp(log_tail)
    return pt.switch(is_requested, log_tail, pt.log1mexp(log_tail))


def _build_log_hazard_tail(log_hazard: Tensor, is_upper: bool) -> Tensor:
    """Return a log tail from the log of the cumulative hazard, also where that underflows."""
    if is_upper:
        return -pt.exp(log_hazard)
    return pt.switch(log_hazard < -40, log_hazard, pt.log1mexp(-pt.exp(pt.clip(log_hazard, -40, 40))))


def _build_log_gamma_tail(a: Tensor, x: Tensor, is_upper: bool) -> Tensor:
    tail = (pt.gammaincc if is_upper else pt.gammainc)(a, x)
    is_far = tail < _UNDERFLOW_PROBABILITY
    x, remainder = pt.switch(is_far, x, 2 * a + 1000 if is_upper else a / 1000), 0.0
    for k in range(_FRACTION_DEPTH, 0, -1):  # DLMF 8.9.1 and 8.9.2.
        if is_upper:
            remainder = k * (a - k) / (x + 2 * k + 1 - a + remainder)
        else:
            remainder = -(a + k - 1) * x / (a + 2 * k - 1 + k * x / (a + 2 * k + remainder))
    log_far = a * pt.log(x) - x - pt.gammaln(a) - pt.log((x + 1 - a if is_upper else a) + remainder)
    return pt.switch(is_far, log_far, pt.log(pt.switch(is_far, 1.0, tail)))


def _build_log_beta_tail(a: Tensor, b: Tensor, x: Tensor, complement: Tensor) -> Tensor:
    """Return log I_x(a, b), where `complement` is 1 - x."""
    tail = pt.betainc(a, b, x)
    is_far = tail < _UNDERFLOW_PROBABILITY
    log_x, log_complement = (pt.switch(is_far, pt.log(value), -1.0) for value in (x, complement))
    far_x, remainder = pt.switch(is_far, x, 0.0), 0.0
    for m in range(_FRACTION_DEPTH, -1, -1):  # DLMF 8.17.22.
        even_term = (m + 1) * (b - m - 1) * far_x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        remainder = -(a + m) * (a + b + m) * far_x / ((a + 2 * m) * (a + 2 * m + 1)) / (1 + even_term / (1 + remainder))
    log_beta = pt.gammaln(a) + pt.gammaln(b) - pt.gammaln(a + b)
    log_far = a * log_x + b * log_complement - log_beta - pt.log(a * (1 + remainder))
    return pt.switch(is_far, log_far, pt.log(pt.switch(is_far, 1.0, tail)))


def _build_beta_tail(x: Tensor, is_upper: bool, a: Tensor, b: Tensor) -> Tensor:
    return _build_log_beta_tail(b, a, 1 - x, x) if is_upper else _build_log_beta_tail(a, b, x, 1 - x)


def _build_half_student_tail(z: Tensor, is_upper: bool, nu: Tensor) -> Tensor:
    x, complement, half = nu / (nu + z * z), z * z / (nu + z * z), pt.constant(np.float64(0.5))
    if is_upper:
        return _build_log_beta_tail(nu / 2, half, x, complement)
    return _build_log_beta_tail(half, nu / 2, complement, x)


def _build_student_tail(x: Tensor, is_upper: bool, nu: Tensor, mu: Tensor, sigma: Tensor) -> Tensor:
    z = (x - mu) / sigma * (1 if is_upper else -1)
    is_central = pt.abs(z) < 1e-4  # There, the incomplete beta function has an infinite slope, and the CDF is linear.
    log_tail = _build_half_student_tail(pt.switch(is_central, 1.0, z), True, nu) - _LOG_2
    density = pt.exp(pt.gammaln((nu + 1) / 2) - pt.gammaln(nu / 2)) / pt.sqrt(nu * np.pi)
    return pt.switch(is_central, pt.log(0.5 - density * pt.switch(is_central, z, 0.0)), _select_tail(log_tail, z > 0))


def _build_laplace_tail(x: Tensor, is_upper: bool, mu: Tensor, b: Tensor) -> Tensor:
    z = (x - mu) / b * (1 if is_upper else -1)
    return _select_tail(pt.switch(z > 0, -z, z) - _LOG_2, z > 0)


def _combine_normal_tails(a: Tensor, b: Tensor, is_sum: bool) -> Tensor:
    """Return log(Phi(-a) +- exp((b^2 - a^2) / 2) Phi(-b))."""
    return (add_log_values if is_sum else subtract_log_values)(
        build_log_normal_cdf(-a), build_log_scaled_normal_tail(a, b)
    )


def _build_ex_gaussian_tail(x: Tensor, is_upper: bool, mu: Tensor, sigma: Tensor, nu: Tensor) -> Tensor:
    z = (x - mu) / sigma
    return _combine_normal_tails(z if is_upper else -z, sigma / nu - z, is_upper)


def _build_wald_tail(x: Tensor, is_upper: bool, mu: Tensor, lam: Tensor, alpha: Tensor) -> Tensor:
    z, root = (x - alpha) / mu, pt.sqrt(lam / (x - alpha))
    return _combine_normal_tails(root * (z - 1 if is_upper else 1 - z), root * (z + 1), not is_upper)


def _build_triangular_tail(x: Tensor, is_upper: bool, lower: Tensor, mode: Tensor, upper: Tensor) -> Tensor:
    z, peak = ((upper - value if is_upper else value - lower) / (upper - lower) for value in (x, mode))
    return pt.log(pt.switch(z <= peak, z * z, z * (2 - z) - peak) / pt.switch(z <= peak, peak, 1 - peak))


def _build_kumaraswamy_tail(x: Tensor, is_upper: bool, a: Tensor, b: Tensor) -> Tensor:
    log_power = a * pt.log(x)
    log_hazard = pt.switch(log_power < -18, log_power, pt.log(-pt.log1mexp(pt.maximum(log_power, -18))))
    return _build_log_hazard_tail(pt.log(b) + log_hazard, is_upper)


def _integrate_decreasing(
    build_log_density: Callable[..., Tensor], start: Tensor, end: Tensor, shape: Tensor
) -> Tensor:
    """Return the log integral of a decreasing `build_log_density(x, shape)`, by Gauss-Legendre quadrature."""
    nodes, weights = np.polynomial.legendre.leggauss(20)
    width, log_start = pt.switch(end > start, end - start, 1.0), build_log_density(start, shape)
    log_terms = build_log_density(start[..., None] + width[..., None] * (nodes + 1) / 2, shape[..., None])
    total = (pt.exp(pt.minimum(log_terms - log_start[..., None], 0)) * weights).sum(axis=-1)
    return pt.switch(end > start, log_start + pt.log(total * width / 2), -np.inf)


def _build_skew_normal_tail(x: Tensor, is_upper: bool, mu: Tensor, sigma: Tensor, alpha: Tensor) -> Tensor:
    """Integrate the thin tail beyond |z|. The heavy tail is its difference from both tails of a normal variable."""

    def build_log_density(z: Tensor, slant: Tensor) -> Tensor:
        return np.log(2 / np.pi) / 2 - z * z / 2 + build_log_normal_cdf(-slant * z)

    z = (x - mu) / sigma
    distance, outward_alpha = pt.switch(z > 0, z, -z), pt.switch(z > 0, alpha, -alpha)
    is_heavy, end = outward_alpha > 0, pt.sqrt(z * z + 60 / (1 + alpha * alpha))
    log_thin = _integrate_decreasing(
        build_log_density, distance, end, pt.switch(is_heavy, outward_alpha, -outward_alpha)
    )
    log_outer = pt.switch(is_heavy, subtract_log_values(_LOG_2 + build_log_normal_cdf(-distance), log_thin), log_thin)
    return _select_tail(log_outer, z > 0 if is_upper else z <= 0)


def build_von_mises_log_mass(low: Tensor, high: Tensor, mu: Tensor, kappa: Tensor) -> Tensor:
    """Return log P(low <= X <= high), as a sum over the three arcs on which the density is monotone."""

    def build_log_kernel(angle: Tensor, concentration: Tensor) -> Tensor:
        return -2 * concentration * pt.sin(angle / 2) ** 2

    mu = pt.arctan2(pt.sin(mu), pt.cos(mu))
    side, log_mass = pt.switch(mu > 0, -1.0, 1.0), pt.constant(-np.inf)
    for peak, direction in ((mu, 1.0), (mu, -1.0), (mu + 2 * np.pi * side, -side)):
        ends = [pt.clip(direction * (bound - peak), 0, np.pi) for bound in (low, high)]
        near, far = pt.switch(ends[0] < ends[1], *ends), pt.switch(ends[0] < ends[1], *ends[::-1])
        squared_sine = pt.sin(near / 2) ** 2 + 15 / kappa  # Where the density has fallen by a factor of exp(30).
        safe_square = pt.switch(squared_sine < 1, squared_sine, 0.5)
        cutoff = 2 * pt.arctan2(pt.sqrt(safe_square), pt.sqrt(1 - safe_square))
        far = pt.switch((squared_sine < 1) & (cutoff < far), cutoff, far)
        log_mass = add_log_values(log_mass, _integrate_decreasing(build_log_kernel, near, far, kappa))
    return log_mass - pt.log(2 * np.pi * pt.ive(0, kappa))


def _orient_tail(z: Tensor, is_upper: bool) -> Tensor:
    return -z if is_upper else z


# By the name of PyMC's distribution. Any other family uses `pm.logcdf`, or a sum over a finite support.
LOG_TAILS: Mapping[str, Callable[..., Tensor]] = {
    "Normal": lambda x, is_upper, mu, sigma: build_log_normal_cdf(_orient_tail((x - mu) / sigma, is_upper)),
    "LogNormal": lambda x, is_upper, mu, sigma: build_log_normal_cdf(_orient_tail((pt.log(x) - mu) / sigma, is_upper)),
    "HalfNormal": lambda x, is_upper, _, sigma: (
        _LOG_2 + build_log_normal_cdf(-x / sigma) if is_upper else pt.log(pt.erf(x / sigma / _SQRT_2))
    ),
    "StudentT": _build_student_tail,
    "HalfStudentT": lambda x, is_upper, nu, sigma: _build_half_student_tail(x / sigma, is_upper, nu),
    "Cauchy": lambda x, is_upper, alpha, beta: pt.log(pt.arctan2(beta, _orient_tail(alpha - x, is_upper)) / np.pi),
    "HalfCauchy": lambda x, is_upper, beta: pt.log(2 / np.pi * pt.arctan2(*((beta, x) if is_upper else (x, beta)))),
    "Laplace": _build_laplace_tail,
    "Logistic": lambda x, is_upper, mu, s: -pt.softplus(_orient_tail((mu - x) / s, is_upper)),
    "Gumbel": lambda x, is_upper, mu, beta: _build_log_hazard_tail((mu - x) / beta, not is_upper),
    "SkewNormal": _build_skew_normal_tail,
    "ExGaussian": _build_ex_gaussian_tail,
    "Exponential": lambda x, is_upper, scale: _select_tail(-x / scale, is_upper),
    **dict.fromkeys(
        ("Gamma", "ChiSquared"), lambda x, is_upper, a, scale: _build_log_gamma_tail(a, x / scale, is_upper)
    ),
    "InverseGamma": lambda x, is_upper, alpha, beta: _build_log_gamma_tail(alpha, beta / x, not is_upper),
    "Weibull": lambda x, is_upper, alpha, beta: _build_log_hazard_tail(alpha * pt.log(x / beta), is_upper),
    "Pareto": lambda x, is_upper, alpha, m: _select_tail(-alpha * pt.log(x / m), is_upper),
    "Wald": _build_wald_tail,
    "Beta": _build_beta_tail,
    "Uniform": lambda x, is_upper, lower, upper: pt.log((upper - x if is_upper else x - lower) / (upper - lower)),
    "Triangular": _build_triangular_tail,
    "Kumaraswamy": _build_kumaraswamy_tail,
    "Bernoulli": lambda _, is_upper, p: pt.log(p if is_upper else 1 - p),
    "Binomial": lambda k, is_upper, n, p: _build_beta_tail(p, not is_upper, k + 1, pt.maximum(n - k, 1)),
    "Poisson": lambda k, is_upper, mu: _build_log_gamma_tail(k + 1, mu, not is_upper),
    "NegativeBinomial": lambda k, is_upper, n, p: _build_beta_tail(p, is_upper, n, k + 1),
    "Geometric": lambda k, is_upper, p: _select_tail(k * pt.log1p(-p), is_upper),
    "DiscreteUniform": lambda k, is_upper, lower, upper: pt.log(
        (upper - k if is_upper else k + 1 - lower) / (upper + 1.0 - lower)
    ),
}
