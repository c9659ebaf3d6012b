"""Effective sample size and split R-hat (Vehtari et al., 2021), vectorized over quantities.

The results equal ArviZ's, whose Python loop over quantities takes longer than sampling them.
All inputs have axes (quantity, chain, draw).
"""

import math

import numpy as np
from scipy import fft, special

MIN_DRAWS = 4


def split_chains(draws: np.ndarray) -> np.ndarray:
    """Split each chain into two halves, so that nonstationarity appears as between-chain variance."""
    half = draws.shape[-1] // 2
    return np.concatenate([draws[..., :half], draws[..., draws.shape[-1] - half :]], axis=1)


def normalize_ranks(draws: np.ndarray) -> np.ndarray:
    """Replace each draw by the normal score of its rank over all chains, with Blom's offset of 3/8.

    Tied draws share their mean rank. An unstable sort and a table of scores make this faster than SciPy's `rankdata`.
    """
    count = math.prod(draws.shape[1:])
    pooled = draws.reshape(len(draws), count)
    order = (np.argsort(pooled, axis=1) + count * np.arange(len(draws))[:, None]).ravel()
    values = pooled.ravel()[order]
    starts_tie = np.append(True, values[1:] != values[:-1])
    starts_tie[::count] = True
    starts = np.flatnonzero(starts_tie[: len(values)])
    lengths = np.diff(starts, append=len(values))
    scores_by_half_rank = special.ndtri((np.arange(2, 2 * count + 1) / 2 - 3 / 8) / (count + 1 / 4))
    scores = np.empty(draws.shape)
    scores.ravel()[order] = np.repeat(scores_by_half_rank[2 * (starts % count) + lengths - 1], lengths)
    scores[np.isnan(pooled).any(axis=1)] = np.nan
    return scores


def compute_r_hat(split_draws: np.ndarray) -> np.ndarray:
    """Return the potential scale reduction factor of each quantity, given the result of `split_chains`."""
    within_variance = split_draws.var(axis=-1, ddof=1).mean(axis=-1)
    between_variance = split_draws.mean(axis=-1).var(axis=-1, ddof=1)
    return np.sqrt(between_variance / within_variance + 1 - 1 / split_draws.shape[-1])


def compute_ess(split_draws: np.ndarray) -> np.ndarray:
    """Return the effective sample size of each quantity, given the result of `split_chains`.

    It is NaN for a constant quantity, whose draws cannot distinguish a point mass from a stuck chain.
    """
    quantity_count, chain_count, draw_count = split_draws.shape
    means = split_draws.mean(axis=-1, keepdims=True)
    fft_size = fft.next_fast_len(2 * draw_count, real=True)
    spectrum = fft.rfft(split_draws - means, fft_size)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    autocovariances = fft.irfft(power, fft_size)[:, :draw_count] / draw_count
    within_variance = autocovariances[:, :1] * draw_count / (draw_count - 1)
    autocorrelations = 1 - (within_variance - autocovariances) / (autocovariances[:, :1] + means.var(axis=1, ddof=1))
    autocorrelations[:, 0] = 1
    # Geyer's initial monotone sequence estimator, over the sums of adjacent even and odd lags.
    max_pairs = max((draw_count - 3) // 2, 0)
    even_lags = autocorrelations[:, 0 : 2 * max_pairs + 2 : 2]
    pair_sums = even_lags + autocorrelations[:, 1 : 2 * max_pairs + 2 : 2]
    cutoffs = np.where((pair_sums <= 0).any(axis=1), (pair_sums <= 0).argmax(axis=1), max_pairs)
    monotone_sums = np.where(np.arange(max_pairs + 1) < cutoffs[:, None], np.minimum.accumulate(pair_sums, axis=1), 0)
    at_cutoff = np.arange(quantity_count), cutoffs
    last_term = np.where((even_lags[at_cutoff] > 0) | (pair_sums[at_cutoff] >= 0), even_lags[at_cutoff], 0)
    autocorrelation_time = 2 * monotone_sums.sum(axis=1) - 1 + last_term
    total_draws = chain_count * draw_count
    ess = total_draws / np.maximum(autocorrelation_time, 1 / np.log10(total_draws))
    return np.where(np.ptp(split_draws, axis=(1, 2)) > 0, ess, np.nan)
