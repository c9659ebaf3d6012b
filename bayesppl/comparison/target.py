"""The exact side of a comparison: the reference posterior and the events to test against it."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from numbers import Real
from typing import NamedTuple

import numpy as np

from bayesppl.comparison.draws.layout import Draws, ElementId, Layout, build_layout
from bayesppl.comparison.draws.rounding import Rounding
from bayesppl.comparison.factors import FactorModel
from bayesppl.comparison.statistics.constraints import Constraint, ConstraintChecker, iter_constraints
from bayesppl.comparison.statistics.event_selection import select_events
from bayesppl.comparison.statistics.events import EventSet
from bayesppl.comparison.statistics.features import DrawEncoder, EncodedDraws
from bayesppl.comparison.statistics.quantities import Quantity, get_undefined_probability, select_quantities
from bayesppl.comparison.statistics.reference_sample import SEED_ENTROPY, ExactSampler
from bayesppl.errors import BayespplError, NoExactAnswerError, format_name_list
from bayesppl.exact.posterior import Posterior
from bayesppl.exact.solver import compute_posterior
from bayesppl.preprocess.pipeline import preprocess_scenario
from bayesppl.spec.argument_checks import check_scenario_argument
from bayesppl.spec.scenario import Scenario

PILOT_SIZE = 16_000
_ALTERNATIVE_CHECKS = (
    "To test a sampler without an exact answer, use `calibrate` (calibrate_sampler), or compare it with trusted draws "
    "through --reference (reference=)"
)


class ReferencePosterior(NamedTuple):
    """The exact solution against which draws are tested.

    Attributes:
        scenario: The scenario as passed by the caller, before preprocessing.
        query_posterior: The posterior of the queried variables.
        posterior: The posterior from which the marginal of any variable is read.
        layout: The arrays that a draw may contain.
        trusted_draws: The draws from which the posteriors are estimated, if they are not exact.
    """

    scenario: Scenario
    query_posterior: Posterior
    posterior: Posterior
    layout: Layout
    trusted_draws: Draws | None = None

    def is_partly_undefined(self, name: str) -> bool:
        """Return whether a draw of the array `name` may be NaN, because its parameters may be invalid."""
        return not (self.layout[name].is_table or self.posterior.is_always_defined(name)) and any(
            _may_be_undefined(self.posterior, self.layout[name].format_key(position))
            for position in self.layout[name].free_positions
        )


class ComparisonTarget(NamedTuple):
    """What a set of draws can be tested against.

    Attributes:
        reference: The exact solution.
        model: The factors and derived quantities that the draws determine.
        events: The events to test.
        constraints: The conditions that every draw must meet.
        sampler: The source of the reference sample.
        roundings: The precision of the arrays whose draws are rounded.
        omitted_names: The unobserved arrays that are not compared.
        notes: Remarks on incomplete coverage.
    """

    reference: ReferencePosterior
    model: FactorModel
    events: EventSet
    constraints: Sequence[Constraint]
    sampler: ExactSampler
    roundings: Mapping[str, Rounding]
    omitted_names: list[str]
    notes: list[str]


@dataclass(frozen=True)
class _SharedElements:
    first: Container[ElementId]
    second: Container[ElementId]

    def __contains__(self, element: object) -> bool:
        return element in self.first and element in self.second


def solve_reference(scenario: Scenario) -> ReferencePosterior:
    """Preprocess and solve `scenario`, for all variables at once where that is tractable."""
    check_scenario_argument(scenario)
    preprocessed = preprocess_scenario(scenario)
    try:
        query_posterior = posterior = compute_posterior(preprocessed)
    except NoExactAnswerError as error:
        raise NoExactAnswerError(f"{error}. {_ALTERNATIVE_CHECKS}") from None
    if preprocessed.ask and preprocessed.is_discrete:
        with suppress(NoExactAnswerError):  # `query_posterior` then solves each variable on demand.
            posterior = compute_posterior(preprocessed.asking(None))
    return ReferencePosterior(scenario, query_posterior, posterior, build_layout(preprocessed))


def build_target(
    reference: ReferencePosterior,
    available: Container[ElementId],
    roundings: Mapping[str, Rounding] | None = None,
    ignored_names: Sequence[str] = (),
) -> ComparisonTarget:
    """Select the events and constraints on the `available` elements, and on the derived ones that they determine.

    Args:
        reference: The exact solution.
        available: The elements that the draws contain.
        roundings: The precision of the arrays whose draws are rounded.
        ignored_names: Names in the draws that match no variable, for the error message.

    Raises:
        BayespplError: A variable in `ask` is missing, or no unobserved variable is available.
        NoExactAnswerError: No available variable can be solved.
    """
    posterior, roundings = reference.posterior, roundings or {}
    if reference.trusted_draws is not None:
        available = _SharedElements(available, reference.trusted_draws)
    model = FactorModel(posterior.scenario, reference.layout, available, cache(reference.is_partly_undefined))
    _check_asked_variables(reference, model, ignored_names)
    quantities, omitted_names, notes = select_quantities(posterior, reference.layout, model, roundings)
    if not quantities and notes:
        raise NoExactAnswerError(notes[0])
    if not quantities:
        remedy = f"add draws of {format_name_list(omitted_names)}" if omitted_names else "leave a variable unobserved"
        raise BayespplError(f"there is nothing to compare: every sampled variable is observed or set by do; {remedy}")
    sampler, constraints, pilot = ExactSampler(posterior, model, roundings), list(iter_constraints(model)), None
    if not posterior.scenario.is_discrete or model.densities:
        try:
            exact_draws = sampler.sample_draws(min(PILOT_SIZE, sampler.chunk_size), np.random.default_rng(SEED_ENTROPY))
        except NoExactAnswerError as error:
            notes.append(f"Joint events of numeric variables are not compared: {error}")
        else:
            pilot = DrawEncoder(model, quantities).encode_draws(sampler.mimic_draws(exact_draws))
            if roundings and model.computed_names:
                quantities = _bound_rounding_errors(model, quantities, exact_draws, pilot)
            # Exact draws violate a constraint only by rounding or underflow, which then affects a correct sampler too.
            checker = ConstraintChecker(model, constraints, roundings)
            checker.check_draws(pilot.points, pilot.log_densities)
            if names := [name for index in checker.violations for name in constraints[index].names]:
                notes.append(
                    f"Rounding prevents a check of the joint support of {format_name_list(dict.fromkeys(names))}."
                )
            constraints = [item for index, item in enumerate(constraints) if index not in checker.violations]
    events = select_events(posterior, model, quantities, pilot)
    return ComparisonTarget(reference, model, events, constraints, sampler, roundings, omitted_names, notes)


def _may_be_undefined(posterior: Posterior, key: str) -> bool:
    try:
        return get_undefined_probability(posterior, key) > 0
    except NoExactAnswerError:
        return True


def _check_asked_variables(reference: ReferencePosterior, model: FactorModel, ignored_names: Sequence[str]) -> None:
    """Raise if the draws lack an unobserved element of a key in `ask`, or every cell of a table in it."""
    scenario, missing_keys = reference.query_posterior.scenario, []
    for key in scenario.ask:
        variable, element_index, is_table, cell = scenario.resolve_quantity(key)
        array = reference.layout[f"{variable.name}.p" if is_table else variable.name]
        position = cell or (None if element_index is None else (element_index,))
        positions = (
            array.free_positions if position is None else [position] * bool(np.isnan(array.fixed_values[position]))
        )
        missing = [position for position in positions if ElementId(array.name, position) not in model]
        if missing and len(missing) == len(positions):
            missing_keys.append(key)
        elif not is_table:
            missing_keys += map(array.format_key, missing)
    if missing_keys:
        unmatched = f" (not in the scenario: {format_name_list(ignored_names)})" if ignored_names else ""
        raise BayespplError(
            f"the draws lack {format_name_list(missing_keys)}, which the scenario asks for{unmatched}; add the draws, "
            "or ask only for the variables that they contain, with --ask or scenario.asking"
        )


def _bound_rounding_errors(
    model: FactorModel, quantities: Sequence[Quantity], exact_draws: Draws, pilot: EncodedDraws
) -> list[Quantity]:
    """Set the `error` of each computed quantity from the pilot draws that cross a cut when its inputs are rounded."""
    unrounded_codes, bounded = DrawEncoder(model, quantities).encode_draws(exact_draws).codes, list(quantities)
    for index, quantity in enumerate(quantities):
        if quantity.element.name in model.computed_names:
            codes = np.arange(quantity.code_count - 1)[:, None]
            counts = ((pilot.codes[index] <= codes) != (unrounded_codes[index] <= codes)).sum(axis=1)
            errors = (counts + 4 * np.sqrt(counts) + 2) / len(exact_draws)
            bounded[index] = replace(
                quantity, error=float(errors.max()), cut_errors=None if quantity.states else errors
            )
    return bounded


def check_tolerance_argument(tolerance: object) -> None:
    if not isinstance(tolerance, Real) or not 0 < float(tolerance) < 1:
        raise BayespplError(f"tolerance: must be a probability above 0 and below 1, such as 0.01, not {tolerance!r}")
