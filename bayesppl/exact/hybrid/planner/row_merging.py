"""Merging of identical rows into one weighted row, so that the cost of a normalizer follows the distinct rows."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bayesppl.errors import build_no_exact_answer_error, format_name_list
from bayesppl.exact.hybrid.model.lowering import get_spec_name
from bayesppl.exact.hybrid.model.nodes import Factor, FactorKind, find_indices, slice_factor
from bayesppl.exact.hybrid.planner.plan import EliminationPlan

_MIN_ROW_COUNT = 8


def merge_identical_rows(plan: EliminationPlan) -> EliminationPlan:
    """Return a plan with the same normalizer as `plan`, with no predictions, and with identical rows merged."""
    factors = [factor for factor in plan.factors if factor.kind is not FactorKind.PREDICTION]
    plan = replace(plan, factors=factors) if len(factors) < len(plan.factors) else plan
    for plate in dict.fromkeys(
        factor.node.plate for factor in factors if len(factor.element_indices) >= _MIN_ROW_COUNT
    ):
        if plate is not None and _are_rows_independent(plan, plate):
            plan = _merge_plate(plan, plate)
    return plan


def apply_row_counts(plan: EliminationPlan) -> EliminationPlan:
    """Return the plan in which the rules weight aggregated rows that have latent elements, after summing these out.

    Raises:
        NoExactAnswerError: If the plan does not eliminate each such element within its own row.
    """
    nodes = [node for name in plan.latent if (node := plan.model.nodes[name]).counts is not None]
    row_counts = {node.plate: node.counts for node in nodes if node.plate and node.counts is not None}
    if not row_counts:
        return plan
    if not all(_are_rows_independent(plan, plate) for plate in row_counts):
        names = format_name_list(dict.fromkeys(get_spec_name(node.name) for node in nodes))
        raise build_no_exact_answer_error(f"{names} cannot be summed out separately in each aggregated row")
    factors = [
        replace(factor, counts=None)
        if any(plan.model.nodes[ref.name].plate in row_counts for ref in inputs)
        else factor
        for factor, inputs in plan.eliminated_inputs.items()
    ]
    return replace(plan, factors=factors, row_counts=row_counts)


def _are_rows_independent(plan: EliminationPlan, plate: str) -> bool:
    """Return whether each latent element of `plate` is eliminated within its own row, by a rule that weights rows."""
    names = {name for name in plan.latent if plan.model.nodes[name].plate == plate}
    if any(name in plan.conditioned or not plan.rules[name].supports_row_counts for name in names):
        return False
    for factor, inputs in plan.eliminated_inputs.items():
        is_row_local = factor.node.plate == plate and all(
            ref.name in names and ref.kind == "variable" for ref in inputs
        )
        if not is_row_local and any(ref.name in names for ref in inputs):
            return False
    return True


def _iterate_row_features(plan: EliminationPlan, factor: Factor) -> Iterator[np.ndarray]:
    """Yield arrays with axes (element,) that together determine the value of `factor` in each row."""
    yield np.zeros(len(factor.element_indices))  # Distinguishes the rows that have this factor from the others.
    yield from factor.columns.values()
    yield from factor.bounds or ()
    yield from factor.weights[1] if factor.weights else ()
    for reference, indices in factor.input_indices.items():
        node = plan.model.nodes[reference.name]
        if reference.index is not None:
            yield np.broadcast_to(indices, len(factor.element_indices))
        elif node.plate is not None and not node.is_table:
            yield node.known_values[indices]


def _merge_plate(plan: EliminationPlan, plate: str) -> EliminationPlan:
    """Merge the identical rows of `plate`, unless one feature alone distinguishes more than half of them."""
    nodes = plan.model.nodes
    plate_factors = [factor for factor in plan.factors if factor.node.plate == plate]
    node = plate_factors[0].node
    row_classes = np.zeros(node.size, dtype=np.intp)
    for factor in plate_factors:
        for feature in _iterate_row_features(plan, factor):
            codes = np.zeros(node.size, dtype=np.intp)
            codes[factor.element_indices] = 1 + np.unique(feature, return_inverse=True)[1]
            if codes.max() > node.size // 2:
                return plan
            row_classes = np.unique(row_classes * (codes.max() + 1) + codes, return_inverse=True)[1]
    representatives = np.unique(row_classes, return_index=True)[1]
    counts = np.zeros(node.size)
    counts[representatives] = np.bincount(row_classes, node.counts)
    representatives.sort()
    factors = [factor for factor in plan.factors if factor.node.plate != plate]
    for factor in plate_factors:
        positions = np.flatnonzero(find_indices(representatives, factor.element_indices) >= 0)
        merged = slice_factor(plan.model, factor, positions)
        # A rule applies the counts after eliminating a row's variables. Any other factor carries them itself.
        is_weighted_by_rule = any(nodes[ref.name].plate == plate for ref in plan.eliminated_inputs[factor])
        factors.append(replace(merged, counts=None if is_weighted_by_rule else counts[merged.element_indices]))
    latent = {
        name: indices[counts[indices] > 0] if nodes[name].plate == plate else indices
        for name, indices in plan.latent.items()
    }
    return replace(plan, factors=factors, latent=latent, row_counts={**plan.row_counts, plate: counts})
