"""Claimed answers, as in the spec's `expect`: their records and their parser."""

import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple, Protocol, runtime_checkable

from numpy.typing import ArrayLike

from bayesppl.errors import BayespplError, format_name_list, format_unknown_name_error
from bayesppl.spec.ir.variables import Variable
from bayesppl.spec.network import Network, build_network, read_network_source
from bayesppl.spec.parser.locations import SourceLocation
from bayesppl.spec.parser.numbers import parse_number, parse_state_values, read_number, read_probability
from bayesppl.spec.parser.values import describe_value, find_state, read_mapping, read_name
from bayesppl.spec.quantities import Quantity, format_quantity_key, list_scalar_quantities, resolve_quantity
from bayesppl.tabular.text import convert_to_text, match_state

SUMMARY_STATISTICS = ("mean", "sd", "variance", "median")
# A decimal with more significant digits is the output of a computation, not a rounded value.
_MAX_ROUNDED_DIGITS = 12
_COMPARISON_PATTERN = re.compile(r"\s*(<=|>=|<|>|=?)\s*(.+)")


@runtime_checkable
class ScipyDistribution(Protocol):
    """A frozen `scipy.stats` distribution, or one of SciPy's distribution objects."""

    def cdf(self, x: ArrayLike, /) -> ArrayLike: ...


class NumberClaim(NamedTuple):
    """A claimed probability or summary statistic of the scalar quantity `key`.

    Attributes:
        statistic: "state", a member of SUMMARY_STATISTICS, or a comparison: "=", "<", "<=", ">" or ">=".
        argument: The state's name, or the threshold of the comparison. None for a summary statistic.
        value: The claimed number.
        resolution: The unit of its last digit, or 0 if it is not a rounded decimal.
        text: The number as written.
    """

    key: str
    statistic: str
    argument: str | float | None
    value: float
    resolution: float
    text: str


class DistributionClaim(NamedTuple):
    """A claimed marginal distribution of the scalar quantity `key`: a call as under `dist`, or a SciPy object."""

    key: str
    distribution: str | ScipyDistribution


type Claim = NumberClaim | DistributionClaim


def read_claims(network: Network, raw: object, location: SourceLocation) -> list[Claim]:
    """Parse a mapping from query key to claim.

    Raises:
        BayespplError: A key is unknown, or a claim does not suit its quantity.
    """
    with location:
        entries = read_mapping(raw, "{person: {Alex: 2/3}}")
    claims: list[Claim] = []
    for key, raw_claim in entries.items():
        with location.locate_key(entries, key):
            quantity = resolve_quantity(network, key)
            claims += () if raw_claim is None else _iter_claims(network, quantity, raw_claim)
    return claims


def _iter_claims(network: Network, quantity: Quantity, raw: object) -> Iterator[Claim]:
    key, scalars = format_quantity_key(quantity), list_scalar_quantities(quantity)
    if scalars == [quantity]:
        yield from _iter_scalar_claims(key, None if quantity.is_table else quantity.variable, raw)
        return
    example = format_quantity_key(scalars[0])
    if not isinstance(raw, dict) or not raw:
        raise BayespplError(f"{key} has several values; give a claim for each label, or for one such as {example}")
    for label, inner in raw.items():
        text = read_name(label, "a label")
        inner_key = f"{key}.{text}" if quantity.is_table else f"{key}[{text}]"
        yield from _iter_claims(network, resolve_quantity(network, inner_key), inner)


def _iter_scalar_claims(key: str, variable: Variable | None, raw: object) -> Iterator[Claim]:
    states = variable.states if variable else ()
    values = parse_state_values(states) if states else ()
    if isinstance(raw, dict) and raw:
        yield from (_read_entry(key, variable, values is not None, *entry) for entry in raw.items())
    elif (number := parse_number(raw)) is not None and values and sorted(values) == [0, 1]:
        yield _read_number_claim(key, "state", states[values.index(1)], raw)
    elif number is None and values is not None and isinstance(raw, ScipyDistribution):
        yield DistributionClaim(key, raw)
    elif number is None and values is not None and isinstance(raw, str) and "(" in raw:
        location = SourceLocation("", 0, key)
        if build_network(read_network_source({key: {"dist": raw}}, location)).variables[key].plate:
            raise BayespplError(f"{key} is a single number, so its claim needs a univariate distribution")
        yield DistributionClaim(key, raw)
    else:
        example = f"{{{states[0]}: 2/3}}" if states else '{mean: 0.5}, {">0": 0.9} or "Beta(alpha=7, beta=5)"'
        raise BayespplError(f"{key} needs a claim such as {example}, but has {describe_value(raw)}")


def _read_entry(key: str, variable: Variable | None, is_numeric: bool, label: object, raw: object) -> NumberClaim:
    if variable and variable.states and (not is_numeric or match_state(label, variable.states) is not None):
        return _read_number_claim(key, "state", variable.states[find_state(variable, label)], raw)
    text = read_name(label, "a statistic")
    if text.lower() in SUMMARY_STATISTICS:
        return _read_number_claim(key, text.lower(), None, raw)
    match = _COMPARISON_PATTERN.fullmatch(text)
    if match is None or (threshold := parse_number(match[2])) is None:
        choices = [*(variable.states if variable else ()), *SUMMARY_STATISTICS, "<=NUMBER", ">NUMBER"]
        raise BayespplError(format_unknown_name_error(f"{key} has no statistic", text, choices, "The choices"))
    if match[1] in ("", "=") and not (variable and (variable.is_integer or variable.states)):
        choices = [f"<={match[2]}", *SUMMARY_STATISTICS]
        raise BayespplError(f"{key} is continuous, so claim a range or a summary: {format_name_list(choices)}")
    return _read_number_claim(key, match[1] or "=", float(threshold), raw)


def _read_number_claim(key: str, statistic: str, argument: str | float | None, raw: object) -> NumberClaim:
    value = read_number(raw) if statistic in SUMMARY_STATISTICS else read_probability(raw)
    text = str(raw) if isinstance(raw, str | float | Fraction) else convert_to_text(raw)
    return NumberClaim(key, statistic, argument, float(value), _compute_resolution(text.strip(), value), text.strip())


def _compute_resolution(text: str, value: Fraction) -> float:
    """Return the unit of the last digit of a decimal. A fraction and a one-digit integer are not rounded."""
    if "/" in text or (abs(value) < 10 and re.fullmatch(r"[-+]?\d", text)):
        return 0.0
    _, digits, exponent = Decimal(text.removesuffix("%").strip()).as_tuple()
    return 10.0 ** (int(exponent) - 2 * text.endswith("%")) if len(digits) <= _MAX_ROUNDED_DIGITS else 0.0


def serialize_claims(raw: object) -> object:
    """Return `raw` without the claims that are Python objects, which a file cannot represent."""
    if not isinstance(raw, dict):
        return None if isinstance(raw, ScipyDistribution) else str(raw) if isinstance(raw, float | Fraction) else raw
    return {key: value for key, item in raw.items() if (value := serialize_claims(item)) not in (None, {})}
