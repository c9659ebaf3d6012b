"""Depth-first search for the cheapest elimination plan.

Where a rule does not match a factor, the search either conditions on inputs of that factor or passes them to their next
rule. It knows the rules only through the EliminationRule protocol.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayesppl.errors import NoExactAnswerError, build_no_exact_answer_error, format_name_list
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.lowering import get_spec_name
from bayesppl.exact.hybrid.model.nodes import Factor
from bayesppl.exact.hybrid.planner.plan import EliminationPlan
from bayesppl.exact.hybrid.planner.row_merging import apply_row_counts, merge_identical_rows
from bayesppl.exact.hybrid.rules.base import EliminationRule, FactorInputs
from bayesppl.spec.ir.expressions import Reference
from bayesppl.utils.progress import check_deadline

MAX_AXES = 3
MAX_CUBATURE_AXES = 60
# An external function is too slow for the points that quadrature needs on more axes.
_MAX_EXTERNAL_AXES = 2
MAX_COMBINATIONS = 2**22
# In array cells: those that one pass processes, and those that one batch member allocates.
MAX_TIME_COST = 4 * 10**9
MAX_MEMORY_COST = 10**8
# The approximate minimum number of quadrature points, indexed by the number of axes.
MIN_POINTS_BY_AXIS_COUNT = (1, 1_500, 40_000, 800_000)
# In array cells: the limit on the final points of cubature, which needs at least `_MIN_CUBATURE_POINTS`.
MAX_CUBATURE_TIME_COST = 2 * 10**9
_MIN_CUBATURE_POINTS = 4_096
# Above this cost, a plan with a fallback rule uses cubature.
_MAX_FALLBACK_QUADRATURE_COST = 10**7
# So does one with an adaptive sum on several axes, whose terms multiply in the tails of the quadrature.
_MAX_ADAPTIVE_SUM_COST = 5 * 10**7
_MAX_VISITED_PLANS = 300
_MAX_BRANCHING_FACTOR = 8

type _FactorInput = tuple[Factor, Reference]


class PlanCandidate(NamedTuple):
    """A complete plan, and an equivalent one for the normalizer in which identical rows are merged."""

    plan: EliminationPlan
    merged_plan: EliminationPlan

    @property
    def cost(self) -> int:
        """The estimated number of array cells processed over all quadrature points."""
        if self.plan.uses_cubature and self.plan.axes:
            # The point count grows until it reaches that of plain Monte Carlo. The proposal's fit keeps worsening.
            point_count = min(_MIN_CUBATURE_POINTS + 500 * self.plan.axis_count**3, 10**6)
            return int(point_count * (1 + (self.plan.axis_count / 20) ** 2)) * self.merged_plan.time_cost
        return MIN_POINTS_BY_AXIS_COUNT[self.plan.axis_count] * self.merged_plan.time_cost


def find_cheapest_plan(
    initial_plan: EliminationPlan, intervals: IntervalAnalysis, max_axis_count: int
) -> PlanCandidate:
    """Find the cheapest plan that conditions on at least the elements that `initial_plan` does.

    Args:
        initial_plan: The factors, the latent elements, and the elements that must be conditioned on.
        intervals: Bounds on the model's expressions.
        max_axis_count: The maximum number of axes. Above `MAX_AXES`, cubature and the fallback rules are allowed.

    Returns:
        The candidate with the lowest cost, of the first kind that has one: adaptive quadrature; the same with fallback
            rules; cubature.

    Raises:
        NoExactAnswerError: If every plan exceeds a limit. The message describes the plan closest to feasibility.
    """
    nodes = initial_plan.model.nodes
    basic_rules = {
        name: [rule for rule in rules if not rule.is_fallback] for name, rules in initial_plan.rule_candidates.items()
    }
    has_fallbacks = basic_rules != initial_plan.rule_candidates
    basic_plan = replace(initial_plan, rule_candidates=basic_rules)
    max_quadrature_axes = _MAX_EXTERNAL_AXES if initial_plan.external_cost and max_axis_count > MAX_AXES else MAX_AXES
    try:
        best = _search_plans([basic_plan], intervals, min(max_axis_count, max_quadrature_axes))
        is_numerical = best.plan.axis_count > 1 and any(step.is_numerical for step in best.plan.steps)
        if not is_numerical or best.cost <= _MAX_ADAPTIVE_SUM_COST or max_axis_count <= MAX_AXES:
            return best
    except NoExactAnswerError:
        if max_axis_count <= MAX_AXES or all(nodes[name].is_integer for name in initial_plan.latent):
            raise
    with suppress(NoExactAnswerError):
        if (
            has_fallbacks
            and (best := _search_plans([initial_plan], intervals, MAX_AXES)).cost <= _MAX_FALLBACK_QUADRATURE_COST
        ):
            return best
    plans = [basic_plan, initial_plan] if has_fallbacks else [basic_plan]
    return _search_plans([replace(plan, uses_cubature=True) for plan in plans], intervals, max_axis_count)


def _search_plans(plans: Sequence[EliminationPlan], intervals: IntervalAnalysis, max_axis_count: int) -> PlanCandidate:
    candidates: list[PlanCandidate] = []
    failures: list[_Failure] = []
    for plan in plans:
        search = _PlanSearch(intervals, max_axis_count)
        candidates += search.find_candidates(_condition_on_unmatched(plan))
        failures += search.failures
    if not candidates:
        raise min(failures, key=lambda failure: failure.rank).error
    return min(candidates, key=lambda candidate: candidate.cost)


def _condition_on_unmatched(initial_plan: EliminationPlan) -> EliminationPlan:
    unmatched = {name: indices for name, indices in initial_plan.latent.items() if name not in initial_plan.rules}
    return initial_plan.condition_on(unmatched.items()) if unmatched else initial_plan


class _Failure(NamedTuple):
    """The reason that a plan is infeasible. The failure with the lowest rank is reported."""

    rank: float
    error: NoExactAnswerError


class _PlanSearch:
    def __init__(self, intervals: IntervalAnalysis, max_axis_count: int) -> None:
        self._intervals, self._max_axis_count = intervals, max_axis_count
        self._visited: set[object] = set()
        self.failures: list[_Failure] = []

    def find_candidates(self, plan: EliminationPlan) -> Iterator[PlanCandidate]:
        if plan.axis_count > self._max_axis_count:
            self.failures.append(_Failure(plan.axis_count, _build_axis_limit_error(plan, self._max_axis_count)))
            return
        if derived := [name for name, _ in plan.axes if plan.model.nodes[name].is_deterministic]:
            cause = f"{get_spec_name(derived[0])} is derived from the row before, so it has no density to integrate"
            self.failures.append(_Failure(1e10, build_no_exact_answer_error(cause)))
            return
        key = frozenset(plan.axes), tuple(plan.rules.values())
        if key in self._visited or len(self._visited) > _MAX_VISITED_PLANS:
            return
        self._visited.add(key)
        check_deadline()
        continuous = _select_inputs(plan, is_integer=False)
        mismatches = self._find_mismatches(plan, continuous)
        # An input is forced if its factor does not match even with all other inputs conditioned.
        forced = [(f, ref) for f, ref in _flatten_inputs(mismatches) if self._find_mismatches(plan, {f: [ref]})]
        if forced:
            yield from self._resolve_inputs(plan, forced)
            return
        if mismatches:
            factor = next(iter(mismatches))
            options = _flatten_inputs({factor: mismatches[factor]})
        else:
            yield from self._complete_plan(plan)
            # A factor with both kinds of input can also keep its integer inputs, with the continuous ones conditioned.
            mixed = {f: inputs for f, inputs in continuous.items() if len(inputs) < len(plan.eliminated_inputs[f])}
            options = _flatten_inputs(mixed)
        distinct_options = {reference: (factor, reference) for factor, reference in options}
        for option in list(distinct_options.values())[:_MAX_BRANCHING_FACTOR]:
            yield from self._resolve_inputs(plan, [option])

    def _find_mismatches(self, plan: EliminationPlan, factors: FactorInputs) -> FactorInputs:
        """Return the factors whose inputs belong to several rules, or to one that does not match them."""
        factors_by_rule: dict[type[EliminationRule], dict[Factor, Sequence[Reference]]] = {}
        for factor, inputs in factors.items():
            rule, *other_rules = {plan.rules[reference.name] for reference in inputs}
            if not other_rules:
                factors_by_rule.setdefault(rule, {})[factor] = inputs
        matched: set[Factor] = set()
        for rule, rule_factors in factors_by_rule.items():
            matched.update(rule.match_factors(plan.model, self._intervals, rule_factors))
        return {factor: inputs for factor, inputs in factors.items() if factor not in matched}

    def _resolve_inputs(self, plan: EliminationPlan, inputs: Sequence[_FactorInput]) -> Iterator[PlanCandidate]:
        """Search both ways of removing `inputs` from their rule: conditioning, and the next rule."""
        yield from self.find_candidates(_condition_on_inputs(plan, inputs))
        yield from self._try_next_rules(plan, {reference.name for _, reference in inputs})

    def _try_next_rules(self, plan: EliminationPlan, names: Iterable[str]) -> Iterator[PlanCandidate]:
        if (alternative := plan.select_next_rules(names)) is not None:
            yield from self.find_candidates(alternative)

    def _complete_plan(self, plan: EliminationPlan) -> Iterator[PlanCandidate]:
        """Given matched continuous variables, enumerate the integer inputs that no rule can sum out."""
        integer = _select_inputs(plan, is_integer=True)
        mismatches = self._find_mismatches(plan, integer)
        enumerated: dict[Factor, Sequence[Reference]] = {}
        for factor, inputs in integer.items():
            if factor in mismatches or len(inputs) < len(plan.eliminated_inputs[factor]):
                enumerated[factor] = inputs
            elif selected := plan.rules[inputs[0].name].select_enumerated_inputs(plan.model, factor, inputs):
                enumerated[factor] = selected
        yield from self._check_limits(_condition_on_inputs(plan, _flatten_inputs(enumerated)) if enumerated else plan)
        yield from self._try_next_rules(plan, {reference.name for _, reference in _flatten_inputs(mismatches)})
        # A rule of lower priority may be cheaper for the same variables.
        for rule in dict.fromkeys(plan.rules.values()):
            yield from self._try_next_rules(plan, [name for name in plan.eliminated if plan.rules[name] is rule])

    def _check_limits(self, plan: EliminationPlan) -> Iterator[PlanCandidate]:
        """Yield `plan` as a candidate if it is within all limits. Otherwise record the failure."""
        if plan.axis_count > self._max_axis_count:
            self.failures.append(_Failure(plan.axis_count, _build_axis_limit_error(plan, self._max_axis_count)))
            return
        if plan.combination_count > MAX_COMBINATIONS:
            names = format_name_list(
                get_spec_name(name) for name in plan.conditioned if plan.model.nodes[name].is_integer
            )
            cause = f"the unknown values of {names} have more than {MAX_COMBINATIONS:,} combinations"
            self.failures.append(_Failure(1e9, build_no_exact_answer_error(cause)))
            return
        try:
            plan = apply_row_counts(plan)
            if elements := [element for step in plan.steps for element in step.select_conditioned_elements()]:
                yield from self._check_limits(plan.condition_on((name, np.array([index])) for name, index in elements))
                return
            candidate = PlanCandidate(plan, merge_identical_rows(plan) if plan.conditioned else plan)
            _check_cost_limits(candidate)
        except NoExactAnswerError as error:
            self.failures.append(_Failure(0, error))
        else:
            yield candidate


def _select_inputs(plan: EliminationPlan, *, is_integer: bool) -> FactorInputs:
    """Return the factors that read eliminated integer variables, or those that read continuous ones."""
    names = {name for name in plan.eliminated if plan.model.nodes[name].is_integer == is_integer}
    return {
        factor: selected
        for factor, inputs in plan.eliminated_inputs.items()
        if (selected := [reference for reference in inputs if reference.name in names])
    }


def _flatten_inputs(factors: FactorInputs) -> list[_FactorInput]:
    return [(factor, reference) for factor, inputs in factors.items() for reference in inputs]


def _condition_on_inputs(plan: EliminationPlan, inputs: Iterable[_FactorInput]) -> EliminationPlan:
    return plan.condition_on((ref.name, plan.get_eliminated_indices(factor, ref)) for factor, ref in inputs)


def _check_cost_limits(candidate: PlanCandidate) -> None:
    plan = candidate.plan
    cost, limit = candidate.cost, MAX_TIME_COST
    if plan.uses_cubature and plan.axes:
        cost, limit = _MIN_CUBATURE_POINTS * candidate.merged_plan.time_cost, MAX_CUBATURE_TIME_COST
    if cost > limit:
        requirement = f"{cost:.0e} steps, and the limit is {limit:.0e}"
    elif plan.memory_cost > MAX_MEMORY_COST:
        requirement = f"{plan.memory_cost:.0e} cells of memory, and the limit is {MAX_MEMORY_COST:.0e}"
    else:
        return
    names = format_name_list(dict.fromkeys(map(get_spec_name, plan.conditioned or plan.latent)))
    raise build_no_exact_answer_error(f"integrating over {names} would take about {requirement}")


def _build_axis_limit_error(plan: EliminationPlan, max_axis_count: int) -> NoExactAnswerError:
    counts = {
        get_spec_name(name): len(indices)
        for name, indices in plan.conditioned.items()
        if not plan.model.nodes[name].is_integer
    }
    names = format_name_list(name if count == 1 else f"{name} ({count:,} values)" for name, count in counts.items())
    method = "cubature" if plan.uses_cubature else "quadrature"
    return build_no_exact_answer_error(
        f"no closed form covers {names}, and {method} takes at most {max_axis_count} parameters together"
    )
