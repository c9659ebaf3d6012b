"""Independent draws from the exact posterior, which estimate the probabilities of events that have no closed form."""

from collections.abc import Mapping

import numpy as np

from bayesppl.comparison.array_types import FloatArray
from bayesppl.comparison.draws.layout import Draws
from bayesppl.comparison.draws.rounding import Rounding
from bayesppl.comparison.factors import FactorModel
from bayesppl.comparison.statistics import kernels
from bayesppl.comparison.statistics.events import EventSet
from bayesppl.comparison.statistics.features import DrawEncoder
from bayesppl.exact.posterior import Posterior
from bayesppl.utils.jit import compile_kernel
from bayesppl.utils.progress import get_remaining_seconds

# Entropy that keeps these draws independent of any that the user makes with `draw_samples` from the same seed.
SEED_ENTROPY = 0x5EED_0F_E7AC7

MIN_SIZE = 10_000
SMALL_SIZE, SMALL_SIZE_RATIO = 80_000, 4  # Up to SMALL_SIZE, exact draws are cheap enough to maximize the power.

# Fractions of the largest Monte Carlo variance of the sampled frequencies: the target for the total variance of an
# estimated event, and the least that the reference sample may contribute to it.
TOTAL_VARIANCE_FRACTION, MIN_VARIANCE_FRACTION = 0.9, 1 / 3
MAX_CHUNK_BYTES = 64 * 2**20
MAX_CHUNK_SIZE = 2**15
MAX_VALUE_COUNT = 400_000_000

# Sizes as multiples of 1 / tolerance**2: the least for an equivalence test, and the most that is worth its cost.
REQUIRED_SCALE, SUFFICIENT_SCALE = 25, 60
DEFAULT_TOLERANCE = 0.01


class ExactSampler:
    """Draws from `posterior` the arrays that the sampler under test supplies, at the same precision."""

    def __init__(self, posterior: Posterior, model: FactorModel, roundings: Mapping[str, Rounding]) -> None:
        self._posterior, self._roundings = posterior, roundings
        free_arrays = [array for array in model.layout.values() if array.free_positions]
        self._computed_names = set(model.computed_names)
        self.values_per_draw = sum(array.fixed_values.size for array in free_arrays) + model.values_per_draw
        self.chunk_size = int(np.clip(MAX_CHUNK_BYTES // (32 * self.values_per_draw), 1, MAX_CHUNK_SIZE))

    def sample_draws(self, count: int, rng: np.random.Generator) -> Draws:
        """Return `count` unrounded draws of every variable."""
        return Draws(self._posterior.draw_arrays(count, rng), {}, (count,))

    def mimic_draws(self, draws: Draws) -> Draws:
        """Round `draws`, and drop the derived quantities that are then computed from them."""
        arrays = {
            name: self._roundings[name].round_values(values) if name in self._roundings else values
            for name, values in draws.arrays.items()
            if name not in self._computed_names
        }
        return Draws(arrays, {}, draws.chain_lengths)


class ReferenceSample:
    """Counts of the estimated events in exact draws. It grows with the precision of the draws under test.

    Attributes:
        size: The number of draws so far.
        max_size: The limit on `size`.
        shows_equivalence: Whether `max_size` is large enough for the equivalence test at the tolerance.
    """

    def __init__(
        self, sampler: ExactSampler, encoder: DrawEncoder, events: EventSet, tolerance: float, seed: int
    ) -> None:
        self._sampler, self._encoder = sampler, encoder
        self._rng = np.random.default_rng([SEED_ENTROPY, seed, 1])
        self._packed_groups = events.pack_estimated_groups()
        self._counts = np.zeros(self._packed_groups.cell_offsets[-1], np.int64)
        sufficient_size = SUFFICIENT_SCALE / min(tolerance, DEFAULT_TOLERANCE) ** 2
        self.size, self.max_size = 0, int(min(sufficient_size, MAX_VALUE_COUNT / sampler.values_per_draw))
        self.shows_equivalence = self.max_size >= REQUIRED_SCALE / tolerance**2

    @property
    def frequencies(self) -> FloatArray:
        return self._counts / self.size

    def extend_sample(self, frequencies: FloatArray, variances: FloatArray, max_variance: float) -> None:
        """Draw until no estimated event is much less precise than the sampler's least precise event.

        Args:
            frequencies: The sampler's frequency of each estimated event.
            variances: Their Monte Carlo variances.
            max_variance: The largest such variance among all events.
        """
        allowed_variances = np.maximum(
            TOTAL_VARIANCE_FRACTION * max_variance - variances, MIN_VARIANCE_FRACTION * max_variance
        )
        required_size = max(
            (frequencies * (1 - frequencies) / allowed_variances).max(),
            np.clip(SMALL_SIZE_RATIO * 0.25 / max_variance, MIN_SIZE, SMALL_SIZE),
            0.125 / max_variance,
        )
        target_size = max(int(min(required_size, self.max_size)), 1)
        is_cumulative = np.zeros(len(self._packed_groups.member_offsets) - 1, bool)
        if get_remaining_seconds() < 0:
            target_size = min(target_size, MIN_SIZE)
        while (count := min(target_size - self.size, self._sampler.chunk_size)) > 0:
            draws = self._sampler.mimic_draws(self._sampler.sample_draws(count, self._rng))
            codes, counts = self._encoder.encode_draws(draws).codes, np.zeros((len(self._counts), 1, 1), np.int32)
            compile_kernel(kernels.count_events)(
                codes, np.array([0, count]), *self._packed_groups, is_cumulative, counts, 0, 0
            )
            self._counts += counts[:, 0, 0]
            self.size += count
            if get_remaining_seconds() < 0:
                break
