"""Decoding of categorical values: zero-based indices, one-based indices, or state names, which may be numerals.

The encoding is inferred only if the draws alone determine it. Inferring it from the exact posterior would select the
encoding that best hides a faulty sampler.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bayesppl.comparison.array_types import IntArray
from bayesppl.comparison.draws.raw import IndexBase, RawField
from bayesppl.errors import BayespplError, format_name_list, format_unknown_name_error
from bayesppl.spec.ir.variables import DeterministicCPD
from bayesppl.tabular.text import (
    MISSING_VALUE_TOKENS,
    NameMatcher,
    convert_to_text,
    find_state_candidates,
    normalize_text,
)

INDEX_BASES: tuple[IndexBase, ...] = (0, 1, "names")


class FactorizedField(NamedTuple):
    """A categorical field as codes into its distinct values.

    Attributes:
        field: The source field.
        labels: The distinct values as text.
        codes: Same shape as `field.values`; `labels[k]` has the code `first_code + k`.
        first_code: The code of `labels[0]`.
        state_maps: `state_maps[base][k]` is the state index of `labels[k]` under `base`, or -1 if it is invalid.
    """

    field: RawField
    labels: list[str]
    codes: IntArray
    first_code: int
    state_maps: dict[IndexBase, list[int]]

    @property
    def valid_bases(self) -> list[IndexBase]:
        """The encodings under which every value is a state."""
        return [base for base, states in self.state_maps.items() if -1 not in states]

    def decode_states(self, base: IndexBase) -> IntArray:
        states = self.state_maps[base]
        if states == list(range(self.first_code, self.first_code + len(states))):
            return self.codes
        return np.array(states, np.min_scalar_type(max(states)))[self.codes - self.first_code]


def format_index_base_option(base: IndexBase) -> str:
    return f"--index-base {base} (index_base={base!r} in Python)"


@lru_cache(maxsize=256)
def _build_numeral_matcher(max_value: int) -> NameMatcher:
    return NameMatcher(map(str, range(max_value + 1)))


def parse_index(text: str, size: int, base: int) -> int:
    """Return the zero-based index that the numeral `text` denotes under `base`, or -1 if it is outside `size`."""
    numbers = _build_numeral_matcher(size).find_candidates(text)
    return numbers[0] - base if numbers and 0 <= numbers[0] - base < size else -1


def factorize_field(field: RawField, indexes_comparisons: bool) -> FactorizedField:
    """Factorize `field`. Unless `indexes_comparisons`, a comparison whose values are 0 and 1 is true at 1."""
    labels, codes, first_code = _find_distinct_values(field)
    if isinstance(field.selector.array.variable.cpd, DeterministicCPD) and not indexes_comparisons:
        truth_values = [parse_index(label, 2, 0) for label in labels]
        if min(truth_values) >= 0:
            states = [1 - truth_value for truth_value in truth_values]
            return FactorizedField(field, labels, codes, first_code, dict.fromkeys(INDEX_BASES, states))
    state_maps = _build_state_maps(tuple(labels), field.selector.array.states, field.has_state_names)
    return FactorizedField(field, labels, codes, first_code, state_maps)


@lru_cache(maxsize=4096)
def _build_state_maps(
    labels: tuple[str, ...], states: tuple[str, ...], has_state_names: bool
) -> dict[IndexBase, list[int]]:
    index_count, matcher = 0 if has_state_names else len(states), NameMatcher(states)

    def match_name(label: str) -> int:
        # Unlike in evidence, 0 and 1 never match the states `false` and `true`: they are indices or literal names.
        is_binary_digit = parse_index(label, 2, 0) >= 0
        candidates = matcher.find_candidates(label) if is_binary_digit else find_state_candidates(label, states)
        return candidates[0] if len(candidates) == 1 else -1

    return {
        0: [parse_index(label, index_count, 0) for label in labels],
        1: [parse_index(label, index_count, 1) for label in labels],
        "names": [match_name(label) for label in labels],
    }


def _find_distinct_values(field: RawField) -> tuple[list[str], IntArray, int]:
    """Return the `labels`, `codes` and `first_code` of a FactorizedField."""
    values, states = field.values, field.selector.array.states
    if field.labels is not None:
        is_used = np.bincount(values.ravel()) > 0
        codes = values if is_used.all() else (np.cumsum(is_used) - 1)[values]
        return [field.labels[code] for code in np.flatnonzero(is_used)], codes, 0
    minimum, maximum = values.min(), values.max()
    if minimum >= 0 and maximum <= len(states) and not any(state[:1].isdigit() for state in states):
        integers = values if values.dtype.kind in "iu" else values.astype(np.min_scalar_type(len(states)))
        if integers is values or np.array_equal(integers, values):
            return [str(code) for code in range(int(minimum), int(maximum) + 1)], integers, int(minimum)
    # This many distinct values already include an invalid one, so larger values can use the last code.
    distinct_values = np.unique(values)[: len(states) + 2]
    codes = np.minimum(np.searchsorted(distinct_values, values), len(distinct_values) - 1)
    labels = [convert_to_text(value) for value in distinct_values]
    return labels, codes.astype(np.min_scalar_type(len(distinct_values))), 0


def infer_index_bases(
    fields: Sequence[FactorizedField], declared_base: IndexBase | None, origin: str
) -> tuple[list[IndexBase], IndexBase | None]:
    """Return the encoding of each field, and the common index base if it is declared or can be inferred.

    Raises:
        BayespplError: A value is not a state, the fields imply different bases, or the base is ambiguous.
    """
    allowed_bases: Sequence[IndexBase] = INDEX_BASES if declared_base is None else (declared_base, "names")
    for field in fields:
        if set(field.valid_bases).isdisjoint(allowed_bases):
            raise _build_invalid_state_error(field, allowed_bases)
    if declared_base is not None:
        return [declared_base if declared_base in field.valid_bases else "names" for field in fields], declared_base
    index_fields = [field for field in fields if "names" not in field.valid_bases]
    implied_bases = {field.valid_bases[0]: field for field in reversed(index_fields) if len(field.valid_bases) == 1}
    if len(implied_bases) > 1:
        zero_based, one_based = (implied_bases[base].field.selector.array for base in (0, 1))
        raise BayespplError(
            f"{origin}: {zero_based.name} has the index 0, but {one_based.name} has the index {len(one_based.states)}, "
            "which is one-based; use the same index base for all variables, or use state names"
        )
    if implied_bases:
        return infer_index_bases(fields, next(iter(implied_bases)), origin)
    uses_names = not index_fields and any(field.valid_bases == ["names"] for field in fields)
    for field in fields:
        if not uses_names and len({tuple(field.state_maps[base]) for base in field.valid_bases}) > 1:
            raise _build_ambiguous_base_error(field, origin)
    return ["names"] * len(fields), None


def _build_ambiguous_base_error(field: FactorizedField, origin: str) -> BayespplError:
    array = field.field.selector.array
    descriptions = {0: "if zero-based (PyMC, NumPyro)", 1: "if one-based (JAGS, Stan)", "names": "by name"}
    choices = "; ".join(
        f"{array.states[field.state_maps[base][0]]!r} {descriptions[base]}" for base in field.valid_bases
    )
    options = " or ".join(map(format_index_base_option, field.valid_bases))
    return BayespplError(
        f"{origin}: the index base of the states is ambiguous: {array.name}={field.labels[0]} may mean {choices}. "
        f"Specify {options}"
    )


def _build_invalid_state_error(field: FactorizedField, allowed_bases: Sequence[IndexBase]) -> BayespplError:
    """Report the first value that is invalid under the encoding with the fewest invalid draws."""
    array, counts = field.field.selector.array, np.bincount((field.codes - field.first_code).ravel())
    base = min(allowed_bases, key=lambda base: counts[np.array(field.state_maps[base]) < 0].sum())
    invalid_index = field.state_maps[base].index(-1)
    label = field.labels[invalid_index]
    location = field.field.format_location(int(np.argwhere(field.codes == invalid_index + field.first_code)[0, 0]))
    if normalize_text(label) in MISSING_VALUE_TOKENS:
        return BayespplError(f"{location}: is empty or NaN; expected a state of {array.name}")
    if base == "names" or not normalize_text(label).lstrip("-")[:1].isdigit():
        problem = format_unknown_name_error(f"{array.name} has no state", label, array.states, "Its states")
        return BayespplError(f"{location}: {problem}")
    return BayespplError(
        f"{location}: {label[:200]} is not a state of {array.name}, whose states {format_name_list(array.states)} "
        f"have the indices {base} to {len(array.states) - 1 + base} with index base {base}"
    )
