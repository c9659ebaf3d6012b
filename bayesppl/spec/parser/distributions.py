"""Parsing of `dist` calls against the family declarations."""

import ast
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import compress
from typing import NamedTuple

from bayesppl.errors import BayespplError, format_unknown_name_error
from bayesppl.spec.ir.expressions import Constant, Operation
from bayesppl.spec.ir.families import FAMILIES, LOG_DENSITY, TRUNCATION_KEYS, Family
from bayesppl.spec.ir.multivariate import MULTIVARIATE_FAMILIES
from bayesppl.spec.ir.variables import Distribution
from bayesppl.spec.limits import MAX_SUPPORT_SIZE
from bayesppl.spec.parser.constant_folding import fold_constant
from bayesppl.spec.parser.expressions import NameResolver, ParsedExpression
from bayesppl.spec.parser.numbers import format_number, parse_number

_FAMILY_BY_LOWERCASE_NAME = {name.lower(): family for name, family in FAMILIES.items()}
_TRUNCATION_KEYWORDS = dict(zip(("lower", "upper"), TRUNCATION_KEYS, strict=True))
_TRUNCATION_EXAMPLE = "Truncated(Poisson(mu=2), lower=1)"
MAX_LIST_LENGTH = 100


class _BoundCall(NamedTuple):
    """A call matched to a signature.

    Attributes:
        family: The family, before truncation.
        nodes: The syntax node of each scalar parameter, with None for an omitted optional one.
        truncations: The nodes of each enclosing truncation by key in `TRUNCATION_KEYS`, from the innermost.
    """

    family: Family
    nodes: Mapping[str, ast.expr | None]
    truncations: tuple[Mapping[str, ast.expr], ...] = ()


def _match_signature(
    call: ParsedExpression, name: str, keywords: Mapping[str, ast.expr], is_positional: bool
) -> _BoundCall:
    is_factor = call.is_from_records and name == LOG_DENSITY.name
    family = LOG_DENSITY if is_factor else _FAMILY_BY_LOWERCASE_NAME.get(name.lower())
    if family is None:
        names = [*FAMILIES, "Truncated", "TruncatedNormal", *MULTIVARIATE_FAMILIES]
        raise BayespplError(format_unknown_name_error("there is no distribution", name, names, "The distributions"))
    for signature in () if is_positional else family.signatures:
        nodes = {parameter.name: keywords.get(parameter.name) for parameter in signature}
        has_required = all(parameter.is_optional or parameter.name in keywords for parameter in signature)
        if has_required and keywords.keys() <= nodes.keys():
            return _expand_list(call, family, nodes) if family.list_parameter else _BoundCall(family, nodes)
    usage = " or ".join(
        f"{family.name}({', '.join(f'{key}=...' for key in names)})" for names in family.parameterizations
    )
    raise BayespplError(f"{call.text[:80]!r} matches no parameterization of {family.name}; write {usage}")


def _expand_list(call: ParsedExpression, template: Family, nodes: dict[str, ast.expr | None]) -> _BoundCall:
    key = template.list_parameter
    if not isinstance(node := nodes.pop(key), ast.List) or not 1 <= len(node.elts) <= MAX_LIST_LENGTH:
        raise BayespplError(
            f"in {call.text[:80]}, {key} must be a list of 1 to {MAX_LIST_LENGTH} expressions, "
            f"as in {key}=[-1, c, c + gap]"
        )
    family = FAMILIES[f"{template.name}[{len(node.elts)}]"]
    return _BoundCall(family, nodes | dict(zip(family.list_element_names(), node.elts, strict=True)))


def _bind_call(call: ParsedExpression) -> _BoundCall:
    name, keywords, positional_count = call.unpack_call()
    if name.lower() not in ("truncated", "truncatednormal"):
        return _match_signature(call, name, keywords, positional_count > 0)
    bounds = {key: keywords.pop(keyword) for keyword, key in _TRUNCATION_KEYWORDS.items() if keyword in keywords}
    if name.lower() == "truncatednormal":
        base = _match_signature(call, "Normal", keywords, positional_count > 0)
    else:
        assert isinstance(call.root, ast.Call)
        operands = [*call.root.args, *([keywords.pop("dist")] if "dist" in keywords else [])]
        if keywords or not bounds or len(operands) != 1 or not isinstance(operands[0], ast.Call):
            raise BayespplError(
                f"{call.text[:80]!r} needs a distribution, and `lower`, `upper` or both, as in {_TRUNCATION_EXAMPLE}"
            )
        base = _bind_call(replace(call, root=operands[0]))
    if not base.family.is_proper or isinstance(base.family.point_mass, str):
        raise BayespplError(f"{base.family.name} cannot be truncated; use Uniform or HalfFlat for a bounded flat prior")
    return base._replace(truncations=(*base.truncations, bounds)) if bounds else base


def get_parameter_texts(call: ParsedExpression) -> tuple[dict[str, str], Callable[[Mapping[str, object]], str]]:
    """Return the source text of each scalar parameter, including defaults, and a function that formats such a call.

    The bounds of the outermost truncation are named `lower` and `upper`, unless the family has those parameters too.
    """
    if not isinstance(call.root, ast.Call):
        return {"": call.text}, lambda texts: str(texts[""])
    family, nodes, truncations = _bind_call(call)
    texts = {
        key: call.get_node_text(node) if node else str(family.parameters[key].example) for key, node in nodes.items()
    }
    layers = []
    for depth, bounds in enumerate(reversed(truncations)):
        layer = {
            keyword: keyword if keyword not in texts else "_".join(["truncation"] * (depth + 1) + [keyword])
            for keyword, key in _TRUNCATION_KEYWORDS.items()
            if key in bounds
        }
        texts |= {path: call.get_node_text(bounds[_TRUNCATION_KEYWORDS[keyword]]) for keyword, path in layer.items()}
        layers.append(layer)

    def format_call(new_texts: Mapping[str, object]) -> str:
        elements = family.list_element_names()
        arguments = [f"{key}={new_texts[key]}" for key in nodes if key not in elements]
        if elements:
            arguments.append(f"{family.list_parameter}=[{', '.join(str(new_texts[key]) for key in elements)}]")
        text = f"{family.template_name}({', '.join(arguments)})"
        for layer in reversed(layers):
            text = f"Truncated({text}, {', '.join(f'{keyword}={new_texts[path]}' for keyword, path in layer.items())})"
        return text

    return texts, format_call


def read_distribution(call: ParsedExpression, resolver: NameResolver) -> Distribution:
    """Bind the parameters of a distribution call, and check every validity condition that is constant."""
    if (number := parse_number(call.text)) is not None:
        return Distribution("DiracDelta", {"c": Constant(number)})
    family, nodes, truncations = _bind_call(call)
    arguments = {
        name: fold_constant(call.bind_names(resolver, node))
        if node
        else Constant(Fraction(family.parameters[name].example))
        for name, node in nodes.items()
    }
    for bounds in truncations:
        for key, node in bounds.items():
            bound, tighten = call.bind_names(resolver, node), ("max", "min")[TRUNCATION_KEYS.index(key)]
            arguments[key] = fold_constant(Operation(tighten, (arguments[key], bound)) if key in arguments else bound)
    family = FAMILIES[f"Truncated[{family.name}]"] if truncations else family
    for label, expression, constraint in family.iter_conditions(arguments):
        folded = expression if isinstance(expression, Constant) else fold_constant(expression)
        if isinstance(folded, Constant) and folded.value not in constraint:
            raise BayespplError(
                f"in {call.text[:80]}, {label} must be {constraint.description}, not {format_number(folded.value)}"
            )
    if isinstance(family.point_mass, str) and not isinstance(arguments[family.point_mass], Constant):
        raise BayespplError(f"in {call.text[:80]}, {family.point_mass} must be a number; for a derived value, use `is`")
    return Distribution(family.name, arguments)


def unify_rows(rows: Sequence[Distribution]) -> tuple[Distribution, ...]:
    """Check that rows can belong to one variable. Integer point masses become counts, unless a row has a density."""
    if len(rows) > 1 and not all(FAMILIES[row.family].is_proper for row in rows):
        raise BayespplError("an improper prior has no scale relative to other rows; give the variable no `given`")
    is_point = [row.family == "DiracDelta" for row in rows]
    flags = {FAMILIES[row.family].is_discrete for row, flag in zip(rows, is_point, strict=True) if not flag}
    if False not in flags and all(row.exact_support_bounds[0] % 1 == 0 for row in compress(rows, is_point)):
        return tuple(
            Distribution("DiscreteUniform", dict.fromkeys(("lower", "upper"), row.parameters["c"])) if flag else row
            for row, flag in zip(rows, is_point, strict=True)
        )
    if True in flags:
        raise BayespplError(
            "its rows mix discrete and continuous distributions; use one kind, "
            "and write a point mass among densities as DiracDelta(c=...)"
        )
    return tuple(rows)


def compute_finite_support(rows: Sequence[Distribution]) -> range | None:
    """Return the smallest range that contains every row's support, or None if it exceeds MAX_SUPPORT_SIZE."""
    bounds: list[int] = []
    for row in rows:
        if not (FAMILIES[row.family].is_discrete and all(map(math.isfinite, row_bounds := row.exact_support_bounds))):
            return None
        bounds += map(int, row_bounds)
    return range(min(bounds), max(bounds) + 1) if max(bounds) - min(bounds) < MAX_SUPPORT_SIZE else None
