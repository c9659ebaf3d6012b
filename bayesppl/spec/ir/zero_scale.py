"""The point mass to which a continuous distribution degenerates where its scale is zero."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import product
from typing import NamedTuple

from bayesppl.spec.ir.expressions import Constant, Expression, Operation, Reference, StateLookup
from bayesppl.spec.ir.families import FAMILIES
from bayesppl.spec.ir.variables import Distribution, ParametricCPD

_ZERO, _ONE = Constant(Fraction(0)), Constant(Fraction(1))
# By family: the scale parameter, and the parameter that is the location of the point mass; None for a location of 0.
_SCALE_AND_LOCATION: dict[str, tuple[str, str | None]] = {
    **dict.fromkeys(("Normal", "StudentT", "LogNormal", "LogitNormal", "SkewNormal", "Moyal"), ("sigma", "mu")),
    **dict.fromkeys(("HalfNormal", "HalfStudentT"), ("sigma", None)),
    **dict.fromkeys(("HalfCauchy", "Weibull"), ("beta", None)),
    "Gamma": ("sigma", "mu"),
    "Cauchy": ("beta", "alpha"),
    "Gumbel": ("beta", "mu"),
    "Laplace": ("b", "mu"),
    "Logistic": ("s", "mu"),
    "Exponential": ("scale", None),
}
_LOCATION_TRANSFORMS = {"LogNormal": "exp", "LogitNormal": "logistic"}


class ZeroScale(NamedTuple):
    """A CPD split at a scale of zero.

    Attributes:
        scale: The scale of the selected row; 1 in a row that has none.
        location: The variable's value where `scale` is zero.
        regular_cpd: The CPD with each scale of zero replaced by 1.
    """

    scale: Expression
    location: Expression
    regular_cpd: ParametricCPD


def split_zero_scale(cpd: ParametricCPD) -> ZeroScale | None:
    """Split `cpd` at a scale of zero. Return None if no row has a variable scale."""
    scales, locations, rows = zip(*map(_split_row, cpd.rows), strict=True)
    if all(scale == _ONE for scale in scales):
        return None
    return ZeroScale(_select_row(scales, cpd.given), _select_row(locations, cpd.given), replace(cpd, rows=rows))


def get_location_and_scale(row: Distribution) -> tuple[Expression, Expression] | None:
    """Return the two parameters of a location-scale family on the real line, or of a LogNormal; otherwise None."""
    scale_key, location_key = _SCALE_AND_LOCATION.get(row.family, ("", None))
    if location_key is None or row.family in ("Gamma", "LogitNormal"):
        return None
    location = row.parameters[location_key]
    if scale_key in row.parameters:
        return location, row.parameters[scale_key]
    precision = row.parameters["tau" if "tau" in row.parameters else "lam"]
    return location, Operation("**", (precision, Constant(Fraction(-1, 2))))


def _split_row(row: Distribution) -> tuple[Expression, Expression, Distribution]:
    scale_key, location_key = _SCALE_AND_LOCATION.get(row.family, ("", None))
    scale = row.parameters.get(scale_key, _ONE)
    if isinstance(scale, Constant):
        return _ONE, _ZERO, row
    location = row.parameters[location_key] if location_key else _ZERO
    if row.family in _LOCATION_TRANSFORMS:
        location = Operation(_LOCATION_TRANSFORMS[row.family], (location,))
    # At a scale of zero, the location may lie on the boundary of its constraint, as in Gamma(mu=0, sigma=0).
    guarded = {
        key: Operation("where", (scale, row.parameters[key], _ONE))
        for key in (scale_key, location_key)
        if key and FAMILIES[row.family].parameters[key].constraint.excluded
    }
    return scale, location, replace(row, parameters={**row.parameters, **guarded})


def _select_row(expressions: Sequence[Expression], given: Sequence[Reference]) -> Expression:
    """Return the expression that equals `expressions[row]` for the row that the states of `given` select."""
    selected = expressions[0]
    for states, expression in zip(product(*(parent.states for parent in given)), expressions, strict=True):
        if expression != expressions[0]:
            for parent, state in zip(given, states, strict=True):
                indicator = StateLookup(parent, tuple(Fraction(state == other) for other in parent.states))
                expression = Operation("where", (indicator, expression, selected))  # noqa: PLW2901
            selected = expression
    return selected
