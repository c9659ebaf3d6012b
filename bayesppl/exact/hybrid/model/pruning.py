"""Barren-node removal: the factors that a query depends on.

An element with no observed or queried descendant is dropped.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from bayesppl.errors import build_no_exact_answer_error
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.nodes import (
    EMPTY_INDEX,
    ElementIndices,
    Factor,
    FactorKind,
    LoweredCPD,
    LoweredModel,
    Node,
    build_factor,
    convert_to_slice,
)
from bayesppl.spec.ir.evidence import IntervalEvidence, LikelihoodEvidence, SetEvidence
from bayesppl.spec.ir.expressions import NumericValue, Reference
from bayesppl.spec.ir.variables import DeterministicCPD


@dataclass(frozen=True, eq=False)
class PrunedModel:
    """The factors of a query, and by variable the mask of the elements to sum or integrate over."""

    factors: list[Factor]
    latent_masks: dict[str, np.ndarray]


def prune_model(
    model: LoweredModel, intervals: IntervalAnalysis, targets: ElementIndices, required_latents: ElementIndices
) -> PrunedModel:
    """Select the factors needed for the evidence and a query.

    Args:
        model: The lowered model.
        intervals: Bounds on the model's expressions.
        targets: The queried elements.
        required_latents: Elements that are latent even if no factor reads them.

    Returns:
        The factors and the latent elements.
    """
    masks = {name: _NodeMasks(model, node, targets.get(name, EMPTY_INDEX)) for name, node in model.nodes.items()}
    for name, element_indices in required_latents.items():
        masks[name].is_input[element_indices] = True
    _mark_ancestors(model, masks)
    pruned = PrunedModel([], {})
    for name, node in model.nodes.items():
        latent = masks[name].compute_latent_mask(model)
        if latent.any():
            if node.has_point_masss:
                raise build_no_exact_answer_error(
                    f"{name} mixes point masses with densities, and this query needs an integral over it; "
                    "write it with `is` and `where` in terms of a variable that has a density"
                )
            pruned.latent_masks[name] = latent
        pruned.factors.extend(_iterate_factors(model, intervals, node, masks[name], latent))
    return pruned


def find_possibly_undefined(model: LoweredModel, intervals: IntervalAnalysis) -> dict[str, np.ndarray]:
    """Return the mask of the barren elements of each variable that may be undefined, or read one that may be."""
    invalid_names = {
        name
        for name, node in model.nodes.items()
        if node.unknown_mask.any() and not all(map(intervals.is_always_valid, node.cpds))
    }
    if not invalid_names:
        return {}
    masks = {name: _NodeMasks(model, node, EMPTY_INDEX) for name, node in model.nodes.items()}
    _mark_ancestors(model, masks)
    undefined: dict[str, np.ndarray] = {}
    previous_count = -1
    while previous_count < len(undefined):  # A sequence can read a variable that is later in topological order.
        previous_count = len(undefined)
        for name, node in model.nodes.items():
            reads_undefined = any(reference.name in undefined for cpd in node.cpds for reference in cpd.variables)
            if (name in invalid_names or reads_undefined) and (barren := ~masks[name].compute_required_mask()).any():
                undefined[name] = barren
    return undefined


class _NodeMasks:
    """The state of one node during pruning. Each mask has axes (element,)."""

    def __init__(self, model: LoweredModel, node: Node, targets: np.ndarray) -> None:
        self.node = node
        self.is_input, self.is_queried, self.has_evidence, self.is_defined = np.zeros((4, node.size), dtype=bool)
        self.is_queried[convert_to_slice(targets)] = True
        self.has_evidence[list(node.evidence)] = True
        self.is_defined[model.defined_elements.get(node.name, EMPTY_INDEX)] = True

    def compute_required_mask(self) -> np.ndarray:
        return ~self.node.unknown_mask | self.is_input | self.is_queried | self.has_evidence | self.is_defined

    def compute_latent_mask(self, model: LoweredModel) -> np.ndarray:
        node, latent = self.node, self.is_input.copy()
        if not node.is_deterministic and node.support is not None:
            latent |= self.has_evidence
        elif not node.is_deterministic:
            set_evidence_indices = [
                element_index
                for element_index, evidence in node.evidence.items()
                if not isinstance(evidence, IntervalEvidence)
            ]
            latent[set_evidence_indices] |= self.is_queried[set_evidence_indices]
        parents = [model.nodes[reference.name] for lowered_cpd in node.cpds[-1:] for reference in lowered_cpd.variables]
        unknown_parents = [parent for parent in parents if parent.unknown_mask.any()]
        # A prediction would enumerate all but one of several discrete parents, so summing is cheaper.
        if node.is_categorical and len(unknown_parents) > 1 and all(parent.is_integer for parent in unknown_parents):
            latent |= self.is_queried
        return latent & node.unknown_mask


def _mark_ancestors(model: LoweredModel, masks: dict[str, _NodeMasks]) -> None:
    """Mark the inputs of required elements, in reverse topological order. Only a sequence needs a second pass."""
    required_counts: dict[str, int] = {}
    needs_pass = True
    while needs_pass:
        needs_pass = False
        for name, node in reversed(list(model.nodes.items())):
            required = masks[name].compute_required_mask()
            count = int(np.count_nonzero(required))
            if count == required_counts.get(name, 0):
                continue
            required_counts[name] = count
            for lowered_cpd, element_indices in node.split_by_cpd(node.find_masked_indices(required)):
                for reference in lowered_cpd.variables:
                    if reference.kind == "total":
                        raise build_no_exact_answer_error(f"{name} sums over too many elements for a joint query")
                    if reference.kind == "previous":
                        masks[reference.name].is_input[: element_indices[-1]] = needs_pass = True
                    else:
                        parent_indices = model.get_parent_indices(node, reference, element_indices)
                        index = (
                            convert_to_slice(parent_indices) if parent_indices is element_indices else parent_indices
                        )
                        # The fractions of a table are latent together, and a component reads earlier ones.
                        masks[reference.name].is_input[
                            slice(None) if model.nodes[reference.name].is_table else index
                        ] = True
                        needs_pass |= reference.name == name


def _iterate_factors(
    model: LoweredModel, intervals: IntervalAnalysis, node: Node, masks: _NodeMasks, latent: np.ndarray
) -> Iterator[Factor]:
    has_value = latent | ~node.unknown_mask
    for lowered_cpd, element_indices in node.split_by_cpd(node.find_masked_indices(has_value)):
        yield build_factor(model, FactorKind.DENSITY, node, lowered_cpd, element_indices)
    if node.evidence:
        identity_cpd = LoweredCPD(DeterministicCPD(NumericValue(Reference(node.name))))
        yield from iterate_evidence_factors(model, node, identity_cpd, np.flatnonzero(masks.has_evidence & has_value))
        for lowered_cpd, element_indices in node.split_by_cpd(np.flatnonzero(masks.has_evidence & ~has_value)):
            yield from iterate_evidence_factors(model, node, lowered_cpd, element_indices)
    for lowered_cpd, element_indices in node.split_by_cpd(np.flatnonzero(masks.is_defined & ~has_value)):
        if not intervals.is_always_valid(lowered_cpd) and not intervals.is_normal_or_point_mass(lowered_cpd):
            yield build_factor(model, FactorKind.VALIDITY, node, lowered_cpd, element_indices)
    is_censored = np.zeros_like(has_value) if node.is_deterministic else masks.has_evidence
    for lowered_cpd, element_indices in node.split_by_cpd(np.flatnonzero(masks.is_queried & ~has_value & ~is_censored)):
        yield build_factor(model, FactorKind.PREDICTION, node, lowered_cpd, element_indices)
    for lowered_cpd, element_indices in node.split_by_cpd(np.flatnonzero(masks.is_queried & ~has_value & is_censored)):
        yield build_factor(
            model, FactorKind.PREDICTION, node, lowered_cpd, element_indices, _collect_bounds(node, element_indices)
        )


def iterate_evidence_factors(
    model: LoweredModel, node: Node, lowered_cpd: LoweredCPD, element_indices: np.ndarray
) -> Iterator[Factor]:
    """Yield the MASS factors of elements that have evidence: one for intervals, and one for sets and likelihoods."""
    is_interval = np.array(
        [isinstance(node.evidence[element_index], IntervalEvidence) for element_index in element_indices.tolist()],
        dtype=bool,
    )
    if len(indices := element_indices[is_interval]):
        yield build_factor(model, FactorKind.MASS, node, lowered_cpd, indices, bounds=_collect_bounds(node, indices))
    if len(indices := element_indices[~is_interval]):
        yield build_factor(model, FactorKind.MASS, node, lowered_cpd, indices, weights=_collect_weights(node, indices))


def _collect_bounds(node: Node, element_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    evidence_items = [node.evidence[element_index] for element_index in element_indices.tolist()]
    pairs = [(item.low, item.high) for item in evidence_items if isinstance(item, IntervalEvidence)]
    low, high = np.array(pairs, dtype=float).T
    return low, high


def get_evidence_weights(node: Node, element_index: int) -> Mapping[float, Fraction | int]:
    """Return the weight of each value under the set or likelihood evidence of one element."""
    evidence = node.evidence[element_index]
    if isinstance(evidence, SetEvidence):
        return dict.fromkeys(evidence.values, 1)
    assert isinstance(evidence, LikelihoodEvidence) and node.support is not None
    return dict(zip(node.support, evidence.weights, strict=True))


def _collect_weights(node: Node, element_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    element_weights = [get_evidence_weights(node, element_index) for element_index in element_indices.tolist()]
    values = sorted({value for weights in element_weights for value in weights})
    table = [[weights.get(value, 0) for weights in element_weights] for value in values]
    return np.array(values, dtype=float), np.array(table, dtype=float)
