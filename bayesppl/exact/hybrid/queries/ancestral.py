"""Ancestral sampling of the elements that no evidence depends on: predictions, censored values and derived values."""

from collections.abc import Container, Iterable, Iterator, Mapping

import numpy as np

from bayesppl.errors import build_no_exact_answer_error, format_name_list
from bayesppl.exact.contraction.sampling import draw_categorical
from bayesppl.exact.hybrid.distributions.base import Component, PointMass
from bayesppl.exact.hybrid.distributions.truncated import truncate_distribution
from bayesppl.exact.hybrid.model.evaluator import Assignment, FactorEvaluator
from bayesppl.exact.hybrid.model.lowering import get_spec_name
from bayesppl.exact.hybrid.model.nodes import Factor, FactorKind, LoweredModel, Node, build_factor
from bayesppl.exact.hybrid.model.pruning import iterate_evidence_factors


def schedule_factors(model: LoweredModel, masks: Mapping[str, np.ndarray]) -> Iterator[Factor]:
    """Yield factors for the elements in `masks`, each after those of its inputs. A sequence has one for each row."""
    pending = {name: node for name, node in model.nodes.items() if masks[name].any()}
    while pending:
        pending_count = len(pending)
        for name, node in list(pending.items()):
            if pending.keys().isdisjoint(_list_input_names(node)):
                yield from _build_factors(model, pending.pop(name), np.flatnonzero(masks[name]))
        if len(pending) == pending_count:
            sequences = _select_sequences(pending)
            for row in np.flatnonzero(np.any([masks[name] for name in sequences], axis=0)):
                for name in sequences:
                    if masks[name][row]:
                        yield from _build_factors(model, pending[name], np.array([row]))
            pending = {name: node for name, node in pending.items() if name not in sequences}


def _list_input_names(node: Node) -> list[str]:
    return [
        reference.name
        for lowered_cpd in node.cpds
        for reference in lowered_cpd.variables
        if not (node.component_count and reference.name == node.name)
    ]


def _gathers_from(node: Node, names: Container[str]) -> bool:
    """Return whether `node` reads an arbitrary element, rather than its own or the previous row, of one of `names`."""
    return any(item.index is not None and item.name in names for cpd in node.cpds for item in cpd.variables)


def _select_sequences(pending: Mapping[str, Node]) -> list[str]:
    """Return the largest set of pending row variables that read no other pending variable, in topological order."""
    names = [name for name, node in pending.items() if node.plate == "row"]
    while names:
        blocked = pending.keys() - names
        unblocked = [
            name
            for name in names
            if blocked.isdisjoint(_list_input_names(pending[name])) and not _gathers_from(pending[name], pending)
        ]
        if len(unblocked) == len(names):
            return names
        names = unblocked
    raise build_no_exact_answer_error(f"{format_name_list(map(get_spec_name, pending))} have no ancestral order")


def _build_factors(model: LoweredModel, node: Node, element_indices: np.ndarray) -> Iterator[Factor]:
    # The evidence on a derived value has already constrained its inputs.
    has_evidence = np.array([index in node.evidence for index in element_indices.tolist()]) & (
        not node.is_deterministic
    )
    for lowered_cpd, indices in node.split_by_cpd(element_indices[~has_evidence]):
        yield build_factor(model, FactorKind.PREDICTION, node, lowered_cpd, indices)
    for lowered_cpd, indices in node.split_by_cpd(element_indices[has_evidence]):
        yield from iterate_evidence_factors(model, node, lowered_cpd, indices)


def draw_factor_elements(factor: Factor, assignment: Assignment, rng: np.random.Generator) -> np.ndarray:
    """Draw the elements of `factor` given their inputs and their own evidence, with axes (batch, element).

    A value is NaN where the parameters of its distribution are invalid, or where an input is NaN.
    """
    inputs, is_undefined = {}, np.zeros((1, 1), dtype=bool)
    for reference in factor.input_indices:
        inputs[reference] = FactorEvaluator(factor, assignment).get_input(reference)
        if (is_missing := np.isnan(inputs[reference])).any():  # A table lookup needs a value within the support.
            support = assignment.model.nodes[reference.name].support
            inputs[reference] = np.where(is_missing, support.start if support else 0, inputs[reference])
            is_undefined = is_undefined | is_missing
    values = _draw_given_inputs(FactorEvaluator(factor, assignment, inputs), rng)
    return np.where(is_undefined, np.nan, values) if is_undefined.any() else values


def _draw_given_inputs(evaluator: FactorEvaluator, rng: np.random.Generator) -> np.ndarray:
    factor = evaluator.factor
    shape = evaluator.assignment.batch_size, len(factor.element_indices)
    if factor.weights is not None:
        values, weights = factor.weights
        log_weights = [
            np.broadcast_to(evaluator.compute_log_density(np.asarray(value)) + np.log(weight), shape)
            for value, weight in zip(values, weights, strict=True)
        ]
        return values[_draw_choices(np.exp(log_weights - np.max(log_weights, axis=0)), rng)]
    components: Iterable[Component] = evaluator.iterate_distributions()
    if factor.bounds is not None:
        components = [(weight, truncate_distribution(base, *factor.bounds)) for weight, base in components]
    return _draw_from_mixture(list(components), shape, rng)


def _draw_choices(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw one index along the first axis of `weights` (choice, batch, element)."""
    columns = np.arange(weights[0].size).reshape(weights[0].shape)
    return draw_categorical(weights.reshape(len(weights), -1), columns, rng)


def _draw_from_mixture(components: list[Component], shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    choices = np.zeros((1, 1), np.intp)
    if len(components) > 1:
        weights = np.array([np.broadcast_to(weight, shape) for weight, _ in components], dtype=float)
        choices = np.where(weights.sum(axis=0) > 0, _draw_choices(weights, rng), -1)
    values = np.full(shape, np.nan)
    for index, (_, distribution) in enumerate(components):
        mask = (choices == index) & distribution.is_valid.astype(bool)
        if mask.all():
            return distribution.draw_variates(shape, rng)
        if isinstance(distribution, PointMass):
            np.copyto(values, distribution.loc, where=mask)
        elif mask.any():
            mask = np.broadcast_to(mask, shape)
            selected = distribution.map_parameters(lambda array, mask=mask: np.broadcast_to(array, shape)[mask])  # type: ignore[misc]
            values[mask] = selected.draw_variates((int(mask.sum()),), rng)
    return values
