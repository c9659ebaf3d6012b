"""Sources of draws for `check`: a built-in sampler on the PyMC model, or a user's sampler function."""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from itertools import chain, repeat
from typing import Protocol

import numpy as np

from bayesppl.comparison.draws.layout import Draws
from bayesppl.comparison.draws.raw import IndexBase
from bayesppl.comparison.draws.reader import DrawsReader
from bayesppl.comparison.draws.rounding import detect_rounding
from bayesppl.comparison.draws.weights import WeightDiagnostics
from bayesppl.comparison.logp_check import LogpCheckResult, check_model_logp
from bayesppl.comparison.statistics.batch_means import choose_sequence_count
from bayesppl.comparison.target import ComparisonTarget, ReferencePosterior, build_target
from bayesppl.errors import BayespplError, format_name_list

FINGERPRINT_DRAWS = 100
MIN_FINGERPRINT_BITS = 40.0

type SamplerFunction = Callable[[int, int], object]


class DrawSource(Protocol):
    """A sampler that produces draws in chunks. A chunk's length is its number of draws per chain.

    Attributes:
        name: The sampler's name in the report.
        description: The sampling method, as shown in the report.
        is_independent: Whether the draws are independent by construction.
        restarts_chains: Whether each chunk starts new chains.
        min_chunk_length: The shortest chunk that may be requested.
    """

    name: str
    description: str
    is_independent: bool
    restarts_chains: bool
    min_chunk_length: int

    @property
    def notes(self) -> list[str]:
        """Report notes on the chunks so far."""

    @property
    def divergence_count(self) -> int | None:
        """The number of divergent transitions so far, or None if the sampler records none."""

    @property
    def weights(self) -> WeightDiagnostics | None:
        """Diagnostics of the importance weights so far, or None if the draws are unweighted."""

    def build_target(self, first_chunk: Draws) -> ComparisonTarget:
        """Return what the chunks can be tested against."""

    def iter_chunk_limits(self) -> Iterator[int]:
        """Yield the maximum length of each chunk. The first are short, so a slow sampler is timed cheaply."""

    def sample_chunk(self, length: int) -> Draws:
        """Return about `length` draws per chain."""

    def get_sequence_count(self, first_chunk: Draws) -> int:
        """Return the number of batch-means sequences to use."""

    def check_logp(self, chunk: Draws) -> LogpCheckResult:
        """Compare the sampler's target density with the spec's, if the sampler exposes it."""


class ModelSource:
    """A DrawSource that advances persistent chains on the PyMC model."""

    restarts_chains = False
    min_chunk_length = 1
    weights = None

    def __init__(
        self,
        reference: ReferencePosterior,
        sampler: str,
        chain_count: int,
        seed: int,
        max_cells: int | None,
        executor: Executor | None,
    ) -> None:
        from bayesppl.mcmc.chains import start_chains

        self._reference, self._seed = reference, seed
        self._chains = start_chains(reference.posterior.scenario, sampler, chain_count, seed, max_cells, executor)
        self.name, self.description = sampler, self._chains.description
        self.is_independent = self._chains.is_independent
        # Short chunks give frequent progress updates for a Markov chain, but each costs an executor a round trip.
        self._max_chunk_length = 2**16 if self.is_independent or executor else 2**12

    @property
    def notes(self) -> list[str]:
        return []

    @property
    def divergence_count(self) -> int | None:
        return None if self._chains.last_divergence_mask is None else self._chains.divergence_count

    def build_target(self, first_chunk: Draws) -> ComparisonTarget:
        return build_target(self._reference, first_chunk)

    def iter_chunk_limits(self) -> Iterator[int]:
        return chain((8, 8, 64, 512), repeat(self._max_chunk_length))

    def sample_chunk(self, length: int) -> Draws:
        arrays = self._chains.draw_samples(length)
        return Draws.from_chains(arrays) if arrays else Draws({}, {}, (length,))

    def get_sequence_count(self, first_chunk: Draws) -> int:
        return first_chunk.chain_count

    def check_logp(self, chunk: Draws) -> LogpCheckResult:
        scenario, layout = self._reference.posterior.scenario, self._reference.layout
        if scenario.imported and scenario.imported.model is not None:  # `from_pymc` has compared the two.
            return LogpCheckResult(scenario.imported.checked_point_count)
        return check_model_logp(scenario, layout, chunk, self._chains.compute_log_probability, self._seed)


class FunctionSource:
    """A DrawSource that calls `function(draws, seed)`. Each call starts new chains, so chunks are few and long."""

    description = "new chains at each call"
    is_independent = False
    restarts_chains = True
    min_chunk_length = 100

    def __init__(
        self, reference: ReferencePosterior, function: SamplerFunction, seed: int, index_base: IndexBase | None
    ) -> None:
        self.name = get_sampler_name(function)
        self._function, self._reader = (
            function,
            DrawsReader(reference.layout, index_base, reference.is_partly_undefined),
        )
        self._reference, self._rng = reference, np.random.default_rng(seed)
        self._first_chunk: Draws | None = None
        self._previous_fingerprint = b""

    @property
    def notes(self) -> list[str]:
        return self._reader.notes

    @property
    def divergence_count(self) -> int | None:
        return self._reader.divergence_count

    @property
    def weights(self) -> WeightDiagnostics | None:
        return self._reader.weights

    def build_target(self, first_chunk: Draws) -> ComparisonTarget:
        roundings = detect_rounding(first_chunk, self._reference.layout)
        return build_target(self._reference, first_chunk, roundings, self._reader.ignored_names)

    def iter_chunk_limits(self) -> Iterator[int]:
        return chain((self.min_chunk_length,), repeat(2**18))

    def sample_chunk(self, length: int) -> Draws:
        # R and JAGS require a 31-bit seed. The spare bit lets the function add a chain index.
        seed = int(self._rng.integers(1, 2**30))
        chunk = self._reader.read_draws(self._function(length, seed), f"the draws of {self.name}")
        self._first_chunk = first_chunk = self._first_chunk or chunk
        if not chunk.has_same_variables(first_chunk):
            raise BayespplError(
                f"sampler {self.name!r} returned the variables {format_name_list(chunk.format_variable_names())}, but "
                f"its first call returned {format_name_list(first_chunk.format_variable_names())}; "
                "return the same variables from every call"
            )
        fingerprint = _compute_fingerprint(chunk)
        if fingerprint and fingerprint == self._previous_fingerprint:
            raise BayespplError(
                f"sampler {self.name!r} returned the same draws as in its previous call, so they would count twice; "
                "use the seed argument, or pass one set of draws to compare"
            )
        self._previous_fingerprint = fingerprint
        return chunk

    def get_sequence_count(self, first_chunk: Draws) -> int:
        return choose_sequence_count(first_chunk)

    def check_logp(self, chunk: Draws) -> LogpCheckResult:
        return LogpCheckResult()


def get_sampler_name(sampler: str | SamplerFunction) -> str:
    """Return the name by which a report refers to `sampler`."""
    return sampler if isinstance(sampler, str) else getattr(sampler, "__name__", type(sampler).__name__)


def _compute_fingerprint(draws: Draws) -> bytes:
    """Hash a prefix of the first chain. Return b"" if its entropy is so low that two calls may coincide."""
    prefixes = [values[: min(FINGERPRINT_DRAWS, draws.chain_lengths[0])] for values in draws.buffers]
    # Variables may be perfectly correlated, so the entropy is estimated from the most frequently changing one alone.
    change_rate = max((prefix[1:] != prefix[:-1]).mean(axis=0).max() if len(prefix) > 1 else 0.0 for prefix in prefixes)
    is_continuous = any(prefix.dtype.kind == "f" and (prefix != np.round(prefix)).any() for prefix in prefixes)
    entropy_bits = -sum(p * np.log2(p) for p in (change_rate, 1 - change_rate) if p > 0) * len(prefixes[0])
    if entropy_bits < MIN_FINGERPRINT_BITS and not (is_continuous and change_rate):
        return b""
    return hashlib.sha256(b"".join(prefix.tobytes() for prefix in prefixes)).digest()
