"""The rewriting of a latent variable with point masses as a function of variables that have densities."""

from dataclasses import replace
from fractions import Fraction

from bayesppl.exact.hybrid.model.inlining import NAME_SEPARATOR, ONE, ZERO
from bayesppl.spec.ir.expressions import Constant, Expression, NumericValue, Operation, Reference
from bayesppl.spec.ir.families import FAMILIES
from bayesppl.spec.ir.variables import DeterministicCPD, Distribution, ParametricCPD, Variable
from bayesppl.spec.point_masses import build_row_indicator


def _split_hurdle(row: Distribution) -> tuple[Distribution, Distribution]:
    """Return the distribution of the indicator that the value is not a hurdle's zero, and that of the other values."""
    parameters = dict(row.parameters)
    if "psi" not in parameters:
        return Distribution("Bernoulli", {"p": ONE}), row
    indicator = Distribution("Bernoulli", {"p": parameters.pop("psi")})
    return indicator, Distribution(FAMILIES[row.family].base_name, parameters)


def split_point_masses(variable: Variable) -> list[Variable] | None:
    """Return auxiliary variables without atoms, and then `variable` as a derived quantity of them.

    Returns None for a sequence, and for a truncated hurdle.
    """
    cpd = variable.cpd
    if not isinstance(cpd, ParametricCPD) or variable.initial_cpd is not None:
        return None
    if any(FAMILIES[row.family].template_name == "Truncated" and "psi" in row.parameters for row in cpd.rows):
        return None
    indicator_rows, rows = zip(*map(_split_hurdle, cpd.rows), strict=True)
    # In a row that is a point mass, nothing reads the auxiliary variable, so any density will do.
    placeholder = next(
        (row for row in rows if row.point_mass is None), Distribution("Normal", {"mu": ZERO, "sigma": ONE})
    )
    diffuse_cpd = replace(cpd, rows=tuple(row if row.point_mass is None else placeholder for row in rows))
    if all(row == placeholder for row in diffuse_cpd.rows):
        diffuse_cpd = ParametricCPD((), (placeholder,))
    auxiliaries = [replace(variable, name=f"{variable.name}{NAME_SEPARATOR}diffuse", cpd=diffuse_cpd)]
    value: Expression = NumericValue(Reference(auxiliaries[0].name))
    if rows != cpd.rows:
        name, indicator_cpd = f"{variable.name}{NAME_SEPARATOR}positive", replace(cpd, rows=indicator_rows)
        auxiliaries.append(replace(variable, name=name, cpd=indicator_cpd, is_integer=True, support=range(2)))
        value = Operation("where", (NumericValue(Reference(name)), value, ZERO))
    for point_mass in dict.fromkeys(row.point_mass for row in rows):
        if point_mass is not None:
            is_selected = build_row_indicator(cpd.given, [row.point_mass == point_mass for row in rows])
            value = Operation("where", (is_selected, Constant(Fraction(point_mass)), value))
    return [*auxiliaries, replace(variable, cpd=DeterministicCPD(value))]
