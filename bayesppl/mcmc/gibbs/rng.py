"""SplitMix64 as a counter-based random number generator for Numba kernels.

Each number is a pure function of a key and a counter, so a draw depends only on its chain and its index,
and not on how the draws are divided among tasks.
"""

import numpy as np

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def draw_rng_key(rng: np.random.Generator) -> np.uint64:
    return np.uint64(rng.bit_generator.random_raw())


def derive_key(key: np.uint64, counter: int) -> np.uint64:
    """Return output number `counter` of the SplitMix64 stream seeded with `key`."""
    bits = key + np.uint64(counter + 1) * GOLDEN_GAMMA
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def draw_uniform(key: np.uint64, counter: int) -> np.float64:
    """Return a uniform variate in [0, 1)."""
    return np.int64(derive_key(key, counter) >> np.uint64(11)) * 2.0**-53
