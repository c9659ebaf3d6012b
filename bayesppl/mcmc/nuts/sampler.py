"""The default sampler for a model with continuous variables or unbounded counts."""

from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from bayesppl.errors import format_name_list
from bayesppl.mcmc.libraries import pt, pytensor
from bayesppl.mcmc.logdensity.density import MarginalDensity
from bayesppl.mcmc.logdensity.kernels import evaluate_logdensity
from bayesppl.mcmc.logdensity.planner import build_marginal_density
from bayesppl.mcmc.logdensity.program import FloatArray, allocate_density_workspace
from bayesppl.mcmc.model.compiled_model import CompiledModel
from bayesppl.mcmc.names import STATISTIC_PREFIX, spec_name
from bayesppl.mcmc.nuts.mass_matrix import ModeApproximation, stack_modes
from bayesppl.mcmc.nuts.refinement import refine_modes
from bayesppl.mcmc.nuts.runner import MAX_TREE_DEPTH, initialize_chains, run_chain, run_in_threads
from bayesppl.mcmc.nuts.state import STATISTIC_NAMES, ChainTrace, allocate_trace, concatenate_traces
from bayesppl.mcmc.nuts.warmup import run_warmup
from bayesppl.mcmc.tracing.batch import (
    MAX_BATCH_ELEMENTS,
    DrawBatch,
    count_draw_elements,
    get_state_dtype,
    make_impossible_evidence_error,
)
from bayesppl.utils.executors import run_in_order

BURN_IN_DRAWS = 20
# A variable is described as centered if each pseudo-observation has at least this share of the precision.
MIN_CENTERED_DATA_WEIGHT = 0.75


def list_chain_variables(compiled_model: CompiledModel) -> list[pt.TensorVariable]:
    """Return the free variables that the evidence may depend on, in topological order."""
    if compiled_model.is_hand_written:
        return list(compiled_model.model.free_RVs)
    model = compiled_model.model
    evidence_ancestors = set(pytensor.graph.ancestors([*model.observed_RVs, *model.potentials]))
    evidence_ancestors -= compiled_model.barren_variables
    return [variable for variable in model.free_RVs if variable in evidence_ancestors]


class NutsSampler:
    """NUTS chains on the marginal density of the continuous variables. The constructor runs the warmup.

    Finite variables are drawn from their joint conditional distribution after each transition. Barren variables, which
    have no evidence among their descendants, are drawn last by ancestral sampling.

    Args:
        compiled_model: The model to sample.
        chain_count: The number of chains.
        seed: The seed of the warmup and of all chains.
        max_cells: The limit on the size of one marginalization table, or None.
        executor: Runs the chains after warmup. If None, they run in threads.
        density: The model's density over `list_chain_variables`, if it has already been traced.

    Attributes:
        description: The methods in use, for reports.
        is_independent: Whether the draws are independent, because no variable needs a Markov chain.

    Raises:
        UnsupportedGraphError: If the model cannot be traced.
        BayespplError: If the evidence is impossible, or no feasible initial position is found.
    """

    def __init__(
        self,
        compiled_model: CompiledModel,
        chain_count: int,
        seed: np.random.SeedSequence,
        max_cells: int | None,
        executor: Executor | None,
        density: MarginalDensity | None = None,
    ) -> None:
        self._model = model = compiled_model.model
        self._executor, self._supports = executor, compiled_model.supports
        warmup_rng, self._ancestral_rng, *rngs = np.random.default_rng(seed).spawn(2 + chain_count)
        # Multithreaded BLAS would change the rounding of sufficient statistics and mass matrices, and so every draw.
        with threadpool_limits(1):
            variables = list_chain_variables(compiled_model)
            self._density = density or build_marginal_density(compiled_model, variables, max_cells)
            modes, self._thinning = self._run_warmup(warmup_rng)
        self._barren_variables = [variable for variable in model.free_RVs if variable not in self._density.indices]
        self.is_independent = not self._density.position_size
        self._mode_parameters = stack_modes(modes, self._density.program.continuous_size)
        self._chain_states = list(initialize_chains(modes, rngs))
        self._run_chains(0 if self.is_independent else BURN_IN_DRAWS)
        self.description = _describe_methods(self._density, modes, self._thinning, bool(self._barren_variables))

    def draw_samples(self, draw_count: int) -> dict[str, NDArray]:
        """Continue every chain by `draw_count` draws.

        Returns:
            The free variables by PyMC name, with axes (chain, draw, ...), and the statistics if NUTS is used.

        Raises:
            BayespplError: If a barren variable cannot be drawn.
        """
        element_count = self._density.position_size + len(self._density.program.elimination_steps)
        if self._barren_variables:
            element_count = count_draw_elements(self._model)
        chain_count = len(self._chain_states)
        chunk_size = max(1, MAX_BATCH_ELEMENTS // max(1, element_count * chain_count))
        draws: dict[str, NDArray] = {}
        for start in range(0, draw_count, chunk_size):
            for name, values in self._complete_draws(self._run_chains(min(chunk_size, draw_count - start))).items():
                if name not in draws:
                    draws[name] = np.zeros((chain_count, draw_count, *values.shape[1:]), values.dtype)
                # Counts beyond the range of int64 are floats.
                draws[name] = draws[name].astype(np.result_type(draws[name], values), copy=False)
                shape = (chain_count, len(values) // chain_count, *values.shape[1:])
                draws[name][:, start : start + chunk_size] = values.reshape(shape)
        return draws

    def _run_chains(self, draw_count: int) -> list[ChainTrace]:
        program = self._density.program
        if not self._density.variables:  # Avoids loading the kernel.
            return [allocate_trace(program, 0, draw_count, is_warmup=False)] * len(self._chain_states)
        arguments = [
            (program, self._mode_parameters, state, draw_count, 0.0, MAX_TREE_DEPTH, self._thinning)
            for state in self._chain_states
        ]
        if self._executor:
            results = list(run_in_order(self._executor, run_chain, arguments))
        else:
            results = run_in_threads(run_chain, arguments)
        self._chain_states = [state for _, state in results]
        return [trace for trace, _ in results]

    def _complete_draws(self, traces: list[ChainTrace]) -> dict[str, NDArray]:
        """Convert the concatenated `traces` to the model's variables, and sample the barren ones."""
        trace = concatenate_traces(traces)
        values = self._density.constrain_draws(trace.positions, trace.discrete_states, trace.outputs).values
        batch = DrawBatch(self._model, values, len(trace.positions))
        for variable in self._barren_variables:
            batch.sample_variable(variable, self._ancestral_rng)
        draws = {
            variable.name: self._downcast_states(variable, batch.values[variable]) for variable in self._model.free_RVs
        }
        if not self._density.program.continuous_size:
            return draws
        statistics: dict[str, NDArray] = dict(zip(STATISTIC_NAMES, trace.statistics.T, strict=True))
        statistics |= {
            "diverging": trace.is_divergent,
            "n_steps": trace.num_integration_steps,
            "tree_depth": statistics["tree_depth"].astype(np.int64),
            "reached_max_treedepth": trace.num_integration_steps >= 2**MAX_TREE_DEPTH - 1,
        }
        return draws | {STATISTIC_PREFIX + name: values for name, values in statistics.items()}

    def _downcast_states(self, variable: pt.TensorVariable, values: NDArray) -> NDArray:
        support = self._supports.get(variable)
        return values.astype(get_state_dtype(len(support))) if support and not support.start else values

    def _run_warmup(self, rng: np.random.Generator) -> tuple[list[ModeApproximation], int]:
        """Choose the parameterization, and return the modes and the thinning interval."""
        density = self._density
        if not density.position_size:
            _require_possible_evidence(density)
            return [ModeApproximation(np.zeros((1, 0)), np.zeros(0), step_size=1.0)], 1
        self._density, modes = run_warmup(density, rng)
        return refine_modes(self._density.program, modes, rng)


def _require_possible_evidence(density: MarginalDensity) -> None:
    """Check a density with an empty position, whose value is the log evidence."""
    program = density.program
    if density.variables:
        log_evidence = evaluate_logdensity(program, allocate_density_workspace(program), np.zeros(0))
    else:
        log_evidence = program.cell_constants[0]
    if not log_evidence > -np.inf:
        raise make_impossible_evidence_error()


def _find_noncentered_names(density: MarginalDensity, position: FloatArray) -> list[str]:
    if not density.whitenings:
        return []
    draw = density.constrain_draws(position[None], np.zeros((1, len(density.program.elimination_steps)), dtype=int))
    return [
        spec_name(variable.name)
        for variable, whitening in density.whitenings.items()
        if whitening.data_weight is None or (draw[whitening.data_weight] < MIN_CENTERED_DATA_WEIGHT).any()
    ]


def _describe_methods(
    density: MarginalDensity, modes: list[ModeApproximation], thinning: int, has_barren_variables: bool
) -> str:
    continuous_size, discrete_size = density.program.continuous_size, len(density.program.elimination_steps)
    mode_count, noncentered_names = len(modes), _find_noncentered_names(density, modes[0].positions.mean(axis=0))
    clauses = {
        f"NUTS on {_format_count(continuous_size, 'continuous value')}": continuous_size,
        "mostly as HMC of a fixed length": any(mode.integration_time for mode in modes),
        f"{format_name_list(noncentered_names)} non-centred": noncentered_names,
        f"jumps between {mode_count} regions": mode_count > 1,
        "proposals from a grid": len(density.program.moves.grid_cdf),
        f"Metropolis on {_format_count(density.position_size - continuous_size, 'count')}": density.count_variables,
        "joint steps of coupled counts": len(density.program.moves.entries),
        f"{_format_count(discrete_size, 'discrete value')} summed out and drawn jointly": density.marginalized,
        f"one draw kept in {thinning}": thinning > 1,
        "the rest drawn forward" if density.variables else "independent draws, forward": has_barren_variables,
    }
    return ", ".join(clause for clause, applies in clauses.items() if applies)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
