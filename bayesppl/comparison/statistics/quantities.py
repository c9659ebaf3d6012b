"""Selection of the scalar quantities to compare, and their discretization into bins of known probability."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from bayesppl.comparison.array_types import FloatArray
from bayesppl.comparison.draws.layout import ArraySpec, ElementId, Layout
from bayesppl.comparison.draws.rounding import Rounding
from bayesppl.errors import BayespplError
from bayesppl.exact.posterior import NumericMarginal, Posterior
from bayesppl.spec.ir.variables import DeterministicCPD, MultivariateCPD

QUANTILE_LEVELS = (0.001, 0.01, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99, 0.999)
TAIL_LEVEL = 1e-4
UNDEFINED_STATE = "(undefined)"
MAX_INTEGER_CUTS = 24
MAX_DETAIL_CUTS = 64
MAX_CATEGORICAL_ELEMENTS = 2000
MAX_NUMERIC_ELEMENTS = 200
# A recursion is a function of other compared quantities, and each of its marginals costs a scan over the rows.
MAX_RECURSIVE_ELEMENTS = 8

# Relative offset of a cut from its quantile. The quantile may be a point mass, which a sampler may round differently.
CUT_OFFSET = 1e-9

# A cell of a simplex that is computed as 1 minus the others has an absolute rounding error, so smaller cuts are void.
MIN_SIMPLEX_CUT = 1e-11

# Draws are too coarse to compare if moving a cut to the edge of its rounding interval changes its level by more.
MAX_ROUNDED_MASS = 0.5


@dataclass(frozen=True, eq=False)
class Quantity:
    """A scalar under test. A draw of it is encoded as a code: its state index, or its bin index among `cuts`.

    Attributes:
        element: Its location in a draw.
        key: Its key in the posterior.
        states: The state names; empty for a numeric quantity.
        cuts: Increasing bin edges; empty for a categorical quantity.
        exact: `exact[k]` is P(X = states[k]) or P(X <= cuts[k]).
        is_integer: Whether a numeric quantity is a count.
        detail_cuts: The bounds of both far tails and, for a count with a narrow range, every value between them.
        detail_cdf: The CDF at `detail_cuts`.
        rounding: The precision of its draws, if they are rounded. The cuts then separate rounding intervals.
        error: A bound on the change of any probability by rounding that the cuts do not account for.
        undefined_probability: The probability of NaN, which has the last code: UNDEFINED_STATE or the highest bin.
        resolution: The magnitude below which values are not distinguished.
        cut_errors: Tighter bounds than `error` for the events X <= cuts[k], if there are any.
    """

    element: ElementId
    key: str
    states: tuple[str, ...]
    cuts: FloatArray
    exact: FloatArray
    is_integer: bool = False
    detail_cuts: FloatArray = field(default_factory=lambda: np.empty(0))
    detail_cdf: FloatArray = field(default_factory=lambda: np.empty(0))
    rounding: Rounding | None = None
    error: float = 0.0
    undefined_probability: float = 0.0
    resolution: float = 0.0
    cut_errors: FloatArray | None = None

    @property
    def has_joint_tables(self) -> bool:
        """Whether its codes are the states of the exact solver's joint tables."""
        return bool(self.states) and not self.undefined_probability

    @property
    def code_count(self) -> int:
        return len(self.states) or len(self.cuts) + 1

    @property
    def code_probabilities(self) -> FloatArray:
        return self.exact if self.states else np.diff(self.exact, prepend=0.0, append=1.0)


def find_numeric_indices(quantities: Sequence[Quantity]) -> list[int]:
    return [index for index, quantity in enumerate(quantities) if not quantity.states]


def compute_event_probabilities(posterior: Posterior, key: str, cuts: FloatArray) -> FloatArray:
    """Return the CDF of `posterior[key]` at `cuts`, or its state probabilities if `cuts` is empty."""
    marginal, undefined_probability = posterior[key], get_undefined_probability(posterior, key)
    probabilities = (1 - undefined_probability) * np.array(
        marginal.cdf(cuts) if len(cuts) else [*marginal.values()], float
    )
    if undefined_probability and not len(cuts):
        probabilities = np.append(probabilities, undefined_probability)
    return np.clip(probabilities, 0.0, 1.0)


def get_undefined_probability(posterior: Posterior, key: str) -> float:
    """Return the posterior probability that the parameters of the element `key` are invalid."""
    return float(getattr(posterior[key], "undefined_probability", 0.0))


def select_quantities(
    posterior: Posterior, layout: Layout, available: Container[ElementId], roundings: Mapping[str, Rounding]
) -> tuple[list[Quantity], list[str], list[str]]:
    """Return the quantities among `available`, the names of omitted unobserved arrays, and coverage notes."""
    query_keys = set(posterior.scenario.query_keys)
    quantities: list[Quantity] = []
    omitted_names, notes = [], []
    for array in layout.values():
        positions = [position for position in array.free_positions if ElementId(array.name, position) in available]
        selected = _subsample_positions(array, positions, query_keys)
        try:
            quantities += [
                _build_quantity(posterior, array, position, roundings.get(array.name)) for position in selected
            ]
        except BayespplError as error:  # It is intractable, or is never defined.
            notes.append(f"{array.name} is not compared: {error}")
            selected = []
        if posterior.scenario.imported and array.name in posterior.scenario.imported.auxiliary_names:
            continue
        if array.free_positions and not selected:
            omitted_names.append(array.name)
        elif len(selected) < (free_count := len(array.free_positions)):
            kind = "cells" if array.is_table else "elements"
            notes.append(f"{array.name}: {len(selected):,} of {free_count:,} unobserved {kind} are compared.")
    return quantities, omitted_names, notes


def _subsample_positions(
    array: ArraySpec, positions: Sequence[tuple[int, ...]], query_keys: set[str]
) -> Sequence[tuple[int, ...]]:
    """Above the limit, keep the queried elements and evenly spaced adjacent pairs, whose joints test dependence."""
    limit = MAX_CATEGORICAL_ELEMENTS if array.states else MAX_NUMERIC_ELEMENTS
    if array.variable.initial_cpd and isinstance(array.variable.cpd, DeterministicCPD) and not array.states:
        limit = MAX_RECURSIVE_ELEMENTS
    if len(positions) <= limit:
        return positions
    pair_starts = np.linspace(0, len(positions) - 2, limit // 2).astype(int).tolist()
    indices = {*pair_starts, *(start + 1 for start in pair_starts)}
    return [
        position
        for index, position in enumerate(positions)
        if index in indices or array.format_key(position) in query_keys
    ]


def _build_quantity(
    posterior: Posterior, array: ArraySpec, position: tuple[int, ...], rounding: Rounding | None
) -> Quantity:
    element, key = ElementId(array.name, position), array.format_key(position)
    undefined_probability = get_undefined_probability(posterior, key)
    if array.states:
        states, cuts = array.states + (UNDEFINED_STATE,) * bool(undefined_probability), np.empty(0)
        exact = compute_event_probabilities(posterior, key, cuts)
        return Quantity(element, key, states, cuts, exact, undefined_probability=undefined_probability)
    marginal, error = posterior[key], 0.0
    cuts, detail_cuts = _compute_cuts(marginal)
    with suppress(BayespplError):  # The report needs the moments, which are cheapest while the mixture is cached.
        _ = marginal.sd
    is_simplex = array.is_table or (
        isinstance(cpd := array.variable.cpd, MultivariateCPD) and cpd.family == "Dirichlet"
    )
    if resolution := MIN_SIMPLEX_CUT * is_simplex:
        cuts, detail_cuts = np.unique(np.maximum(cuts, resolution)), np.unique(np.maximum(detail_cuts, resolution))
    if rounding:
        upper_edges = rounding.find_cell_edges(cuts, np.ones(len(cuts)))
        # The first cut may lie just below a point mass, which is not an effect of rounding.
        rounded_mass = float(np.max((marginal.cdf(upper_edges) - marginal.cdf(cuts))[1:], initial=0.0))
        error = rounded_mass if rounded_mass > MAX_ROUNDED_MASS else 0.0
        directions = np.where(np.arange(len(detail_cuts)) > 0, 1.0, -1.0)
        cuts, detail_cuts = (
            np.unique(np.floor(edges) if marginal.integer else edges)
            for edges in (upper_edges, rounding.find_cell_edges(detail_cuts, directions))
        )
    exact, detail_cdf = np.split(compute_event_probabilities(posterior, key, np.append(cuts, detail_cuts)), [len(cuts)])
    return Quantity(
        element,
        key,
        (),
        cuts,
        exact,
        marginal.integer,
        detail_cuts,
        detail_cdf,
        rounding,
        error,
        undefined_probability,
        resolution,
    )


def _compute_cuts(marginal: NumericMarginal) -> tuple[FloatArray, FloatArray]:
    """Return `Quantity.cuts` and `detail_cuts`: exact quantiles, or every value of a count with a narrow range."""
    quantiles = np.asarray(marginal.quantile(np.array([TAIL_LEVEL, *QUANTILE_LEVELS, 1 - TAIL_LEVEL])), float)
    tails = np.clip([np.nanmin(quantiles), np.nanmax(quantiles)], -1e300, 1e300)
    quantiles = np.unique(quantiles[1:-1][np.isfinite(quantiles[1:-1])])
    if marginal.integer:
        return _list_integer_cuts(quantiles, MAX_INTEGER_CUTS), _list_integer_cuts(tails[1:], MAX_DETAIL_CUTS, tails[0])
    offsets = CUT_OFFSET * np.maximum(np.abs(quantiles), 1e-290)
    has_point_mass = marginal.cdf(quantiles[0] + offsets[0]) > 2 * QUANTILE_LEVELS[0]
    cuts = np.unique(np.append(quantiles + offsets, [quantiles[0] - offsets[0]] if has_point_mass else []))
    return cuts, tails + np.array([-CUT_OFFSET, CUT_OFFSET]) * np.maximum(np.abs(tails), 1e-290)


def _list_integer_cuts(quantiles: FloatArray, max_count: int, lowest: float | None = None) -> FloatArray:
    """Return `lowest - 1` and `quantiles`, or every integer between them if there are at most `max_count`."""
    start = (quantiles[0] if lowest is None else lowest) - 1
    return np.arange(start, quantiles[-1] + 1) if quantiles[-1] - start <= max_count else np.append(start, quantiles)
