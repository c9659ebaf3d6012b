"""Resolution of the subscripts in names such as `weather[3]` and `theta[north]` to zero-based positions."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from bayesppl.comparison.draws.layout import ArraySpec, ElementId
from bayesppl.comparison.draws.raw import ArraySelector, IndexBase
from bayesppl.comparison.draws.state_decoder import format_index_base_option, parse_index
from bayesppl.errors import BayespplError, format_unknown_name_error
from bayesppl.tabular.text import NameMatcher

type PositionsByBase = dict[IndexBase | None, list[tuple[int, ...]]]


def resolve_subscripts(
    selectors: Sequence[ArraySelector], declared_base: IndexBase | None, origin: str
) -> list[ElementId]:
    """Return the element that each selector denotes.

    An array's subscripts are labels if all of them match labels, and indices otherwise. A base that the indices
    themselves imply takes precedence over `declared_base`.
    """
    selectors_by_name = defaultdict[str, list[ArraySelector]](list)
    for selector in selectors:
        selectors_by_name[selector.array.name].append(selector)
    candidates = {name: _find_positions(group, origin) for name, group in selectors_by_name.items()}
    implied_bases = {next(iter(by_base)) for by_base in candidates.values() if len(by_base) == 1} - {"names"}
    base = next(iter(implied_bases)) if len(implied_bases) == 1 else 0 if declared_base == "names" else declared_base
    positions = {}
    for name, by_base in candidates.items():
        if len(by_base) > 1 and base is None:
            raise BayespplError(
                f"{origin}: {selectors_by_name[name][0]} may be zero-based (bayesppl, PyMC) or one-based (JAGS, Stan). "
                f"Specify {format_index_base_option(0)} or {format_index_base_option(1)}"
            )
        positions[name] = iter(by_base[base] if base in by_base else next(iter(by_base.values())))
    return [_build_element_id(selector.array, next(positions[selector.array.name])) for selector in selectors]


def _build_element_id(array: ArraySpec, position: tuple[int, ...]) -> ElementId:
    """Return the element at `position`, which has one entry per plate."""
    is_flattened = len(position) > len(array.axes)
    return ElementId(
        array.name, (int(np.ravel_multi_index(position, array.variable.shape)),) if is_flattened else position
    )


def _find_positions(selectors: list[ArraySelector], origin: str) -> PositionsByBase:
    """Return the positions of one array's `selectors` under each base for which all of them are valid."""
    array, axes = selectors[0].array, selectors[0].array.plate_axes
    for selector in selectors:
        if len(selector.subscripts) != len(axes):
            raise BayespplError(
                f"{origin}: {selector} has {len(selector.subscripts)} subscripts, but {array.name} takes "
                f"{len(axes)}; expected a name such as {array.format_key((0,) * len(array.axes))}"
            )
    if not all(isinstance(axis, range) for axis in axes):
        matchers = [NameMatcher(map(str, axis)) for axis in axes]
        label_positions = [
            tuple(map(_find_label, matchers, selector.subscripts, strict=True)) for selector in selectors
        ]
        if all(min(position) >= 0 for position in label_positions):
            return {"names": label_positions}
    by_base: PositionsByBase = {
        base: [
            tuple(parse_index(text, len(axis), base) for text, axis in zip(selector.subscripts, axes, strict=True))
            for selector in selectors
        ]
        for base in (0, 1)
    }
    if valid_positions := {base: positions for base, positions in by_base.items() if min(map(min, positions)) >= 0}:
        return valid_positions
    keys = dict.fromkeys(array.format_key(position) for position in np.ndindex(array.fixed_values.shape))
    unknown_key = next((key for key in map(str, selectors) if key not in keys), str(selectors[0]))
    raise BayespplError(f"{origin}: {format_unknown_name_error('the scenario has no', unknown_key, keys, 'It has')}")


def _find_label(matcher: NameMatcher, text: str) -> int:
    candidates = matcher.find_candidates(text)
    return candidates[0] if len(candidates) == 1 else -1
