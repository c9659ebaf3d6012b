"""Selection of the block size by pilot runs, minimizing the error of the worst marginals at equal cost.

Cost is an operation count and the pilot runs have a fixed seed, so the result is a function of the model.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bayesppl.mcmc.gibbs.blocks import choose_blocks, compute_couplings
from bayesppl.mcmc.gibbs.layout import FactorLayout
from bayesppl.mcmc.gibbs.plans import plan_blocks, plan_independence_proposal
from bayesppl.mcmc.gibbs.rng import draw_rng_key
from bayesppl.mcmc.gibbs.sweeps import SweepSchedule, find_initial_state
from bayesppl.utils.progress import check_deadline

CANDIDATE_MESSAGE_SIZES = (1, 4, 32, 256, 2048, 16384)
PILOT_CHAIN_COUNT, BATCHES_PER_CHAIN = 4, 4
# The budget of a batch is BATCH_COST, or MIN_SINGLE_SITE_SWEEPS single-site sweeps if those cost more.
BATCH_COST, MIN_SINGLE_SITE_SWEEPS = 4e6, 80
MIN_BATCH_SWEEPS, MAX_BATCH_SWEEPS = 6, 500
# A chain counts as stuck if a batch mean has a larger mean squared error than this.
MAX_MIXING_MSE = 0.06
# If the best pilot run is stuck, all are repeated with the next budget multiplier.
BUDGET_MULTIPLIERS = (1, 5)
# Smaller blocks must reduce the error by this factor, because a short run can miss a slowly mixing mode.
MIN_IMPROVEMENT_FACTOR = 1.15
# Below this acceptance rate, independence proposals are made less often. They are retained for irreducibility.
MIN_ACCEPTANCE_RATE, LOW_ACCEPTANCE_PERIOD = 0.01, 16


class TuningResult(NamedTuple):
    """The parameters of a SweepSchedule, and the length of the pilot run that selected them."""

    max_message_size: int
    proposal_period: int
    pilot_sweep_count: int


class PilotRun(NamedTuple):
    """`batch_means`, with axes (batch, state of a variable), holds state frequencies in batches of `batch_cost`."""

    result: TuningResult
    batch_means: np.ndarray
    batch_cost: float


class BlockTuner:
    """Builds and compares the sweep schedules of one layout. Blocks follow the couplings at `log_values`."""

    def __init__(self, layout: FactorLayout, log_values: np.ndarray, max_cells: int) -> None:
        self.layout = layout
        self.message_sizes = sorted({min(size, max_cells) for size in CANDIDATE_MESSAGE_SIZES})
        self.couplings = compute_couplings(layout, np.maximum(log_values, -1e300))
        self.proposal_plan = plan_independence_proposal(layout)
        self._schedules: dict[int, SweepSchedule] = {}

    def get_schedule(self, max_message_size: int, proposal_period: int) -> SweepSchedule:
        """Return the schedule with these parameters. Its blocks are planned on first use."""
        if max_message_size not in self._schedules:
            blocks = choose_blocks(self.couplings, self.layout.sizes, max_message_size)
            self._schedules[max_message_size] = SweepSchedule(plan_blocks(self.layout, blocks), self.proposal_plan, 0)
        return self._schedules[max_message_size]._replace(proposal_period=proposal_period)

    def select_parameters(self, log_values: np.ndarray) -> TuningResult:
        """Run pilots by increasing block size, until larger blocks no longer improve on a chain that mixes."""
        rng = np.random.default_rng(0)
        initializer = self.get_schedule(self.message_sizes[:3][-1], 0)
        states = [find_initial_state(self.layout, log_values, initializer, rng) for _ in range(PILOT_CHAIN_COUNT)]
        period = self._select_proposal_period(log_values, states, rng)
        for multiplier in BUDGET_MULTIPLIERS:
            runs: list[PilotRun] = []
            for run in self._iter_pilot_runs(log_values, states, period, multiplier, rng):
                runs.append(run)
                best_run, is_mixing = _select_best_run(runs)
                if is_mixing and len(runs) > 2 and best_run is not run:
                    break
            if is_mixing:
                break
        return best_run.result

    def _iter_pilot_runs(
        self, log_values: np.ndarray, states: list[np.ndarray], period: int, multiplier: int, rng: np.random.Generator
    ) -> Iterator[PilotRun]:
        budget = multiplier * max(BATCH_COST, MIN_SINGLE_SITE_SWEEPS * self.get_schedule(1, period).cost)
        for message_size in self.message_sizes:
            is_single_block = self.get_schedule(message_size, 0).block_count == 1
            schedule = self.get_schedule(message_size, 0 if is_single_block else period)
            batch_size = min(int(budget / schedule.cost), multiplier * MAX_BATCH_SWEEPS)
            if batch_size < MIN_BATCH_SWEEPS:
                return
            means = [self._compute_batch_means(schedule, log_values, state, batch_size, rng) for state in states]
            result = TuningResult(message_size, schedule.proposal_period, batch_size * BATCHES_PER_CHAIN)
            yield PilotRun(result, np.concatenate(means), batch_size * schedule.cost)
            if is_single_block:
                return

    def _select_proposal_period(
        self, log_values: np.ndarray, states: list[np.ndarray], rng: np.random.Generator
    ) -> int:
        schedule = self.get_schedule(1, 1)
        workspace = schedule.create_workspace(self.layout, log_values)
        sweep_count = int(np.clip(BATCH_COST / schedule.cost, MIN_SINGLE_SITE_SWEEPS, MAX_BATCH_SWEEPS))
        out = np.empty((len(self.layout.sizes), sweep_count), np.int32)
        accepted = sum(schedule.run_sweeps(state.copy(), workspace, draw_rng_key(rng), 0, out) for state in states)
        return 1 if accepted > MIN_ACCEPTANCE_RATE * sweep_count * len(states) else LOW_ACCEPTANCE_PERIOD

    def _compute_batch_means(
        self,
        schedule: SweepSchedule,
        log_values: np.ndarray,
        initial_state: np.ndarray,
        batch_size: int,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Return the state frequencies of one chain, with axes (batch, state), after one burn-in batch."""
        state, key = initial_state.copy(), draw_rng_key(rng)
        workspace = schedule.create_workspace(self.layout, log_values)
        offsets = np.cumsum([0, *self.layout.sizes])
        out, means = np.empty((len(state), batch_size), np.int32), []
        for batch in range(BATCHES_PER_CHAIN + 1):
            check_deadline()
            schedule.run_sweeps(state, workspace, key, batch * batch_size, out)
            means.append(np.bincount((out + offsets[:-1, None]).ravel(), minlength=offsets[-1]) / batch_size)
        return np.array(means[1:])


def _estimate_batch_mse(runs: list[PilotRun]) -> np.ndarray:
    """Return the mean squared error of a batch mean, with axes (run, state).

    The reference value weights each run by its squared within-batch variance, so a stuck chain contributes little.
    """
    variances = np.array([(run.batch_means * (1 - run.batch_means)).mean(axis=0) + 1e-9 for run in runs])
    reference = np.average([run.batch_means.mean(axis=0) for run in runs], axis=0, weights=variances**2)
    return np.array([((run.batch_means - reference) ** 2).mean(axis=0) for run in runs])


def _select_best_run(runs: list[PilotRun]) -> tuple[PilotRun, bool]:
    """Return the run with the lowest cost-adjusted error, preferring larger blocks, and whether its chains mix."""
    mse = _estimate_batch_mse(runs)
    # The 4-norm approximates the maximum over states, with lower variance.
    errors, is_mixing = np.linalg.norm(mse, 4, axis=1), mse.max(axis=1) < MAX_MIXING_MSE
    best = len(runs) - 1
    for other in reversed(range(best)):
        # The error of a stuck chain does not decrease with more sweeps, so its cost is not taken into account.
        cost_ratio = runs[other].batch_cost / runs[best].batch_cost if is_mixing[other] else 1
        if errors[other] * cost_ratio * MIN_IMPROVEMENT_FACTOR < errors[best]:
            best = other
    return runs[best], bool(is_mixing[best])
