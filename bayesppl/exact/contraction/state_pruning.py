"""Removal of the states that zero entries rule out, by generalized arc consistency (Mackworth, 1977)."""

import math
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

# The remaining state indices, in ascending order, of each variable that has lost some.
type Domains = Mapping[int, tuple[int, ...]]
# The remaining states of each axis of a table, or None where all remain.
type AxisDomains = tuple[tuple[int, ...] | None, ...]


def build_entry_mask(shape: tuple[int, ...], domains: AxisDomains) -> np.ndarray:
    """Return the flat mask of the entries of a table whose state on each axis is in its domain."""
    mask = np.ones(math.prod(shape), bool)
    stride = len(mask)
    for size, domain in zip(shape, domains, strict=True):
        stride //= size
        for state in () if domain is None else set(range(size)).difference(domain):
            mask.reshape(-1, size, stride)[:, state] = False
    return mask


def find_domains(scopes: Sequence[Sequence[int]], sizes: Sequence[int], supports: Mapping[int, bytes]) -> Domains:
    """Repeatedly remove each state that is in no positive entry of some factor.

    The product of the factors is zero at every assignment with a removed state. If a variable would lose all its
    states, the product is zero everywhere, and every variable keeps only one.

    Args:
        scopes: Variable indices of each factor.
        sizes: Cardinality of each variable.
        supports: The buffer of the flat mask of each factor's positive entries, by factor index. A factor without
            zeros may be left out.
    """
    factors_by_variable: dict[int, list[int]] = {}
    for factor in supports:
        for variable in scopes[factor]:
            factors_by_variable.setdefault(variable, []).append(factor)
    # Large networks repeat a few tables, such as the inheritance tables of a pedigree.
    find_supported_states = cache(_find_supported_states)
    domains: dict[int, tuple[int, ...]] = {}
    pending = dict.fromkeys(reversed(list(supports)))
    while pending:
        factor, _ = pending.popitem()
        scope = scopes[factor]
        shape, axis_domains = tuple([sizes[variable] for variable in scope]), tuple(map(domains.get, scope))
        for axis, states in find_supported_states(supports[factor], shape, axis_domains):
            if not states:
                return dict.fromkeys(range(len(sizes)), (0,))
            domains[scope[axis]] = states
            pending.update(dict.fromkeys(factors_by_variable[scope[axis]]))
        pending.pop(factor, None)
    return domains


def _find_supported_states(
    support: bytes, shape: tuple[int, ...], domains: AxisDomains
) -> list[tuple[int, tuple[int, ...]]]:
    """Return each axis that loses a state, with the states that are in a positive entry within `domains`."""
    table = (np.frombuffer(support, bool) & build_entry_mask(shape, domains)).reshape(shape)
    reduced_axes = []
    for axis, domain in enumerate(domains):
        (states,) = table.any(axis=tuple([other for other in range(len(shape)) if other != axis])).nonzero()
        if len(states) < len(domain or range(shape[axis])):
            reduced_axes.append((axis, tuple(states.tolist())))
    return reduced_axes
