"""Features: discrete functions of a draw that extend the quantities' codes, and the encoding of draws."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bayesppl.comparison.array_types import FloatArray, IntArray
from bayesppl.comparison.draws.layout import Draws
from bayesppl.comparison.factors import FactorModel
from bayesppl.comparison.spec_logp import Points
from bayesppl.comparison.statistics import kernels
from bayesppl.comparison.statistics.quantities import CUT_OFFSET, Quantity, find_numeric_indices
from bayesppl.utils.jit import compile_kernel

HISTOGRAM_LEVELS = np.arange(1, 32) / 32
DENSITY_LEVELS = np.array([0.001, 0.01, 0.1, 0.22, 0.36, 0.5, 0.64, 0.78, 0.9, 0.99])
DENSITY_CUT_OFFSET = 1e-7
MODULI = (2, 3, 4, 5, 7)
MAX_ENUMERATED_VALUES = 1024
MAX_ELEMENT_DENSITIES = 200
MAX_DENSITY_MEMBERS = 8
MIN_CELL_PROBABILITY = 1e-9
MIN_PRINTED_CUT = 1e-290  # A smaller cut is 0 plus its offset.


class EncodedDraws(NamedTuple):
    """A block of draws in the forms that the tests read.

    Attributes:
        codes: Axes (quantity or feature, draw). The features follow the quantities.
        values: Axes (numeric quantity, draw).
        points: The completed arrays.
        log_densities: The value of each of `FactorModel.densities`, with axes (draw, element).
    """

    codes: IntArray
    values: FloatArray
    points: Points
    log_densities: Sequence[FloatArray]


@dataclass(frozen=True, eq=False)
class Feature:
    """A function from a draw to one of `len(labels)` codes.

    Attributes:
        names: The keys of the variables that it depends on.
        members: The indices of quantities that it depends on.
        labels: The event that each code stands for.
        encode_draws: Returns the code of each draw. It may read the codes of the quantities only.
        is_density: Whether it bins a log density.
    """

    names: tuple[str, ...]
    members: tuple[int, ...]
    labels: Sequence[str]
    encode_draws: Callable[[EncodedDraws], np.ndarray]
    is_density: bool = False

    @property
    def code_count(self) -> int:
        return len(self.labels)


class DrawEncoder:
    """Computes the codes of `quantities` and `features`."""

    def __init__(self, model: FactorModel, quantities: Sequence[Quantity], features: Sequence[Feature] = ()) -> None:
        self._model, self._quantities, self._features = model, quantities, features
        self._numeric_indices = find_numeric_indices(quantities)
        max_code_count = max(variate.code_count for variate in (*quantities, *features))  # type: ignore[attr-defined]
        self._code_dtype = np.min_scalar_type(max_code_count - 1)
        self.bytes_per_draw = (
            len(quantities) + len(features) + 24 * (len(self._numeric_indices) + model.values_per_draw)
        )

    def encode_draws(self, draws: Draws) -> EncodedDraws:
        draws = self._model.complete_draws(draws)
        codes = np.empty((len(self._quantities) + len(self._features), len(draws)), self._code_dtype)
        values = np.empty((len(self._numeric_indices), len(draws)))
        for row, index in enumerate(self._numeric_indices):
            values[row] = draws[self._quantities[index].element]
            codes[index] = find_bins(self._quantities[index].cuts, values[row])
        for index, quantity in enumerate(self._quantities):
            if quantity.states:
                states = draws[quantity.element]  # NaN is the last state, which is then UNDEFINED_STATE.
                codes[index] = np.fmin(states, quantity.code_count - 1) if states.dtype.kind == "f" else states
        log_densities = [self._model.evaluate_factor(factor, draws.arrays) for factor in self._model.densities]
        encoded = EncodedDraws(codes, values, draws.arrays, log_densities)
        with np.errstate(all="ignore"):
            for index, feature in enumerate(self._features, len(self._quantities)):
                codes[index] = feature.encode_draws(encoded)
        return encoded


def find_bins(cuts: FloatArray, values: FloatArray) -> IntArray:
    """Return the number of `cuts` below each value. NaN is in the last bin."""
    if len(cuts) > kernels.MAX_LINEAR_CUTS:
        return np.searchsorted(cuts, values)
    bins = np.empty(len(values), np.uint8)
    compile_kernel(kernels.count_lower_cuts)(cuts, np.ascontiguousarray(values), bins)
    return bins


def build_coarse_feature(quantities: Sequence[Quantity], index: int, levels: Sequence[float]) -> Feature:
    """Merge consecutive codes of a quantity into cells whose cumulative probabilities are nearest to `levels`."""
    quantity = quantities[index]
    cumulative = quantity.code_probabilities.cumsum()[:-1]
    candidates = np.flatnonzero((cumulative > MIN_CELL_PROBABILITY) & (cumulative < 1 - MIN_CELL_PROBABILITY))
    last_codes = np.unique(candidates[np.abs(cumulative[candidates, None] - levels).argmin(axis=0)])
    if states := quantity.states:
        spans = pairwise([0, *(last_codes + 1).tolist(), len(states)])
        labels = [
            f"{quantity.key}={states[start]}" + f"..{states[stop - 1]}" * (stop > start + 1) for start, stop in spans
        ]
    else:
        labels = _format_bin_labels(quantity.key, quantity.cuts[last_codes], quantity.is_integer)
    table = np.searchsorted(last_codes, np.arange(quantity.code_count)).astype(np.uint8)
    return Feature((quantity.key,), (index,), labels, partial(_map_codes, table, (index,)))


def is_uncertain(quantity: Quantity) -> bool:
    """Return whether a quantity can add information to a joint, which a point mass cannot."""
    if quantity.states:
        return bool(np.count_nonzero(quantity.exact) > 1)
    return bool(((quantity.exact > MIN_CELL_PROBABILITY) & (quantity.exact < 1 - MIN_CELL_PROBABILITY)).any())


def iter_detail_features(quantities: Sequence[Quantity]) -> Iterator[tuple[Feature, FloatArray]]:
    """Yield the bins among each numeric quantity's `detail_cuts`, with their exact probabilities.

    For a quantity that may be undefined, also yield whether it is.
    """
    for row, index in enumerate(find_numeric_indices(quantities)):
        quantity = quantities[index]
        probabilities = np.diff(quantity.detail_cdf, prepend=0.0, append=1.0)
        yield _build_binned_feature(quantity, index, row, quantity.detail_cuts), probabilities
        if probability := quantity.undefined_probability:
            labels = [f"{quantity.key} is defined", f"{quantity.key} is undefined"]
            feature = Feature((quantity.key,), (index,), labels, partial(_find_undefined_values, row))
            yield feature, np.array([1 - probability, probability])


def iter_shape_features(quantities: Sequence[Quantity], pilot: EncodedDraws) -> Iterator[Feature]:
    """Yield fine histograms, and residues of counts. They see errors between the exact quantiles."""
    for row, index in enumerate(find_numeric_indices(quantities)):
        quantity, values = quantities[index], pilot.values[row]
        values = values[np.isfinite(values)]
        if not len(values) or (quantity.is_integer and (np.diff(quantity.detail_cuts) == 1).all()):
            continue
        cuts = _choose_cuts(values, None, HISTOGRAM_LEVELS, CUT_OFFSET, 1e-290)
        cuts = cuts[np.abs(cuts) >= quantity.resolution]
        if quantity.is_integer:
            low, high = quantity.detail_cuts[[0, -1]]
            cuts = np.arange(low, high + 1) if high - low < MAX_ENUMERATED_VALUES else np.unique(np.floor(cuts))
        if len(cuts):
            yield _build_binned_feature(quantity, index, row, cuts)
        if quantity.is_integer:
            for modulus in MODULI:
                labels = [f"{quantity.key} mod {modulus} = {residue}" for residue in range(modulus)]
                yield Feature((quantity.key,), (index,), labels, partial(_compute_residues, row, modulus))


def iter_density_features(model: FactorModel, quantities: Sequence[Quantity], pilot: EncodedDraws) -> Iterator[Feature]:
    """Yield quantile bins of the log density of each factor, of each unobserved plate element, and of their total."""
    members_by_name: dict[str, list[int]] = {}
    for index, quantity in enumerate(quantities):
        members_by_name.setdefault(quantity.element.name, []).append(index)
    statistics: list[tuple[str, tuple[str, ...], Callable[[EncodedDraws], FloatArray]]] = []
    finite_indices = [index for index, values in enumerate(pilot.log_densities) if np.isfinite(values).all()]
    for index in finite_indices:
        factor = model.densities[index]
        array = model.layout[factor.variable.name]
        if sum(len(model.layout[name].free_positions) for name in factor.names) < 2:
            continue
        statistics.append((f"log density of {array.name}", factor.names, partial(_sum_log_densities, [index])))
        columns = np.flatnonzero(np.isnan(array.fixed_values.ravel()[factor.element_indices]))
        if len(factor.element_indices) > 1 and factor.names != (array.name,):
            for column in columns[:: len(columns) // MAX_ELEMENT_DENSITIES + 1].tolist():
                position = np.unravel_index(factor.element_indices[column], array.fixed_values.shape)
                key = array.format_key(tuple(map(int, position)))
                get_element = partial(_get_element_log_density, index, column)
                statistics.append((f"log density of {key}", (key, *factor.names[1:]), get_element))
    all_names = tuple(dict.fromkeys(name for index in finite_indices for name in model.densities[index].names))
    if len(finite_indices) > 1 and len(all_names) > 1:
        statistics.append(("total log density", all_names, partial(_sum_log_densities, finite_indices)))
    for label, names, statistic in statistics:
        if len(cuts := _choose_cuts(statistic(pilot), None, DENSITY_LEVELS, DENSITY_CUT_OFFSET, 1.0)):
            members = [member for name in names for member in members_by_name.get(name, ())][:MAX_DENSITY_MEMBERS]
            encode = partial(_bin_statistic, cuts, statistic)
            yield Feature(names, tuple(members), _format_bin_labels(label, cuts), encode, is_density=True)


def build_table_density_feature(
    name: str, quantities: Sequence[Quantity], members: tuple[int, ...], table: FloatArray, joint: FloatArray
) -> tuple[Feature, FloatArray]:
    """Return quantile bins of the log of a CPD `table`, and their probabilities under the posterior `joint`.

    Both arrays have one axis for each of `members`.
    """
    log_table = np.log(np.maximum(table, 1e-300))
    cuts = _choose_cuts(log_table.ravel(), joint.ravel(), DENSITY_LEVELS, DENSITY_CUT_OFFSET, 1.0)
    bins = np.searchsorted(cuts, log_table).astype(np.uint8)
    names, labels = (
        tuple(quantities[member].key for member in members),
        _format_bin_labels(f"log density of {name}", cuts),
    )
    feature = Feature(names, members, labels, partial(_map_codes, bins, members), is_density=True)
    return feature, np.bincount(bins.ravel(), joint.ravel(), len(labels))


def _choose_cuts(
    values: FloatArray, weights: FloatArray | None, levels: FloatArray, relative_offset: float, min_magnitude: float
) -> FloatArray:
    """Return cuts just above the sample quantiles, and just below those that are point masses, with no empty bin."""
    if weights is None:
        values, weights = np.sort(values), np.ones(len(values))
    else:
        order = np.argsort(values)
        values, weights = values[order], weights[order]
    cdf = np.append(0.0, weights.cumsum())
    cdf /= cdf[-1]
    quantiles = values[np.searchsorted(cdf, levels) - 1]
    offsets = relative_offset * np.maximum(np.abs(quantiles), min_magnitude)
    lower, upper = quantiles - offsets, quantiles + offsets
    is_point_mass = cdf[np.searchsorted(values, upper)] - cdf[np.searchsorted(values, lower)] > 0.05
    cuts = np.append(upper, lower[is_point_mass])
    probabilities, indices = np.unique(cdf[np.searchsorted(values, cuts)], return_index=True)
    return cuts[indices[(probabilities > 0) & (probabilities < 1)]]


def _build_binned_feature(quantity: Quantity, index: int, row: int, cuts: FloatArray) -> Feature:
    labels = _format_bin_labels(quantity.key, cuts, quantity.is_integer)
    return Feature((quantity.key,), (index,), labels, partial(_bin_statistic, cuts, partial(_get_values, row)))


def _format_bin_labels(name: str, cuts: FloatArray, is_integer: bool = False) -> list[str]:
    if not len(cuts):
        return [f"any {name}"]
    cuts = np.where(np.abs(cuts) < MIN_PRINTED_CUT, 0.0, cuts)
    precision = 15 if is_integer else next((n for n in range(4, 17) if _are_distinct(cuts, n)), 17)
    texts = [f"{cut:.{precision}g}" for cut in cuts.tolist()]
    inner_labels = [
        f"{name}={high}" if is_integer and width == 1 else f"{low} < {name} <= {high}"
        for (low, high), width in zip(pairwise(texts), np.diff(cuts).tolist(), strict=True)
    ]
    return [f"{name} <= {texts[0]}", *inner_labels, f"{name} > {texts[-1]}"]


def _are_distinct(cuts: FloatArray, precision: int) -> bool:
    return len({f"{cut:.{precision}g}" for cut in cuts.tolist()}) == len(cuts)


def _map_codes(table: IntArray, members: Sequence[int], draws: EncodedDraws) -> IntArray:
    cells = draws.codes[members[0]].astype(np.min_scalar_type(table.size))
    for member, size in zip(members[1:], table.shape[1:], strict=True):
        cells = cells * size + draws.codes[member]
    return table.take(cells)


def _bin_statistic(cuts: FloatArray, statistic: Callable[[EncodedDraws], FloatArray], draws: EncodedDraws) -> IntArray:
    return find_bins(cuts, statistic(draws))


def _get_values(row: int, draws: EncodedDraws) -> FloatArray:
    return draws.values[row]


def _find_undefined_values(row: int, draws: EncodedDraws) -> np.ndarray:
    return np.isnan(draws.values[row])


def _compute_residues(row: int, modulus: int, draws: EncodedDraws) -> IntArray:
    return draws.values[row].astype(np.int64) % modulus


def _get_element_log_density(factor_index: int, column: int, draws: EncodedDraws) -> FloatArray:
    return draws.log_densities[factor_index][:, column]


def _sum_log_densities(factor_indices: Sequence[int], draws: EncodedDraws) -> FloatArray:
    return np.sum([np.einsum("ij->i", draws.log_densities[index]) for index in factor_indices], axis=0)
