"""Linear-time tabulation of a term that depends on a scalar site only through a comparison with a constant vector.

Each row then has two possible values, one on each side of its threshold, and cumulative sums give the table.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Apply, Variable

from bayesppl.mcmc.gibbs.extraction.inputs import GraphInputs, Point, Site
from bayesppl.mcmc.gibbs.extraction.tabulation import TermTables, tabulate_summands
from bayesppl.mcmc.graph.dispatch import get_scalar_op_name
from bayesppl.mcmc.graph.evaluator import GraphEvaluator
from bayesppl.mcmc.graph.thresholds import SWAPPED_COMPARISONS, find_threshold_indices


class Thresholds(NamedTuple):
    """With the states in `state_order`, a row's comparison is `initial_outcome` before `indices[row]`, then negated."""

    state_order: np.ndarray
    indices: np.ndarray
    initial_outcome: bool

    def is_equal(self, other: Thresholds) -> bool:
        has_same_indices = np.array_equal(self.state_order, other.state_order) and np.array_equal(
            self.indices, other.indices
        )
        return has_same_indices and self.initial_outcome == other.initial_outcome


def tabulate_change_point(evaluator: GraphEvaluator, inputs: GraphInputs) -> TermTables | None:
    """Return the table of a term over its only site, or None if the term does not have the form above."""
    sites = inputs.find_sites(evaluator)
    if len(sites) != 1:
        return None
    ((variable, site),) = sites.items()
    varying = evaluator.find_dependents([variable])
    dynamic = evaluator.find_dependents(inputs.find_dynamic_inputs(evaluator))
    comparisons = [
        node
        for _, node in evaluator.steps
        if get_scalar_op_name(node.op) in SWAPPED_COMPARISONS
        and node.outputs[0].ndim
        and sum(operand in varying for operand in node.inputs) == 1
        and dynamic.isdisjoint(node.inputs)
    ]
    if not comparisons:
        return None
    values = evaluator.evaluate_all(inputs.build_reference_values(evaluator))
    thresholds_by_output = {
        node.outputs[0]: _find_thresholds(node, variable, inputs, varying)
        for node in comparisons
        if all((np.size(values[operand]) == 1) == (operand in varying) for operand in node.inputs)
    }
    if not thresholds_by_output:
        return None
    thresholds = next(iter(thresholds_by_output.values()))
    if not all(map(thresholds.is_equal, thresholds_by_output.values())):
        return None
    # Treat the outcomes of the comparison as a boolean site, and tabulate each row over its own outcome.
    outcome_site = Site(site.name, 0, thresholds.indices.shape, range(2), "bool")
    row_inputs = replace(inputs, sites={variable: site} | dict.fromkeys(thresholds_by_output, outcome_site))
    row_evaluator = GraphEvaluator(evaluator.outputs, row_inputs)
    if variable in row_evaluator.inputs:
        return None
    return _accumulate_rows(tabulate_summands(row_evaluator, row_inputs), thresholds, site)


def _find_thresholds(node: Apply, variable: Variable, inputs: GraphInputs, varying: set[Variable]) -> Thresholds:
    is_swapped, site = node.inputs[0] in varying, inputs.sites[variable]
    evaluator = GraphEvaluator(node.inputs[::-1] if is_swapped else node.inputs, inputs)
    values = inputs.get_non_site_values(evaluator) | {variable: np.array(site.support, site.dtype)}
    row_values, state_values = evaluator.evaluate_outputs(values)
    comparison = get_scalar_op_name(node.op)
    comparison = SWAPPED_COMPARISONS[comparison] if is_swapped else comparison
    order = np.argsort(state_values.ravel(), kind="stable")
    return Thresholds(order, *find_threshold_indices(comparison, row_values, state_values.ravel()[order]))


def _accumulate_rows(row_tables: TermTables, thresholds: Thresholds, site: Site) -> TermTables | None:
    if any(len(scope) > 1 for scope in row_tables.scopes):
        return None
    table_sizes = np.array([2 ** len(scope) for scope in row_tables.scopes])
    # A constant table has one entry, which is used on both sides of an arbitrary threshold.
    false_entries, true_entries = np.cumsum(table_sizes) - table_sizes, np.cumsum(table_sizes) - 1
    before, after = (true_entries, false_entries) if thresholds.initial_outcome else (false_entries, true_entries)
    indices = thresholds.indices.ravel()[[scope[0] if scope else 0 for scope in row_tables.scopes]]
    state_count, ranks = len(thresholds.state_order), np.argsort(thresholds.state_order)

    def compute_log_values(point: Point) -> np.ndarray:
        log_values = row_tables.compute_log_values(point)
        suffix_sums = np.bincount(indices, log_values[before], state_count + 1)[::-1].cumsum()[-2::-1]
        prefix_sums = np.bincount(indices, log_values[after], state_count + 1).cumsum()[:-1]
        return (suffix_sums + prefix_sums)[ranks]

    return TermTables([(site.offset,)], compute_log_values)
