"""Posterior predictive distributions at new covariates, from the quadratures of one fit."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from bayesppl.exact.hybrid.posterior import HybridPosterior
from bayesppl.exact.hybrid.queries.bulk_statistics import compute_bulk_statistics
from bayesppl.spec.ir.variables import Variable
from bayesppl.spec.new_rows import NewRows, append_rows, depends_on_row_order

# A marginal evaluates its factor for all rows of its scenario, so each scenario gets few.
_MAX_DIRECT_ROWS = 32
_MAX_BULK_ROWS = 2**14


class RowTarget(NamedTuple):
    """A quantity that each row has: a variable, and the position within the row if it has further axes."""

    variable: Variable
    offset: int = 0

    @property
    def width(self) -> int:
        """The number of elements of the variable in one row."""
        return self.variable.size // self.variable.shape[0]

    @property
    def key(self) -> str:
        """The variable's name, followed by the labels of any further axes."""
        _, separator, labels = str(self.variable.element_labels[self.offset]).partition(",")
        return f"{self.variable.name}[{labels}]" if separator else self.variable.name

    def format_element_key(self, new_row: int) -> str:
        """Return the query key of this quantity in the appended row `new_row`."""
        _, separator, labels = str(self.variable.element_labels[self.offset]).partition(",")
        return f"{self.variable.name}[{self.variable.shape[0] + new_row}{separator}{labels}]"


def iterate_row_marginals(posterior: HybridPosterior, rows: NewRows, target: RowTarget) -> Iterator[Any]:
    """Yield the predictive marginal of `target` in each of `rows`. The rows of a sequence follow one another."""
    chunk_size = max(rows.count, 1) if depends_on_row_order(posterior.scenario) else _MAX_DIRECT_ROWS
    for start in range(0, rows.count, chunk_size):
        chunk = rows.select_rows(np.arange(start, min(start + chunk_size, rows.count)))
        extended = posterior.extend_scenario(append_rows(posterior.scenario, chunk))
        yield from (extended[target.format_element_key(row)] for row in range(chunk.count))


def compute_row_statistics(posterior: HybridPosterior, rows: NewRows, target: RowTarget) -> np.ndarray:
    """Return the predictive state probabilities, or mean and sd, of `target`, with axes (statistic, row)."""
    if rows.count > _MAX_BULK_ROWS and not depends_on_row_order(posterior.scenario):
        halves = np.array_split(np.arange(rows.count), 2)
        return np.hstack([compute_row_statistics(posterior, rows.select_rows(half), target) for half in halves])

    def compute_directly(positions: np.ndarray) -> np.ndarray:
        marginals = iterate_row_marginals(posterior, rows.select_rows(positions), target)
        statistics, undefined_probabilities = zip(*map(_summarize_marginal, marginals), strict=True)
        if (probability := max(undefined_probabilities)) > 0:
            logging.getLogger("bayesppl").warning(
                f"{target.key} has invalid parameters with probability up to {probability:.2g} in a new row; "
                "its predictions are conditional on valid ones"
            )
        return np.array(statistics, dtype=float).T

    if rows.count <= _MAX_DIRECT_ROWS or depends_on_row_order(posterior.scenario):
        return compute_directly(np.arange(rows.count))
    context = posterior.extend_scenario(append_rows(posterior.scenario, rows)).context
    element_indices = target.variable.size + target.offset + target.width * np.arange(rows.count)
    with np.errstate(all="ignore"):
        return compute_bulk_statistics(context, target.variable.name, element_indices, compute_directly)


def _summarize_marginal(marginal: Any) -> tuple[list[float | None], float]:
    statistics = list(marginal.values()) if isinstance(marginal, Mapping) else [marginal.mean, marginal.sd]
    return statistics, marginal.undefined_probability
