"""Sufficient statistics of a linear least-squares system: fewer equations and unknowns with the same integral.

`columns` holds the unknowns of each equation, with axes (equation, term), and -1 for none. `entries` holds their
coefficients and then the constant, with axes (equation, term + 1).
"""

from typing import NamedTuple

import numpy as np

# An entry that is this much smaller than the norm of its column is rounding error.
_ROUNDING_THRESHOLD = 1e-13
# Groups are merged only if their equations have at most this many banded unknowns, and this many dense ones.
_MAX_GROUP_SIZE, _MAX_DENSE_COUNT = 8, 32


class Unknowns(NamedTuple):
    """The unknowns of a system, which may be a reduced form of an original one.

    Attributes:
        banded_count: The number of leading unknowns that form the band.
        multiplicities: The number of original unknowns that each one represents in the log determinant.
        indices: The index of each original unknown, valid only if it is dense or belongs to a retained group.
    """

    banded_count: int
    multiplicities: np.ndarray
    indices: np.ndarray


class ScaledSystem(NamedTuple):
    """Equations sorted by their first unknown. `classes` (equation,) selects the noise scale that divides each."""

    columns: np.ndarray
    entries: np.ndarray
    classes: np.ndarray
    unknowns: Unknowns


def _label_rows(table: np.ndarray) -> np.ndarray:
    """Return consecutive labels that are equal for equal rows of `table`."""
    order = np.lexsort(table.T)
    labels = np.empty(len(table), np.intp)
    labels[order] = np.cumsum(np.append(False, (table[order[1:]] != table[order[:-1]]).any(axis=1)))
    return labels


def _list_members_by_count(labels: np.ndarray) -> list[np.ndarray]:
    """Return the indices that have each label, as one array (label, member) for each distinct member count."""
    order, counts = np.argsort(labels, kind="stable"), np.bincount(labels)
    starts = np.cumsum(counts) - counts
    return [order[starts[counts == count, None] + np.arange(count)] for count in np.unique(counts[counts > 0])]


def compress_equations(columns: np.ndarray, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Replace the equations that read the same unknowns by their triangular factor, which has the same squared norm."""
    order = np.argsort(np.where(columns < 0, np.iinfo(np.intp).max, columns), axis=1)
    columns = np.take_along_axis(columns, order, 1)
    entries = np.column_stack([np.take_along_axis(entries, order, 1) * (columns >= 0), entries[:, -1]])
    # The first pass eliminates each group's own unknowns from most of its equations. The second pools those.
    for _ in range(2):
        blocks = []
        for members in _list_members_by_count(_label_rows(columns)):
            upper = np.asarray(np.linalg.qr(entries[members], mode="r"))
            coefficients = upper[..., :-1]
            coefficients *= np.abs(coefficients) > _ROUNDING_THRESHOLD * np.linalg.norm(coefficients, axis=1)[:, None]
            leading = np.take_along_axis(upper, (upper != 0).argmax(axis=-1)[..., None], -1)
            upper *= np.where(leading < 0, -1, 1)
            blocks.append((columns[members[:, : upper.shape[1]].ravel()], upper.reshape(-1, entries.shape[1])))
        columns, entries = map(np.concatenate, zip(*blocks, strict=True))
        columns = np.where(np.cumsum(entries[:, :-1] != 0, axis=1) > 0, columns, -1)
    return columns, entries


def merge_exchangeable_groups(system: ScaledSystem, retained: np.ndarray) -> ScaledSystem:
    """Replace groups whose own unknowns have equal coefficients by fewer ones, for all noise scales at once.

    A group is a set of banded unknowns that share no equation with the others. Integrating it out leaves a quadratic
    form in its other entries, so equal groups contribute only through the Gram matrix of those entries.

    Args:
        system: A system that has not been reduced.
        retained: Unknowns whose groups stay as they are, so that their posterior is available.

    Returns:
        A system with the same integral, and the same posterior of the dense and the retained unknowns.
    """
    columns, entries, classes, (banded_count, multiplicities, _) = system
    is_banded, dense_count = (columns >= 0) & (columns < banded_count), len(multiplicities) - banded_count
    equations = np.flatnonzero(is_banded.any(axis=1))
    if not len(equations) or dense_count > _MAX_DENSE_COUNT:
        return system
    last_coupled = np.arange(banded_count)
    first = np.where(is_banded, columns, banded_count).min(axis=1)[equations]
    np.maximum.at(last_coupled, first, np.where(is_banded, columns, -1).max(axis=1)[equations])
    ends = np.flatnonzero(np.maximum.accumulate(last_coupled) == np.arange(banded_count)) + 1
    sizes = np.diff(ends, prepend=0)
    if (local_count := int(sizes.max())) > _MAX_GROUP_SIZE:
        return system
    starts, groups = ends - sizes, np.full(len(columns), -1)
    groups[equations] = ends.searchsorted(first, side="right")
    # Each equation gets one term for each unknown of its group, one for each dense unknown, and the constant.
    table = np.zeros((len(columns), local_count + dense_count + 1))
    positions = np.where(is_banded, columns - starts[groups, None], columns - banded_count + local_count)
    np.add.at(table, (np.nonzero(columns >= 0)[0], positions[columns >= 0]), entries[:, :-1][columns >= 0])
    table[:, -1] = entries[:, -1]

    weights, is_retained = np.ones(len(sizes)), np.zeros(len(sizes) + 1, dtype=bool)
    is_retained[ends.searchsorted(retained[retained >= 0], side="right")] = True
    for members in _list_members_by_count(groups[equations]):
        rows = equations[members][~is_retained[groups[equations[members[:, 0]]]]]
        if len(rows) > 1:
            mantissas, exponents = np.frexp(table[rows, :local_count].reshape(len(rows), -1))
            design = np.hstack([sizes[groups[rows[:, :1]]], classes[rows], np.round(mantissas * 2**46), exponents])
            for bucket in _list_members_by_count(_label_rows(design)):
                for equal_rows in rows[bucket] if bucket.shape[1] > 2 else ():
                    weights[groups[equal_rows[:, 0]]] = _reduce_rank(table[:, local_count:], equal_rows)

    multiplicities = np.append(np.repeat(weights, sizes), np.ones(dense_count))
    indices, is_kept = np.cumsum(multiplicities > 0) - 1, (groups < 0) | (weights[groups] > 0)
    local_columns = np.minimum(starts[groups, None] + np.arange(local_count), banded_count - 1)
    dense_columns = np.tile(banded_count + np.arange(dense_count), (len(columns), 1))
    columns = np.where(table[:, :-1] != 0, indices[np.hstack([local_columns, dense_columns])], -1)
    unknowns = Unknowns(int(indices[banded_count - 1]) + 1, multiplicities[multiplicities > 0], indices)
    return sort_equations(ScaledSystem(columns[is_kept], table[is_kept], classes[is_kept], unknowns))


def _reduce_rank(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Overwrite the first groups of `rows` (group, equation) in `table` so that they have the Gram matrix of all.

    Returns:
        The multiplicity of each group, which is zero for one that is no longer needed.
    """
    matrix = table[rows].reshape(len(rows), -1)
    norms = np.linalg.norm(matrix, axis=0)
    basis, singular_values, _ = np.linalg.svd(matrix / np.where(norms > 0, norms, 1), full_matrices=False)
    rank = max(int(np.count_nonzero(singular_values > _ROUNDING_THRESHOLD / 10)), 1)
    table[rows[:rank]] = (basis[:, :rank].T @ matrix).reshape(rank, rows.shape[1], -1)
    return np.repeat([len(rows) - rank + 1, 1, 0], [1, rank - 1, len(rows) - rank])


def find_equation_order(columns: np.ndarray) -> np.ndarray:
    """Return the permutation that sorts equations by their first unknown."""
    return np.argsort(np.where(columns < 0, np.iinfo(np.intp).max, columns).min(axis=1), kind="stable")


def sort_equations(system: ScaledSystem) -> ScaledSystem:
    """Return `system` with its equations sorted by their first unknown."""
    order = find_equation_order(system.columns)
    return ScaledSystem(system.columns[order], system.entries[order], system.classes[order], system.unknowns)
