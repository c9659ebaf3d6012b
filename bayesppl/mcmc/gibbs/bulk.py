"""Gibbs chains that bypass PyMC's per-draw loop, for models whose free variables can all be tabulated."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import numpy as np

from bayesppl.errors import BayespplError, format_name_list
from bayesppl.mcmc.gibbs.extraction.factor_graph import FactorGraph, extract_factor_graph
from bayesppl.mcmc.gibbs.rng import draw_rng_key
from bayesppl.mcmc.gibbs.sampler import BlockSampler, resolve_max_cells
from bayesppl.mcmc.gibbs.sweeps import SweepSchedule
from bayesppl.mcmc.libraries import pm
from bayesppl.utils.executors import get_core_count, run_in_order

# Costs are in the units of BlockPlan.cost. Below MIN_THREADED_COST, threads add more overhead than they save.
MIN_THREADED_COST = 2e6
# Kernels cannot be interrupted, so this limit on a local task bounds the latency of Ctrl-C.
MAX_TASK_COST = 3e8
ANCESTRAL_COST_PER_VARIABLE = 4

# For each model, its number of named variables at the time of extraction, and the result.
_factor_graph_cache: WeakKeyDictionary[pm.Model, tuple[int, FactorGraph]] = WeakKeyDictionary()


def is_fully_tabulable(model: pm.Model) -> bool:
    """Return whether every free variable has finite support and occurs only in terms that can be tabulated."""
    return not model.continuous_value_vars and len(_get_factor_graph(model).sites) == len(model.free_RVs)


def _get_factor_graph(model: pm.Model) -> FactorGraph:
    variable_count, graph = _factor_graph_cache.get(model, (0, None))
    if graph is None or variable_count != len(model.named_vars) or not graph.is_current():
        graph = extract_factor_graph(model)
        _factor_graph_cache[model] = (len(model.named_vars), graph)
    return graph


class GibbsChains:
    """Tuned, resumable blocked Gibbs chains. The draws depend on `seed`, and not on `executor`.

    Args:
        model: A model for which `is_fully_tabulable` is true.
        chain_count: Number of chains.
        seed: Seed from which each chain's generator is spawned.
        max_cells: Maximum number of entries in a table that a block builds; None for the default.
        executor: Runs one task per chain. If None, local threads are used when the cost justifies them.

    Raises:
        BayespplError: If a free variable cannot be tabulated, or no feasible initial state is found.
        ImpossibleEvidenceError: If the evidence has probability zero.
    """

    def __init__(
        self,
        model: pm.Model,
        chain_count: int,
        seed: np.random.SeedSequence | int,
        max_cells: int | None = None,
        executor: Executor | None = None,
    ) -> None:
        max_cells, graph = resolve_max_cells(max_cells), _get_factor_graph(model)
        unsupported = {value.name for value in model.value_vars} - {site.name for site in graph.sites}
        if unsupported:
            raise BayespplError(
                f"the block sampler cannot tabulate {format_name_list(sorted(unsupported))}; use pm.sample"
            )
        self.sites, self.executor, self.draw_count = graph.sites, executor, 0
        rngs = np.random.default_rng(seed).spawn(chain_count)
        with graph.translate_support_errors():
            self.sampler = BlockSampler(graph.supports, graph.factors, graph.noisy_ors, max_cells)
            log_values = self.sampler.layout.log_values
            self.sampler.initialize_tuner(log_values)
            tuning = self.sampler.tune_blocks(log_values)
            self.states = [self.sampler.create_initial_state(tuning, log_values, rng) for rng in rngs]
        self.keys = [draw_rng_key(rng) for rng in rngs]
        self.schedule = self.sampler.get_schedule(tuning)
        self.is_independent = self.sampler.is_exact(tuning)
        self.description = self.sampler.format_description(tuning)
        self.sampler.tuner = None  # Avoids pickling the rejected schedules with each task.
        if tuning is not None:
            self.draw_samples(tuning.pilot_sweep_count)  # Burn-in.

    def draw_samples(self, draw_count: int) -> dict[str, np.ndarray]:
        """Return the next draws by variable name, with axes (chain, draw, *shape).

        If the call is interrupted, the chains' states are unchanged.
        """
        values, chain_count = self.sampler.values, len(self.states)
        dtype = np.min_scalar_type(min(-1, values.min(initial=0), -1 - values.max(initial=0)))
        out = np.empty((self.sampler.element_count, chain_count, draw_count), dtype)
        draw_cost = ANCESTRAL_COST_PER_VARIABLE * len(self.states[0]) + (self.schedule.cost if self.schedule else 0) + 1
        task_draws = max(1, draw_count if self.executor else int(MAX_TASK_COST / draw_cost))
        states = list(self.states)
        with self._open_executor(draw_cost * draw_count * chain_count) as executor:
            for start in range(0, draw_count, task_draws):
                stop = min(start + task_draws, draw_count)
                arguments = (self.sampler, self.schedule, dtype, self.draw_count + start, stop - start)
                tasks = [(*arguments, key, state) for key, state in zip(self.keys, states, strict=True)]
                for chain, (draws, state) in enumerate(run_in_order(executor, continue_chain, tasks)):
                    out[:, chain, start:stop], states[chain] = draws, state
        self.states, self.draw_count = states, self.draw_count + draw_count
        draws_by_chain = np.moveaxis(out, 0, -1)
        return {
            site.name: draws_by_chain[..., site.offset : site.elements.stop].reshape(out.shape[1:] + site.shape)
            for site in self.sites
        }

    @contextmanager
    def _open_executor(self, total_cost: float) -> Iterator[Executor | None]:
        thread_count = min(get_core_count(), len(self.states))
        if self.executor is not None or thread_count == 1 or total_cost < MIN_THREADED_COST:
            yield self.executor
            return
        with ThreadPoolExecutor(thread_count) as pool:
            yield pool


def continue_chain(
    sampler: BlockSampler,
    schedule: SweepSchedule | None,
    dtype: np.dtype,
    first_draw: int,
    draw_count: int,
    key: np.uint64,
    state: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return one chain's draws, with axes (element, draw), and its final state. No argument is modified."""
    layout, state = sampler.layout, state.copy()
    workspace = None if schedule is None else schedule.create_workspace(layout, layout.log_values)
    out = np.empty((sampler.element_count, draw_count), dtype)
    sampler.generate_draws(schedule, workspace, state, key, first_draw, out)
    return out, state
