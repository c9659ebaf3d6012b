"""The blocked Gibbs sampler as a PyMC step method."""

from collections.abc import Sequence
from typing import Self

import numpy as np

# PyMC must first be imported through `libraries`, which suppresses its import-time warnings.
from bayesppl.mcmc.libraries import pm, pt  # isort: split

from pymc.step_methods.compound import BlockedStep, StepMethodState
from pymc.step_methods.state import dataclass_state
from pymc.util import RandomGenerator, get_random_generator, get_value_vars_from_user_vars

from bayesppl.errors import BayespplError, format_name_list
from bayesppl.mcmc.gibbs.extraction.factor_graph import extract_factor_graph
from bayesppl.mcmc.gibbs.extraction.inputs import Point
from bayesppl.mcmc.gibbs.kernels import Workspace
from bayesppl.mcmc.gibbs.rng import draw_rng_key
from bayesppl.mcmc.gibbs.sampler import BlockSampler, resolve_max_cells
from bayesppl.mcmc.gibbs.tuning import TuningResult

# Dynamic tables at the initial point are unrepresentative, so the blocks are tuned again at this tuning step.
RETUNING_STEP = 100


@dataclass_state
class BlockGibbsState(StepMethodState):
    tune: bool
    step_count: int
    tuning_result: TuningResult | None


def _get_value_names(variables: Sequence[pt.TensorVariable], model: pm.Model) -> list[str]:
    try:
        return [value.name for value in get_value_vars_from_user_vars(variables, model)]
    except ValueError, TypeError, AttributeError:
        raise BayespplError(
            f"vars: must be free variables of the model, as in [model['x']], not {repr(variables)[:200]}"
        ) from None


class BlockGibbs(BlockedStep):
    """Blocked Gibbs step for finite discrete variables. Each block is sampled exactly from its full conditional.

    The first step of each chain ignores the initial values of `vars`, and finds feasible ones at random.

    Args:
        vars: Variables to sample; by default all supported ones. Unsupported variables are left to PyMC's steps.
        max_cells: Maximum number of entries in a table that a block builds; by default 2**26.
        model: By default, the model of the enclosing `with` block.
        rng: Seed or generator. `pm.sample` replaces it for each chain.
        initial_point: Ignored; PyMC passes it to every step method.
        compile_kwargs: Ignored likewise.
        blocked: Ignored likewise.

    Raises:
        BayespplError: If there is no model, or `vars` or `max_cells` is invalid.
        ImpossibleEvidenceError: If the observations have probability zero.
    """

    name = "block_gibbs"
    _state_class = BlockGibbsState

    def __new__(
        cls, vars: object = None, max_cells: int | None = None, model: pm.Model | None = None, **options: object
    ) -> Self:
        model = pm.Model.get_context(error_if_none=False) if model is None else model
        if not isinstance(model, pm.Model):
            raise BayespplError("model: BlockGibbs needs a pm.Model; call it inside `with model:`, or pass model=")
        return super().__new__(cls, model.value_vars, model=model, blocked=True)

    def __init__(
        self,
        vars: Sequence[pt.TensorVariable] | None = None,
        max_cells: int | None = None,
        model: pm.Model | None = None,
        *,
        rng: RandomGenerator = None,
        initial_point: Point | None = None,
        compile_kwargs: dict[str, object] | None = None,
        blocked: bool = True,
    ) -> None:
        self.model, self.max_cells = pm.modelcontext(model), resolve_max_cells(max_cells)
        self.rng = get_random_generator(rng)
        self.tune, self.step_count = True, 0
        self._build_sampler(None if vars is None else _get_value_names(vars, self.model))
        value_variables = {value.name: value for value in self.model.value_vars}
        self.vars = [value_variables[site.name] for site in self._graph.sites]

    def _build_sampler(self, names: list[str] | None) -> None:
        self._graph = graph = extract_factor_graph(self.model, names)
        with graph.translate_support_errors():
            self._sampler = sampler = BlockSampler(graph.supports, graph.factors, graph.noisy_ors, self.max_cells)
            log_values = self._compute_log_values(graph.reference_point)
            sampler.initialize_tuner(log_values)
            self.tuning_result = None if sampler.is_dynamic else sampler.tune_blocks(log_values)
        self._workspaces: dict[TuningResult | None, Workspace] = {}
        # Scalar int64 sites need no reshape or cast, so they take a faster path.
        self._plain_sites = [site for site in graph.sites if not site.shape and site.dtype == "int64"]
        self._converted_sites = [site for site in graph.sites if site.shape or site.dtype != "int64"]

    @property
    def is_exact(self) -> bool:
        """Whether each step samples all of `vars` jointly from their conditional given the other variables."""
        return self._sampler.is_exact(self.tuning_result)

    @property
    def description(self) -> str:
        """A summary of the blocking, for reports."""
        return self._sampler.format_description(self.tuning_result)

    def setup_chain(self, rng: RandomGenerator, tune: int, draws: int) -> None:
        """Reset the per-chain state, and extract the tables again if a `pm.Data` changed. Called by PyMC."""
        super().setup_chain(rng, tune, draws)
        self.step_count = 0
        if not self._graph.is_current():
            names = [value.name for value in self.vars]
            self._build_sampler(names)
            if unsupported := set(names) - {site.name for site in self._graph.sites}:
                raise BayespplError(
                    f"BlockGibbs cannot tabulate {format_name_list(sorted(unsupported))} with the model's new data; "
                    "create a new BlockGibbs()"
                )

    def step(self, point: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[dict[str, object]]]:
        """Run one sweep. Called by PyMC.

        Args:
            point: The current value of every value variable, by name.

        Returns:
            A copy of `point` with new values for `vars`, and empty sampler statistics.

        Raises:
            BayespplError: If no state of `vars` has positive probability at `point`.
        """
        sampler, log_values = self._sampler, self._compute_log_values(point)
        out = np.empty((sampler.element_count, 1), np.int64)
        with self._graph.translate_support_errors():
            if sampler.is_dynamic and (self.step_count == 0 or (self.tune and self.step_count == RETUNING_STEP)):
                self.tuning_result = sampler.tune_blocks(log_values)
            state = self._get_state(point, log_values)
            schedule, workspace = sampler.get_schedule(self.tuning_result), self._load_workspace(log_values)
            sampler.generate_draws(schedule, workspace, state, draw_rng_key(self.rng), self.step_count, out)
        self.step_count += 1
        # PyMC's trace reads a point by position, so the key order must be preserved.
        return point | self._split_by_site(out[:, 0]), [{}]

    def _compute_log_values(self, point: Point) -> np.ndarray:
        layout = self._sampler.layout
        if not self._sampler.is_dynamic:
            return layout.log_values
        return layout.build_log_values(self._graph.evaluate_dynamic_terms(point))

    def _get_state(self, point: Point, log_values: np.ndarray) -> np.ndarray:
        if self.step_count == 0 or self.is_exact:
            return self._sampler.create_initial_state(self.tuning_result, log_values, self.rng)
        return self._sampler.encode_state(np.concatenate([point[site.name] for site in self._graph.sites], axis=None))

    def _load_workspace(self, log_values: np.ndarray) -> Workspace | None:
        schedule, layout = self._sampler.get_schedule(self.tuning_result), self._sampler.layout
        if schedule is None:
            return None
        if self.tuning_result not in self._workspaces:
            self._workspaces[self.tuning_result] = schedule.create_workspace(layout, log_values)
        elif self._sampler.is_dynamic:
            layout.load_tables(log_values, self._workspaces[self.tuning_result])
        return self._workspaces[self.tuning_result]

    def _split_by_site(self, values: np.ndarray) -> dict[str, np.ndarray]:
        point = {site.name: values[site.offset, ...] for site in self._plain_sites}
        for site in self._converted_sites:
            point[site.name] = values[site.offset : site.elements.stop].reshape(site.shape).astype(site.dtype)
        return point
