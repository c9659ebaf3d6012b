"""`calibrate_sampler`: run replicates until their ranks are shown to be uniform, or not to be."""

import math
import secrets
import time
from collections.abc import Generator, Mapping
from concurrent.futures import Executor
from contextlib import closing
from itertools import chain

from bayesppl.api.pymc_models import ScenarioLike, convert_to_scenario
from bayesppl.comparison.calibration.accumulator import RankAccumulator
from bayesppl.comparison.calibration.quantities import LOG_LIKELIHOOD, LOG_PRIOR, QuantityEvaluator
from bayesppl.comparison.calibration.ranks import ANALYSIS_SCHEDULE, FALSE_AGREEMENT_RATE
from bayesppl.comparison.calibration.replicates import (
    MIN_CHAIN_LENGTH,
    CalibrationJob,
    ReplicateResult,
    ScenarioSampler,
    release_runner,
    run_replicates,
)
from bayesppl.comparison.calibration.report import CalibrationReport, QuantityCalibration, format_disagreement
from bayesppl.comparison.calibration.simulation import PriorSimulator, check_simulatable
from bayesppl.comparison.draws.raw import IndexBase
from bayesppl.comparison.report import Verdict, round_up_bound
from bayesppl.comparison.sampler_check import ProgressCallback, validate_sampler_options
from bayesppl.errors import BayespplError, format_name_list
from bayesppl.mcmc.options import require_max_cells
from bayesppl.preprocess.pipeline import fit_tables
from bayesppl.spec.argument_checks import check_executor_argument, check_progress_argument
from bayesppl.utils.arguments import require_integer
from bayesppl.utils.executors import run_in_order

REPLICATES_PER_TASK = 4
MAX_PENDING_TASKS = 256
# Chains are lengthened until 1 / ESS is at most this fraction of the tolerance, up to `MAX_DRAW_GROWTH` times.
TARGET_ALLOWANCE_FRACTION = 0.1
MAX_DRAW_GROWTH = 64
# A run that cannot end in "agree" continues this long, since it may end in "disagree".
MIN_FUTILE_REPLICATES = 250
_NO_EVIDENCE_NOTE = "Nothing is observed, so only the sampling of the prior was tested."


def calibrate_sampler(
    scenario: ScenarioLike,
    sampler: str | ScenarioSampler = "block",
    seed: int | None = None,
    tolerance: float = 0.1,
    max_seconds: float = 600,
    replicates: int | None = None,
    draws: int = 200,
    chains: int = 4,
    max_cells: int | None = None,
    executor: Executor | None = None,
    progress: ProgressCallback | None = None,
    index_base: IndexBase | None = None,
) -> CalibrationReport:
    """Test a sampler by simulation-based calibration, which needs no exact posterior.

    Each replicate draws the variables from the prior, replaces the evidence by the simulated values, and ranks the
    true values among the sampler's draws. A correct sampler gives uniform ranks.

    Args:
        scenario: A scenario or a `pm.Model`. It determines what is observed, and its observed values are not used.
        sampler: "block" or "pymc", as for `check`, or a function `sampler(simulated_scenario, draws, seed)` that
            returns chains of about `draws` draws in any form that `compare` accepts.
        seed: The random seed. By default one is generated, and the report records it.
        tolerance: The equivalence margin, as an absolute error in the coverage probability of a posterior interval.
        max_seconds: The time after which no more replicates are started.
        replicates: The maximum number of replicates. The run ends sooner if the verdict is clear.
        draws: The initial number of draws per chain. It grows if they are autocorrelated.
        chains: The number of chains of a built-in sampler.
        max_cells: The size limit of a block in the block sampler, in table cells.
        executor: Runs the replicates. It has no effect on the result.
        progress: Called as `progress(replicate_count, within)` after each replicate.
        index_base: The encoding of the states that a sampler function returns; see `compare`.

    Returns:
        The verdict and the rank histograms.

    Raises:
        BayespplError: An argument is invalid, the prior cannot be simulated, or the sampler fails on a replicate.
    """
    scenario = convert_to_scenario(scenario)
    validate_sampler_options(sampler, seed, tolerance, max_seconds, chains)
    max_replicates = ANALYSIS_SCHEDULE[-1] if replicates is None else replicates
    require_integer("replicates", max_replicates, 1, ANALYSIS_SCHEDULE[-1])
    require_integer("draws", draws, MIN_CHAIN_LENGTH, 10**6)
    require_max_cells(max_cells)
    check_executor_argument(executor)
    check_progress_argument(progress)
    if index_base is not None and not callable(sampler):
        raise BayespplError(f"index_base: applies only to a sampler function, not to sampler={sampler!r}; omit it")
    scenario = fit_tables(scenario)
    check_simulatable(scenario)
    seed = secrets.randbelow(10**9) if seed is None else int(seed)
    job = CalibrationJob(scenario, sampler, seed, chains, max_cells, index_base)
    try:
        return _CalibrationLoop(job, float(tolerance), draws, executor).run_to_verdict(
            max_replicates, float(max_seconds), progress
        )
    finally:
        release_runner()


class _CalibrationLoop:
    """Alternates batches of replicates and interim analyses. A batch's chain length depends on earlier batches only."""

    def __init__(self, job: CalibrationJob, tolerance: float, draw_count: int, executor: Executor | None) -> None:
        self._job, self._tolerance, self._executor = job, tolerance, executor
        self._draw_count, self._max_draw_count = draw_count, MAX_DRAW_GROWTH * draw_count
        self._tested_keys = QuantityEvaluator(PriorSimulator(job.scenario)).tested_keys
        if not self._tested_keys:
            raise BayespplError("every variable is observed or set by `do`, so there is nothing to calibrate")

    def run_to_verdict(
        self, max_replicates: int, max_seconds: float, progress: ProgressCallback | None
    ) -> CalibrationReport:
        start_time, within, total = time.monotonic(), 1.0, None
        for scheduled_count in ANALYSIS_SCHEDULE:
            batch, limit = None, ""
            indices = range(total.replicate_count if total else 0, min(scheduled_count, max_replicates))
            with closing(self._iter_results(indices)) as results:
                for result in results:
                    total = total or self._create_accumulator(result)
                    batch = batch or RankAccumulator(result.keys, result.notes)
                    total.add_replicate(result)
                    batch.add_replicate(result)
                    if progress is not None:
                        progress(total.replicate_count, within)
                    if time.monotonic() - start_time > max_seconds:
                        limit = "The time ran out; raise max_seconds or tolerance, or use an executor."
                        break
            assert total is not None
            assert batch is not None
            quantities = total.summarize_quantities()
            within = max(quantity.within for quantity in quantities.values())
            if total.replicate_count == max_replicates:
                limit = "The replicates reached their limit; raise replicates or tolerance."
            limit = self._check_mixing(batch, total.replicate_count) or limit
            verdict, reason = self._decide_verdict(quantities, within, limit)
            if verdict != "inconclusive" or limit:
                break
            self._adapt_draw_count(batch)
        assert total is not None
        return CalibrationReport(
            verdict=verdict,
            reason=reason,
            tolerance=self._tolerance,
            within=within,
            replicates=total.replicate_count,
            draws=self._draw_count,
            quantities=quantities,
            not_compared=self._list_untested_names(total.keys),
            divergences=total.divergence_count,
            notes=(*total.notes, *[_NO_EVIDENCE_NOTE] * (LOG_LIKELIHOOD not in quantities)),
            sampler=self._job.sampler_name,
            seed=self._job.seed,
            seconds=time.monotonic() - start_time,
            scenario=self._job.scenario,
        )

    def _iter_results(self, indices: range) -> Generator[ReplicateResult]:
        size = REPLICATES_PER_TASK if self._executor else 1
        tasks = ((self._job, indices[start : start + size], self._draw_count) for start in range(0, len(indices), size))
        yield from chain.from_iterable(run_in_order(self._executor, run_replicates, tasks, MAX_PENDING_TASKS))

    def _create_accumulator(self, first: ReplicateResult) -> RankAccumulator:
        scenario, untested_names = self._job.scenario, self._list_untested_names(first.keys)
        asked_keys = [key for key in scenario.ask if key not in first.keys]
        missing_keys = [key for key in asked_keys if scenario.resolve_quantity(key).variable.name in untested_names]
        if not set(first.keys) - {LOG_LIKELIHOOD, LOG_PRIOR}:
            missing_keys = list(untested_names)
        if missing_keys:
            raise BayespplError(
                f"sampler {self._job.sampler_name!r}: its draws lack {format_name_list(missing_keys)}; "
                "return every variable in `ask`"
            )
        return RankAccumulator(first.keys, first.notes)

    def _list_untested_names(self, keys: tuple[str, ...]) -> tuple[str, ...]:
        key_set = set(keys)
        return tuple(name for name, expected in self._tested_keys.items() if not key_set.issuperset(expected.values()))

    def _adapt_draw_count(self, batch: RankAccumulator) -> None:
        excess = batch.inverse_ess.max() / (TARGET_ALLOWANCE_FRACTION * self._tolerance)
        # The allowance exceeds `inverse_ess` only where some replicates have an unreliable ESS.
        if excess > 1 or batch.allowances.max() > 2 * TARGET_ALLOWANCE_FRACTION * self._tolerance:
            self._draw_count = min(math.ceil(1.5 * max(excess, 1) * self._draw_count), self._max_draw_count)

    def _check_mixing(self, batch: RankAccumulator, replicate_count: int) -> str:
        """Return an explanation if the longest chains mix too slowly for "agree", and otherwise ""."""
        allowance, is_longest = batch.allowances.max(), self._draw_count == self._max_draw_count
        if not (is_longest and allowance > 0.8 * self._tolerance and replicate_count >= MIN_FUTILE_REPLICATES):
            return ""
        index = batch.allowances.argmax()
        return (
            f"The draws of {batch.keys[index]} have an effective sample size of "
            f"{1 / batch.inverse_ess[index]:,.1f} with {self._draw_count:,} requested per chain; "
            "improve the mixing, or raise draws."
        )

    def _decide_verdict(
        self, quantities: Mapping[str, QuantityCalibration], within: float, limit: str
    ) -> tuple[Verdict, str]:
        worst_key, worst = next(iter(quantities.items()))
        if worst.disagrees:
            return "disagree", format_disagreement(worst_key, worst)
        if within > self._tolerance:
            return "inconclusive", (
                f"No miscalibration was found, but errors in coverage of up to {round_up_bound(within):g} remain "
                f"possible, against a tolerance of {self._tolerance:g}. {limit}"
            )
        return "agree", (
            f"Averaged over data from the prior, every tested interval of every quantity contains the true value "
            f"with a probability within ±{self._tolerance:g} of its nominal one, at {1 - FALSE_AGREEMENT_RATE:.0%} "
            "confidence."
        )
