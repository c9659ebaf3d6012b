"""Query keys: `weather`, `weather[3]`, `sweater.p` and `sweater.p.Alex.red`."""

from collections.abc import Container, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from bayesppl.errors import BayespplError, format_name_list
from bayesppl.spec.ir.variables import DirichletCPD, Variable
from bayesppl.spec.network import Network
from bayesppl.spec.parser.plates import find_label, format_plate_names, require_label
from bayesppl.spec.parser.values import find_name, read_name


class Quantity(NamedTuple):
    """The target of a query key: a variable, one element of it, its Dirichlet table, or one cell of that table."""

    variable: Variable
    element_index: int | None = None
    is_table: bool = False
    cell: tuple[int, ...] | None = None


def split_prefixes(path: str, names: Container[str], separator: str = ".") -> Iterator[tuple[str, str]]:
    """Yield each split of `path` into a member of `names` and a suffix. A name may contain `separator`."""
    parts = path.split(separator)
    for split_index in range(1, len(parts) + 1):
        if (prefix := separator.join(parts[:split_index])) in names:
            yield prefix, separator.join(parts[split_index:])


def match_cell_indices(path: str, axes: Sequence[Sequence[str]]) -> list[tuple[int, ...]]:
    """Return every index tuple whose state names, joined by dots, equal `path`."""
    if not axes:
        return [] if path else [()]
    return [
        (axes[0].index(prefix), *cell)
        for prefix, suffix in split_prefixes(path, axes[0])
        for cell in match_cell_indices(suffix, axes[1:])
    ]


def get_table_axes(variable: Variable) -> list[tuple[str, ...]]:
    """Return the state names along each axis (*parent states, state) of the variable's table."""
    return [*(parent.states for parent in variable.cpd.given), variable.states]


def list_cell_names(variable: Variable) -> list[str]:
    """Return the query key of each cell of the variable's table, in C order."""
    return [".".join((variable.name, "p", *cell)) for cell in product(*get_table_axes(variable))]


def resolve_quantity(network: Network, raw: object) -> Quantity:
    """Resolve a query key. An unknown variable, element or cell is an error."""
    key, variables = read_name(raw), network.variables
    if key in variables:
        return Quantity(variables[key])
    if key.endswith("]"):
        for name, label in split_prefixes(key[:-1], variables, "["):
            return Quantity(variables[name], _resolve_element_index(variables[name], label))
    for name, suffix in split_prefixes(key, variables):
        if suffix == "p" or suffix.startswith("p."):
            return _resolve_table_quantity(variables[name], key, suffix[2:])
    return Quantity(variables[find_name(raw, variables)])


def format_quantity_key(quantity: Quantity) -> str:
    """Return the canonical query key of `quantity`."""
    variable, element_index, is_table, cell = quantity
    if element_index is not None:
        return f"{variable.name}[{variable.element_labels[element_index]}]"
    states = [axis[index] for axis, index in zip(get_table_axes(variable), cell, strict=True)] if cell else []
    return ".".join((variable.name, "p", *states)) if is_table else variable.name


def list_scalar_quantities(quantity: Quantity) -> list[Quantity]:
    """Return the cells of a whole table, the elements of a whole plated variable, or else `quantity` itself."""
    variable, element_index, is_table, cell = quantity
    if is_table and cell is None:
        return [
            quantity._replace(cell=cell) for cell in product(*(range(len(axis)) for axis in get_table_axes(variable)))
        ]
    if variable.plate and element_index is None and not is_table:
        return [quantity._replace(element_index=index) for index in range(variable.size)]
    return [quantity]


def _resolve_element_index(variable: Variable, text: str) -> int:
    """Resolve one label per axis, separated by commas. A label may itself contain commas."""
    if not variable.axes:
        raise BayespplError(f"{variable.name} has no `per`, so it has no elements; omit [{text}]")
    element_index = 0
    for plate in variable.axes[:-1]:
        parts = text.split(",")
        splits = [(",".join(parts[:count]).strip(), ",".join(parts[count:]).strip()) for count in range(1, len(parts))]
        if not splits:
            raise BayespplError(
                f"an element of {variable.name} needs one label for each of {format_plate_names(variable.axes)}, "
                f"as in {variable.name}[{variable.element_labels[0]}]"
            )
        label, text = next((split for split in splits if find_label(plate, split[0]) is not None), splits[0])
        element_index = element_index * plate.size + require_label(plate, label, variable.name)
    return element_index * variable.axes[-1].size + require_label(variable.axes[-1], text, variable.name)


def _resolve_table_quantity(variable: Variable, key: str, path: str) -> Quantity:
    if not isinstance(variable.cpd, DirichletCPD):
        raise BayespplError(f"the table of {variable.name} is fixed; give it `dirichlet` to ask for {key}")
    if not path:
        return Quantity(variable, is_table=True)
    cells = match_cell_indices(path, get_table_axes(variable))
    if len(cells) != 1:
        raise BayespplError(f"{key} does not name one cell. The cells: {format_name_list(list_cell_names(variable))}")
    return Quantity(variable, is_table=True, cell=cells[0])
