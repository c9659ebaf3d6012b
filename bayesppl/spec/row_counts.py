"""Aggregated data: each row stands for a number of conditionally independent replicates.

Where the model allows it, the counts stay as weights: a row's elements are those of its first replicate, and the back
ends add the likelihood of the others. Any other model has its rows written out.
"""

import math
from collections.abc import Mapping

import numpy as np

from bayesppl.spec.ir.data import Observations
from bayesppl.spec.ir.expressions import Reduction, iter_leaves
from bayesppl.spec.ir.plates import ROW_PLATE
from bayesppl.spec.ir.variables import DeterministicCPD, Variable, iter_expressions
from bayesppl.spec.limits import MAX_EXPANDED_ROWS, MAX_REPEAT_COUNT
from bayesppl.spec.parser.locations import SourceLocation
from bayesppl.tabular.row_batch import RowBatch

MAX_LATENT_ROW_STATES = 64


def read_row_counts(rows: RowBatch, column: str) -> np.ndarray:
    """Decode the count of each row, which must be a non-negative integer."""
    counts = rows.decode_numbers(column)
    for row in np.flatnonzero(~((counts >= 0) & (counts <= MAX_REPEAT_COUNT) & (counts % 1 == 0))):
        raise SourceLocation(rows.format_location(int(row), column)).make_error(
            f"a row count must be an integer from 0 to {MAX_REPEAT_COUNT:.0e}; write 1 for a single row"
        )
    if not counts.any():
        raise SourceLocation(rows.origin).make_error(f"every count in the column {column} is 0; add a row")
    return counts


def list_latent_row_variables(
    variables: Mapping[str, Variable], observations: Mapping[str, Observations], rows: np.ndarray
) -> list[Variable]:
    """Return the random `per: row` variables that are unobserved in one of `rows` and have observed descendants."""
    ancestors: set[str] = set()
    for variable in reversed(list(variables.values())):
        if variable.plate == ROW_PLATE:
            evidence = observations[variable.name]
            if variable.name in ancestors or evidence.partial or not np.isnan(evidence.values).all():
                ancestors.update(
                    item.name for item in variable.inputs if item.kind == "variable" and item.index is None
                )
    return [
        variable
        for name, variable in variables.items()
        if name in ancestors and variable.plate == ROW_PLATE and not isinstance(variable.cpd, DeterministicCPD)
        if np.isnan(observations[name].values[rows]).any()
    ]


def find_expansion_cause(
    variables: Mapping[str, Variable], observations: Mapping[str, Observations], counts: np.ndarray
) -> str | None:
    """Return why the counts cannot be weights, or None if they can."""
    for name, variable in variables.items():
        leaves = (leaf for expression in iter_expressions(variable.cpd) for leaf in iter_leaves(expression))
        if any(isinstance(leaf, Reduction) and leaf.plate.name.rstrip("'") == ROW_PLATE for leaf in leaves):
            return f"{name} sums over the rows"
        if variable.initial_cpd or any(reference.kind == "row" for reference in variable.inputs):
            return f"{name} depends on the order of the rows"
        if variable.plate != ROW_PLATE and any(plate.name == ROW_PLATE for plate in variable.plates):
            return f"{name} has several elements in each row"
        if variable.plate == ROW_PLATE and isinstance(variable.cpd, DeterministicCPD):
            evidence = observations[name]
            if evidence.partial or not np.isnan(evidence.values).all():
                return f"the derived quantity {name} is observed"
        mixes_atoms = variable.plate == ROW_PLATE and len({row.point_mass for row in variable.distributions}) > 1
        if mixes_atoms and np.isin(observations[name].values[counts > 1], variable.atoms).any():
            return f"{name} is observed at a point mass"
    latents = list_latent_row_variables(variables, observations, counts > 1)
    for variable in latents:
        if not (variable.states or variable.support) or observations[variable.name].partial:
            return f"{variable.name} is unobserved or censored in a row, and another variable depends on it"
    if math.prod(len(variable.states or variable.support or ()) for variable in latents) > MAX_LATENT_ROW_STATES:
        return f"the unobserved variables of a row have over {MAX_LATENT_ROW_STATES} joint states"
    return None


def expand_rows(rows: RowBatch, counts: np.ndarray, cause: str) -> RowBatch:
    """Repeat each row by its count. `cause` is the result of `find_expansion_cause`, for the error message."""
    if counts.sum() > MAX_EXPANDED_ROWS:
        raise SourceLocation(rows.origin).make_error(
            f"{cause}, so the rows must be written out, but their counts add up to {counts.sum():,.0f}, "
            f"over the limit of {MAX_EXPANDED_ROWS:,}"
        )
    return rows.select_rows(np.repeat(np.arange(len(rows)), counts.astype(np.intp)))


def drop_uncounted_observations(observations: Observations, counts: np.ndarray) -> Observations:
    """Return the observations of a `per: row` variable without those in rows whose count is 0."""
    partial = {row: evidence for row, evidence in observations.partial.items() if counts[row]}
    return Observations(np.where(counts > 0, observations.values, np.nan), partial)
