"""Parsing and validation of the `factors` list of a spec."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bayesppl.errors import BayespplError, format_name_list
from bayesppl.spec.ir.expressions import Reference
from bayesppl.spec.ir.factors import TableFactor
from bayesppl.spec.ir.variables import Variable
from bayesppl.spec.limits import MAX_CELLS, MAX_PARENTS
from bayesppl.spec.parser.cpt_nesting import read_nested_rows, require_all_rows
from bayesppl.spec.parser.locations import SourceLocation
from bayesppl.spec.parser.numbers import format_number, read_weight
from bayesppl.spec.parser.values import check_distinct, describe_value, find_name, read_keywords, read_names

FACTOR_KEYS = ("scope", "weights", "description")
MAX_WEIGHT = 1e300
_EXAMPLE = "{scope: [a, b], weights: {on: {on: 2, off: 1}, off: {on: 1, off: 2}}}"


class FactorEntry(NamedTuple):
    """An unvalidated factor from a network file. `weights` has axes (*scope states)."""

    scope: Sequence[str]
    weights: np.ndarray
    line: int = 0


class FactorDeclaration(NamedTuple):
    """A factor whose scope is resolved. `fields["weights"]` is an array, or is nested by state as in a spec."""

    scope: tuple[str, ...]
    fields: Mapping[str, object]
    location: SourceLocation


def read_factor_declarations(
    raw: object, variable_names: Collection[str], location: SourceLocation
) -> tuple[FactorDeclaration, ...]:
    """Check the keys and the scope of each item of `factors`."""
    if not isinstance(raw, list):
        raise location.make_error(f"needs a list such as [{_EXAMPLE}], but has {describe_value(raw)}")
    declarations = []
    for index, item in enumerate(raw):
        item_location = location._replace(context=f"factor {index}")
        fields: Mapping[str, object]
        if isinstance(item, FactorEntry):
            fields, item_location = (
                {"scope": list(item.scope), "weights": item.weights},
                item_location._replace(line=item.line),
            )
        else:
            fields = read_keywords(item, FACTOR_KEYS, item_location, _EXAMPLE)
            item_location = item_location.locate_key(fields, "scope" if "scope" in fields else "weights")
        with item_location:
            if not fields.keys() >= {"scope", "weights"}:
                raise BayespplError(f"needs both `scope` and `weights`, as in {_EXAMPLE}")
            scope = tuple([find_name(name, variable_names) for name in read_names(fields["scope"])])
            check_distinct(scope)
        declarations.append(FactorDeclaration(scope, fields, item_location))
    return tuple(declarations)


def build_factors(
    declarations: Sequence[FactorDeclaration], variables: Mapping[str, Variable]
) -> tuple[TableFactor, ...]:
    """Read the weights of each factor. Every variable in `variables` must have states."""
    factors, cell_count = [], 0
    for scope, fields, location in declarations:
        references = [Reference(name, variables[name].states) for name in scope]
        shape = tuple([len(reference.states) for reference in references])
        cell_count += math.prod(shape)
        if cell_count > MAX_CELLS or len(scope) > MAX_PARENTS + 1:
            raise location.make_error(
                f"the factors up to this one are over the limit of {MAX_CELLS:,} cells, or of {MAX_PARENTS + 1} "
                "variables in a scope; split the factor into smaller ones"
            )
        weights = fields["weights"]
        if isinstance(weights, np.ndarray):
            with location:
                _check_weight_array(weights, shape)
        else:
            location = location.locate_key(fields, "weights")
            cells = read_nested_rows(weights, "is", references, lambda cell, _: read_weight(cell), location)
            weights = np.array(require_all_rows(cells, references, location), dtype=object).reshape(shape)
        values = weights.astype(float)
        if not values.any():
            raise location.make_error(
                f"every weight over {format_name_list(scope) or 'the empty scope'} is 0, so no assignment is "
                "possible; make one positive"
            )
        values.flags.writeable = False
        factors.append(TableFactor(scope, values, weights if weights.dtype == object else values))
    return tuple(factors)


def _check_weight_array(weights: np.ndarray, shape: tuple[int, ...]) -> None:
    if weights.shape != shape:
        raise BayespplError(f"its weights have the shape {weights.shape}, but its scope needs {shape}")
    is_valid = (weights >= 0) & (weights <= MAX_WEIGHT)
    if not is_valid.all():
        weight = format_number(weights.flat[is_valid.argmin()])
        raise BayespplError(f"{weight} is not a weight; use a number from 0 to {MAX_WEIGHT:g}")
