"""Comparison of each imported variable with PyMC's own log-probability, at points drawn from the prior."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bayesppl.comparison.array_types import FloatArray
from bayesppl.comparison.draws.layout import build_layout
from bayesppl.comparison.spec_logp import CPDEvaluator, Points, iter_cpd_segments
from bayesppl.errors import NoExactAnswerError
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.lowering import get_spec_name, lower_scenario
from bayesppl.pymc_import.importer import SEPARATOR, ImportedVariable, ModelImporter
from bayesppl.pymc_import.scalar_ops import UntranslatableError
from bayesppl.pymc_import.validity import build_validity_condition
from bayesppl.spec.ir.evidence import Evidence, IntervalEvidence
from bayesppl.spec.ir.expressions import Expression
from bayesppl.spec.ir.families import FAMILIES, LOG_DENSITY
from bayesppl.spec.ir.variables import DeterministicCPD, MultivariateCPD, ParametricCPD, Variable
from bayesppl.spec.parser.declarations import BOOLEAN_STATES
from bayesppl.spec.scenario import Scenario

logger = logging.getLogger("bayesppl")

MIN_POINTS, MAX_POINTS = 16, 256
MAX_VALUE_COUNT = 200_000
ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE = 1e-5, 1e-6
# Below these log probabilities and log densities, PyMC's formulas may lose the tolerance to rounding.
MIN_LOG_PROBABILITY, MIN_LOG_DENSITY = -15.0, -1e6
# At a point with an input beyond these magnitudes, either side may overflow or cancel. Some such points may differ.
MODERATE_MAGNITUDES = (1e-3, 20.0)
MAX_EXTREME_MISMATCH_RATE = 0.25
# Drawn values are clipped to these magnitudes.
DRAWN_MAGNITUDES = (1e-6, 1e9)


def build_checked_scenario(importer: ModelImporter) -> tuple[Scenario, int]:
    """Import until every translated variable matches PyMC, and return the scenario and the number of test points."""
    while True:
        scenario = importer.build_scenario()
        points = _draw_points(scenario)
        mismatches = [item for item in importer.variables if not _matches_pymc(importer, item, scenario, points)]
        if not mismatches:
            break
        for item in mismatches:
            logger.debug(f"the translation of {item.name} differs from PyMC's log-probability")
            importer.reject_method(item)
    for name, cause in importer.omissions.items():
        logger.warning(f"the Deterministic {name} is omitted, because it uses {cause}")
    return _enforce_validity(importer, scenario, points), len(next(iter(points.values())))


def _get_partial_evidence(scenario: Scenario, variable: Variable) -> Iterator[tuple[int, IntervalEvidence]]:
    entries: dict[int, Evidence | None] = (
        dict(scenario.observations[variable.name].partial)
        if variable.plate
        else {0: scenario.evidence.get(variable.name)}
    )
    return ((index, item) for index, item in entries.items() if isinstance(item, IntervalEvidence))


def _draw_points(scenario: Scenario) -> Points:
    """Draw each variable given its parents. Half of the points stay near the medians, where no prior is extreme."""
    rng, layout = np.random.default_rng(0), build_layout(scenario)
    size = sum(variable.size for variable in scenario.variables.values())
    count = int(np.clip(MAX_VALUE_COUNT // size, MIN_POINTS, MAX_POINTS))
    spreads = np.minimum(10 ** np.linspace(-4, 4, count), 0.9999)[:, None]
    points: dict[str, np.ndarray] = {}
    for name, variable in scenario.variables.items():
        levels = 0.5 + spreads * rng.uniform(-0.5, 0.5, (count, variable.size))
        fixed_values = layout[name].fixed_values.ravel()
        values = np.where(np.isnan(fixed_values), 0.0, np.broadcast_to(fixed_values, levels.shape))
        points[name] = values if variable.plate else values[:, 0]
        if np.isnan(fixed_values).any():
            np.copyto(values, _draw_values(scenario, variable, points, levels, rng), where=np.isnan(fixed_values))
        for index, interval in _get_partial_evidence(scenario, variable):
            is_inside = (interval.low <= values[:, index]) & (values[:, index] <= interval.high)
            inside = values[is_inside, index][:1].tolist() or [
                np.clip(0, interval.low + 1, None).clip(max=interval.high)
            ]
            values[~is_inside, index] = inside[0]
    return points


def _draw_values(
    scenario: Scenario, variable: Variable, points: Points, levels: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Return values with axes (point, element): quantiles if there are any, else arbitrary values in the support."""
    cpd = variable.cpd
    evaluator = CPDEvaluator(scenario, variable, cpd, np.arange(variable.size), points)
    if isinstance(cpd, DeterministicCPD):
        return evaluator.compute_derived_values()
    if variable.states:
        return rng.integers(len(variable.states), size=levels.shape).astype(float)
    logits = np.log(levels / (1 - levels))
    if isinstance(cpd, MultivariateCPD) and cpd.family != "MvNormal":
        weights = np.exp(logits).reshape(len(levels), -1, variable.shape[-1])
        weights /= weights.sum(axis=-1, keepdims=True)
        if cpd.family == "Multinomial":
            totals = _evaluate_expression(scenario, replace(variable, event_plate=None), cpd.parameters["n"][0], points)
            weights = rng.multinomial(np.nan_to_num(totals).clip(0, 1e9).astype(int), weights).astype(float)
        return weights.reshape(levels.shape)
    if not isinstance(cpd, ParametricCPD) or variable.initial_cpd or not FAMILIES[cpd.rows[0].family].is_proper:
        return np.exp(logits) if variable.distributions and variable.distributions[0].support_bounds[0] >= 0 else logits
    values = np.nan_to_num(evaluator.compute_quantiles(levels), nan=1.0)
    return np.sign(values) * np.abs(values).clip(*DRAWN_MAGNITUDES)


def _evaluate_expression(scenario: Scenario, variable: Variable, expression: Expression, points: Points) -> FloatArray:
    """Evaluate an expression over the plates of `variable`. The result broadcasts to the axes (point, element)."""
    numeric = replace(variable, states=())
    evaluator = CPDEvaluator(scenario, numeric, DeterministicCPD(expression), np.arange(variable.size), points)
    return evaluator.compute_derived_values()


def _compute_log_densities(scenario: Scenario, variable: Variable, points: Points, is_censored: bool) -> FloatArray:
    """Return the log density with axes (point, element). A censored element has the log mass of its interval."""
    values = points[variable.name].reshape(len(points[variable.name]), -1)
    log_densities = np.zeros(values.shape)
    for cpd, indices in iter_cpd_segments(variable, variable.size):
        evaluator = CPDEvaluator(scenario, variable, cpd, indices, points)
        log_densities[:, indices] = evaluator.compute_log_density(values[:, indices])
    if is_censored and (intervals := dict(_get_partial_evidence(scenario, variable))):
        low, high = np.array([(item.low, item.high) for item in intervals.values()]).T
        evaluator = CPDEvaluator(scenario, variable, variable.cpd, np.array(list(intervals)), points)
        log_densities[:, list(intervals)] = evaluator.compute_log_mass(IntervalEvidence(low, high))
    return log_densities


def _compute_translated_values(
    item: ImportedVariable, variable: Variable, scenario: Scenario, points: Points
) -> FloatArray:
    """Return the values of a Deterministic, or else the log densities, with a mixture's component summed out."""
    if isinstance(variable.cpd, DeterministicCPD):
        return points[variable.name].reshape(len(points[variable.name]), -1)
    is_censored = variable.name.endswith(f"{SEPARATOR}uncensored")
    if not item.records[0].name.endswith(f"{SEPARATOR}component"):
        return _compute_log_densities(scenario, variable, points, is_censored)
    selector, terms = scenario.variables[item.records[0].name], []
    for state in range(len(selector.states)):
        fixed = {**points, selector.name: np.full(points[selector.name].shape, float(state))}
        log_weights = _compute_log_densities(scenario, selector, fixed, False)
        terms.append(log_weights + _compute_log_densities(scenario, variable, fixed, is_censored))
    return np.logaddexp.reduce(terms)


def _matches_pymc(importer: ModelImporter, item: ImportedVariable, scenario: Scenario, points: Points) -> bool:
    if item.checked_record is None:
        return True
    variable, is_random = scenario.variables[item.checked_record.name], item.tensor in importer.model.rvs_to_values
    try:
        graph = importer.graph
        expected = graph.evaluate_tensor(graph.build_logp(item.tensor) if is_random else item.tensor, points)
    except UntranslatableError:
        return False
    actual = _compute_translated_values(item, variable, scenario, points)
    if actual.shape != expected.shape:
        actual, expected = actual.sum(axis=1, keepdims=True), expected.sum(axis=1, keepdims=True)
    is_informative = np.isfinite(actual) | np.isfinite(expected)
    if not isinstance(variable.cpd, DeterministicCPD):
        # One invalid parameter makes all of PyMC's elements -inf.
        is_informative &= ~(np.isneginf(actual).any(axis=1) & ~np.isfinite(expected).any(axis=1))[:, None]
        is_discrete = is_random and not item.tensor.dtype.startswith("float") and not variable.initial_cpd
        is_informative &= np.fmax(actual, expected) > (MIN_LOG_PROBABILITY if is_discrete else MIN_LOG_DENSITY)
    is_close = np.isclose(actual, expected, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE)
    is_mismatch, is_moderate = (is_informative & ~is_close).any(axis=1), np.ones(len(actual), bool)
    for name in filter(lambda name: not scenario.variables[name].states, variable.parents):
        magnitudes = np.abs(points[name]).reshape(len(actual), -1)
        is_moderate &= ((magnitudes == 0) | (magnitudes == magnitudes.clip(*MODERATE_MAGNITUDES))).all(axis=1)
    max_mismatch_count = MAX_EXTREME_MISMATCH_RATE * is_informative.any(axis=1).sum()
    return not (is_mismatch & is_moderate).any() and is_mismatch.sum() <= max_mismatch_count


def _find_possibly_invalid_names(scenario: Scenario) -> set[str]:
    if not scenario.is_discrete:
        with suppress(NoExactAnswerError):
            model = lower_scenario(scenario)
            is_valid = IntervalAnalysis(model).is_always_valid
            return {get_spec_name(name) for name, node in model.nodes.items() if not all(map(is_valid, node.cpds))}
    return set() if scenario.is_discrete else set(scenario.variables)


def _enforce_validity(importer: ModelImporter, scenario: Scenario, points: Points) -> Scenario:
    """Observe that the parameters of each free variable are valid, and warn where invalid ones cut the prior."""
    invalid_names, is_changed = _find_possibly_invalid_names(scenario), False
    for item in importer.variables:
        for record in [scenario.variables[record.name] for record in item.records if record.name in invalid_names]:
            condition = build_validity_condition(record)
            if condition is None or [row.family for row in record.distributions] == [LOG_DENSITY.name]:
                continue
            if not _evaluate_expression(scenario, record, condition, points).all():
                logger.warning(
                    f"the parameters of {item.name} are invalid for some prior values; "
                    "as in PyMC, those values have probability zero, which cuts the prior"
                )
            if item.tensor not in importer.graph.data:
                plates = () if record.initial_cpd else record.plates
                guard = Variable(f"{record.name}{SEPARATOR}valid", BOOLEAN_STATES, DeterministicCPD(condition), plates)
                item.add_record(guard, np.full(guard.shape, BOOLEAN_STATES[0]).tolist())
                is_changed = True
    return importer.assemble_scenario() if is_changed else scenario
