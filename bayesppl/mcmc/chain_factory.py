"""Chains on many data sets for one model, whose log density is traced once with the data as inputs."""

from contextlib import suppress

import numpy as np

from bayesppl.mcmc.chains import Chains, create_backend, is_gibbs_model, start_chains
from bayesppl.mcmc.graph.errors import UnsupportedGraphError
from bayesppl.mcmc.hand_written import freeze_model, has_traceable_transforms, wrap_model
from bayesppl.mcmc.libraries import pt, suppress_library_warnings
from bayesppl.mcmc.logdensity.density import MarginalDensity
from bayesppl.mcmc.logdensity.planner import build_marginal_density
from bayesppl.mcmc.model.builder import build_model
from bayesppl.mcmc.model.compiled_model import CompiledModel
from bayesppl.mcmc.model.evidence import get_partial_evidence, get_point_values
from bayesppl.mcmc.names import make_auxiliary_name, pymc_name, spec_name
from bayesppl.mcmc.nuts.sampler import NutsSampler, list_chain_variables
from bayesppl.spec.ir.evidence import RepeatedEvidence
from bayesppl.spec.scenario import Scenario


class ChainFactory:
    """Starts chains, as `start_chains` does, on scenarios that differ from `template` in their evidence alone.

    If all evidence is the data of observed PyMC variables, NUTS reuses one model and its log density, and only the
    warmup is repeated. Other samplers and other evidence need a new model for each scenario, except that an
    imported scenario always runs on its original model. Not thread-safe.

    Args:
        template: A preprocessed scenario. Its observed values have no effect on the draws for other scenarios.
        sampler: As for `start_chains`.
        chain_count: The number of chains.
        max_cells: As for `start_chains`.
    """

    def __init__(self, template: Scenario, sampler: str, chain_count: int, max_cells: int | None) -> None:
        self._sampler, self._chain_count, self._max_cells = sampler, chain_count, max_cells
        self._compiled: CompiledModel | None = None
        self._density: MarginalDensity | None = None
        if template.imported and template.source_model is not None:
            # Freezing makes a copy, whose data this factory may replace.
            self._compiled = wrap_model(freeze_model(template.source_model), template.imported.pymc_names)
            self._load_data(self._compiled, template)
        elif sampler == "block" and not template.is_discrete and (data := _collect_observed_data(template)):
            compiled = build_model(template)
            self._compiled = compiled if _matches_observed_variables(compiled, data) else None
        if self._compiled is not None and sampler == "block":
            with suppress_library_warnings(), suppress(UnsupportedGraphError, NotImplementedError):
                self._density = _trace_density(self._compiled, max_cells)

    def start_chains(self, scenario: Scenario, seed: int) -> Chains:
        """Return tuned chains on `scenario`. They are valid until the next call."""
        compiled, chain_count, seed_sequence = self._compiled, self._chain_count, np.random.SeedSequence(seed)
        if compiled is None or not (self._density or compiled.is_hand_written):
            return start_chains(scenario, self._sampler, chain_count, seed, self._max_cells)
        self._load_data(compiled, scenario)
        with suppress_library_warnings():
            backend = (
                NutsSampler(compiled, chain_count, seed_sequence, self._max_cells, None, self._density.reload_data())
                if self._density
                else create_backend(compiled, self._sampler, chain_count, seed_sequence, self._max_cells, None)
            )
        return Chains(scenario, compiled, backend, chain_count)

    @staticmethod
    def _load_data(compiled: CompiledModel, scenario: Scenario) -> None:
        """Replace the value of each observed PyMC variable by the evidence of `scenario`."""
        model, data = compiled.model, _collect_observed_data(scenario) or {}
        for rv in model.observed_RVs:
            previous = model.rvs_to_values[rv]
            if compiled.is_hand_written:
                variable = scenario.variables.get(rv.name) or scenario.variables[spec_name(rv.name)]
                values = get_point_values(scenario, variable)
            else:
                values = data[rv.name]
            value = pt.constant(values.reshape(previous.type.shape).astype(previous.dtype))
            model.rvs_to_values[rv], model.values_to_rvs[value] = value, model.values_to_rvs.pop(previous, rv)


def _trace_density(compiled: CompiledModel, max_cells: int | None) -> MarginalDensity | None:
    """Return the density with the data as inputs, or None if NUTS is not the model's sampler or needs constant data."""
    variables = list_chain_variables(compiled)
    if not variables or is_gibbs_model(compiled):
        return None
    if compiled.is_hand_written and not has_traceable_transforms(compiled.model):
        return None
    density = build_marginal_density(compiled, variables, max_cells, has_data_inputs=True)
    # The joint moves of several counts are derived from constant data.
    return density if density.position_size - density.program.continuous_size < 2 else None


def _collect_observed_data(scenario: Scenario) -> dict[str, np.ndarray] | None:
    """Return the flat data of each observed PyMC variable by name; None if some evidence determines the graph."""
    data = {}
    for name, variable in scenario.variables.items():
        values, partial = get_point_values(scenario, variable).ravel(), get_partial_evidence(scenario, variable)
        is_observed = ~np.isnan(values)
        if not partial and not is_observed.any():
            continue
        if variable.atoms or (variable.event_plate and name in scenario.network.child_by_parent):
            return None
        if isinstance(evidence := partial.get(0), RepeatedEvidence):
            repeats = np.repeat(evidence.values, evidence.counts)
            data[make_auxiliary_name(name, "repeats")] = (
                np.bincount(repeats.astype(np.int64), minlength=len(variable.states)) if variable.states else repeats
            )
        elif partial:
            return None
        else:
            data[pymc_name(name) if is_observed.all() else make_auxiliary_name(name, "observed")] = values[is_observed]
    return data


def _matches_observed_variables(compiled: CompiledModel, data: dict[str, np.ndarray]) -> bool:
    """Return whether `data` holds exactly the observed values of the model."""
    observed = {rv.name: compiled.model.rvs_to_values[rv] for rv in compiled.model.observed_RVs}
    return observed.keys() == data.keys() and all(
        isinstance(value, pt.TensorConstant) and np.array_equal(value.data.ravel(), data[name])
        for name, value in observed.items()
    )
