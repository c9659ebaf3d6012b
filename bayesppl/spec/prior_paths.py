"""Paths such as `bias.dist` and `sweater.p.Alex`, which replace a whole CPD or one of its rows."""

from collections.abc import Iterator

from bayesppl.errors import BayespplError
from bayesppl.spec.network import Network
from bayesppl.spec.parameter_paths import ParameterAccessor, find_nested_accessors
from bayesppl.spec.parser.declarations import (
    CPD_KEYS,
    VariableDeclaration,
    is_expression_text,
    parse_declaration,
    parse_expression,
)
from bayesppl.spec.parser.locations import SourceLocation
from bayesppl.spec.quantities import split_prefixes
from bayesppl.spec.serializer import serialize_definition

_REPLACEABLE_KEYS = ("dist", "p", "counts", "dirichlet")


def replace_prior(network: Network, path: str, value: object) -> VariableDeclaration | None:
    """Return the definition in which `value` replaces the CPD or row at `path`.

    The result is None unless `path` starts at a variable, and `value` is a distribution or a mapping or `path` ends at
    `dirichlet`. A variable's name alone stands for `dist` with a distribution, and for `p` with a mapping.
    """
    prefixes = list(split_prefixes(path, network.variables))
    is_mapping = isinstance(value, dict)
    if not (is_mapping or (prefixes and is_expression_text(value) and parse_expression(value).is_distribution_call)):
        prefixes = [(name, suffix) for name, suffix in prefixes if suffix == "dirichlet"]
    if not prefixes:
        return None
    matches = [
        (name, accessor)
        for name, suffix in prefixes
        for accessor in _find_prior_accessors(network, name, suffix or ("p" if is_mapping else "dist"))
    ]
    if len(matches) > 1:
        raise BayespplError(f"{path} is ambiguous, since names contain dots; edit the spec instead")
    if not matches:
        key = f"{prefixes[-1][0]}.{'p' if is_mapping else 'dist'}"
        raise BayespplError(f"{path} is not a prior or one of its rows; write {key}, then any states of its parents")
    ((name, accessor),) = matches
    location = SourceLocation(network.source.location.origin, network.source.lines.get(name, 0), name)
    return parse_declaration(name, accessor.with_value(value), network.variables, location)


def _find_prior_accessors(network: Network, name: str, path: str) -> Iterator[ParameterAccessor]:
    """Yield the accessors that `path` matches. Their `with_value` returns the variable's new spec fields."""
    variable, fields = network.variables[name], serialize_definition(network.source.definitions[name])
    key, _, states = path.partition(".")
    root_accessor = ParameterAccessor(None, lambda value: value)
    if variable.states and key != "dist":  # Declared states keep their order under any new rows.
        fields = {"states": list(variable.states)} | fields
    if key == "first" and key in fields and not states:
        yield root_accessor.nest_under(fields, key)
    elif key in _REPLACEABLE_KEYS and not states:
        removed_keys = (*CPD_KEYS, "marginal", *(["states"] if key == "dist" else []))
        yield root_accessor.nest_under({field: raw for field, raw in fields.items() if field not in removed_keys}, key)
    elif key in _REPLACEABLE_KEYS and key in fields:
        accessors = find_nested_accessors(
            fields[key],
            key,
            variable.cpd.given,
            states,
            lambda _, suffix: iter([] if suffix else [root_accessor]),
            False,
        )
        yield from (accessor.nest_under(fields, key) for accessor in accessors)
