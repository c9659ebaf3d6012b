"""Vectorized draws from PyTensor's random variables, which stay usable at the limits of floats and integers."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from bayesppl.mcmc.graph.scalar_ops import convert_to_integer

if TYPE_CHECKING:
    from pytensor.graph.basic import Apply
    from pytensor.tensor import TensorVariable

FLOAT_LIMITS = np.finfo(np.float64)
POSITIVE_DISTRIBUTIONS = ("beta", "dirichlet", "gamma", "invgamma", "lognormal", "weibull")
# NumPy rejects means near 2**63. Beyond this mean, a normal approximation errs by less than 1e-8 in probability.
MAX_EXACT_COUNT_MEAN = 1e15


def clip_to_float_range(variable: TensorVariable, values: NDArray) -> NDArray:
    """Replace overflow by the largest float and, in a positive distribution, underflow by the smallest."""
    is_positive = getattr(variable.owner.op, "name", None) in POSITIVE_DISTRIBUTIONS
    return np.clip(values, FLOAT_LIMITS.tiny if is_positive else FLOAT_LIMITS.min, FLOAT_LIMITS.max)


def sample_distribution(
    node: Apply, rng: np.random.Generator, parameters: Sequence[NDArray], size: tuple[int, ...]
) -> NDArray:
    """Draw the output of the RandomVariable `node`, with batch shape `size`.

    Raises:
        ValueError: If the generator rejects the parameters.
    """
    sampler, variable = VECTORIZED_SAMPLERS.get(node.op.name, node.op.rng_fn), node.outputs[1]
    parameters = [np.clip(x, FLOAT_LIMITS.min, FLOAT_LIMITS.max) if x.dtype.kind == "f" else x for x in parameters]
    try:
        draws = np.asarray(sampler(rng, *parameters, size))
    except ValueError:  # A positive parameter may have underflowed.
        parameters = [np.where(x == 0, FLOAT_LIMITS.tiny, x) if x.dtype.kind == "f" else x for x in parameters]
        draws = np.asarray(sampler(rng, *parameters, size))
    return clip_to_float_range(variable, draws) if variable.dtype.startswith("float") else convert_to_integer(draws)


def _sample_poisson(rng: np.random.Generator, mean: NDArray, size: tuple[int, ...]) -> NDArray:
    is_large = mean > MAX_EXACT_COUNT_MEAN
    draws = rng.poisson(np.where(is_large, 0, mean), size)
    return np.where(is_large, rng.normal(mean, np.sqrt(mean), size).round(), draws) if is_large.any() else draws


def _sample_negative_binomial(rng: np.random.Generator, n: NDArray, p: NDArray, size: tuple[int, ...]) -> NDArray:
    odds = (1 - p) / np.maximum(p, FLOAT_LIMITS.tiny)
    return _sample_poisson(rng, np.minimum(rng.standard_gamma(n, size) * odds, FLOAT_LIMITS.max), size)


def _sample_geometric(rng: np.random.Generator, p: NDArray, size: tuple[int, ...]) -> NDArray:
    return 1 + np.floor(np.minimum(rng.standard_exponential(size) / np.abs(np.log1p(-p)), FLOAT_LIMITS.max))


def _sample_binomial(rng: np.random.Generator, n: NDArray, p: NDArray, size: tuple[int, ...]) -> NDArray:
    is_large = n > MAX_EXACT_COUNT_MEAN
    draws = rng.binomial(np.where(is_large, 0, n).astype(np.int64), p, size)
    if not is_large.any():
        return draws
    rare_mean = n * np.minimum(p, 1 - p)
    rare_counts = np.where(
        rare_mean > np.sqrt(n),
        rng.normal(rare_mean, np.sqrt(n * p * (1 - p)), size).round(),
        _sample_poisson(rng, rare_mean, size),
    )
    return np.where(is_large, np.where(p < 0.5, rare_counts, n - rare_counts), draws)


def _sample_categorical(rng: np.random.Generator, probabilities: NDArray, size: tuple[int, ...]) -> NDArray[np.int64]:
    cumulative = probabilities.cumsum(axis=-1)
    return (rng.random((*size, 1)) * cumulative[..., -1:] >= cumulative[..., :-1]).sum(axis=-1)


def _sample_dirichlet(rng: np.random.Generator, concentration: NDArray, size: tuple[int, ...]) -> NDArray[np.float64]:
    # Gamma variates with a small shape underflow, so they are generated in log space.
    shape = (*size, concentration.shape[-1])
    log_gammas = np.log(rng.standard_gamma(concentration + 1, shape)) - rng.standard_exponential(shape) / concentration
    weights = np.exp(log_gammas - log_gammas.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


# PyTensor's own samplers for these distributions loop in Python, or fail beyond the range of int64.
VECTORIZED_SAMPLERS: Mapping[str, Callable[..., NDArray]] = {
    "binomial": _sample_binomial,
    "categorical": _sample_categorical,
    "dirichlet": _sample_dirichlet,
    "geometric": _sample_geometric,
    "negative_binomial": _sample_negative_binomial,
    "poisson": _sample_poisson,
}
