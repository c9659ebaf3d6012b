"""Groups of observed variables, with the discrete latent variables that belong to each of their elements alone."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from bayesppl.errors import BayespplError
from bayesppl.mcmc.model.cpds import is_deterministic
from bayesppl.mcmc.model.evidence import get_evidence_mask, get_partial_evidence, get_point_values
from bayesppl.spec.ir.evidence import RepeatedEvidence
from bayesppl.spec.ir.plates import count_elements
from bayesppl.spec.ir.variables import Variable
from bayesppl.spec.scenario import Scenario

# Each repeat of `repeated` is one observation, up to this many.
MAX_POINTWISE_REPEATS = 100_000


@dataclass(frozen=True)
class ObservationGroup:
    """Variables on the same plates, whose likelihood factorizes over the elements but not over the variables.

    Attributes:
        scenario: The scenario.
        members: The variables, in topological order.
        summed_names: The discrete members that are summed out.
    """

    scenario: Scenario
    members: tuple[Variable, ...]
    summed_names: tuple[str, ...]

    @cached_property
    def name(self) -> str:
        """The names of the observed members that are not summed out, joined by `+`."""
        names = [member.name for member in self.members if get_evidence_mask(self.scenario, member).any()]
        return "+".join([name for name in names if name not in self.summed_names] or names)

    @cached_property
    def element_indices(self) -> np.ndarray | None:
        """The elements, or vectors of a multivariate variable, that have evidence. None without plates."""
        if not (plates := self.members[0].plates):
            return None
        masks = [
            get_evidence_mask(self.scenario, member).reshape(count_elements(plates), -1) for member in self.members
        ]
        return np.flatnonzero(np.hstack(masks).any(axis=1))


def get_observed_values(scenario: Scenario) -> dict[str, np.ndarray]:
    """Return the values of each variable's observed elements, or of its repeats. A scalar's has no axis."""
    values = {}
    for name, variable in scenario.variables.items():
        evidence, points = scenario.evidence.get(name), get_point_values(scenario, variable)
        if isinstance(evidence, RepeatedEvidence) and sum(evidence.counts) <= MAX_POINTWISE_REPEATS:
            values[name] = np.repeat(evidence.values, evidence.counts)
        elif not np.isnan(points).all():
            values[name] = points[~np.isnan(points)] if points.ndim else points
    return values


def find_observation_groups(scenario: Scenario) -> list[ObservationGroup]:
    """Partition the evidence. Evidence on a derived variable without `per` constrains the prior, and is omitted.

    Raises:
        BayespplError: If there is no observation, or one has no pointwise likelihood.
    """
    variables = {name: variable for name, variable in scenario.variables.items() if name not in scenario.interventions}
    observed_names = {name for name, variable in variables.items() if get_evidence_mask(scenario, variable).any()}
    readers = _find_readers(variables, observed_names)
    local_names: set[str] = set()  # Summed variables, and the derived variables that may read them.
    for name, variable in reversed(variables.items()):
        if name in readers and _is_local(scenario, variable, readers[name], observed_names, local_names):
            local_names.add(name)
    components, summed_names = DisjointSet(variables), []
    linked_names: set[str] = set()
    for name, variable in variables.items():
        if name in local_names and not is_deterministic(variable):
            summed_names.append(name)
        elif name not in local_names or linked_names.isdisjoint(variable.parents):
            continue
        linked_names.add(name)
        for reader in readers[name]:
            components.merge(name, reader.name)
    members = defaultdict(list)
    for name, variable in variables.items():
        if name in linked_names or (name in observed_names and (variable.plates or not is_deterministic(variable))):
            members[components[name]].append(variable)
    groups = [
        ObservationGroup(scenario, tuple(group), tuple(member.name for member in group if member.name in summed_names))
        for group in members.values()
    ]
    if not groups:
        raise BayespplError("the scenario has no observations, so omit log_likelihood and posterior_predictive")
    for group in groups:
        for member in group.members:
            _check_pointwise_likelihood(scenario, member, member.name in linked_names)
    return groups


def _find_readers(variables: Mapping[str, Variable], observed_names: set[str]) -> dict[str, list[Variable]]:
    """Return, for each variable with evidence at or below it, its children of that kind."""
    readers: dict[str, list[Variable]] = {name: [] for name in observed_names}
    pending = sorted(observed_names)
    while pending:
        variable = variables[pending.pop()]
        for name in {reference.name for reference in variable.inputs if reference.kind in ("variable", "previous")}:
            if name in variables:
                pending += [] if name in readers else [name]
                readers.setdefault(name, []).append(variable)
    return readers


def _is_local(
    scenario: Scenario, variable: Variable, readers: list[Variable], observed_names: set[str], local_names: set[str]
) -> bool:
    """Return whether each element of `variable` can be summed out, or recomputed, independently of the others."""
    if variable.initial_cpd is not None or variable.event_plate or (readers and not variable.plates):
        return False
    for reader in readers:
        references = [reference for reference in reader.inputs if reference.name == variable.name]
        is_aligned = all(reference.kind == "variable" and reference.index is None for reference in references)
        is_closed = reader.name in local_names or (reader.name in observed_names and not is_deterministic(reader))
        if not (is_aligned and is_closed and reader.axes == variable.axes and reader.initial_cpd is None):
            return False
    if is_deterministic(variable):
        return bool(variable.plates)
    if readers:
        return bool((variable.states or variable.is_integer) and np.isnan(get_point_values(scenario, variable)).any())
    partial = get_partial_evidence(scenario, variable).values()
    return bool(variable.states) and any(not isinstance(evidence, RepeatedEvidence) for evidence in partial)


def _check_pointwise_likelihood(scenario: Scenario, variable: Variable, is_linked: bool) -> None:
    evidence, problem = scenario.evidence.get(variable.name), ""
    if is_deterministic(variable) and not is_linked:
        problem = "it is derived, and not from discrete variables of its own row; give it a distribution"
    elif isinstance(evidence, RepeatedEvidence) and sum(evidence.counts) > MAX_POINTWISE_REPEATS:
        problem = f"it has more than {MAX_POINTWISE_REPEATS:,} repeats; use `data` with `row_counts`"
    elif variable.event_plate:
        is_missing = np.isnan(get_point_values(scenario, variable)).reshape(-1, *variable.event_shape)
        if (is_missing.any(axis=1) & ~is_missing.all(axis=1)).any():
            problem = "one of its vectors is partly observed; complete or remove that row"
    if problem:
        raise BayespplError(f"{variable.name}: has no pointwise likelihood, because {problem}")
