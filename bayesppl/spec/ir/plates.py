"""Plates, constant arrays over them, and the gather index from a reader's elements to an input's.

The elements of a variable are numbered in C order over its plates. Plates are matched by name, never by axis position.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

import numpy as np

ROW_PLATE = "row"

# The position along each plate, by plate name. The arrays broadcast against each other.
type Coordinates = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Plate:
    """A named axis.

    Attributes:
        name: Unique within a scenario.
        labels: One distinct label per position: `range(size)`, or strings.
        is_from_data: Whether the data table defines the plate, as its rows or the levels of a column.
    """

    name: str
    labels: range | tuple[str, ...] = ()
    is_from_data: bool = False

    @property
    def size(self) -> int:
        """The number of positions."""
        return len(self.labels)


@dataclass(frozen=True, eq=False)
class ConstantArray:
    """An array of finite numbers, with one axis per name in `plates`. It is compared by value."""

    plates: tuple[str, ...]
    values: np.ndarray

    def get_values(self, coordinates: Coordinates) -> np.ndarray:
        """Return the entries at `coordinates`, which must include `plates`."""
        return np.asarray(self.values[tuple(coordinates[plate] for plate in self.plates)])

    @cached_property
    def _hash(self) -> int:
        return zlib.crc32(np.ascontiguousarray(self.values).data)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, ConstantArray)
            and (self._hash, self.plates) == (other._hash, other.plates)
            and np.array_equal(self.values, other.values)
        )


@dataclass(frozen=True, eq=False)
class Index(ConstantArray):
    """A gather index: `values` are element indices of an input, over the reader's plates and the summed ones.

    Attributes:
        text: The subscripts as the spec has them, for messages.
        is_implied: Whether the index follows from plate names and nested groups, without any subscript.
    """

    text: str = field(default="", kw_only=True)
    is_implied: bool = field(default=False, kw_only=True)


def build_identity_index(plate: Plate) -> Index:
    """Return the index that maps each position of `plate` to itself."""
    return Index((plate.name,), np.arange(plate.size))


def ravel_indices(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    """Combine one index per axis of an array of `shape` into an index of its C-order elements."""
    if len(indices) == 1:
        return indices[0]
    sizes = {plate: size for index in indices for plate, size in zip(index.plates, index.values.shape, strict=True)}
    grid = dict(zip(sizes, np.indices(tuple(sizes.values()), sparse=True), strict=True))
    positions = np.ravel_multi_index(tuple(index.get_values(grid) for index in indices), tuple(shape))
    return Index(tuple(sizes), np.asarray(positions))


def compute_coordinates(plates: Sequence[Plate], element_indices: np.ndarray) -> dict[str, np.ndarray]:
    """Return the position of each element along each of `plates`, with the shape of `element_indices`."""
    if len(plates) < 2:
        return {plate.name: element_indices for plate in plates}
    positions = np.unravel_index(element_indices, [plate.size for plate in plates])
    return {plate.name: position for plate, position in zip(plates, positions, strict=True)}


def count_elements(plates: Sequence[Plate]) -> int:
    """Return the number of elements over `plates`: 1 if there are none."""
    return math.prod(plate.size for plate in plates)


def list_element_labels(plates: Sequence[Plate]) -> Sequence[int] | Sequence[str]:
    """Return the label of each element; over several plates, their labels joined by commas. Empty for no plate."""
    if len(plates) < 2:
        return plates[0].labels if plates else ()
    return tuple(map(",".join, product(*(list(map(str, plate.labels)) for plate in plates))))
