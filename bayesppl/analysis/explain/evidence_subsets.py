"""Splits a scenario's evidence into items, and solves the scenario given any subset of them."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from bayesppl.analysis.marginals import format_evidence_label, format_value, get_observed_mask
from bayesppl.analysis.probability_value import ProbabilityValue
from bayesppl.errors import BayespplError, NoExactAnswerError, format_name_list
from bayesppl.exact.discrete.updater import DiscreteUpdater
from bayesppl.exact.posterior import Posterior
from bayesppl.exact.solver import compute_posterior
from bayesppl.preprocess.pipeline import preprocess_scenario
from bayesppl.spec.ir.data import Observations
from bayesppl.spec.ir.evidence import Evidence, LikelihoodEvidence, PointEvidence, RepeatedEvidence, TargetEvidence
from bayesppl.spec.ir.plates import list_element_labels
from bayesppl.spec.ir.variables import TabularCPD, Variable
from bayesppl.spec.scenario import Scenario

MAX_UPDATE_STEPS = 8
ROW_BATCH_COUNT = 4
MAX_FRACTION_CELLS = 400
MAX_FRACTION_REPEATS = 2000


@dataclass(frozen=True, eq=False)
class EvidenceItem:
    """The evidence on one variable, one of a few repeats, or the observations of a range of plate elements.

    `is_event` is true if its likelihood is a probability, and false for a density or a weight.
    """

    label: str
    names: tuple[str, ...]
    is_event: bool
    evidence: Evidence | None = None
    element_indices: range = range(0)
    complement_label: str = "otherwise"


class SubsetSolver:
    """Computes and memoizes the posterior given each subset of `items`."""

    def __init__(self, scenario: Scenario) -> None:
        self._use_fractions = _should_use_fractions(scenario)
        self.scenario = preprocess_scenario(scenario, self._use_fractions).asking(scenario.query_keys)
        self.items = (*_split_variable_evidence(scenario, self.scenario), *_split_plate_observations(scenario))
        self.posterior = self.solve_scenario(self.scenario)
        self._posteriors: dict[frozenset[EvidenceItem], Posterior | None] = {frozenset(self.items): self.posterior}

    def solve_subset(self, items: Iterable[EvidenceItem]) -> Posterior | None:
        """Return the posterior given `items`, or None if that subset has no exact answer."""
        key = frozenset(items)
        if key not in self._posteriors:
            try:
                self._posteriors[key] = self.solve_scenario(self.build_scenario(key))
            except NoExactAnswerError:
                self._posteriors[key] = None
        return self._posteriors[key]

    def restrict_queries(self, keys: Sequence[str]) -> None:
        """Limit later solves to the marginals of `keys`, which can cost far less."""
        self.scenario = self.scenario.asking(keys)

    def get_evidence_probability(self, posterior: Posterior) -> ProbabilityValue:
        """Return the probability of the evidence, which in a Markov network is a ratio of partition functions."""
        if not self.scenario.factors:
            return _get_total(posterior)
        return _get_total(posterior) / _get_total(self.solve_subset(()) or self.solve_scenario(self.build_scenario(())))

    def solve_scenario(self, scenario: Scenario) -> Posterior:
        if scenario.is_discrete:
            return self.updater.posterior(scenario)
        if self._use_fractions:
            with suppress(BayespplError):  # With less evidence, a sum can become infinite.
                return compute_posterior(scenario, fractions=True)
        return compute_posterior(scenario)

    @cached_property
    def updater(self) -> DiscreteUpdater:
        return DiscreteUpdater(self.scenario, fractions=self._use_fractions)

    def build_scenario(self, items: Iterable[EvidenceItem]) -> Scenario:
        selected_items = set(items)
        evidence: dict[str, Evidence] = {}
        masks = {name: np.zeros(len(column.values), bool) for name, column in self.scenario.observations.items()}
        for item in filter(selected_items.__contains__, self.items):
            for name in item.names:
                if item.evidence is None:
                    masks[name][item.element_indices.start : item.element_indices.stop] = True
                else:
                    evidence[name] = _merge_evidence(evidence.get(name), item.evidence)
        if not masks:
            return self.scenario.replace_records(evidence=evidence)
        observations = {
            name: _mask_observations(column, masks[name]) for name, column in self.scenario.observations.items()
        }
        return self.scenario.replace_records(evidence=evidence, observations=observations)


def _get_total(posterior: Posterior) -> ProbabilityValue:
    total = posterior.evidence_probability
    return (
        ProbabilityValue.from_number(total) if isinstance(total, Fraction) else ProbabilityValue(posterior.log_evidence)
    )


def _should_use_fractions(scenario: Scenario) -> bool:
    """Return whether to use exact fractions; beyond the size limits they would be too long to display."""
    repeats = sum(
        sum(evidence.counts) for evidence in scenario.evidence.values() if isinstance(evidence, RepeatedEvidence)
    )
    cells = sum(_estimate_cell_count(scenario, variable) for variable in scenario.variables.values())
    cells += sum(factor.values.size for factor in scenario.factors)
    if cells > MAX_FRACTION_CELLS or repeats > MAX_FRACTION_REPEATS:
        return False
    return scenario.is_discrete or _has_fractions(scenario)


def _estimate_cell_count(scenario: Scenario, variable: Variable) -> float:
    """Estimate the size of the variable's table; infinite for a continuous variable."""
    if isinstance(variable.cpd, TabularCPD):
        cells = variable.cpd.values.size
    elif variable.states or variable.is_integer:
        cells = 4 * len(variable.parents) + len(variable.states or (variable.support or ())[: MAX_FRACTION_CELLS + 1])
    else:
        return math.inf
    return cells * len(scenario.get_element_labels(variable.name)) if variable.plate else cells


def _has_fractions(scenario: Scenario) -> bool:
    """Return whether every variable has a rational marginal, since plots read more than the queried ones."""
    if scenario.cases is not None or any(
        isinstance(evidence, TargetEvidence) for evidence in scenario.evidence.values()
    ):
        return False
    try:
        compute_posterior(scenario.asking(list(scenario.variables)), fractions=True)
    except BayespplError:
        return False
    return True


def _split_variable_evidence(original: Scenario, preprocessed: Scenario) -> Iterator[EvidenceItem]:
    for name in original.evidence:
        variable, evidence = preprocessed.variables[name], preprocessed.evidence[name]
        is_event = _is_event(variable, evidence)
        if isinstance(evidence, RepeatedEvidence) and 1 < sum(evidence.counts) <= MAX_UPDATE_STEPS // 2:
            for value in Counter(dict(zip(evidence.values, evidence.counts, strict=True))).elements():
                yield EvidenceItem(
                    f"{name}={format_value(variable, value)}", (name,), is_event, RepeatedEvidence((value,), (1,))
                )
        elif isinstance(evidence, PointEvidence) and len(variable.states) == 2:
            complement_label = f"{name}={variable.states[1 - int(evidence.value)]}"
            yield EvidenceItem(
                original.format_evidence(name), (name,), is_event, evidence, complement_label=complement_label
            )
        else:
            yield EvidenceItem(format_evidence_label(original, name), (name,), is_event, evidence)


def _split_plate_observations(scenario: Scenario) -> Iterator[EvidenceItem]:
    """Yield one item for each observed plate element, or ROW_BATCH_COUNT batches if there are many."""
    names_by_plate: dict[str, list[str]] = {}
    for name, observations in scenario.observations.items():
        if get_observed_mask(observations).any():
            names_by_plate.setdefault(scenario.variables[name].plate or "", []).append(name)
    for plate, names in names_by_plate.items():
        observed = np.flatnonzero(np.any([get_observed_mask(scenario.observations[name]) for name in names], axis=0))
        is_event = all(_are_events(scenario.variables[name], scenario.observations[name]) for name in names)
        # A vector is observed as a whole, so the unit of a multivariate variable is all of its components.
        stride = max(math.prod(scenario.variables[name].event_shape) for name in names)
        observed = np.unique(observed // stride) * stride
        for batch in np.array_split(observed, len(observed) if len(observed) <= MAX_UPDATE_STEPS else ROW_BATCH_COUNT):
            element_indices = range(batch[0], batch[-1] + stride)
            yield EvidenceItem(
                _format_batch_label(scenario, plate, names, element_indices),
                tuple(names),
                is_event,
                element_indices=element_indices,
            )


def _format_batch_label(scenario: Scenario, plate: str, names: list[str], element_indices: range) -> str:
    labels, variable = scenario.get_element_labels(names[0]), scenario.variables[names[0]]
    if variable.event_plate:
        if not variable.plates:
            return format_name_list(names)
        stride, labels = variable.event_plate.size, list_element_labels(variable.plates)
        first, last, plate = (
            labels[element_indices[0] // stride],
            labels[element_indices[-1] // stride],
            plate.rpartition(",")[0],
        )
        return f"{plate} {first}" if first == last else f"{'rows' if plate == 'row' else plate} {first} to {last}"
    if len(element_indices) > 1:
        return f"{'rows' if plate == 'row' else plate} {labels[element_indices[0]]} to {labels[element_indices[-1]]}"
    value = scenario.observations[names[0]].values[element_indices[0]]
    if len(names) > 1 or np.isnan(value):
        return f"{plate} {labels[element_indices[0]]}"
    counts = scenario.data.row_counts if scenario.data and plate == "row" else None
    repeats = f" ×{counts[element_indices[0]]:,.0f}" if counts is not None and counts[element_indices[0]] > 1 else ""
    return f"{variable.name}[{labels[element_indices[0]]}]={format_value(variable, value)}{repeats}"


def _mask_observations(observations: Observations, mask: np.ndarray) -> Observations:
    partial = {
        element_index: evidence for element_index, evidence in observations.partial.items() if mask[element_index]
    }
    return Observations(np.where(mask, observations.values, np.nan), partial)


def _merge_evidence(earlier: Evidence | None, later: Evidence) -> Evidence:
    """Merge two items on one variable. Only repeated evidence is split into several items."""
    if not (isinstance(earlier, RepeatedEvidence) and isinstance(later, RepeatedEvidence)):
        return later
    counts = Counter(dict(zip(earlier.values, earlier.counts, strict=True)))
    counts.update(later.values)
    return RepeatedEvidence(tuple(counts), tuple(counts.values()))


def _is_event(variable: Variable, evidence: Evidence) -> bool:
    is_density = isinstance(evidence, PointEvidence | RepeatedEvidence) and not (variable.states or variable.is_integer)
    return not is_density and not isinstance(evidence, LikelihoodEvidence)


def _are_events(variable: Variable, observations: Observations) -> bool:
    evidence_items = [
        *observations.partial.values(),
        *([] if np.isnan(observations.values).all() else [PointEvidence(0)]),
    ]
    return all(_is_event(variable, evidence) for evidence in evidence_items)
