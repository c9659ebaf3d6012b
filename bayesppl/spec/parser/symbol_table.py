"""Name resolution within a variable definition: variables and their elements, constants, data columns and plates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import reduce

import numpy as np

from bayesppl.errors import BayespplError, format_name_list, format_unknown_name_error
from bayesppl.spec.ir.expressions import Constant, Dot, Expression, NumericValue, Operation, Reference, StateLookup, Sum
from bayesppl.spec.ir.plates import ROW_PLATE, ConstantArray, Index, Plate, ravel_indices
from bayesppl.spec.ir.variables import Variable
from bayesppl.spec.parser.data import DataReader
from bayesppl.spec.parser.declarations import VariableDeclaration, parse_expression
from bayesppl.spec.parser.distributions import compute_finite_support, read_distribution
from bayesppl.spec.parser.expressions import Identifier, ReductionCall, StringLiteral, Terminal
from bayesppl.spec.parser.numbers import parse_state_values, read_number, serialize_number
from bayesppl.spec.parser.plate_scope import PlateScope, map_index
from bayesppl.spec.parser.plates import find_label, format_plate_names, require_label
from bayesppl.spec.parser.values import find_state

MAX_SELECTED_ELEMENTS = 1_000


def make_reference(variable: Variable) -> Reference:
    """Return a reference to `variable` whose states are its named states or the values of its finite support."""
    return Reference(variable.name, variable.states or tuple(map(str, variable.support or ())))


@dataclass(frozen=True, eq=False)
class SymbolTable:
    """The NameResolver of one variable. `variables` must already contain that variable's parents.

    Attributes:
        component: Within a vector or matrix parameter, the entry's position along each axis. An input's plates that
            are not in scope take these positions, on the variable's `event_plate`.
    """

    scope: PlateScope
    variables: Mapping[str, Variable]
    declarations: Mapping[str, VariableDeclaration]
    constants: Mapping[str, ConstantArray]
    event_plate: Plate | None = None
    component: tuple[int, ...] = ()

    @property
    def data(self) -> DataReader:
        """The reader of the data table."""
        return self.scope.data

    def resolve_parent(self, identifier: Identifier) -> Reference:
        """Resolve an identifier that indexes table rows, and therefore must have a finite list of states."""
        reference = self._resolve_reference(identifier, is_categorical=True)
        if not reference.states:
            raise BayespplError(
                f"{reference} has no small finite support, so it cannot be in `given`; use it in an expression, "
                "which makes it a parent"
            )
        return reference

    def resolve_value(self, terminal: Terminal) -> Expression:
        if isinstance(terminal, Constant):
            return terminal
        if isinstance(terminal, StringLiteral):
            raise BayespplError(f'a string is valid only in a comparison with a variable, as in X == "{terminal.text}"')
        if (axis := self._find_random_subscript(terminal)) is not None:
            return self._build_selection(terminal, axis)
        if terminal.name in self.constants and not terminal.previous:
            index = self._resolve_index(terminal)
            return _simplify_array(index.plates, self.constants[terminal.name].values.take(index.values))
        reference = self._resolve_reference(terminal, is_categorical=False)
        if not self._has_named_states(terminal):
            return NumericValue(reference)
        numbers = parse_state_values(reference.states)
        if numbers is None:
            raise BayespplError(
                f"the states of {reference} ({format_name_list(reference.states)}) are not numbers; "
                f'compare it instead, as in {reference.name} == "{reference.states[0]}"'
            )
        return StateLookup(reference, numbers)

    def resolve_equality(self, left: Terminal, right: Terminal) -> Expression:
        if isinstance(left, StringLiteral):
            left, right = right, left
        if isinstance(left, Identifier) and isinstance(right, StringLiteral):
            reference = self.resolve_parent(left)
            state = find_state(reference, right.text)
            return StateLookup(reference, tuple(Fraction(k == state) for k in range(len(reference.states))))
        if (
            isinstance(left, Identifier)
            and isinstance(right, Identifier)
            and (self._has_non_numeric_states(left) or self._has_non_numeric_states(right))
        ):
            return self._build_label_equality(self.resolve_parent(left), self.resolve_parent(right))
        return Operation("==", (self.resolve_value(left), self.resolve_value(right)))

    def resolve_reduction(self, call: ReductionCall) -> Expression:
        operand_plates = [plate for identifier in call.identifiers for plate in self.list_plates(identifier)]
        known_plates = {plate.name: plate for plate in operand_plates}
        plates = [known_plates.get(name) or self.data.get_plate(name) for name in call.plate_names]
        scope, axes, masks = self.scope, [], []
        for plate in plates or self.scope.select_summed_plates(operand_plates):
            scope, axis, mask = scope.enter_sum(plate)
            axes.append(axis)
            masks.append(mask)
        operands = call.bind_operands(replace(self, scope=scope))
        if not axes:
            raise BayespplError(f"{call.name} needs an operand with `per`, but has a scalar; remove {call.name}")
        total = reduce(lambda left, right: Operation("*", (left, right)), operands)
        for axis, mask in zip(reversed(axes), reversed(masks), strict=True):
            if mask is not None:
                total = Sum(Operation("where", (mask, total, Constant(Fraction(0)))), axis)
            elif call.name == "dot" and axis is axes[-1]:
                total = Dot(operands[0], operands[1], axis)
            else:
                total = Sum(total, axis)
            if call.name == "mean":
                count = (
                    Constant(Fraction(axis.size))
                    if mask is None
                    else _simplify_array(mask.plates[:-1], mask.values.sum(-1))
                )
                total = Operation("/", (total, count))
        return total

    def list_plates(self, identifier: Identifier) -> list[Plate]:
        """Return the plates along which the value of `identifier` varies."""
        axes = self._get_axes(identifier.name)
        if not identifier.subscripts:
            return list(axes)
        return [
            plate
            for axis, subscript in zip(axes, identifier.subscripts, strict=False)
            if isinstance(subscript, Identifier) and not self._is_label(subscript, axis)
            for plate in self._list_subscript_plates(subscript, axis)
        ]

    def _list_subscript_plates(self, subscript: Identifier, axis: Plate) -> list[Plate]:
        if subscript.name in self.data.plates or subscript.name == axis.name:
            return [self.data.plates.get(subscript.name, axis)]
        return self.list_plates(subscript)

    def _get_axes(self, name: str) -> Sequence[Plate]:
        if name in self.variables:
            return self.variables[name].axes
        if name in self.constants:
            return [self.data.plates[plate] for plate in self.constants[name].plates]
        is_row_input = name == ROW_PLATE or name in self.data.columns or name in self.declarations
        return [self.data.get_plate(ROW_PLATE)] if is_row_input and self.data.columns else []

    def _resolve_index(self, identifier: Identifier) -> Index:
        """Return the elements of a plated input that `identifier` selects."""
        name, axes = identifier.name, self._get_axes(identifier.name)
        if not identifier.subscripts:
            positions = self._resolve_implied_positions(name, axes)
        elif len(identifier.subscripts) == len(axes):
            positions = [self._resolve_subscript(name, *pair) for pair in zip(axes, identifier.subscripts, strict=True)]
        elif axes:
            raise BayespplError(
                f"{identifier} needs one subscript for each plate of {name}: {format_plate_names(axes)}"
            )
        else:
            raise BayespplError(f"{name} has no `per`, so it has no elements; omit [{identifier.subscript_text}]")
        index = ravel_indices(positions, [axis.size for axis in axes])
        is_implied = not (identifier.subscripts or self.scope.is_within_sum or self.component)
        return Index(index.plates, index.values, text=identifier.subscript_text, is_implied=is_implied)

    def _resolve_implied_positions(self, name: str, axes: Sequence[Plate]) -> list[Index]:
        positions = [self.scope.find_position(axis) for axis in axes]
        free_axes = [number for number, position in enumerate(positions) if position is None]
        if self.event_plate and len(free_axes) == len(self.component):
            for number, component in zip(free_axes, self.component, strict=True):
                positions[number] = Index((), np.asarray(_match_positions(self.event_plate, axes[number])[component]))
        elif len(set(axes)) < len(axes):
            raise BayespplError(f"{name} has the same plate twice; give it subscripts, as in {name}[i, j]")
        return [
            position or self.scope.require_position(axis, name) for axis, position in zip(axes, positions, strict=True)
        ]

    def _is_label(self, subscript: Identifier, axis: Plate) -> bool:
        name = subscript.name
        if subscript.subscripts or subscript.previous:
            return False
        is_selector = name in self.variables and bool(make_reference(self.variables[name]).states)
        is_array = is_selector or name in self.constants or name in self.data.plates
        if isinstance(axis.labels, range) or name not in axis.labels:
            return not (is_array or name in self.variables or name in (ROW_PLATE, axis.name, *self.data.columns))
        if is_array:
            raise BayespplError(f'the subscript {name} is both a label and a name; write "{name}" for the label')
        return True

    def _resolve_subscript(self, name: str, axis: Plate, subscript: Terminal) -> Index:
        """Return the position along `axis`, a plate of `name`, that a constant subscript selects."""
        if isinstance(subscript, Constant):
            return Index((), np.asarray(require_label(axis, serialize_number(subscript.value), name)))
        if isinstance(subscript, StringLiteral) or self._is_label(subscript, axis):
            label = subscript.text if isinstance(subscript, StringLiteral) else subscript.name
            return Index((), np.asarray(require_label(axis, label, name)))
        if subscript.name in self.constants:
            index = self._resolve_index(subscript)
            positions = self.constants[subscript.name].values.ravel()
            if not np.isin(positions[index.values], np.arange(axis.size)).all():
                raise BayespplError(f"{subscript} indexes {name}, so it needs integers from 0 to {axis.size - 1}")
            return map_index(index, positions)
        if subscript.name in self.variables:
            raise BayespplError(
                f"{name}[{subscript}] has a variable as its subscript, which is valid only in arithmetic, and only "
                "for a variable with a small finite support"
            )
        if subscript.name == axis.name and not subscript.subscripts:
            return self.scope.require_position(axis, name)
        if subscript.name in self.data.plates or subscript.name == ROW_PLATE:
            plate = self.data.get_plate(subscript.name)
            targets = self.data.find_nesting(plate, axis)
            position = self.scope.require_position(plate, name)
            return map_index(position, _match_positions(plate, axis) if targets is None else targets)
        positions = self.data.match_labels(subscript.name, axis, name)
        return map_index(self._resolve_rows(subscript, positions), positions)

    def _resolve_rows(self, column: Identifier, values: np.ndarray) -> Index:
        if column.subscripts:
            return self._resolve_index(column)
        rows = self.scope.find_column_rows(column.name, values)
        return replace(rows, is_implied=not self.scope.is_within_sum)

    def _find_random_subscript(self, identifier: Identifier) -> int | None:
        """Return the first axis whose subscript is a variable with finite support."""
        pairs = zip(self._get_axes(identifier.name), identifier.subscripts, strict=False)
        for number, (axis, subscript) in enumerate(pairs):
            is_name = isinstance(subscript, Identifier) and not self._is_label(subscript, axis)
            if (
                is_name
                and isinstance(subscript, Identifier)
                and (subscript.name in self.variables or subscript.previous)
            ):
                return number
        return None

    def _build_selection(self, identifier: Identifier, axis_number: int) -> Expression:
        """Return a balanced tree of `where` that selects the element labeled with the state of a variable."""
        before, (subscript, *after) = identifier.subscripts[:axis_number], identifier.subscripts[axis_number:]
        assert isinstance(subscript, Identifier)
        selector = self._resolve_reference(subscript, is_categorical=True)
        if not 0 < len(selector.states) <= MAX_SELECTED_ELEMENTS:
            raise BayespplError(
                f"{subscript} is a subscript of {identifier.name}, so it needs states, or a constant range of at most "
                f"{MAX_SELECTED_ELEMENTS:,} integers"
            )

        def select_element(start: int, stop: int) -> Expression:
            if stop - start == 1:
                subscripts = (*before, StringLiteral(selector.states[start]), *after)
                return self.resolve_value(replace(identifier, subscripts=subscripts))
            middle = (start + stop) // 2
            is_below: Expression
            if self._has_named_states(subscript):
                is_below = StateLookup(selector, tuple(Fraction(k < middle) for k in range(len(selector.states))))
            else:
                is_below = Operation("<", (NumericValue(selector), Constant(Fraction(selector.states[middle]))))
            return Operation("where", (is_below, select_element(start, middle), select_element(middle, stop)))

        return select_element(0, len(selector.states))

    def _build_label_equality(self, *sides: Reference) -> Expression:
        if not set(sides[0].states) & set(sides[1].states):
            raise BayespplError(f"{sides[0]} and {sides[1]} share no state, so they are never equal")
        codes = {state: Fraction(k) for k, state in enumerate(sides[0].states + sides[1].states)}
        return Operation("==", tuple(StateLookup(side, tuple(codes[s] for s in side.states)) for side in sides))

    def _has_named_states(self, identifier: Identifier) -> bool:
        variable = self.variables.get(identifier.name) or self.declarations.get(identifier.name)
        return bool(variable and variable.states)

    def _has_non_numeric_states(self, identifier: Identifier) -> bool:
        return self._has_named_states(identifier) and parse_state_values(self.resolve_parent(identifier).states) is None

    def _resolve_reference(self, identifier: Identifier, is_categorical: bool) -> Reference:
        if identifier.previous:
            return self._resolve_previous(identifier.name)
        name = identifier.name
        is_elementwise = not (identifier.subscripts or self.scope.is_within_sum)
        if name in self.variables:
            reference, axes = make_reference(self.variables[name]), self.variables[name].axes
            if not identifier.subscripts and (not axes or (is_elementwise and axes == self.scope.plates)):
                return reference
            return reference._replace(index=self._resolve_index(identifier))
        if name in self.constants:
            raise BayespplError(f"the constant {name} has no states; use it in arithmetic")
        if name != ROW_PLATE and name not in self.data.columns:
            known_names = [*self.variables, *self.declarations, *self.constants, *self.data.columns]
            raise BayespplError(
                format_unknown_name_error("there is no variable or column", name, known_names, "The names")
            )
        is_same_row = is_elementwise and [plate.name for plate in self.scope.plates] == [ROW_PLATE]
        if name == ROW_PLATE and not self.data.columns:
            raise BayespplError("row has a value for each row, so a variable that depends on it needs `per: row`")
        if name == ROW_PLATE:
            return Reference(name, (), "row", None if is_same_row else self._resolve_index(identifier))
        states = self.data.read_levels(name).labels if is_categorical else ()
        if is_same_row:
            return Reference(name, states, "column")
        values = self.data.read_levels(name).codes if is_categorical else self.data.read_numbers(name)
        return Reference(name, states, "column", self._resolve_rows(identifier, values))

    def _resolve_previous(self, name: str) -> Reference:
        declaration = self.declarations.get(name)
        if self.scope.is_within_sum:
            raise BayespplError(f"previous({name}) cannot be inside a sum; define the summand as a `per: row` variable")
        if declaration is None or declaration.plate_names != (ROW_PLATE,):
            candidate_names = [item.name for item in self.declarations.values() if item.plate_names == (ROW_PLATE,)]
            raise BayespplError(
                format_unknown_name_error(
                    "`previous` needs a variable with `per: row`, unlike", name, candidate_names, "Those"
                )
            )
        return Reference(
            name, declaration.states or tuple(map(str, _infer_finite_support(declaration) or ())), "previous"
        )


def _simplify_array(plates: tuple[str, ...], values: np.ndarray) -> Constant | ConstantArray:
    return ConstantArray(plates, values) if plates else Constant(read_number(float(values)))


def _match_positions(source: Plate, target: Plate) -> np.ndarray:
    """Map the positions of `source` to those of `target`: by label if it has them all, else in order."""
    if source != target and not isinstance(source.labels, range) and set(source.labels) <= set(target.labels):
        return np.array([find_label(target, label) for label in source.labels])
    if source.size != target.size:
        raise BayespplError(
            f"the plates {source.name} and {target.name} need equal sizes, but have {source.size} and {target.size}"
        )
    return np.arange(source.size)


class _PlaceholderResolver:
    """Resolves every name to an opaque value, which exposes the constant parameters of a variable not yet built."""

    def resolve_value(self, terminal: Terminal) -> Expression:
        return terminal if isinstance(terminal, Constant) else NumericValue(Reference("?"))

    def resolve_equality(self, left: Terminal, right: Terminal) -> Expression:
        return Operation("==", (self.resolve_value(left), self.resolve_value(right)))

    def resolve_reduction(self, call: ReductionCall) -> Expression:
        return NumericValue(Reference("?"))


def _infer_finite_support(declaration: VariableDeclaration) -> range | None:
    clauses = [clause for clause in (declaration.cpd, declaration.initial_cpd) if clause]
    if any(clause.kind != "dist" for clause in clauses):
        return None
    return compute_finite_support(
        [
            read_distribution(parse_expression(row), _PlaceholderResolver())
            for clause in clauses
            for row, _ in clause.iter_rows()
        ]
    )
