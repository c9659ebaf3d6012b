"""Collection of the plates and constant arrays of IR records into the `plates` and `constants` of a spec."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.spec.ir.expressions import Reference
from bayesppl.spec.ir.plates import ROW_PLATE, ConstantArray, Index, Plate
from bayesppl.spec.ir.variables import Variable
from bayesppl.spec.parser.plates import ArrayDeclarations


class ArrayCollector:
    """Gives each distinct constant array a name that none of `variables` has."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self._variables = {variable.name: variable for variable in variables}
        self._plates: dict[str, Plate] = {}
        self._names: dict[ConstantArray, str] = {}
        self._constants: dict[str, ConstantArray] = {}
        for variable in variables:
            for plate in variable.axes:
                self.add_plate(plate)

    def add_plate(self, plate: Plate) -> None:
        """Register `plate`. Two different plates with one name are an error."""
        if not isinstance(plate, Plate):
            raise BayespplError(f"a plate is of type {type(plate).__name__}; give a tuple of Plate records")
        if isinstance(plate.labels, range) and plate.labels != range(plate.size):
            raise BayespplError(f"the labels of the plate {plate.name} must be strings, or a range from 0")
        if self._plates.setdefault(plate.name, plate) != plate:
            raise BayespplError(f"two plates are named {plate.name}, but have different labels; rename one")

    def add_constant(self, array: ConstantArray) -> str:
        """Register `array` and return its name."""
        if array not in self._names:
            prefix = "index" if isinstance(array, Index) else "constant"
            names = (f"{prefix}{number}" for number in count(len(self._names)))
            taken_names = (self._variables, self._plates, self._constants)
            name = next(name for name in names if not any(name in taken for taken in taken_names))
            self._names[array], self._constants[name] = name, ConstantArray(array.plates, array.values.astype(float))
        return self._names[array]

    def unravel_index(self, reference: Reference) -> list[tuple[Plate, Index]]:
        """Return each axis of the input, with the position along it that `reference.index` selects."""
        index = reference.index
        assert index is not None
        if reference.name not in self._variables:
            return [(Plate(ROW_PLATE), index)]
        variable = self._variables[reference.name]
        is_valid = index.values.dtype.kind in "iu" and ((index.values >= 0) & (index.values < variable.size)).all()
        if not (variable.axes and is_valid and index.values.ndim == len(index.plates)):
            raise BayespplError(
                f"an Index of {variable.name} needs a plated variable, one array axis per plate name, "
                f"and integers from 0 to {variable.size - 1}"
            )
        positions = np.unravel_index(index.values, variable.shape)
        return [
            (axis, _drop_constant_axes(index.plates, np.asarray(values)))
            for axis, values in zip(variable.axes, positions, strict=True)
        ]

    def build_declarations(self) -> ArrayDeclarations:
        """Return the plates that no data table defines, and the constants."""
        plates = {name: plate for name, plate in self._plates.items() if not plate.is_from_data}
        return ArrayDeclarations(plates, self._constants)


def _drop_constant_axes(plates: tuple[str, ...], values: np.ndarray) -> Index:
    is_varying = [bool((values != values.take([0], axis)).any()) for axis in range(values.ndim)]
    selection = tuple(slice(None) if flag else 0 for flag in is_varying)
    return Index(
        tuple(plate for plate, flag in zip(plates, is_varying, strict=True) if flag), np.asarray(values[selection])
    )
