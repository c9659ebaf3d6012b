"""Unvalidated draws, and the matching of other programs' variable names to a scenario's arrays."""

import re
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from bayesppl.comparison.array_types import FloatArray, IntArray
from bayesppl.comparison.draws.layout import ArraySpec, Layout
from bayesppl.comparison.draws.weights import LOG_WEIGHT_NAME
from bayesppl.errors import BayespplError, format_name_list, format_unknown_name_error
from bayesppl.mcmc.names import AUXILIARY_SEPARATOR, FORMAT_VERSION, pymc_name
from bayesppl.tabular.text import match_state

MAX_EXPECTED_ELEMENTS = 5000  # Plate elements per array whose names are used to detect a table's header row.

# How states are encoded: as zero-based indices, as one-based indices, or by name.
type IndexBase = Literal[0, 1, "names"]

_BRACKET_SUBSCRIPTS = re.compile(r"(.+?)\[(.*)\]", re.DOTALL)
_DOT_SUBSCRIPTS = re.compile(r"(.+?)((?:\.[0-9]{1,9})+)", re.DOTALL)


class ArraySelector(NamedTuple):
    """An entire array, or the element of it that the unparsed `subscripts` select."""

    array: ArraySpec
    subscripts: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.array.name}[{','.join(self.subscripts)}]" if self.subscripts else self.array.name


class RawField(NamedTuple):
    """The values stored under one name in the source.

    Attributes:
        selector: The array or element that the name refers to.
        values: Axes (draw, ...), with the chains concatenated.
        labels: If not None, `values` are indices into this list.
        format_location: Maps a draw index to its location in the source, for error messages.
        has_state_names: Whether `labels` are known to be state names and not indices.
    """

    selector: ArraySelector
    values: np.ndarray
    labels: list[str] | None
    format_location: Callable[[int], str]
    has_state_names: bool = False


@dataclass
class RawDraws:
    """The fields of one source, before states and subscripts are decoded.

    Attributes:
        origin: The source's name in error messages.
        fields: The fields whose names match the scenario.
        chain_lengths: The number of draws in each chain.
        ignored_names: Names that match nothing in the scenario.
        divergence_count: The number of divergent transitions, if the source records them.
        index_base: The state encoding, if the source declares it.
        log_weights: The log importance weight of each draw, if the source has them.
        row_order: For a table, the row of each draw.
        warmup_count: The number of warm-up rows that were dropped.
        indexes_comparisons: Whether 0 and 1 are state indices for a comparison too, as in the compiled PyMC model.
    """

    origin: str
    fields: list[RawField]
    chain_lengths: tuple[int, ...]
    ignored_names: list[str] = field(default_factory=list)
    divergence_count: int | None = None
    index_base: IndexBase | None = None
    log_weights: FloatArray | None = None
    row_order: IntArray | None = None
    warmup_count: int = 0
    indexes_comparisons: bool = False


class NameResolver:
    """Resolves names such as `weather`, `weather[3]`, Stan's `weather.4`, `sweater.p.Alex.red` and `sweater.p[1,2]`."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._arrays = {**layout, **{pymc_name(name): array for name, array in layout.items()}}
        self._table_cells = {
            array.format_key(position): ArraySelector(
                array, tuple(str(axis[index]) for axis, index in zip(array.axes, position, strict=True))
            )
            for array in layout.values()
            if array.is_table
            for position in array.free_positions
        }

    def iter_expected_names(self) -> Iterator[str]:
        """Yield the column names by which the table reader detects the header row."""
        yield from self._arrays
        yield from self._table_cells
        for name, array in self._arrays.items():
            if array.axes:
                ones = ["1"] * len(array.axes)
                yield from (f"{name}[{','.join(ones)}]", ".".join([name, *ones]))
            if len(array.axes) == 1:
                for number, label in enumerate(array.axes[0][:MAX_EXPECTED_ELEMENTS], 1):
                    yield from (f"{name}[{label}]", f"{name}[{number}]", f"{name}.{number}")

    def resolve_names(self, names: Iterable[str], origin: str) -> tuple[dict[str, ArraySelector], list[str]]:
        """Return the selector of each matching name, and the unmatched names that are not sampler metadata."""
        source_names = dict.fromkeys(names)
        # If a variable named `chain` is stored under its PyMC name, the name `chain` is the chain index.
        reserved_names = {name for name in self.layout if pymc_name(name) != name and pymc_name(name) in source_names}
        selectors = {
            name: selector
            for name in source_names
            if name not in reserved_names and (selector := self._find_selector(name))
        }
        if not selectors:
            problem = "has no variables"
            if source_names:
                problem = format_unknown_name_error(
                    "the scenario has no variable", next(iter(source_names)), self.layout, "Its variables"
                )
            raise BayespplError(f"{origin}: {problem}. The draws have: {format_name_list(source_names) or 'nothing'}")
        return selectors, [name for name in source_names if name not in selectors and not _is_metadata(name)]

    def has_log_weights(self, names: Container[str]) -> bool:
        """Return whether `names` include the log weights. A variable of the same name takes precedence."""
        return LOG_WEIGHT_NAME in names and LOG_WEIGHT_NAME not in self.layout

    def _find_selector(self, name: str) -> ArraySelector | None:
        if name in self._arrays:
            return ArraySelector(self._arrays[name])
        if name in self._table_cells:
            return self._table_cells[name]
        for pattern in (_BRACKET_SUBSCRIPTS, _DOT_SUBSCRIPTS):
            match = pattern.fullmatch(name)
            if match and (array := self._arrays.get(match[1])) and array.axes:
                if pattern is _DOT_SUBSCRIPTS:
                    return ArraySelector(array, tuple(match[2][1:].split(".")))
                return ArraySelector(array, tuple(match[2].split(",")) if len(array.plate_axes) > 1 else (match[2],))
        return None


def check_format_version(version: object, origin: str) -> None:
    """Raise if draws saved by `sample` have a format version that this release cannot read."""
    if match_state(version, [str(supported) for supported in range(1, FORMAT_VERSION + 1)]) is None:
        raise BayespplError(
            f"{origin}: is in format {str(version)[:40]!r}, but this bayesppl reads formats up to {FORMAT_VERSION}; "
            "upgrade bayesppl"
        )


def _is_metadata(name: str) -> bool:
    """Return whether `name` is a row index, a log weight, a Stan diagnostic, or an auxiliary PyMC variable."""
    is_row_index = not name.strip() or name.startswith("Unnamed: ")
    return is_row_index or name == LOG_WEIGHT_NAME or name.endswith("__") or AUXILIARY_SEPARATOR in name
