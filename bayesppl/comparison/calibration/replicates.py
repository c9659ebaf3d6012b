"""One replicate: simulate data, run the sampler on them, and rank the true values among its draws."""

import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bayesppl.comparison.array_types import FloatArray
from bayesppl.comparison.calibration.quantities import QuantityEvaluator
from bayesppl.comparison.calibration.ranks import compute_rank_ess, compute_ranks
from bayesppl.comparison.calibration.simulation import PriorSimulator
from bayesppl.comparison.draws.layout import Draws, Layout, build_layout
from bayesppl.comparison.draws.raw import IndexBase
from bayesppl.comparison.draws.reader import DrawsReader
from bayesppl.errors import BayespplError
from bayesppl.spec.scenario import Scenario

if TYPE_CHECKING:
    from bayesppl.mcmc.chain_factory import ChainFactory

MIN_CHAIN_LENGTH = 10

type ScenarioSampler = Callable[[Scenario, int, int], object]

# The attribute `runner` is the ReplicateRunner of this thread's last job.
_thread_state = threading.local()


@dataclass(frozen=True)
class CalibrationJob:
    """What all replicates share. `job_id` identifies it after pickling; see `calibrate_sampler` for the rest."""

    scenario: Scenario
    sampler: str | ScenarioSampler
    seed: int
    chain_count: int
    max_cells: int | None
    index_base: IndexBase | None
    job_id: uuid.UUID = field(default_factory=uuid.uuid4)

    @property
    def sampler_name(self) -> str:
        """The sampler's name in reports and errors."""
        sampler = self.sampler
        return sampler if isinstance(sampler, str) else getattr(sampler, "__name__", type(sampler).__name__)


class ReplicateResult(NamedTuple):
    """The outcome of one replicate.

    Attributes:
        keys: The test quantities.
        ranks: The fractional rank of each true value.
        ess: The effective sample size of each quantity; NaN if its draws are constant.
        divergence_count: The number of divergent transitions, or None if the sampler records none.
        notes: Remarks on how the draws were read.
    """

    keys: tuple[str, ...]
    ranks: FloatArray
    ess: FloatArray
    divergence_count: int | None
    notes: list[str]


def run_replicates(job: CalibrationJob, indices: range, draw_count: int) -> list[ReplicateResult]:
    """Run the replicates `indices`, with `draw_count` draws per chain. Each thread prepares a job only once."""
    runner: ReplicateRunner | None = getattr(_thread_state, "runner", None)
    if runner is None or runner.job.job_id != job.job_id:
        runner = _thread_state.runner = ReplicateRunner(job)
    return [runner.run_replicate(index, draw_count) for index in indices]


def release_runner() -> None:
    """Free what `run_replicates` has cached in this thread."""
    _thread_state.runner = None


class ReplicateRunner:
    """Runs the replicates of `job`. A result does not depend on the replicates that ran before it."""

    def __init__(self, job: CalibrationJob) -> None:
        self.job, self._simulator = job, PriorSimulator(job.scenario)
        self._evaluator = QuantityEvaluator(self._simulator)

    def run_replicate(self, index: int, draw_count: int) -> ReplicateResult:
        """Run the replicate `index`, with `draw_count` draws per chain."""
        job = self.job
        rng = np.random.default_rng(np.random.SeedSequence(job.seed, spawn_key=(index,)))
        # R and JAGS require a 31-bit seed. The spare bit lets the function add a chain index.
        sampler_seed = int(rng.integers(1, 2**30))
        truth, simulated = self._simulator.simulate_replicate(rng)
        layout = build_layout(simulated)
        reader = DrawsReader(layout, job.index_base, lambda name: True)
        try:
            draws, divergence_count = self._draw_samples(simulated, layout, reader, draw_count, sampler_seed)
            quantities = self._evaluator.compute_quantities(simulated, layout, truth, draws)
        except BayespplError as error:
            raise BayespplError(
                f"sampler {job.sampler_name!r}, replicate {index} of seed {job.seed}: {error}"
            ) from error
        values = np.array([*quantities.values()]).reshape(-1, 1 + len(draws))
        values[np.isnan(values)] = np.inf  # An undefined value ranks last.
        ess = compute_rank_ess(values[:, 1:], draws.chain_lengths)
        if reader.weights is not None:
            ess = np.minimum(ess, reader.weights.effective_size)
        return ReplicateResult(tuple(quantities), compute_ranks(values, rng), ess, divergence_count, reader.notes)

    def _draw_samples(
        self, simulated: Scenario, layout: Layout, reader: DrawsReader, draw_count: int, seed: int
    ) -> tuple[Draws, int | None]:
        """Return the draws and the number of divergences."""
        if not any(array.free_positions for array in layout.values()):
            return Draws({}, {}, (draw_count,)), None
        if isinstance(self.job.sampler, str):
            chains = self._chain_factory.start_chains(simulated, seed)
            draws = Draws.from_chains(chains.draw_samples(draw_count))
            return draws, None if chains.last_divergence_mask is None else chains.divergence_count
        draws = reader.read_draws(self.job.sampler(simulated, draw_count, seed), "the draws")
        if (length := min(draws.chain_lengths)) < MIN_CHAIN_LENGTH:
            raise BayespplError(f"a chain has length {length}; return at least {MIN_CHAIN_LENGTH} draws per chain")
        return draws, reader.divergence_count

    @cached_property
    def _chain_factory(self) -> ChainFactory:
        from bayesppl.mcmc.chain_factory import ChainFactory

        job = self.job
        return ChainFactory(job.scenario, job.sampler_name, job.chain_count, job.max_cells)
