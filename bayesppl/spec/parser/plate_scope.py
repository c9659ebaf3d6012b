"""The plates that are in scope within an expression, and the gather indices that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.spec.ir.plates import ROW_PLATE, ConstantArray, Index, Plate, build_identity_index, count_elements
from bayesppl.spec.limits import MAX_CELLS
from bayesppl.spec.parser.data import DataReader


def map_index(index: Index, targets: np.ndarray) -> Index:
    """Return the index whose entries are `targets[k]` for each entry k of `index`."""
    return Index(index.plates, np.asarray(targets[index.values], dtype=np.intp))


@dataclass(frozen=True, eq=False)
class PlateScope:
    """The position along each plate, as a function of the reader's plates and the summed ones.

    Attributes:
        data: Defines the data's plates and their nesting.
        plates: The plates of the reading variable.
        bindings: Each plate in scope with its position, outermost first. A later binding hides an earlier one.
        cell_count: The number of reader elements times the sizes of the enclosing sums.
    """

    data: DataReader
    plates: tuple[Plate, ...]
    bindings: tuple[tuple[Plate, Index], ...]
    cell_count: int

    @classmethod
    def from_plates(cls, data: DataReader, plates: tuple[Plate, ...]) -> PlateScope:
        """Return the scope of a variable on `plates`."""
        _check_cell_count(count_elements(plates))
        bindings = tuple((plate, build_identity_index(plate)) for plate in plates)
        return cls(data, plates, bindings, count_elements(plates))

    @property
    def is_within_sum(self) -> bool:
        """Whether a sum encloses the expression."""
        return len(self.bindings) > len(self.plates)

    def find_position(self, plate: Plate) -> Index | None:
        """Return the position along `plate`, if it is in scope or contains a plate that is."""
        for bound_plate, position in reversed(self.bindings):
            if bound_plate == plate:
                return position
            if (targets := self.data.find_nesting(bound_plate, plate)) is not None:
                return map_index(position, targets)
        return None

    def require_position(self, plate: Plate, name: str) -> Index:
        """Return the position along `plate`, an axis of the input `name`, or raise an error."""
        if (position := self.find_position(plate)) is not None:
            return position
        for bound_plate, _ in reversed(self.bindings):
            if plate.name != ROW_PLATE and {bound_plate.name, plate.name} <= set(self.data.columns):
                conflict = self.data.describe_variation(plate.name, self.data.read_row_positions(plate), bound_plate)
                raise BayespplError(
                    f"{name} has a value for each {plate.name}, so each {bound_plate.name} must lie in one "
                    f"{plate.name}, but {conflict}; give each {bound_plate.name} its own label, or use `per: row`"
                )
        raise BayespplError(
            f"{name} has a value for each {plate.name}, so a variable that depends on it needs `per: {plate.name}`; "
            f"or select one element, as in {name}[{plate.labels[0]}], or use sum({name}) or mean({name})"
        )

    def find_column_rows(self, column: str, values: np.ndarray) -> Index:
        """Return the row from which to read `column`, whose `values` must be constant within a group in scope."""
        groups = [binding for binding in reversed(self.bindings) if self.data.has_row_positions(binding[0])]
        for plate, position in groups:
            if plate.name == ROW_PLATE:
                return position
            first_rows = self.data.find_first_rows(plate)
            if np.array_equal(values[first_rows][self.data.read_row_positions(plate)], values):
                return map_index(position, first_rows)
        if not groups:
            return self.require_position(self.data.get_plate(ROW_PLATE), column)
        name = groups[0][0].name
        raise BayespplError(
            f"the column {column} must be constant within each {name}, but "
            f"{self.data.describe_variation(column, values, groups[0][0])}; "
            f"make the rows equal, use mean({column}), or read it from a `per: row` variable"
        )

    def enter_sum(self, plate: Plate) -> tuple[PlateScope, Plate, ConstantArray | None]:
        """Bind `plate` to a new summed axis. If `plate` nests within a group in scope, sum within that group only.

        Returns:
            The inner scope; the summed axis; and, for a sum within groups, the mask of the entries that are members
            rather than padding.
        """
        axis_name = plate.name + "'" * (len(self.bindings) + 1)
        for group, group_position in reversed(self.bindings):
            if group == plate:
                break
            if (groups := self.data.find_nesting(plate, group)) is not None:
                members, is_member = _pad_members(groups, group.size, self.cell_count)
                axis, axis_names = Plate(axis_name, range(members.shape[1])), (*group_position.plates, axis_name)
                position = Index(axis_names, members[group_position.values])
                mask = ConstantArray(axis_names, is_member[group_position.values].astype(float))
                return self._bind_plate(plate, position, axis.size), axis, mask
        axis = Plate(axis_name, plate.labels)
        return self._bind_plate(plate, build_identity_index(axis), axis.size), axis, None

    def _bind_plate(self, plate: Plate, position: Index, size: int) -> PlateScope:
        _check_cell_count(self.cell_count * size)
        return replace(self, bindings=(*self.bindings, (plate, position)), cell_count=self.cell_count * size)

    def select_summed_plates(self, plates: Sequence[Plate]) -> list[Plate]:
        """Return the plates that a sum covers by default, given the `plates` of its operand.

        These are the innermost ones that are not in scope or, if all are in scope, all the innermost ones.
        """
        innermost: list[Plate] = []
        for plate in dict.fromkeys(plates):
            if all(self.data.find_nesting(other, plate) is None for other in innermost):
                innermost = [other for other in innermost if self.data.find_nesting(plate, other) is None] + [plate]
        return [plate for plate in innermost if self.find_position(plate) is None] or innermost


def _check_cell_count(cell_count: int) -> None:
    if cell_count > MAX_CELLS:
        raise BayespplError(
            f"its plates and sums have {cell_count:,} cells, over the limit of {MAX_CELLS:,}; "
            "define a sum that all elements share as a variable of its own"
        )


def _pad_members(groups: np.ndarray, group_count: int, cell_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the members of each group and their mask, with axes (group, member). Padding repeats a member."""
    sizes = np.bincount(groups, minlength=group_count)
    _check_cell_count(max(cell_count, group_count) * int(sizes.max()))
    offsets = np.arange(sizes.max())
    is_member = offsets < sizes[:, None]
    positions = (np.cumsum(sizes) - sizes)[:, None] + np.where(is_member, offsets, 0)
    return np.argsort(groups, kind="stable").take(positions, mode="clip"), is_member
