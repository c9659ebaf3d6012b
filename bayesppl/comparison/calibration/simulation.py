"""Ancestral simulation of parameters and data from a scenario's prior."""

from collections.abc import Container, Iterator, Mapping
from functools import cached_property

import numpy as np

from bayesppl.comparison.array_types import FloatArray, IntArray
from bayesppl.comparison.calibration.cpd_sampler import TINY, CPDSampler, draw_dirichlet
from bayesppl.comparison.calibration.evidence import get_element_evidence, simulate_partial_evidence
from bayesppl.comparison.spec_logp import iter_cpd_segments
from bayesppl.errors import BayespplError, format_name_list
from bayesppl.spec.components import is_recurrent, sort_components
from bayesppl.spec.ir.data import Observations
from bayesppl.spec.ir.evidence import Evidence, PointEvidence, RepeatedEvidence, TargetEvidence
from bayesppl.spec.ir.variables import ConditionalDistribution, DirichletCPD, ParametricCPD, Variable
from bayesppl.spec.scenario import Scenario

MAX_ATTEMPTS = 2_000
MAX_REPEATS = 1_000_000
MAX_EXACT_INTEGER = 2.0**53


def check_simulatable(scenario: Scenario) -> None:
    """Raise BayespplError unless `scenario` defines a joint distribution of its variables and its evidence."""
    scenario.check_decisions()
    if problem := next(_iter_obstacles(scenario), None):
        raise _make_simulation_error(problem)


def _make_simulation_error(problem: str) -> BayespplError:
    return BayespplError(f"calibration cannot simulate data from the prior: {problem}")


def _iter_obstacles(scenario: Scenario) -> Iterator[str]:
    if scenario.imported and (opaque_names := scenario.imported.opaque_names):
        yield f"{format_name_list(opaque_names)} can be evaluated only as a log density; use `check`"
    if scenario.imported and scenario.source_model is not None:
        for name, variable in scenario.variables.items():
            values, partial = get_element_evidence(scenario, variable)
            if partial or (name in scenario.imported.auxiliary_names and not np.isnan(values).all()):
                yield f"the PyMC model censors or constrains {name}; use `check`, or write the model as a spec"
    if names := scenario.improper_names:
        yield f"that of {format_name_list(names)} is improper; use a proper prior"
    if scenario.factors:
        yield "`factors` have no ancestral order; use `check`"
    if scenario.incomplete_cases is not None:
        yield "`cases` have missing values; put them in `data`, with `per: row` variables"
    if scenario.data and scenario.data.row_counts is not None and (scenario.data.row_counts > 1).any():
        yield "`row_counts` merges rows that would differ; give one row for each observation"
    for name, evidence in scenario.evidence.items():
        if isinstance(evidence, TargetEvidence):
            yield f"the `target` of {name} is not an observation; use `likelihood`"
        if isinstance(evidence, RepeatedEvidence) and sum(evidence.counts) > MAX_REPEATS:
            yield f"{name} has more than {MAX_REPEATS:,} repeats; observe fewer"


class PriorSimulator:
    """Draws every variable from the prior, and derives evidence of the same design as the scenario's.

    Args:
        scenario: A scenario that passes `check_simulatable`, with fitted tables.

    Attributes:
        scenario: That scenario.
        variables: The variables that `do` does not set, in topological order.
    """

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.variables = [item for name, item in scenario.variables.items() if name not in scenario.interventions]
        self._components = sort_components(self.variables)
        self._is_observed: dict[str, np.ndarray] = {}
        self._partial_evidence: dict[str, Mapping[int, Evidence]] = {}
        for variable in self.variables:
            values, partial = get_element_evidence(scenario, variable)
            self._is_observed[variable.name] = ~np.isnan(values)
            if partial or not np.isnan(values).all():
                self._partial_evidence[variable.name] = partial

    def simulate_replicate(self, rng: np.random.Generator) -> tuple[dict[str, FloatArray], Scenario]:
        """Return one prior draw, by array name with axes (1, *array shape), and the scenario with its evidence.

        The posterior is zero where the evidence has invalid parameters, so such draws are rejected. So is evidence
        beyond the range of floats, which leaves the posterior of all other evidence unchanged.

        Raises:
            BayespplError: If `MAX_ATTEMPTS` draws are rejected.
        """
        with np.errstate(all="ignore"):
            for _ in range(MAX_ATTEMPTS):
                points = self._draw_point(rng)
                evidence = {name: self._simulate_evidence(name, points, rng) for name in self._partial_evidence}
                invalid_names = [name for name, record in evidence.items() if record is None]
                if not (invalid_names := invalid_names or self._find_undefined_ancestors(points)):
                    return points, self.scenario.observe(None).replace_records(evidence=evidence)  # type: ignore[arg-type]
        raise _make_simulation_error(
            f"{invalid_names[0]} is undefined or overflows in {MAX_ATTEMPTS:,} successive draws; narrow the priors"
        )

    def iter_segments(self, names: Container[str]) -> Iterator[tuple[Variable, ConditionalDistribution, IntArray]]:
        """Yield the elements of the variables `names` with their CPD, each after the elements that it reads."""
        for component in self._components:
            variables = [variable for variable in component if variable.name in names]
            if variables and is_recurrent(component):
                for row in range(variables[0].size):
                    for variable in variables:
                        yield variable, (None if row else variable.initial_cpd) or variable.cpd, np.array([row])
            elif variables:
                segments = iter_cpd_segments(variables[0], variables[0].size)
                yield from ((variables[0], cpd, indices) for cpd, indices in segments if len(indices))

    def _draw_point(self, rng: np.random.Generator) -> dict[str, FloatArray]:
        points = {}
        for name, variable in self.scenario.variables.items():
            shape = (1, variable.size) if variable.plate else (1,)
            points[name] = np.full(shape, self.scenario.interventions.get(name, np.nan), float)
            if isinstance(cpd := variable.cpd, DirichletCPD):
                points[f"{name}.p"] = draw_dirichlet((1, *cpd.prior.shape), rng, cpd.prior + cpd.counts)
        for variable, cpd, indices in self.iter_segments(self._is_observed):
            sampler = CPDSampler(self.scenario, variable, cpd, indices, points)
            values = sampler.draw_values(self._is_observed[variable.name][None, indices], rng)
            points[variable.name].reshape(1, -1)[:, indices] = _remove_underflow(variable, cpd, values)
        return points

    def _simulate_evidence(
        self, name: str, points: Mapping[str, FloatArray], rng: np.random.Generator
    ) -> Evidence | Observations | None:
        """Return the evidence on the variable `name`, or None if a value that it depends on is not representable."""
        variable, partial = self.scenario.variables[name], self._partial_evidence[name]
        if isinstance(repeated := partial.get(0), RepeatedEvidence):
            sampler = CPDSampler(self.scenario, variable, variable.cpd, np.array([0]), points)
            repeats = sampler.draw_values(np.ones((1, sum(repeated.counts)), bool), rng)
            values, counts = np.unique(_remove_underflow(variable, variable.cpd, repeats), return_counts=True)
            is_valid = _is_representable(variable, values)
            return RepeatedEvidence(_convert_values(variable, values), tuple(counts.tolist())) if is_valid else None
        values, is_observed = points[name].ravel(), self._is_observed[name].copy()
        if not _is_representable(variable, np.append(values[is_observed], values[list(partial)])):
            return None
        records = {
            index: simulate_partial_evidence(self.scenario, variable, evidence, value, rng)
            for (index, evidence), value in zip(
                partial.items(), _convert_values(variable, values[list(partial)]), strict=True
            )
        }
        if not variable.plate:
            return records[0] if records else PointEvidence(*_convert_values(variable, values))
        is_observed[[index for index, record in records.items() if isinstance(record, PointEvidence)]] = True
        partial = {index: record for index, record in records.items() if not is_observed[index]}
        return Observations(np.where(is_observed, values, np.nan), partial)

    @cached_property
    def _ancestor_names(self) -> list[str]:
        """The variables that have a strict descendant with evidence."""
        names: set[str] = set()
        for component in reversed(self._components):
            if any(variable.name in names or variable.name in self._partial_evidence for variable in component):
                names.update(reference.name for variable in component for reference in variable.inputs)
        return [variable.name for variable in self.variables if variable.name in names]

    def _find_undefined_ancestors(self, points: Mapping[str, FloatArray]) -> list[str]:
        """Return the undefined ancestors of evidence that is defined, since it reads another row or branch."""
        names = [name for name in self._ancestor_names if np.isnan(points[name]).any()]
        if names and all(self.scenario.variables[name].plate for name in names):
            raise _make_simulation_error(
                f"some elements of {names[0]} have invalid parameters; use priors that keep its parameters valid"
            )
        return names


def _remove_underflow(variable: Variable, cpd: ConditionalDistribution, values: FloatArray) -> FloatArray:
    """Replace 0 by the smallest normal float in a positive variable with constant parameters, such as a vague Gamma."""
    is_density = isinstance(cpd, ParametricCPD) and not (variable.is_integer or variable.atoms or variable.inputs)
    return np.maximum(values, TINY) if is_density and variable.distributions[0].support_bounds[0] == 0 else values


def _is_representable(variable: Variable, values: FloatArray) -> bool:
    return bool((np.abs(values) < (MAX_EXACT_INTEGER if variable.is_integer else np.inf)).all())


def _convert_values(variable: Variable, values: FloatArray) -> tuple[float, ...]:
    return tuple((values.astype(np.int64) if variable.states or variable.is_integer else values).tolist())
