"""`check`: run a sampler under the sequential test until it reaches a verdict or a timeout."""

import math
import secrets
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from numbers import Real

from bayesppl.api.pymc_models import ScenarioLike
from bayesppl.comparison.claims import add_claims, evaluate_claims
from bayesppl.comparison.draw_sources import DrawSource, FunctionSource, ModelSource, SamplerFunction, get_sampler_name
from bayesppl.comparison.draws.layout import Draws
from bayesppl.comparison.draws.raw import IndexBase
from bayesppl.comparison.logp_check import LogpCheckResult
from bayesppl.comparison.report import Report, SamplerRun
from bayesppl.comparison.report_builder import build_report
from bayesppl.comparison.sequential_test import FIRST_ANALYSIS_DRAWS, InterimResult
from bayesppl.comparison.target import check_tolerance_argument
from bayesppl.comparison.timeout_report import build_timeout_report
from bayesppl.comparison.two_sample_test import create_test, load_reference, relabel_report
from bayesppl.errors import BayespplError
from bayesppl.mcmc.options import require_sampler
from bayesppl.spec.argument_checks import check_progress_argument
from bayesppl.utils.arguments import require_integer, require_seed
from bayesppl.utils.progress import DeadlineExceededError, PhaseTimer, get_remaining_seconds, time_phases

MAX_CHAINS = 128
MAX_CHUNK_BYTES = 64 * 2**20
MIN_RESTARTED_CHAIN_LENGTH = 1000

type ProgressCallback = Callable[[int, float], object]


def check(
    scenario: ScenarioLike,
    sampler: str | SamplerFunction = "block",
    seed: int | None = None,
    tolerance: float = 0.01,
    max_seconds: float = 120,
    max_cells: int | None = None,
    chains: int = 4,
    executor: Executor | None = None,
    progress: ProgressCallback | None = None,
    index_base: IndexBase | None = None,
    expected: Mapping[str, object] | None = None,
    reference: object = None,
) -> Report:
    """Solve a scenario exactly, and sample it until the draws agree or disagree with the solution.

    Args:
        scenario: The scenario, or the `pm.Model`, to solve and sample.
        sampler: "block" for the built-in sampler, "pymc" for PyMC's default step methods, or a function
            `sampler(draws, seed)` that returns new chains of about `draws` draws in any form that `compare` accepts.
        seed: The random seed. By default one is generated; `Report.seed` records it.
        tolerance: The equivalence margin, as an absolute difference in probability.
        max_seconds: The total time, of solving, warmup and sampling, after which the verdict is "inconclusive".
        max_cells: The size limit of a block in the block sampler, in table cells.
        chains: The number of chains of a built-in sampler.
        executor: An executor on which a built-in sampler runs its chains.
        progress: Called as `progress(draw_count, within)` after each chunk of draws and each interim analysis.
        index_base: The encoding of the states that a sampler function returns; see `compare`.
        expected: Claimed answers by query key, as under the spec's `expect`, or frozen SciPy distributions. A wrong
            claim makes the verdict "disagree".
        reference: Trusted draws, in any form that `compare` accepts, which replace the exact posterior.

    Returns:
        The verdict and its supporting statistics.

    Raises:
        BayespplError: An argument is invalid, every variable is observed, or a sampler function returns invalid draws.
        ImpossibleEvidenceError: The evidence has probability zero.
        NoExactAnswerError: The scenario cannot be solved exactly.
    """
    validate_sampler_options(sampler, seed, tolerance, max_seconds, chains)
    check_progress_argument(progress)
    if index_base is not None and not callable(sampler) and reference is None:
        raise BayespplError(f"index_base: applies only to a sampler function, not to sampler={sampler!r}; omit it")
    seed = secrets.randbelow(10**9) if seed is None else int(seed)
    scenario, solution = add_claims(scenario, expected), None
    with time_phases(float(max_seconds)) as timer:
        try:
            timer.start_phase("solving")
            solution = load_reference(scenario, reference, index_base)
            timer.start_phase("warming up")
            source: DrawSource = (
                FunctionSource(solution, sampler, seed, index_base)
                if callable(sampler)
                else ModelSource(solution, sampler, chains, seed, max_cells, executor)
            )
            loop = _SamplingLoop(source, float(tolerance), timer, seed, progress)
        except DeadlineExceededError:
            timer.is_enforced, name = False, get_sampler_name(sampler)
            run = SamplerRun(name, "", False, seed, max_cells, 0.0, True, 0, timer.get_phase_seconds())
            report = build_timeout_report(scenario, solution, run, timer.phase, float(tolerance))
            return relabel_report(report, solution.trusted_draws if solution else None)
        result, logp_result = loop.run_to_verdict()
        phase_seconds = timer.get_phase_seconds()
        run = SamplerRun(
            sampler=source.name,
            description=source.description,
            independent=source.is_independent,
            seed=seed,
            max_cells=max_cells,
            seconds=phase_seconds["sampling"] + phase_seconds["comparing"],
            timed_out=result.verdict == "inconclusive" and loop.timed_out,
            logp_point_count=logp_result.point_count,
            phase_seconds=phase_seconds,
        )
        report = build_report(
            loop.test, result, source.notes, source.divergence_count, run, logp_result.mismatch, source.weights
        )
    return relabel_report(evaluate_claims(report), solution.trusted_draws)


def validate_sampler_options(
    sampler: object, seed: object, tolerance: object, max_seconds: object, chains: object
) -> None:
    """Raise BayespplError if an argument that `check` and `calibrate_sampler` share is invalid."""
    check_tolerance_argument(tolerance)
    if not callable(sampler) and not isinstance(sampler, str):
        raise BayespplError(
            f"sampler: must be 'block', 'pymc' or a function, not {type(sampler).__name__}; "
            "pass existing draws to compare"
        )
    if not callable(sampler):
        require_sampler(sampler)
    if not isinstance(max_seconds, Real) or not float(max_seconds) > 0:
        raise BayespplError(f"max_seconds: must be a number above 0, not {max_seconds!r}")
    require_seed(seed)
    require_integer("chains", chains, 1, MAX_CHAINS)


class _SamplingLoop:
    """Alternates sampling and interim analyses.

    Chunk lengths depend on the clock only near the timeout, so a seed reproduces any run that finishes earlier.
    The deadline interrupts the constructor and the sampler. The draws up to then are still analyzed.
    """

    def __init__(
        self,
        source: DrawSource,
        tolerance: float,
        timer: PhaseTimer,
        seed: int,
        progress: ProgressCallback | None,
    ) -> None:
        self._source, self._chunk_limits = source, source.iter_chunk_limits()
        self._timer, self._progress, self.timed_out = timer, progress, False
        self._sample_chunk(next(self._chunk_limits))
        timer.start_phase("computing exact probabilities")
        target, sequence_count = source.build_target(self._chunk), source.get_sequence_count(self._chunk)
        self.test = create_test(target, tolerance, sequence_count, FIRST_ANALYSIS_DRAWS, source.is_independent, seed)
        for quantity in self.test.events.quantities:  # The report reads these cached moments after the deadline.
            with suppress(BayespplError):
                _ = quantity.states or target.reference.posterior[quantity.key].sd
        timer.start_phase("sampling")
        timer.is_enforced = False
        self.test.add_draws(self._chunk, source.restarts_chains)
        bytes_per_step = self._chunk.chain_count * sum(values[:1].nbytes for values in self._chunk.buffers)
        self._max_chunk_length = max(MAX_CHUNK_BYTES // bytes_per_step, source.min_chunk_length)
        self._max_bound = 1.0

    def run_to_verdict(self) -> tuple[InterimResult, LogpCheckResult]:
        """Return the final interim result, and the log-probability check made at the first analysis."""
        result = self._analyze_at(FIRST_ANALYSIS_DRAWS)
        # A chunk that the deadline interrupted has no draws.
        logp_result = self._source.check_logp(self._chunk) if self._chunk.chain_lengths else LogpCheckResult()
        while result.verdict == "inconclusive" and not (logp_result.mismatch or self.timed_out or self._is_futile()):
            result = self._analyze_at(result.next_analysis_draws)
        return result, logp_result

    def _is_futile(self) -> bool:
        """Return whether the reference's error rules out "agree" and already dominates the equivalence bound."""
        if self.test.batch_means.draw_count >= self.test.max_useful_draws:
            return True
        return self.test.exact_error >= self.test.tolerance and self._max_bound < 2 * self.test.exact_error

    def _analyze_at(self, total_draw_count: int) -> InterimResult:
        self._sample_until(total_draw_count)
        self._timer.start_phase("comparing")
        result = self.test.run_interim_analysis(self._source.weights)
        self._max_bound = result.max_bound
        self._report_progress()
        return result

    def _sample_until(self, total_draw_count: int) -> None:
        self._timer.start_phase("sampling")
        source = self._source
        min_length = MIN_RESTARTED_CHAIN_LENGTH if source.restarts_chains else 1
        while (remaining_draws := total_draw_count - self.test.batch_means.draw_count) > 0:
            required_length = max(math.ceil(remaining_draws / self._chunk.chain_count), min_length)
            length_before_timeout = get_remaining_seconds() / self._seconds_per_step
            if length_before_timeout < source.min_chunk_length:
                self.timed_out = True
                return
            if not source.restarts_chains:  # An interrupted chunk is lost, so each uses half of the remaining time.
                length_before_timeout = max(length_before_timeout / 2, source.min_chunk_length)
            length = min(required_length, next(self._chunk_limits), self._max_chunk_length, length_before_timeout)
            try:
                self._timer.is_enforced = True
                self._sample_chunk(int(length))
            except DeadlineExceededError:
                self.timed_out = True
                return
            finally:
                self._timer.is_enforced = False
            start_time = time.monotonic()
            self.test.add_draws(self._chunk, source.restarts_chains)
            self._report_progress()
            self._record_elapsed_time(start_time)

    def _sample_chunk(self, length: int) -> None:
        start_time = time.monotonic()
        self._chunk = Draws({}, {}, ())  # Free the previous chunk before the next is allocated.
        self._chunk = self._source.sample_chunk(length)
        self._requested_length, self._seconds_per_step = length, 1e-12
        self._record_elapsed_time(start_time)

    def _record_elapsed_time(self, start_time: float) -> None:
        self._seconds_per_step += (time.monotonic() - start_time) / self._requested_length

    def _report_progress(self) -> None:
        if self._progress is not None:
            self._progress(self.test.batch_means.draw_count, self._max_bound)
