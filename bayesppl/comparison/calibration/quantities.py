"""The test quantities of one replicate: functions of variables and data, at the true values and at the draws."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bayesppl.comparison.array_types import BoolArray, FloatArray
from bayesppl.comparison.calibration.cpd_sampler import TINY, CPDSampler
from bayesppl.comparison.calibration.evidence import get_element_evidence, is_censoring
from bayesppl.comparison.calibration.simulation import PriorSimulator
from bayesppl.comparison.draws.layout import Draws, Layout, build_layout
from bayesppl.comparison.spec_logp import compute_log_weight, iter_cpd_segments
from bayesppl.errors import BayespplError, format_name_list
from bayesppl.spec.ir.evidence import Evidence, IntervalEvidence, RepeatedEvidence
from bayesppl.spec.ir.variables import DeterministicCPD, DirichletCPD, Variable
from bayesppl.spec.scenario import Scenario

LOG_LIKELIHOOD, LOG_PRIOR = "log likelihood", "log prior"
# Values that agree in this many bits of the mantissa are tied, whichever program computed them.
SIGNIFICANT_BITS = 44


def round_significant(values: FloatArray) -> FloatArray:
    """Round to `SIGNIFICANT_BITS`, and flush the smallest normal floats to zero."""
    mantissas, exponents = np.frexp(np.where(np.abs(values) <= TINY, 0.0, values))
    return np.ldexp(np.rint(np.ldexp(mantissas, SIGNIFICANT_BITS)), exponents - SIGNIFICANT_BITS)


class QuantityEvaluator:
    """Evaluates the unobserved elements, the log likelihood and the log prior.

    Args:
        simulator: The simulator of the scenario.

    Attributes:
        tested_keys: The keys of the elements that no replicate observes, by array name and flat index.
    """

    def __init__(self, simulator: PriorSimulator) -> None:
        self._simulator, scenario = simulator, simulator.scenario
        self.tested_keys: dict[str, dict[int, str]] = {}
        for name, array in build_layout(scenario).items():
            partial = {} if array.is_table else get_element_evidence(scenario, array.variable)[1]
            keys = {
                index: array.format_key(position)
                for index, (position, value) in enumerate(np.ndenumerate(array.fixed_values))
                if np.isnan(value) and not (index in partial and is_censoring(scenario, array.variable, partial[index]))
            }
            if keys and not (scenario.imported and name in scenario.imported.auxiliary_names):
                self.tested_keys[name] = keys

    def compute_quantities(
        self, simulated: Scenario, layout: Layout, truth: Mapping[str, FloatArray], draws: Draws
    ) -> dict[str, FloatArray]:
        """Return each quantity that `draws` determine, by key, with axis (1 + draw,). Index 0 is the true value.

        Raises:
            BayespplError: If the draws lack a variable that the log likelihood reads.
        """
        with np.errstate(all="ignore"):
            points, is_known = self._assemble_points(simulated, layout, truth, draws)
            quantities = {
                key: points[name].reshape(1 + len(draws), -1)[:, index]
                for name, keys in self.tested_keys.items()
                for index, key in keys.items()
                if is_known[name][index]
            }
            terms = _LogDensityTerms(simulated, points, {name for name, mask in is_known.items() if not mask.all()})
            for key, iter_terms in ((LOG_LIKELIHOOD, terms.iter_likelihood_terms), (LOG_PRIOR, terms.iter_prior_terms)):
                if arrays := [term for variable in self._simulator.variables for term in iter_terms(variable)]:
                    quantities[key] = round_significant(sum(arrays, np.zeros(1 + len(draws))))
        return quantities

    def _assemble_points(
        self, simulated: Scenario, layout: Layout, truth: Mapping[str, FloatArray], draws: Draws
    ) -> tuple[dict[str, FloatArray], dict[str, BoolArray]]:
        """Stack the truth on the draws, fill in fixed and derived values, and mask the elements that have values."""
        points = {
            name: np.tile(array.fixed_values, (1 + len(draws), *[1] * len(array.axes)))
            for name, array in layout.items()
        }
        is_known = {name: ~np.isnan(array.fixed_values).ravel() for name, array in layout.items()}
        columns = [(name, slice(None), values) for name, values in draws.arrays.items()] + [
            (name, np.ravel_multi_index(position, layout[name].fixed_values.shape) + np.zeros(1, int), values)
            for (name, position), values in draws.elements.items()
        ]
        for name, indices, values in columns:
            true_values = truth[name].reshape(1, -1)[:, indices]
            if values.dtype == np.float32:
                true_values = true_values.astype(np.float32)
            stacked = round_significant(np.concatenate([true_values, values.reshape(len(draws), -1)], dtype=float))
            flat = points[name].reshape(len(stacked), -1)
            flat[:, indices] = np.where(is_known[name][indices], flat[:, indices], stacked)
            is_known[name][indices] = True
        derived_names = _find_derivable_names(self._simulator.variables, is_known)
        for variable, cpd, segment in self._simulator.iter_segments(derived_names):
            derived = CPDSampler(simulated, variable, cpd, segment, points).compute_derived_values()
            points[variable.name].reshape(1 + len(draws), -1)[:, segment] = round_significant(derived)
            is_known[variable.name][segment] = True
        return points, is_known


def _list_input_names(variable: Variable) -> list[str]:
    names = [reference.name for reference in variable.inputs if reference.kind in ("variable", "previous")]
    return [*names, f"{variable.name}.p"] if isinstance(variable.cpd, DirichletCPD) else names


def _is_derived(variable: Variable) -> bool:
    return isinstance(variable.cpd, DeterministicCPD) and isinstance(variable.initial_cpd, DeterministicCPD | None)


def _find_derivable_names(variables: Sequence[Variable], is_known: Mapping[str, BoolArray]) -> set[str]:
    """Return the deterministic variables with unknown elements whose inputs are all known or derivable."""
    unknown_names = {name for name, mask in is_known.items() if not mask.all()}
    candidates = [variable for variable in variables if variable.name in unknown_names and _is_derived(variable)]
    while True:
        blocking_names = unknown_names - {variable.name for variable in candidates}
        remaining = [variable for variable in candidates if blocking_names.isdisjoint(_list_input_names(variable))]
        if len(remaining) == len(candidates):
            return {variable.name for variable in remaining}
        candidates = remaining


class _LogDensityTerms:
    """The summands of the log likelihood and the log prior, with axis (point,). `unknown_names` lack some values."""

    def __init__(self, scenario: Scenario, points: Mapping[str, FloatArray], unknown_names: set[str]) -> None:
        self._scenario, self._points, self._unknown_names = scenario, points, unknown_names

    def iter_likelihood_terms(self, variable: Variable) -> Iterator[FloatArray]:
        observed, partial = get_element_evidence(self._scenario, variable)
        if (is_observed := ~np.isnan(observed)).any():
            vectors = is_observed.reshape(-1, *variable.event_shape or (1,))
            has_partial_vector = (vectors.any(axis=1) != vectors.all(axis=1)).any()
            if self._find_summable_parent(variable) is None:
                self._require_values(_list_input_names(variable) + [variable.name] * int(has_partial_vector))
            yield from self._iter_log_densities(variable, is_observed)
        indices_by_evidence: dict[Evidence, list[int]] = defaultdict(list)
        for index, evidence in partial.items():
            indices_by_evidence[evidence].append(index)
        for evidence, indices in indices_by_evidence.items():
            yield self._compute_partial_likelihood(variable, evidence, np.array(indices)).sum(axis=1)

    def iter_prior_terms(self, variable: Variable) -> Iterator[FloatArray]:
        """Yield the terms that the known values determine."""
        is_free = np.isnan(get_element_evidence(self._scenario, variable)[0])
        is_computable = self._unknown_names.isdisjoint([variable.name, *_list_input_names(variable)])
        if is_free.any() and is_computable and not _is_derived(variable):
            yield from self._iter_log_densities(variable, is_free)

    def _compute_partial_likelihood(self, variable: Variable, evidence: Evidence, indices: np.ndarray) -> FloatArray:
        """Return the log likelihood of the same `evidence` on each of the elements `indices`."""
        evaluator = CPDSampler(self._scenario, variable, variable.cpd, indices, self._points)
        values = self._get_values(variable)[:, indices]
        if isinstance(evidence, RepeatedEvidence):
            self._require_values(_list_input_names(variable))
            repeats = np.broadcast_to(evidence.values, (len(values), len(evidence.values)))
            return evaluator.compute_log_density(repeats) * evidence.counts
        if isinstance(evidence, IntervalEvidence) and is_censoring(self._scenario, variable, evidence):
            self._require_values(_list_input_names(variable))
            return np.broadcast_to(evaluator.compute_log_mass(evidence), values.shape)
        self._require_values([variable.name])
        return np.broadcast_to(compute_log_weight(evidence, np.nan_to_num(values)), values.shape)

    def _iter_log_densities(self, variable: Variable, mask: BoolArray) -> Iterator[FloatArray]:
        for cpd, segment in iter_cpd_segments(variable, variable.size):
            if len(indices := segment[mask[segment]]):
                values = self._get_values(variable)[:, indices]
                log_densities = [
                    log_weight
                    + CPDSampler(self._scenario, variable, cpd, indices, points).compute_log_density(
                        np.nan_to_num(values)
                    )
                    for log_weight, points in self._iter_parent_states(variable, indices)
                ]
                yield np.where(np.isnan(values), 0.0, np.logaddexp.reduce(log_densities)).sum(axis=1)

    def _find_summable_parent(self, variable: Variable) -> Variable | None:
        """Return the only unknown input if it is a finite variable with one element for each, as in a mixture."""
        names = self._unknown_names.intersection(_list_input_names(variable))
        parent = self._scenario.variables.get(names.pop()) if len(names) == 1 else None
        if parent is None or not (parent.states or parent.support) or parent.initial_cpd or variable.event_plate:
            return None
        is_aligned = (
            parent.plate == variable.plate
            and not parent.event_plate
            and all(
                item.kind == "variable" and item.index is None for item in variable.inputs if item.name == parent.name
            )
        )
        return parent if is_aligned and self._unknown_names.isdisjoint(_list_input_names(parent)) else None

    def _iter_parent_states(
        self, variable: Variable, indices: np.ndarray
    ) -> Iterator[tuple[FloatArray | float, Mapping[str, FloatArray]]]:
        """Yield the log probability of each state of the summable parent, with the points that have that state."""
        if (parent := self._find_summable_parent(variable)) is None:
            yield 0.0, self._points
            return
        evaluator = CPDSampler(self._scenario, parent, parent.cpd, indices, self._points)
        for state in range(len(parent.states)) or parent.support or ():
            states = np.full(self._points[parent.name].shape, float(state))
            log_weight = evaluator.compute_log_density(states.reshape(-1, parent.size)[:, indices])
            yield log_weight, {**self._points, parent.name: states}

    def _get_values(self, variable: Variable) -> FloatArray:
        return self._points[variable.name].reshape(-1, variable.size)

    def _require_values(self, names: Sequence[str]) -> None:
        if missing_names := [name for name in dict.fromkeys(names) if name in self._unknown_names]:
            raise BayespplError(
                f"the draws lack {format_name_list(missing_names)}, which the log likelihood reads; without it a "
                "sampler that ignores the data would pass, so return every unobserved element"
            )
