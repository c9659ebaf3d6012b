"""Conversion of importance-weighted draws to unweighted ones, and diagnostics of the weights."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bayesppl.comparison.array_types import FloatArray
from bayesppl.comparison.draws.layout import Draws
from bayesppl.errors import BayespplError

LOG_WEIGHT_NAME = "log_weight"
MAX_PARETO_K = 0.7
MIN_EFFECTIVE_SIZE = 100
MIN_TAIL_VALUES = 5

# Bounded weights with a gap near their maximum also have a large Pareto k, but no single weight is then influential.
MIN_INFLUENTIAL_WEIGHT = 0.002


class WeightDiagnostics(NamedTuple):
    """Diagnostics of importance weights.

    Attributes:
        effective_size: Kish's effective sample size, `sum(w)**2 / sum(w**2)`.
        pareto_k: The shape of a generalized Pareto fit to the largest weights; None if few of them are distinct.
        max_weight: The largest normalized weight.
    """

    effective_size: float
    pareto_k: float | None
    max_weight: float

    @property
    def is_reliable(self) -> bool:
        """Whether the standard errors of weighted averages can be estimated."""
        has_heavy_tail = (self.pareto_k or 0.0) > MAX_PARETO_K and self.max_weight > MIN_INFLUENTIAL_WEIGHT
        return self.effective_size >= MIN_EFFECTIVE_SIZE and not has_heavy_tail


def read_log_weights(source: ArrayLike, chain_lengths: tuple[int, ...], location: str) -> FloatArray:
    """Validate log weights with axes (chain, draw) or (draw,), and return them with the chains concatenated."""
    if hasattr(source, "dims") and set(source.dims) == {"chain", "draw"}:
        source = source.transpose("chain", "draw")  # type: ignore[union-attr]
    try:
        is_nested = isinstance(source, list | tuple) and np.ndim(source[0]) > 0
        chains = [np.asarray(row, float) for row in (source if is_nested else np.atleast_2d(source))]  # type: ignore[union-attr]
    except ValueError, TypeError, IndexError:
        raise BayespplError(f"{location}: expected an array of numbers with one log weight per draw") from None
    shapes = [chain.shape for chain in chains]
    if shapes not in ([(length,) for length in chain_lengths], [(sum(chain_lengths),)]):
        raise BayespplError(
            f"{location}: has {sum(chain.size for chain in chains):,} values in {len(chains):,} rows, but there are "
            f"{sum(chain_lengths):,} draws in {len(chain_lengths):,} chains; give it the shape (chain, draw)"
        )
    log_weights = np.concatenate(chains)
    if (is_invalid := ~(log_weights < np.inf)).any():
        index = int(is_invalid.argmax())
        raise BayespplError(f"{location}: value {index} is {log_weights[index]}; a log weight must be finite or -inf")
    return log_weights


def resample_draws(draws: Draws, log_weights: FloatArray, origin: str) -> tuple[Draws, WeightDiagnostics]:
    """Resample systematically, keeping the order and the number of the draws.

    The copies of a draw are adjacent, so batch means account for the variance of the weights as autocorrelation.
    """
    if log_weights.max() == -np.inf:
        raise BayespplError(f"{origin}: every log weight is -inf; at least one draw must have a positive weight")
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    cumulative_counts = np.minimum(np.floor(np.cumsum(weights) * len(draws) + 0.5), len(draws)).astype(np.intp)
    indices = np.repeat(np.arange(len(draws)), np.diff(cumulative_counts, prepend=0))
    chain_lengths = np.diff(cumulative_counts[np.cumsum(draws.chain_lengths) - 1], prepend=0)
    resampled = replace(draws.select_draws(indices), chain_lengths=tuple(chain_lengths[chain_lengths > 0].tolist()))
    diagnostics = WeightDiagnostics(float(1 / (weights @ weights)), _estimate_pareto_k(weights), float(weights.max()))
    return resampled, diagnostics


def merge_weight_diagnostics(first: WeightDiagnostics | None, second: WeightDiagnostics) -> WeightDiagnostics:
    """Combine separately normalized sets of weights. The tail diagnostics are those of the larger effective size."""
    if first is None:
        return second
    larger = max(first, second, key=lambda diagnostics: diagnostics.effective_size)
    return larger._replace(effective_size=first.effective_size + second.effective_size)


def _estimate_pareto_k(weights: FloatArray) -> float | None:
    """Fit the tail as in Pareto smoothed importance sampling, by the method of Zhang and Stephens (2009)."""
    tail_size = int(min(len(weights) / 5, 3 * math.sqrt(len(weights))))
    largest = np.sort(np.partition(weights, -tail_size - 1)[-tail_size - 1 :])
    excesses = largest[largest > largest[0] * (1 + 1e-9) + 1e-300] - largest[0]
    if len(np.unique(excesses.astype(np.float32))) < MIN_TAIL_VALUES:
        return None
    grid_size = 30 + math.isqrt(len(excesses))
    offsets = 1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))
    thetas = 1 / excesses[-1] + offsets / (3 * excesses[len(excesses) // 4])
    shapes = np.log1p(-thetas[:, None] * excesses).mean(axis=1)
    profile = len(excesses) * (np.log(-thetas / shapes) - shapes - 1)
    theta = np.average(thetas, weights=np.exp(profile - profile.max()))
    return float(np.log1p(-theta * excesses).mean())
