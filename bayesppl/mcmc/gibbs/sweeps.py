"""The transition kernel of the Markov chain, and its annealed initialization."""

from typing import NamedTuple

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.mcmc.gibbs import kernels
from bayesppl.mcmc.gibbs.factors import ACTIVE, INHIBITED, EmptySupportError
from bayesppl.mcmc.gibbs.kernels import BlockPlan, Workspace
from bayesppl.mcmc.gibbs.layout import FactorLayout, compute_strides
from bayesppl.mcmc.gibbs.plans import stack_rows
from bayesppl.mcmc.gibbs.rng import draw_rng_key

INVERSE_TEMPERATURES = np.linspace(0, 1, 11)
MAX_INITIALIZATION_SWEEPS = 3000
INITIAL_PENALTY = 8.0


class SweepSchedule(NamedTuple):
    """A Gibbs sweep, preceded by an independence proposal every `proposal_period` sweeps (never if 0)."""

    gibbs_plan: BlockPlan
    proposal_plan: BlockPlan
    proposal_period: int

    @property
    def cost(self) -> float:
        """Mean cost of a sweep, in the units of `BlockPlan.cost`."""
        proposal_cost = 2 * self.proposal_plan.cost / self.proposal_period if self.proposal_period else 0
        return self.gibbs_plan.cost + proposal_cost

    @property
    def block_count(self) -> int:
        return len(self.gibbs_plan.blocks)

    def create_workspace(self, layout: FactorLayout, log_values: np.ndarray) -> Workspace:
        """Allocate a workspace for both plans, and load `log_values` into it."""
        return layout.load_tables(log_values, layout.allocate_workspace(self.gibbs_plan, self.proposal_plan))

    def run_sweeps(
        self, state: np.ndarray, workspace: Workspace, key: np.uint64, first_sweep: int, out: np.ndarray
    ) -> int:
        """Update `state` in place, and record each sweep in `out`, with axes (variable, sweep).

        Returns:
            The number of accepted independence proposals.

        Raises:
            EmptySupportError: If a block has no state with positive probability.
        """
        accepted_count = kernels.get_kernel(kernels.run_sweeps)(*self, state, workspace, key, first_sweep, out)
        if accepted_count < 0:
            raise EmptySupportError
        return accepted_count


def find_initial_state(
    layout: FactorLayout, log_values: np.ndarray, schedule: SweepSchedule, rng: np.random.Generator
) -> np.ndarray:
    """Find a random state with positive probability by annealing, followed by constraint weighting.

    The inverse temperature rises from 0 to 1, with each zero entry replaced by a finite log penalty. After that,
    the penalty of a factor increases after every sweep that ends on one of its zeros.

    Raises:
        BayespplError: If no such state is found in MAX_INITIALIZATION_SWEEPS sweeps.
    """
    state = np.zeros(len(layout.sizes), np.int32)
    workspace, out = schedule.create_workspace(layout, log_values), np.empty((len(state), 1), np.int32)
    table_sizes = np.diff(layout.offsets[: len(layout.scopes) + 1])
    rescaled = workspace.log_weights[: len(log_values)].copy()
    # The inhibition tables come last, and are not tempered.
    tempered, target = rescaled.copy(), rescaled[: table_sizes.sum()]
    is_zero, penalties = target == -np.inf, np.full(len(table_sizes), INITIAL_PENALTY)
    checker = _ConstraintChecker(layout, rescaled)
    for sweep in range(MAX_INITIALIZATION_SWEEPS):
        inverse_temperature = INVERSE_TEMPERATURES[min(sweep, len(INVERSE_TEMPERATURES) - 1)]
        tempered[: len(target)] = inverse_temperature * np.where(is_zero, -np.repeat(penalties, table_sizes), target)
        schedule.run_sweeps(state, layout.load_tables(tempered, workspace), draw_rng_key(rng), 1, out)
        if inverse_temperature == 1:
            is_violated = checker.find_violations(state)
            if not is_violated.any():
                return state
            penalties[is_violated] = penalties[is_violated] * 1.2 + 1
    raise BayespplError(
        f"the sampler found no state with positive probability in {MAX_INITIALIZATION_SWEEPS:,} sweeps. "
        "The evidence may be impossible; if it is not, increase max_cells to allow larger blocks"
    )


class _ConstraintChecker:
    def __init__(self, layout: FactorLayout, log_values: np.ndarray) -> None:
        self.layout, self.log_values = layout, log_values
        axes = [
            (factor_index, variable, stride)
            for factor_index, factor in enumerate(layout.factors)
            for variable, stride in compute_strides(factor.scope, layout.sizes).items()
        ]
        self.factor_indices, self.variables, self.strides = stack_rows(axes, 3).T

    def find_violations(self, state: np.ndarray) -> np.ndarray:
        """Return, for each dense factor and then each noisy-or, whether it is zero at `state`."""
        layout, factor_count = self.layout, len(self.layout.factors)
        entries = np.bincount(self.factor_indices, state[self.variables] * self.strides, factor_count).astype(int)
        is_violated = (self.log_values[layout.offsets[:factor_count] + entries] == -np.inf).tolist()
        for causes, log_inhibitions, effect, log_values in layout.noisy_ors:
            log_inhibition = sum(table[state[cause]] for cause, table in zip(causes, log_inhibitions, strict=True))
            is_allowed = log_values[:, 0 if effect is None else state[effect]] > -np.inf
            can_be_active = is_allowed[ACTIVE] and log_inhibition < 0
            can_be_inhibited = is_allowed[INHIBITED] and log_inhibition > -np.inf
            is_violated.append(not (can_be_active or can_be_inhibited))
        return np.array(is_violated)
