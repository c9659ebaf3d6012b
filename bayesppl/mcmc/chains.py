"""Resumable chains on a scenario's PyMC model, and selection of the sampler that runs them."""

import logging
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from typing import Protocol

import numpy as np

from bayesppl.mcmc.graph.errors import UnsupportedGraphError
from bayesppl.mcmc.hand_written import has_traceable_transforms, wrap_model
from bayesppl.mcmc.libraries import pm, pt, pytensor, suppress_library_warnings
from bayesppl.mcmc.model.builder import build_model
from bayesppl.mcmc.model.compiled_model import CompiledModel
from bayesppl.mcmc.names import AUXILIARY_SEPARATOR, STATISTIC_PREFIX
from bayesppl.mcmc.options import MAX_CHAINS, require_max_cells, require_sampler
from bayesppl.mcmc.pymc_steps import StepMethodChains
from bayesppl.mcmc.tracing.batch import (
    MAX_BATCH_ELEMENTS,
    DrawBatch,
    count_draw_elements,
    get_state_dtype,
    make_impossible_evidence_error,
)
from bayesppl.spec.argument_checks import check_executor_argument
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.allocator import raise_allocator_thresholds
from bayesppl.utils.arguments import require_integer, require_seed


class SamplerBackend(Protocol):
    """Tuned chains over the free variables of a PyMC model.

    Attributes:
        description: The sampling method, for reports.
        is_independent: Whether successive draws are independent.
    """

    description: str
    is_independent: bool

    def draw_samples(self, draw_count: int, /) -> dict[str, np.ndarray]:
        """Return the next draws by PyMC name, with axes (chain, draw, *shape), and any statistics."""


class NullSampler:
    """The backend for a model without free variables."""

    description = "no free variables"
    is_independent = True

    def draw_samples(self, draw_count: int) -> dict[str, np.ndarray]:
        return {}


def start_chains(
    scenario: Scenario | pm.Model,
    sampler: str = "block",
    chains: int = 4,
    seed: int | None = None,
    max_cells: int | None = None,
    executor: Executor | None = None,
    prior: bool = False,
) -> Chains:
    """Build the PyMC model of a scenario, then initialize and tune chains on it.

    Args:
        scenario: A preprocessed scenario, or a hand-written model. An imported scenario uses its original model.
        sampler: "block" for blocked Gibbs sampling and NUTS, or "pymc" for PyMC's default step methods.
        chains: Number of chains.
        seed: With the same seed and the same calls, the draws are the same on any executor.
        max_cells: Maximum number of entries in a table that the sampler builds; None for the default.
        executor: Runs the chains. PyMC's step methods ignore it.
        prior: Whether to ignore the observations.

    Returns:
        Chains that have completed their warmup.

    Raises:
        BayespplError: If an argument is invalid, or no feasible initial point is found.
        ImpossibleEvidenceError: If the sampler establishes that the evidence has probability zero.
    """
    require_sampler(sampler)
    require_integer("chains", chains, 1, MAX_CHAINS)
    require_seed(seed)
    require_max_cells(max_cells)
    check_executor_argument(executor)
    raise_allocator_thresholds()
    # PyTensor would store a Python traceback with each variable of these internal graphs.
    with suppress_library_warnings(), pytensor.config.change_flags(traceback__limit=0):
        if not isinstance(scenario, Scenario):
            compiled, scenario = wrap_model(scenario), None
        elif scenario.imported and scenario.source_model is not None:
            compiled = wrap_model(scenario.source_model, scenario.imported.pymc_names)
        else:
            compiled = build_model(scenario, prior)
        backend = create_backend(compiled, sampler, chains, np.random.SeedSequence(seed), max_cells, executor)
    return Chains(scenario, compiled, backend, chains)


def is_gibbs_model(compiled: CompiledModel) -> bool:
    """Return whether blocked Gibbs sampling covers every free variable, so that the model needs no NUTS."""
    if len(compiled.supports) < len(compiled.model.free_RVs):
        return False
    from bayesppl.mcmc.gibbs.bulk import is_fully_tabulable

    return is_fully_tabulable(compiled.model)


def create_backend(
    compiled: CompiledModel,
    sampler: str,
    chain_count: int,
    seed: np.random.SeedSequence,
    max_cells: int | None,
    executor: Executor | None,
) -> SamplerBackend:
    """Return the first backend that supports the model. The Gibbs and NUTS packages are imported only if needed."""
    model = compiled.model
    if not model.free_RVs:
        if DrawBatch(model, {}, 1).compute_log_probability()[0] == -np.inf:
            raise make_impossible_evidence_error()
        return NullSampler()
    if sampler == "pymc":
        return _create_pymc_backend(model, chain_count, seed, None, executor)
    if is_gibbs_model(compiled):
        from bayesppl.mcmc.gibbs.bulk import GibbsChains

        return GibbsChains(model, chain_count, seed, max_cells, executor)
    from bayesppl.mcmc.nuts.sampler import NutsSampler

    try:
        if compiled.is_hand_written and not has_traceable_transforms(model):
            raise UnsupportedGraphError("a variable has an unsupported transform, or no static shape")
        return NutsSampler(compiled, chain_count, seed, max_cells, executor)
    except (UnsupportedGraphError, NotImplementedError) as error:  # PyMC derives some log densities by graph rewrites.
        from bayesppl.mcmc.gibbs.step import BlockGibbs

        if compiled.is_hand_written:
            logging.getLogger("bayesppl").warning(
                f"the model cannot be traced ({error}); sampling with PyMC's compiled step methods, which are slower"
            )
        gibbs_step = BlockGibbs(max_cells=max_cells, model=model)
        return _create_pymc_backend(model, chain_count, seed, gibbs_step if gibbs_step.vars else None, executor)


def _create_pymc_backend(
    model: pm.Model,
    chain_count: int,
    seed: np.random.SeedSequence,
    gibbs_step: pm.step_methods.BlockedStep | None,
    executor: Executor | None,
) -> StepMethodChains:
    if executor is not None:
        logging.getLogger("bayesppl").warning("executor is ignored: PyMC's step methods run in this process")
    return StepMethodChains(model, chain_count, seed, gibbs_step)


def get_storage_dtype(scenario: Scenario, key: str) -> np.dtype:
    """Return the dtype of the draws of the variable or Dirichlet table `key`."""
    variable = scenario.variables.get(key)
    if variable is not None and variable.states:
        return get_state_dtype(len(variable.states))
    return np.dtype(np.int64 if variable is not None and variable.is_integer else np.float64)


class Chains:
    """Adapts a SamplerBackend to the spec's variables. Created by `start_chains`.

    Attributes:
        values_per_draw: The number of array elements needed to evaluate the model at one draw.
        divergence_count: The number of divergent transitions so far.
        last_divergence_mask: The divergences in the last `draw_samples` call, with axes (chain, draw).
            None if the backend does not report them.
        last_statistics: The backend's statistics of that call by PyMC's names, with axes (chain, draw).
        last_auxiliary_draws: The draws of that call for the free PyMC variables that are no variables of the spec.
    """

    def __init__(
        self, scenario: Scenario | None, compiled: CompiledModel, backend: SamplerBackend, chain_count: int
    ) -> None:
        self.model, self.chain_count = compiled.model, chain_count
        self.description, self.is_independent = backend.description, backend.is_independent
        self._scenario, self._compiled, self._backend = scenario, compiled, backend
        self.values_per_draw = count_draw_elements(self.model)
        self.divergence_count = 0
        self.last_divergence_mask: np.ndarray | None = None
        self.last_statistics: dict[str, np.ndarray] = {}
        self.last_auxiliary_draws: dict[str, np.ndarray] = {}
        self.uses_pymc_steps = isinstance(backend, StepMethodChains)

    def draw_samples(self, draw_count: int) -> dict[str, np.ndarray]:
        """Continue each chain.

        Args:
            draw_count: Number of draws per chain.

        Returns:
            An array with axes (chain, draw, *shape) for each variable and Dirichlet table that is not fully fixed,
            by its key in the spec. A categorical value is a state index, in the smallest integer type. An array
            with an undefined value, which is NaN, or with a count beyond the range of int64 has dtype float64.
        """
        compiled = self._compiled
        tensors = {key: compiled.outputs.get(key, compiled.values[key]) for key in compiled.sampled_keys}
        with suppress_library_warnings():
            free_draws = self._backend.draw_samples(draw_count)
            statistic_keys = [key for key in free_draws if key.startswith(STATISTIC_PREFIX)]
            self.last_statistics = {key.removeprefix(STATISTIC_PREFIX): free_draws.pop(key) for key in statistic_keys}
            self.last_divergence_mask = self.last_statistics.get("diverging")
            self.divergence_count += 0 if self.last_divergence_mask is None else int(self.last_divergence_mask.sum())
            deterministics = {key: tensor for key, tensor in tensors.items() if tensor.name not in free_draws}
            computed = self._evaluate_deterministics(deterministics, free_draws, draw_count)
        draws = {key: computed[key] if key in computed else free_draws[tensor.name] for key, tensor in tensors.items()}
        self.last_auxiliary_draws = {name: array for name, array in free_draws.items() if AUXILIARY_SEPARATOR in name}
        if compiled.is_hand_written and self._scenario is not None:  # A scenario's elements are flat.
            draws = {key: x.reshape(*x.shape[:2], -1) if x.ndim > 3 else x for key, x in draws.items()}
        return {key: self._convert_to_storage(key, array) for key, array in draws.items()}

    def compute_log_probability(self, points: Mapping[str, np.ndarray]) -> np.ndarray:
        """Evaluate the PyMC model's log-probability, shifted by the constant that makes it equal to the spec's.

        Args:
            points: An array with axes (point, *shape) by key, encoded as in `draw_samples`.
                Deterministic variables and observed elements are ignored.

        Returns:
            An array with axes (point,). It is NaN where a guard replaces a distribution of the spec.
        """
        values = {}
        for rv, (key, element_indices, is_zero_indicator) in self._compiled.sources.items():
            array = (points[key] == 0).astype(np.int64) if is_zero_indicator else np.asarray(points[key])
            values[rv] = array if element_indices is None else array[:, element_indices]
        point_count = len(next(iter(points.values()))) if points else 1
        with suppress_library_warnings():
            parts = [self._compute_unguarded_logp(batch) for batch in self._iter_batches(values, point_count)]
        return np.concatenate(parts) + self._compiled.log_constant

    def _compute_unguarded_logp(self, batch: DrawBatch) -> np.ndarray:
        logp = batch.compute_log_probability()
        for flag in self._compiled.guard_flags:
            logp[batch[flag].reshape(len(logp), -1).any(axis=1)] = np.nan
        return logp

    def _convert_to_storage(self, key: str, array: np.ndarray) -> np.ndarray:
        if self._scenario is None:
            return array
        dtype = get_storage_dtype(self._scenario, key)
        is_representable = dtype.kind == "f" or array.dtype.kind != "f" or (np.abs(array) < 2.0**63).all()
        return array.astype(dtype, copy=False) if is_representable else array

    def _evaluate_deterministics(
        self, tensors: Mapping[str, pt.TensorVariable], free_draws: Mapping[str, np.ndarray], draw_count: int
    ) -> dict[str, np.ndarray]:
        if not tensors:
            return {}
        point_count = self.chain_count * draw_count
        values = {self.model[name]: array.reshape(point_count, *array.shape[2:]) for name, array in free_draws.items()}
        parts = [
            [self._convert_to_storage(key, batch[tensor]) for key, tensor in tensors.items()]
            for batch in self._iter_batches(values, point_count)
        ]
        results = {}
        for key, arrays in zip(tensors, zip(*parts, strict=True), strict=True):
            combined = np.concatenate(arrays)
            results[key] = combined.reshape(self.chain_count, draw_count, *combined.shape[1:])
        return results

    def _iter_batches(self, values: Mapping[pt.TensorVariable, np.ndarray], point_count: int) -> Iterator[DrawBatch]:
        batch_size = max(1, MAX_BATCH_ELEMENTS // self.values_per_draw)
        for start in range(0, point_count, batch_size):
            batch_values = {rv: array[start : start + batch_size] for rv, array in values.items()}
            yield DrawBatch(self.model, batch_values, min(batch_size, point_count - start))
