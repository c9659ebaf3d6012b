"""The blocked Gibbs sampler on a factor graph, shared by BlockGibbs and GibbsChains."""

import uuid
from collections.abc import Sequence

import numpy as np

from bayesppl.mcmc.gibbs import kernels
from bayesppl.mcmc.gibbs.ancestral import AncestralTables, build_ancestral_tables, sample_ancestrally
from bayesppl.mcmc.gibbs.factors import (
    FeasibleStates,
    LogFactor,
    NoisyOrFactor,
    decompose_noisy_or,
    factorize_inhibited_noisy_or,
    find_barren_variables,
    find_feasible_states,
    merge_factors,
    restrict_factor,
    restrict_noisy_or,
)
from bayesppl.mcmc.gibbs.kernels import Workspace
from bayesppl.mcmc.gibbs.layout import FactorLayout
from bayesppl.mcmc.gibbs.plans import plan_blocks
from bayesppl.mcmc.gibbs.sweeps import SweepSchedule, find_initial_state
from bayesppl.mcmc.gibbs.tuning import BlockTuner, TuningResult
from bayesppl.mcmc.options import require_max_cells
from bayesppl.ordering.elimination import find_elimination_order

DEFAULT_MAX_CELLS = 2**26
# Limit on the total number of float64 table entries in a single block over all variables.
MAX_SINGLE_BLOCK_SIZE = 120_000_000
# A dynamic block is eliminated at every draw. It is limited to this multiple of the model's size, or to the floor.
MAX_DYNAMIC_SIZE_RATIO, DYNAMIC_SIZE_LIMIT_FLOOR = 64, 200_000
# Draws are generated in chunks of about this many state values.
CHUNK_SIZE = 2**17

# The tables of the most recently unpickled sampler, by its `cache_key`.
_ancestral_table_cache: dict[uuid.UUID, AncestralTables] = {}


def resolve_max_cells(max_cells: int | None) -> int:
    """Validate `max_cells`, and replace None by the default."""
    require_max_cells(max_cells)
    return int(max_cells or DEFAULT_MAX_CELLS)


class BlockSampler:
    """Samples from the normalized product of `factors` and `noisy_ors`.

    Infeasible states are pruned, and barren variables are sampled ancestrally. The remaining variables form a single
    block if it is within the size limits. Otherwise `tune_blocks` selects the blocks of a Markov chain.

    Args:
        supports: The values of each scalar variable ("element").
        factors: Dense factors over element indices.
        noisy_ors: Noisy-or factors over element indices.
        max_cells: Maximum number of entries in a table that a block builds.

    Raises:
        EmptySupportError: If pruning or elimination shows that every state has probability zero.
    """

    def __init__(
        self,
        supports: Sequence[range],
        factors: Sequence[LogFactor],
        noisy_ors: Sequence[NoisyOrFactor],
        max_cells: int,
    ) -> None:
        self.max_cells, self.element_count = max_cells, len(supports)
        factors, sizes, decompositions = _expand_noisy_ors(factors, noisy_ors, [len(support) for support in supports])
        feasible = find_feasible_states(factors, sizes)
        self.values, self.value_offsets = _build_value_table(supports, feasible)
        sizes = [len(feasible[v]) if v in feasible else size for v, size in enumerate(sizes)]
        factors = [restrict_factor(factor, feasible) for factor in factors]
        barren = find_barren_variables(factors, len(sizes))
        self.barren_factors = {variable: factors[index] for variable, index in barren.items()}
        removed = set(barren.values())
        self.layout = FactorLayout(sizes, merge_factors(f for index, f in enumerate(factors) if index not in removed))
        self.is_dynamic = bool(len(self.layout.dynamic_entries))
        order = self._find_single_block_order()
        self.is_single_block = order is not None
        if order is None and decompositions:
            # Auxiliary variables slow the mixing of a Markov chain, so the noisy-ors are restored.
            restored = [(noisy_or, indices) for noisy_or, indices in decompositions if removed.isdisjoint(indices)]
            removed.update(index for _, indices in restored for index in indices)
            dense = merge_factors(factor for index, factor in enumerate(factors) if index not in removed)
            restricted = [restrict_noisy_or(noisy_or, feasible) for noisy_or, _ in restored]
            self.layout = FactorLayout(sizes, dense, restricted)
        self.static_order = [] if order is None or self.is_dynamic else order
        self.ancestral_tables = build_ancestral_tables(self.layout, self.static_order, self.barren_factors)
        self.cache_key = uuid.uuid4()
        self.tuner: BlockTuner | None = None
        self.single_block_schedule: SweepSchedule | None = None
        if order is not None and self.is_dynamic:
            plan = plan_blocks(self.layout, [order])
            self.single_block_schedule = SweepSchedule(plan, plan, 0)

    def _find_single_block_order(self) -> list[int] | None:
        """Return an elimination order of all variables, or None if its tables exceed the size limits."""
        layout, size_limit = self.layout, MAX_SINGLE_BLOCK_SIZE
        if self.is_dynamic:
            size_limit = min(size_limit, max(MAX_DYNAMIC_SIZE_RATIO * len(layout.log_values), DYNAMIC_SIZE_LIMIT_FLOOR))
        if any(factor.log_values.size > self.max_cells for factor in layout.factors):
            return None
        indices = {variable: index for index, variable in enumerate(layout.variables)}
        scopes = [[indices[variable] for variable in scope] for scope in layout.scopes]
        ordering = find_elimination_order(scopes, [layout.sizes[variable] for variable in layout.variables])
        if ordering.max_table_size > self.max_cells or ordering.total_size > size_limit:
            return None
        return [layout.variables[index] for index in ordering.order]

    def initialize_tuner(self, log_values: np.ndarray) -> None:
        """Compute the couplings at `log_values`, if more than one block is needed."""
        self.tuner = None if self.is_single_block else BlockTuner(self.layout, log_values, self.max_cells)

    def tune_blocks(self, log_values: np.ndarray) -> TuningResult | None:
        """Select the schedule's parameters by pilot runs at `log_values`. Return None for a single block."""
        return None if self.tuner is None else self.tuner.select_parameters(log_values)

    def get_schedule(self, tuning: TuningResult | None) -> SweepSchedule | None:
        """Return the sweep schedule, or None if all variables are sampled from precomputed tables."""
        if tuning is None or self.tuner is None:
            return self.single_block_schedule
        return self.tuner.get_schedule(tuning.max_message_size, tuning.proposal_period)

    def is_exact(self, tuning: TuningResult | None) -> bool:
        """Return whether each draw is independent of the previous state."""
        schedule = self.get_schedule(tuning)
        return self.is_single_block or (schedule is not None and schedule.block_count == 1)

    def format_description(self, tuning: TuningResult | None) -> str:
        schedule = self.get_schedule(tuning)
        if schedule is None or self.is_exact(tuning):
            return "one block, given the other variables" if self.is_dynamic else "one block, independent draws"
        return f"a Markov chain of {schedule.block_count:,} blocks"

    def create_initial_state(
        self, tuning: TuningResult | None, log_values: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return a state with positive probability, or zeros if draws do not depend on the state."""
        schedule = self.get_schedule(tuning)
        if schedule is None or self.is_exact(tuning):
            return np.zeros(len(self.layout.sizes), np.int32)
        return find_initial_state(self.layout, log_values, schedule, rng)

    def encode_state(self, values: np.ndarray) -> np.ndarray:
        """Convert feasible `values`, with axes (element,), to state indices."""
        state = np.zeros(len(self.layout.sizes), np.int32)
        matches = np.flatnonzero(self.values == np.repeat(values, np.diff(self.value_offsets)))
        state[: self.element_count] = matches - self.value_offsets[:-1]
        return state

    def generate_draws(
        self,
        schedule: SweepSchedule | None,
        workspace: Workspace | None,
        state: np.ndarray,
        key: np.uint64,
        first_draw: int,
        out: np.ndarray,
    ) -> None:
        """Fill `out`, with axes (element, draw), starting at draw index `first_draw`. Updates `state` in place."""
        draw_count = out.shape[1]
        chunk_draws = min(draw_count, max(16, min(4096, CHUNK_SIZE // max(1, len(state)))))
        states, offsets = np.zeros((len(state), chunk_draws), np.int32), np.empty(chunk_draws, np.int64)
        for start in range(0, draw_count, chunk_draws):
            if draw_count - start < chunk_draws:
                states = np.zeros((len(state), draw_count - start), np.int32)
            if schedule is not None and workspace is not None:
                schedule.run_sweeps(state, workspace, key, first_draw + start, states)
            if len(self.ancestral_tables.steps):
                kernels.get_kernel(sample_ancestrally)(*self.ancestral_tables, key, first_draw + start, states, offsets)
            kernels.get_kernel(kernels.decode_states)(states, self.value_offsets, self.values, out, start)

    def __getstate__(self) -> dict[str, object]:
        # Recomputing the tables of a large block is faster than serializing them.
        return {name: value for name, value in vars(self).items() if name != "ancestral_tables"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        tables = _ancestral_table_cache.get(self.cache_key)
        if tables is None:
            _ancestral_table_cache.clear()
            tables = build_ancestral_tables(self.layout, self.static_order, self.barren_factors)
            _ancestral_table_cache[self.cache_key] = tables
        self.ancestral_tables = tables


def _build_value_table(supports: Sequence[range], feasible: FeasibleStates) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated feasible values of all elements, and the offsets that delimit each element."""
    arrays = {support: np.arange(support.start, support.stop) for support in set(supports)}
    values = [arrays[support][feasible[v]] if v in feasible else arrays[support] for v, support in enumerate(supports)]
    return np.concatenate([np.zeros(0, np.int64), *values]), np.cumsum([0, *map(len, values)])


def _expand_noisy_ors(
    factors: Sequence[LogFactor], noisy_ors: Sequence[NoisyOrFactor], sizes: list[int]
) -> tuple[list[LogFactor], list[int], list[tuple[NoisyOrFactor, range]]]:
    """Replace the noisy-ors by dense factors.

    Returns:
        All factors; `sizes`, extended by the auxiliary variables; and each decomposed noisy-or with its factor indices.
    """
    factors, decompositions = list(factors), []
    for noisy_or in noisy_ors:
        replacements = factorize_inhibited_noisy_or(noisy_or)
        if replacements is None:
            replacements = decompose_noisy_or(noisy_or, len(sizes))
            sizes += [2] * len(noisy_or.causes)
            decompositions.append((noisy_or, range(len(factors), len(factors) + len(replacements))))
        factors += replacements
    return factors, sizes, decompositions
