"""Construction of the PyMC model of a scenario."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.mcmc.libraries import pm, pt, suppress_library_warnings
from bayesppl.mcmc.model.compiled_model import CompiledModel, VariableSource
from bayesppl.mcmc.model.coords import get_dimension_name, get_state_coords, get_table_coords
from bayesppl.mcmc.model.covariates import get_covariates
from bayesppl.mcmc.model.cpds import (
    build_deterministic_value,
    get_value_dtype,
    is_deterministic,
    make_initial_value_key,
)
from bayesppl.mcmc.model.definedness import GuardPlan
from bayesppl.mcmc.model.distributions import DistributionFactory, build_distribution_factory
from bayesppl.mcmc.model.evidence import (
    add_evidence_likelihood,
    add_repeated_observations,
    get_evidence_mask,
    get_partial_evidence,
    get_point_values,
)
from bayesppl.mcmc.model.expressions import ExpressionCompiler, make_covariate_key, make_float_constant
from bayesppl.mcmc.model.hurdles import has_continuous_hurdle, split_hurdle
from bayesppl.mcmc.model.incomplete_cases import build_cases_log_likelihood
from bayesppl.mcmc.model.markov_chain import MarkovChain, build_transition_matrices
from bayesppl.mcmc.model.multivariate import add_multivariate_variable
from bayesppl.mcmc.model.poles import check_finite_density
from bayesppl.mcmc.model.recurrences import unroll_recurrence
from bayesppl.mcmc.model.replicates import add_replicate_likelihood
from bayesppl.mcmc.model.transforms import build_interval_transform
from bayesppl.mcmc.names import AUXILIARY_SEPARATOR, make_auxiliary_name, make_table_key, pymc_name
from bayesppl.spec.components import is_recurrent, sort_components
from bayesppl.spec.ir.evidence import Evidence, IntervalEvidence, PointEvidence, RepeatedEvidence
from bayesppl.spec.ir.plates import ROW_PLATE, count_elements
from bayesppl.spec.ir.variables import DeterministicCPD, DirichletCPD, ParametricCPD, UndirectedCPD, Variable
from bayesppl.spec.point_masses import iter_point_mass_constraints
from bayesppl.spec.scenario import Scenario


def to_pymc(scenario: Scenario) -> pm.Model:
    """Build the PyMC model of a scenario.

    Args:
        scenario: The scenario, with its evidence and interventions.

    Returns:
        The model. Variable names are those of the spec, escaped by `pymc_name`.

    Raises:
        BayespplError: If a deterministic recurrence has too many rows to unroll.
    """
    return build_model(scenario, is_exported=True).model


def build_model(scenario: Scenario, prior: bool = False, is_exported: bool = False) -> CompiledModel:
    """Build the PyMC model of a scenario, with the mapping between their variables.

    Args:
        scenario: A preprocessed scenario.
        prior: Whether to ignore `observe` and the observed data columns. `cases` and `do` always apply.
        is_exported: Whether the model is for users rather than for the samplers; see CompiledModel.

    Returns:
        The model and the mapping.

    Raises:
        BayespplError: If a deterministic recurrence has too many rows to unroll.
    """
    scenario.check_decisions()
    scenario.check_translatable("be compiled to a new PyMC model")
    builder = _ModelBuilder(scenario, prior, is_exported)
    with suppress_library_warnings(), builder.compiled.model:
        builder.add_covariates()
        builder.add_tables()
        builder.add_interventions()
        for component in builder.components:
            builder.add_component(component)
        builder.add_factors()
        counts = scenario.data.row_counts if scenario.data else None
        if counts is not None and (counts > 1).any() and not prior:
            add_replicate_likelihood(builder.compiled, scenario, counts)
    return builder.compiled


class _ModelBuilder:
    """Adds variables to the current PyMC model. An `indices` argument selects elements, with None for all."""

    def __init__(self, scenario: Scenario, prior: bool, is_exported: bool) -> None:
        self._covariates = get_covariates(scenario)
        self._is_resizable = is_exported and bool(self._covariates)
        self.scenario, self.prior = scenario, prior
        self.compiled = CompiledModel(is_exported)
        self.values = self.compiled.values
        remaining = [variable for name, variable in scenario.variables.items() if name not in scenario.interventions]
        self.components = sort_components(remaining)
        evidence_masks = {variable.name: get_evidence_mask(scenario, variable) & (not prior) for variable in remaining}
        self._guards = GuardPlan(scenario, self.components, evidence_masks)
        self._undefined_flags: dict[str, pt.TensorVariable] = {}

    def add_covariates(self) -> None:
        """Add a `pm.Data` for each column that a CPD reads."""
        for (column, is_categorical), (name, values) in self._covariates.items():
            dims = self.compiled.register_coords({get_dimension_name(self.scenario, ROW_PLATE): range(len(values))})
            data = pm.Data(name, values, dims=dims)
            key = make_covariate_key(column, is_categorical)
            self.values[key] = data if self._is_resizable else pt.specify_shape(data, len(values))

    def add_tables(self) -> None:
        """Add the state coordinates, the Dirichlet tables, and the likelihood of the incomplete cases."""
        for variable in self.scenario.variables.values():
            if variable.states:
                self.compiled.register_coords(get_state_coords(variable))
            if isinstance(variable.cpd, DirichletCPD):
                key = make_table_key(variable.name)
                concentration = make_float_constant(variable.cpd.prior + variable.cpd.counts)
                dims = self.compiled.register_coords(get_table_coords(variable))
                table = pm.Dirichlet(pymc_name(key), a=concentration, dims=dims, shape=concentration.type.shape)
                self.values[key] = table
                self.compiled.sources[table] = VariableSource(key)
                self.compiled.sampled_keys.append(key)
        if (cases := self.scenario.incomplete_cases) is not None:
            pm.Potential(f"{AUXILIARY_SEPARATOR}cases", build_cases_log_likelihood(self.scenario, cases, self.values))

    def add_factors(self) -> None:
        """Add each undirected factor as a Potential, and cancel the uniform priors of the undirected variables."""
        for index, factor in enumerate(self.scenario.factors):
            with np.errstate(divide="ignore"):
                log_weights = make_float_constant(np.log(factor.values))
            states = tuple([self.values[name] for name in factor.scope])
            pm.Potential(f"{AUXILIARY_SEPARATOR}factor{index}", log_weights[states])
        for variable in self.scenario.variables.values():
            if isinstance(variable.cpd, UndirectedCPD):
                self.compiled.log_constant += math.log(len(variable.states))

    def add_interventions(self) -> None:
        for name, value in self.scenario.interventions.items():
            variable = self.scenario.variables[name]
            constant = np.full(self._get_shape(variable), value, dtype=get_value_dtype(variable))
            self._register_deterministic(variable, pt.constant(constant))

    def add_component(self, component: list[Variable]) -> None:
        """Add one strongly connected component of the dependency graph, and its evidence."""
        if (first := component[0]).event_plate and len(component) == 1:
            self._add_multivariate_variable(first)
            return
        if vector_names := [variable.name for variable in component if variable.event_plate]:
            raise BayespplError(
                f"{vector_names[0]}: a multivariate variable that depends on its own earlier rows cannot be sampled"
            )
        if all(map(is_deterministic, component)):
            self._add_deterministic_variables(component)
        elif not is_recurrent(component):
            self._add_random_variable(component[0])
        elif len(component) == 1 and component[0].states:
            self._add_markov_chain(component[0])
        else:
            self._add_recurrent_component(component)
        for variable in component:
            self._add_evidence(variable)
        if any(variable.name in self._guards.undefined_names for variable in component):
            compilers = {variable.name: self._create_compiler(variable) for variable in component}
            self._add_undefined_values(self._guards.build_undefined_flags(component, compilers))

    def _add_multivariate_variable(self, variable: Variable) -> None:
        indices = np.arange(count_elements(variable.plates)) if variable.plates else None
        compiler = replace(self._create_compiler(variable), element_indices=indices)
        guarded, flag = (
            self._guards.build_guarded_variable(variable),
            self._guards.build_vector_flag(variable, compiler),
        )
        is_latent = variable.name in self.scenario.network.child_by_parent
        add_multivariate_variable(
            self.compiled, guarded, compiler, self._get_observed_values(variable), is_latent, flag
        )
        if flag is not None:
            vector_indices = np.arange(variable.size) // variable.shape[-1]
            self._add_undefined_values({variable.name: pt.atleast_1d(flag)[vector_indices]})

    def _add_undefined_values(self, flags: Mapping[str, pt.TensorVariable]) -> None:
        """Give each guarded variable's name to a Deterministic that is NaN where the variable is undefined."""
        for name, flag in flags.items():
            variable, value = self.scenario.variables[name], self.values[name]
            output = pt.switch(flag, np.nan, value.astype("float64"))
            output = self.compiled.add_deterministic(self.scenario, variable, output)
            self.compiled.outputs[name], self._undefined_flags[name] = output, flag
            self.compiled.guard_flags.append(flag)
            if self._guards.is_fully_barren(variable):  # Children read `output`, so that `pm.do` reaches them.
                self._undefined_flags[name] = pt.isnan(output)
                self.values[name] = pt.switch(pt.isnan(output), value, output).astype(value.dtype)

    def _add_deterministic_variables(self, variables: Sequence[Variable]) -> None:
        for component in sort_components([*map(self._guards.build_guarded_variable, variables)]):
            compiler, first_row = self._create_compiler(component[0]), np.array([0])
            for variable in component:
                if isinstance(variable.initial_cpd, ParametricCPD):
                    factory = build_distribution_factory(variable, compiler.select_elements(first_row))
                    self.values[make_initial_value_key(variable)] = self._create_rv(variable, factory, first_row)
            if is_recurrent(component):
                values = unroll_recurrence(component, compiler)
            else:
                values = {component[0].name: build_deterministic_value(component[0], compiler)}
            for variable in component:
                self._register_deterministic(variable, values[variable.name])

    def _add_markov_chain(self, variable: Variable) -> None:
        transitions = build_transition_matrices(
            self._guards.build_guarded_variable(variable), self._create_compiler(variable)
        )
        factory = DistributionFactory(MarkovChain, (transitions,), {})
        self.values[variable.name] = self._create_rv(variable, factory, None)

    def _add_recurrent_component(self, component: list[Variable]) -> None:
        """A cycle has no topological order, so each variable gets a flat prior, and its CPD becomes a Potential."""
        random_variables = [variable for variable in component if not is_deterministic(variable)]
        for variable in random_variables:
            self._add_random_variable(variable, use_flat_prior=True)
        self._add_deterministic_variables([variable for variable in component if is_deterministic(variable)])
        for variable in random_variables:
            indices = np.flatnonzero(self._get_random_mask(variable))
            if len(indices):
                guarded = self._guards.build_guarded_variable(variable)
                factory = build_distribution_factory(guarded, self._create_compiler(variable, indices))
                log_density = factory.build_log_density(self.values[variable.name][indices])
                pm.Potential(make_auxiliary_name(variable.name, "law"), log_density)

    def _create_flat_prior(self, variable: Variable, element_count: int) -> DistributionFactory:
        if support := _get_finite_support(variable):
            self.compiled.log_constant += element_count * math.log(len(support))
            return DistributionFactory(pm.DiscreteUniform, (support[0], support[-1]), {})
        if variable.is_integer:
            return DistributionFactory(pm.CustomDist, (), {"logp": _build_flat_log_density, "dtype": "int64"})
        return DistributionFactory(pm.Flat, (), {})

    def _add_random_variable(self, variable: Variable, use_flat_prior: bool = False) -> None:
        """Add one PyMC variable or, if the elements differ in being observed, one per group, joined in order."""
        is_random, is_missing = self._get_random_mask(variable), np.isnan(self._get_observed_values(variable))
        is_forward = self._guards.get_forward_mask(variable).reshape(is_missing.shape)
        parts = []
        for mask in (is_random & ~is_missing, is_random & is_missing & ~is_forward, is_random & is_forward):
            if not mask.any():
                continue
            indices, is_free = None if mask.all() else np.flatnonzero(mask), is_missing[mask].any()
            compiler = self._create_compiler(variable, indices)
            if use_flat_prior:
                factory = self._create_flat_prior(variable, int(mask.sum()))
            else:
                guarded = self._guards.build_guarded_variable(variable, indices) if is_free else variable
                if is_free and has_continuous_hurdle(variable) and not is_forward[mask].all():
                    factory = split_hurdle(self.compiled, guarded, compiler, indices)
                else:
                    factory = build_distribution_factory(guarded, compiler)
            rv = self._create_rv(variable, factory, indices)
            if is_free and (split := self._guards.zero_scales.get(variable.name)):
                is_point_mass = pt.eq(compiler.compile_expression(split.scale), 0)
                self.compiled.guard_flags.append(is_point_mass)
                rv = pt.switch(is_point_mass, compiler.compile_expression(split.location), rv)
                if indices is None:
                    self._register_deterministic(variable, rv)
                    return
            if indices is None:
                self.values[variable.name] = rv
                return
            parts.append((indices, rv))
        if not is_random.all():
            first_row = np.array([0])
            guarded = self._guards.build_guarded_variable(variable, first_row)
            parts.append((first_row, build_deterministic_value(guarded, self._create_compiler(variable, first_row))))
        order = np.argsort(np.concatenate([indices for indices, _ in parts]))
        self._register_deterministic(variable, pt.concatenate([tensor for _, tensor in parts])[order])

    def _add_evidence(self, variable: Variable) -> None:
        observed, evidence = self._get_observed_values(variable), self._get_partial_evidence(variable)
        if not self.prior:
            check_finite_density(self.scenario, variable, self._guards.analysis)
        if np.isnan(observed).any():
            self.compiled.sampled_keys.append(variable.name)
        # An observed element that is not part of an observed PyMC variable needs a likelihood term.
        has_observed_rv = not is_deterministic(variable) and self.values[variable.name] not in self.compiled.sources
        needs_term = ~np.isnan(observed) & ~(has_observed_rv & self._get_random_mask(variable))
        for index in np.flatnonzero(needs_term).tolist():
            evidence[index] = PointEvidence(observed.flat[index])
        if isinstance(repeated := evidence.get(0), RepeatedEvidence):
            add_repeated_observations(self.compiled, variable, self._create_compiler(variable), repeated)
        elif evidence:
            add_evidence_likelihood(self.compiled, variable, evidence)
        constraints = () if self.prior else iter_point_mass_constraints(self.scenario, variable)
        for index, (condition, indices, _) in enumerate(constraints):
            compiler = self._create_compiler(variable, None if variable.plate is None else indices)
            probability = compiler.broadcast_to_elements(compiler.compile_expression(condition))
            name = make_auxiliary_name(variable.name, f"point_mass{index}")
            pm.Bernoulli(name, p=probability, observed=np.ones(compiler.shape, dtype=np.int64))

    def _create_rv(
        self, variable: Variable, factory: DistributionFactory, indices: np.ndarray | None
    ) -> pt.TensorVariable:
        """Create a PyMC variable for the selected elements, observed if they all are. Return its flat value."""
        observed = self._get_observed_values(variable)
        observed = observed if indices is None else observed[indices]
        is_free = np.isnan(observed).any()
        is_forward = self._guards.get_forward_mask(variable)[slice(None) if indices is None else indices].all()
        has_point_mass = is_free and variable.name in self._guards.zero_scales
        is_guarded = has_point_mass or variable.name in self._guards.undefined_names
        name = make_auxiliary_name(variable.name, "guarded") if is_guarded else pymc_name(variable.name)
        options: dict[str, object] = {}
        if indices is not None:
            suffix = "guarded" if is_forward and is_guarded else "unobserved" if is_free else "observed"
            name = make_auxiliary_name(variable.name, suffix)
            options["shape"] = len(indices)
        elif variable.plate is not None:
            options["dims"] = self.compiled.register_plates(self.scenario, variable)
            if self.compiled.is_unflattened(variable):
                observed = observed.reshape(variable.shape)
                factory = factory.reshape_batch(variable.shape, {"p": 1} if variable.states else {})
            if not (self._is_resizable and variable.plate == ROW_PLATE and _has_elementwise_size(factory)):
                options["shape"] = observed.shape
        if not is_free:
            options["observed"] = observed.astype(get_value_dtype(variable))
        elif get_value_dtype(variable) is np.float64:
            options |= self._build_transform_options(variable, factory, indices, observed.shape)
        rv = factory.create_variable(name, **options)
        value = rv.reshape((observed.size,)) if observed.ndim > 1 else rv
        if not is_free:
            return value
        self.compiled.sources[rv] = VariableSource(variable.name, indices)
        if is_forward:
            self.compiled.barren_variables.add(rv)
        if support := _get_finite_support(variable):
            self.compiled.supports[rv] = support
        return value

    def _build_transform_options(
        self, variable: Variable, factory: DistributionFactory, indices: np.ndarray | None, shape: tuple[int, ...]
    ) -> dict[str, object]:
        """Override the default transform of a continuous variable whose bounds PyMC cannot infer."""
        # The evidence on a point mass does not bound its placeholder.
        evidence = {} if variable.name in self._guards.zero_scales else self._get_partial_evidence(variable)
        intervals = {index: item for index, item in evidence.items() if isinstance(item, IntervalEvidence)}
        if not intervals and factory.distribution_class not in (pm.CustomDist, pm.Flat):
            return {}
        bounds = np.full((*self._get_shape(variable), 2), [-math.inf, math.inf])
        for index, interval in intervals.items():
            bounds.reshape(-1, 2)[index] = interval.low, interval.high
        low, high = (bounds if indices is None else bounds[indices]).T.reshape(2, *shape)
        return {"default_transform": build_interval_transform(variable, low, high, factory)}

    def _register_deterministic(self, variable: Variable, value: pt.TensorVariable) -> None:
        if variable.name in self._guards.undefined_names:
            self.values[variable.name] = value
            return
        self.values[variable.name] = self.compiled.add_deterministic(self.scenario, variable, value)

    def _create_compiler(self, variable: Variable, indices: np.ndarray | None = None) -> ExpressionCompiler:
        if indices is None and variable.plate is not None:
            indices = np.arange(self._get_shape(variable)[0])
        return ExpressionCompiler(
            self.scenario, self.values, variable.plates, indices, undefined_flags=self._undefined_flags
        )

    def _get_shape(self, variable: Variable) -> tuple[int, ...]:
        return () if variable.plate is None else (variable.size,)

    def _get_random_mask(self, variable: Variable) -> np.ndarray:
        """Return whether each element is random. Element 0 of a numeric sequence may be deterministic."""
        is_random = np.ones(self._get_shape(variable), dtype=bool)
        if isinstance(variable.initial_cpd, DeterministicCPD) and not variable.states:
            is_random[0] = False
        return is_random

    def _get_observed_values(self, variable: Variable) -> np.ndarray:
        return np.full(self._get_shape(variable), np.nan) if self.prior else get_point_values(self.scenario, variable)

    def _get_partial_evidence(self, variable: Variable) -> dict[int, Evidence]:
        return {} if self.prior else get_partial_evidence(self.scenario, variable)


def _has_elementwise_size(factory: DistributionFactory) -> bool:
    return factory.distribution_class not in (MarkovChain, pm.CustomDist, pm.Flat)


def _get_finite_support(variable: Variable) -> range | None:
    return range(len(variable.states)) if variable.states else variable.support


def _build_flat_log_density(value: pt.TensorVariable) -> pt.TensorVariable:
    return pt.zeros_like(value, dtype="float64")
