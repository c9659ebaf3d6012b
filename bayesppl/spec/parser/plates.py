"""The plates of a scenario (`plates`, the data's rows and groups), its `constants`, and how plates nest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bayesppl.errors import BayespplError, format_name_list, format_unknown_name_error
from bayesppl.spec.ir.plates import ROW_PLATE, ConstantArray, Plate
from bayesppl.spec.limits import MAX_CELLS
from bayesppl.spec.parser.locations import SourceLocation
from bayesppl.spec.parser.numbers import read_number, serialize_number
from bayesppl.spec.parser.values import check_distinct, read_keywords, read_mapping, read_name, read_names
from bayesppl.tabular.text import match_state


@dataclass(frozen=True, eq=False)
class ArrayDeclarations:
    """The top-level keys `plates` and `constants`, by name."""

    plates: Mapping[str, Plate] = field(default_factory=dict)
    constants: Mapping[str, ConstantArray] = field(default_factory=dict)

    def to_spec_fields(self) -> dict[str, object]:
        """Return the spec values of both keys."""
        return {
            "plates": {
                name: plate.size if isinstance(plate.labels, range) else list(plate.labels)
                for name, plate in self.plates.items()
            },
            "constants": {
                name: {
                    "per": list(array.plates),
                    "values": np.vectorize(serialize_number, [object])(array.values).tolist(),
                }
                for name, array in self.constants.items()
            },
        }


def read_plates(raw: object, location: SourceLocation) -> dict[str, Plate]:
    """Parse the top-level key `plates`."""
    with location:
        entries = read_mapping({} if raw is None else raw, "{k: 3, school: [A, B]}")
    plates = {}
    for key, value in entries.items():
        with location.locate_key(entries, key, f"plates, {key}"):
            name = read_name(key)
            if name == ROW_PLATE:
                raise BayespplError("`row` is the plate of the data's rows; choose another name")
            plates[name] = Plate(name, read_plate_labels(value))
    return plates


def read_plate_labels(raw: object) -> range | tuple[str, ...]:
    """Parse a size or a list of labels."""
    if isinstance(raw, list) and raw:
        labels = read_names(raw)
        check_distinct(labels)
        return labels
    size = read_number(raw or 0)
    if size.denominator != 1 or not 1 <= size <= MAX_CELLS:
        raise BayespplError(f"needs a list of labels, or an integer size from 1 to {MAX_CELLS:,}")
    return range(int(size))


def read_constants(raw: object, plates: Mapping[str, Plate], location: SourceLocation) -> dict[str, ConstantArray]:
    """Parse the top-level key `constants`, whose plates must be in `plates`."""
    example = "{per: k, values: [1, 2, 3]}"
    with location:
        entries = read_mapping({} if raw is None else raw, f"{{w: {example}}}")
    constants = {}
    for key, value in entries.items():
        with location.locate_key(entries, key, f"constants, {key}") as entry_location:
            fields = read_keywords(value, ("per", "values"), entry_location, example)
            if len(fields) < 2 or not fields["per"]:
                raise BayespplError(f"needs both `per` and `values`, as in {example}")
            raw_names = fields["per"] if isinstance(fields["per"], list) else [fields["per"]]
            plate_names = tuple(map(read_name, raw_names))
            for name in plate_names:
                if name not in plates:
                    raise BayespplError(format_unknown_name_error("`plates` has no plate", name, plates, "It has"))
            cells = flatten_nested_lists(fields["values"], [plates[name] for name in plate_names])
            values = np.array([cell if type(cell) in (int, float) else read_number(cell) for cell in cells], float)
            if not np.isfinite(values).all():
                raise BayespplError("`values` must be finite numbers")
            values = values.reshape([plates[name].size for name in plate_names])
            constants[read_name(key)] = ConstantArray(plate_names, values)
    return constants


def flatten_nested_lists(raw: object, plates: Sequence[Plate]) -> list[object]:
    """Return the C-order cells of lists that are nested with one level per plate."""
    cells = [raw]
    for plate in plates:
        if not all(isinstance(cell, list) and len(cell) == plate.size for cell in cells):
            shape = " x ".join(f"{axis.size} ({axis.name})" for axis in plates)
            raise BayespplError(f"needs {'nested lists of shape' if plates[1:] else 'a list of length'} {shape}")
        cells = [item for cell in cells if isinstance(cell, list) for item in cell]
    return cells


def find_label(plate: Plate, label: object) -> int | None:
    """Return the position of `label` on `plate`, or None."""
    if isinstance(plate.labels, range):
        text = str(label).strip()
        return int(text) if text.isdecimal() and len(text) < 19 and int(text) < plate.size else None
    return plate.labels.index(label) if label in plate.labels else match_state(label, plate.labels)


def require_label(plate: Plate, label: object, variable_name: str) -> int:
    """Return the position of `label` on `plate`, an axis of `variable_name`, or raise an error."""
    if (position := find_label(plate, label)) is not None:
        return position
    if isinstance(plate.labels, range):
        raise BayespplError(
            f"{variable_name} has no {plate.name} {str(label)!r}; {plate.name} indices range from 0 to {plate.size - 1}"
        )
    raise BayespplError(format_unknown_name_error(f"{variable_name} has no group", label, plate.labels, "Its groups"))


def format_plate_names(plates: Sequence[Plate]) -> str:
    """Return the value of `per` for `plates`."""
    names = format_name_list(plate.name for plate in plates)
    return names if len(plates) == 1 else f"[{names}]"
