"""Which elements of a scenario need guards, and the tensors that flag them as undefined."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bayesppl.mcmc.libraries import pt
from bayesppl.mcmc.model.ancestry import ElementMasks, mark_ancestors
from bayesppl.mcmc.model.cpds import is_deterministic, split_by_cpd
from bayesppl.mcmc.model.expressions import ExpressionCompiler
from bayesppl.mcmc.model.guards import FALSE, GuardBuilder
from bayesppl.mcmc.model.value_ranges import RangeAnalysis
from bayesppl.mcmc.model.vector_guards import VectorGuardBuilder
from bayesppl.spec.components import is_recurrent
from bayesppl.spec.ir.variables import ParametricCPD, Variable
from bayesppl.spec.ir.zero_scale import ZeroScale, split_zero_scale
from bayesppl.spec.scenario import Scenario


class GuardPlan:
    """The guards of a scenario. An element is barren if there is no evidence at or below it.

    Args:
        scenario: The scenario.
        components: The result of `sort_components` for the variables that are not set by `do`.
        evidence_masks: The elements that have evidence.

    Attributes:
        analysis: The bounds on the scenario's expressions.
        zero_scales: The variables that are a point mass with positive probability.
        undefined_names: The variables with a barren element that may be undefined.
    """

    def __init__(
        self, scenario: Scenario, components: Sequence[Sequence[Variable]], evidence_masks: ElementMasks
    ) -> None:
        self.analysis = RangeAnalysis(scenario)
        variables = [variable for component in components for variable in component]
        self.zero_scales: dict[str, ZeroScale] = {
            variable.name: split
            for variable, *others in components
            if not others
            and variable.initial_cpd is None
            and isinstance(variable.cpd, ParametricCPD)
            and self.analysis.may_have_zero_scale(variable.cpd)
            and (split := split_zero_scale(variable.cpd))
        }
        self.undefined_names: set[str] = set()
        self._barren_masks: ElementMasks = {}
        self._chain_masks: ElementMasks = {}
        if invalid_names := {variable.name for variable in variables if self._may_be_invalid(variable)}:
            ancestors = mark_ancestors(scenario, components, evidence_masks)
            self._barren_masks = {name: ~mask for name, mask in ancestors.items()}
            for component in components:
                self._propagate_undefined_names(component, invalid_names)
        if self.undefined_names:
            self._chain_masks = self._find_chain_elements(scenario, components, evidence_masks)

    def get_forward_mask(self, variable: Variable) -> np.ndarray:
        """Return elements that can be drawn after the Markov chain, with axes (element,). There may be others."""
        return ~self._chain_masks.get(variable.name, np.ones(variable.size, dtype=bool))

    def is_fully_barren(self, variable: Variable) -> bool:
        """Return whether all elements of a variable in `undefined_names` are barren."""
        return bool(self._barren_masks[variable.name].all())

    def build_guarded_variable(self, variable: Variable, indices: np.ndarray | None = None) -> Variable:
        """Return `variable` with the guards that its unobserved elements `indices` need."""
        selection = slice(None) if indices is None else indices
        if variable.name in self.undefined_names and self._barren_masks[variable.name][selection].any():
            return self._create_builder(variable).build_guarded_variable()
        return self._replace_zero_scale(variable)

    def build_undefined_flags(
        self, component: Sequence[Variable], compilers: Mapping[str, ExpressionCompiler]
    ) -> dict[str, pt.TensorVariable]:
        """Return a boolean tensor for each variable of `component` that is in `undefined_names`.

        In a recurrence, every barren row after an undefined one is undefined.
        """
        variables = [variable for variable in component if variable.name in self.undefined_names]
        flags: dict[str, pt.TensorVariable] = {}
        for variable in variables:
            pending_names = {member.name for member in variables} - flags.keys()
            builder = replace(self._create_builder(variable), undefined_names=self.undefined_names - pending_names)
            compiler = compilers[variable.name]
            compiler = replace(compiler, undefined_flags={**compiler.undefined_flags, **flags})
            parts = [
                segment.broadcast_to_elements(segment.compile_expression(builder.build_undefined_condition(cpd)))
                for cpd, segment in split_by_cpd(builder.variable, compiler)
            ]
            flags[variable.name] = pt.neq(parts[0] if len(parts) == 1 else pt.concatenate(parts), 0)
        if flags and is_recurrent(component):
            is_after_undefined = _accumulate_earlier_rows(pt.any(pt.stack(list(flags.values())), axis=0), variables[0])
            flags = {name: flag | (is_after_undefined & self._barren_masks[name]) for name, flag in flags.items()}
        return flags

    def build_vector_flag(self, variable: Variable, compiler: ExpressionCompiler) -> pt.TensorVariable | None:
        """Return which vectors of a multivariate variable are undefined, or None if it is not in `undefined_names`."""
        if variable.name not in self.undefined_names:
            return None
        builder = replace(self._create_builder(variable), undefined_names=self.undefined_names)
        assert isinstance(builder, VectorGuardBuilder)
        return builder.build_vector_flag(compiler)

    def _replace_zero_scale(self, variable: Variable) -> Variable:
        split = self.zero_scales.get(variable.name)
        return variable if split is None else replace(variable, cpd=split.regular_cpd)

    def _create_builder(self, variable: Variable) -> GuardBuilder:
        mask = self._barren_masks.get(variable.name)
        if not variable.event_plate:
            return GuardBuilder(self._replace_zero_scale(variable), self.analysis, (), mask)
        vector_mask = None if mask is None else mask.reshape(-1, *variable.event_shape).all(axis=1)
        return VectorGuardBuilder(variable, self.analysis, (), vector_mask)

    def _may_be_invalid(self, variable: Variable) -> bool:
        builder = self._create_builder(variable)
        cpds = filter(None, (builder.variable.initial_cpd, builder.variable.cpd))
        if isinstance(builder, VectorGuardBuilder) and builder.needs_definiteness_check:
            return True
        return any(builder.build_undefined_condition(cpd) != FALSE for cpd in cpds)

    def _propagate_undefined_names(self, component: Sequence[Variable], invalid_names: set[str]) -> None:
        input_names = {reference.name for variable in component for reference in variable.inputs}
        if input_names & self.undefined_names or any(variable.name in invalid_names for variable in component):
            for variable in component:
                if self._barren_masks[variable.name].any():
                    self.undefined_names.add(variable.name)

    def _find_chain_elements(
        self, scenario: Scenario, components: Sequence[Sequence[Variable]], evidence_masks: ElementMasks
    ) -> ElementMasks:
        """Return the ancestors of the evidence, given that only guarded variables are split into PyMC variables."""
        seeds, indivisible_names = dict(evidence_masks), set()
        for component in components:
            for variable in component:
                if is_deterministic(variable):
                    continue
                if is_recurrent(component) or variable.event_plate or variable.name not in self.undefined_names:
                    indivisible_names.add(variable.name)
                if is_recurrent(component) and (len(component) > 1 or not variable.states):  # It has a Potential.
                    seeds[variable.name] = np.ones(variable.size, dtype=bool)
        return mark_ancestors(scenario, components, seeds, indivisible_names)


def _accumulate_earlier_rows(flag: pt.TensorVariable, variable: Variable) -> pt.TensorVariable:
    """Return whether `flag` is true in any earlier row, by a parallel prefix scan."""

    def shift_rows(rows: pt.TensorVariable, distance: int) -> pt.TensorVariable:
        return pt.concatenate([np.zeros(distance, dtype=bool), rows[: variable.size - distance]])

    for step in range((variable.size - 1).bit_length()):
        flag = flag | shift_rows(flag, 2**step)
    return shift_rows(flag, 1)
