"""The Bayes factor of two scenarios, from their exact marginal likelihoods."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayesppl.api.solve import solve
from bayesppl.errors import BayespplError, ImpossibleEvidenceError, format_name_list
from bayesppl.spec.argument_checks import check_argument
from bayesppl.spec.ir.evidence import (
    Evidence,
    LikelihoodEvidence,
    PointEvidence,
    RepeatedEvidence,
    SetEvidence,
    TargetEvidence,
)
from bayesppl.spec.ir.plates import ROW_PLATE
from bayesppl.spec.ir.variables import Variable
from bayesppl.spec.parser.numbers import parse_state_values
from bayesppl.spec.parser.symbol_table import make_reference
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.display import Displayable

_ORDINALS = ("first", "second")


@dataclass(frozen=True, repr=False)
class BayesFactor(Displayable):
    """The ratio of the first scenario's marginal likelihood to the second's. `float()` gives its value.

    Attributes:
        names: The title or file name of each scenario.
        log_evidences: The log marginal likelihood of each; -inf if it makes the observations impossible.
        methods: The inference method of each.
        error: The estimated absolute error of `log`, which is the relative error of the factor; 0 for closed forms.
    """

    names: tuple[str, str]
    log_evidences: tuple[float, float]
    methods: tuple[str, str]
    error: float

    @property
    def log(self) -> float:
        """The natural logarithm of the factor. Unlike the factor, it cannot overflow or underflow."""
        return self.log_evidences[0] - self.log_evidences[1]

    def __float__(self) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(self.log))

    def to_dict(self) -> dict[str, object]:
        """Return the data that `bayes-factor --json` prints."""
        scenarios = zip(self.names, self.log_evidences, self.methods, strict=True)
        return {
            "bayes_factor": float(self),
            "log_bayes_factor": self.log,
            "error": self.error,
            "scenarios": [{"name": name, "log_evidence": value, "method": method} for name, value, method in scenarios],
        }


class _Observation(NamedTuple):
    """The evidence on one element, in a form that does not depend on the order of states."""

    value: object
    is_density: bool


def compute_bayes_factor(first: Scenario, second: Scenario) -> BayesFactor:
    """Compute how many times more probable the observations are under `first` than under `second`.

    The scenarios may differ in their variables, priors, covariates, interventions and unobserved rows. What they ask
    is not computed.

    Args:
        first: The scenario of the numerator.
        second: The scenario of the denominator.

    Returns:
        The factor, with its logarithm and error. It is 0 or infinite if one scenario rules out the observations.

    Raises:
        BayespplError: If the observations or the cases differ, nothing is observed, the evidence is a `target`, or a
            prior is improper.
        ImpossibleEvidenceError: If both scenarios rule out the observations.
        NoExactAnswerError: If a marginal likelihood has no exact method.
    """
    scenarios = first, second
    for ordinal, scenario in zip(_ORDINALS, scenarios, strict=True):
        check_argument(ordinal, scenario, isinstance(scenario, Scenario), "make a Scenario with bp.load(path)")
        scenario.check_decisions()
    observations = [dict(_iterate_observations(scenario)) for scenario in scenarios]
    _check_same_observations(scenarios, observations)
    _check_same_row_counts(first, second)
    _check_same_cases(first, second)
    results, errors = [], []
    for ordinal, scenario in zip(_ORDINALS, scenarios, strict=True):
        try:
            results.append(_compute_log_evidence(scenario, observations[0], ordinal))
        except ImpossibleEvidenceError as error:
            results.append((-math.inf, "impossible evidence", 0.0))
            errors.append(error)
    if len(errors) == len(scenarios):
        raise errors[0]
    log_evidences, methods, log_errors = zip(*results, strict=True)
    return BayesFactor(_name_scenarios(first, second), log_evidences, methods, sum(log_errors))


def _name_scenarios(first: Scenario, second: Scenario) -> tuple[str, str]:
    candidates = (first.origin, second.origin), (first.title, second.title), _ORDINALS
    return next(names for names in candidates if all(names) and names[0] != names[1])


def _compute_log_evidence(
    scenario: Scenario, observations: Mapping[str, _Observation], ordinal: str
) -> tuple[float, str, float]:
    # The marginal of an element with a known value costs nothing.
    key = next(
        (key for key, item in observations.items() if isinstance(item.value, float | str)), next(iter(observations))
    )
    posterior = solve(scenario.asking(key))
    log_evidence = posterior.log_evidence
    if log_evidence is None or math.isnan(log_evidence):
        raise BayespplError(
            f"bayes factor: the {ordinal} scenario has an improper prior, so it has no marginal likelihood; "
            "replace each Flat or HalfFlat by a proper prior"
        )
    if scenario.factors:  # A product of factors is not normalized.
        log_evidence -= solve(scenario.observe(None).asking(key)).log_evidence
    return log_evidence, posterior.method, posterior.error


def _iterate_observations(scenario: Scenario) -> Iterator[tuple[str, _Observation]]:
    """Yield the evidence on each element by its query key. Evidence that `do` makes certain is left out."""
    for name, variable in scenario.variables.items():
        if name in scenario.interventions:
            continue
        labels = _list_value_labels(variable)
        is_continuous = not (variable.states or variable.is_integer)
        if variable.plate:
            observed, keys = scenario.observations[name], variable.element_labels
            indices = np.flatnonzero(~np.isnan(observed.values))
            for index, value in zip(indices.tolist(), observed.values[indices].tolist(), strict=True):
                yield f"{name}[{keys[index]}]", _Observation(labels[int(value)] if labels else value, is_continuous)
            items = [(f"{name}[{keys[index]}]", evidence) for index, evidence in observed.partial.items()]
        else:
            items = [(name, scenario.evidence[name])] if name in scenario.evidence else []
        for key, evidence in items:
            is_density = is_continuous and isinstance(evidence, PointEvidence | RepeatedEvidence)
            yield key, _Observation(_canonicalize_evidence(key, variable, evidence), is_density)


def _list_value_labels(variable: Variable) -> list[float] | list[str]:
    """Return the number of each state if all have one, so that `yes` matches a count of 1; else the state names."""
    numbers = parse_state_values(variable.states)
    return list(map(float, numbers)) if numbers else list(variable.states)


def _canonicalize_evidence(key: str, variable: Variable, evidence: Evidence) -> object:
    labels = _list_value_labels(variable)

    def get_label(value: float) -> float | str:
        return labels[int(value)] if labels else float(value)

    match evidence:
        case TargetEvidence() | LikelihoodEvidence(source_target=TargetEvidence()):
            raise BayespplError(
                f"bayes factor: the `target` on {key} fixes a posterior and has no probability; use `likelihood`"
            )
        case PointEvidence(value):
            return get_label(value)
        case SetEvidence(values):
            return frozenset(map(get_label, values))
        case RepeatedEvidence(values, counts):
            return "repeated", dict(zip(map(get_label, values), counts, strict=True))
        case LikelihoodEvidence(weights):
            return "likelihood", dict(zip(labels or variable.support or (), weights, strict=True))
    return evidence


def _check_same_observations(scenarios: tuple[Scenario, Scenario], observations: list[dict[str, _Observation]]) -> None:
    first, second = observations
    if not first and not second:
        has_cases = any(scenario.cases for scenario in scenarios)
        remedy = "the evidence is conditional on `cases`, so pass those rows as `data`, with `per: row`"
        raise BayespplError(f"bayes factor: nothing is observed; {remedy if has_cases else 'add `observe` or `data`'}")
    for ordinal, own, other in zip(_ORDINALS, observations, observations[::-1], strict=True):
        if keys := [key for key in own if key not in other]:
            raise BayespplError(
                f"bayes factor: the observations differ: only the {ordinal} scenario observes "
                f"{format_name_list(keys)}; give both the same observations"
            )
    for key, observation in first.items():
        if observation.value != second[key].value:
            texts = [scenario.format_evidence(key) for scenario in scenarios]
            raise BayespplError(
                f"bayes factor: the observations differ: the first scenario has {texts[0]}, and the second "
                f"{texts[1]}; give both the same observations, in the same order"
            )
        if observation.is_density != second[key].is_density:
            raise BayespplError(
                f"bayes factor: {key} is continuous in one scenario and discrete in the other, and the ratio of a "
                "density to a probability depends on the unit; use one kind of distribution in both"
            )


def _check_same_row_counts(first: Scenario, second: Scenario) -> None:
    if first.data is None or second.data is None:
        return
    counts = [
        np.ones(data.row_count) if data.row_counts is None else data.row_counts for data in (first.data, second.data)
    ]
    for name, observed in first.observations.items():
        rows = [*np.flatnonzero(~np.isnan(observed.values)).tolist(), *observed.partial]
        if (
            rows
            and first.variables[name].plate == second.variables[name].plate == ROW_PLATE
            and (counts[0][rows] != counts[1][rows]).any()
        ):
            raise BayespplError(f"bayes factor: the observations differ in the `row_counts` of {name}; make them equal")


def _check_same_cases(first: Scenario, second: Scenario) -> None:
    """Each log evidence is conditional on the cases, if the scenario learns from any."""
    if first.cases is None or second.cases is None:
        return
    is_same = np.array_equal(first.cases.counts, second.cases.counts) and all(
        np.array_equal(_decode_cases(first, name), _decode_cases(second, name))
        for name in first.cases.columns.keys() & second.cases.columns.keys()
    )
    if not is_same:
        raise BayespplError("bayes factor: the scenarios learn from different `cases`; give both the same rows")


def _decode_cases(scenario: Scenario, name: str) -> np.ndarray:
    assert scenario.cases is not None
    return np.array([*make_reference(scenario.variables[name]).states, ""])[scenario.cases.columns[name]]
