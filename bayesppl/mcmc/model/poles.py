"""Detection of observations with infinite density, to which PyMC would silently give density zero."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import product

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.mcmc.model.cpds import split_by_cpd
from bayesppl.mcmc.model.evidence import get_point_values
from bayesppl.mcmc.model.expressions import ExpressionCompiler
from bayesppl.mcmc.model.value_ranges import RangeAnalysis, has_point_mass
from bayesppl.spec.ir.evidence import RepeatedEvidence
from bayesppl.spec.ir.expressions import Constant, Expression, NumericValue, Operation, Reference, iter_references
from bayesppl.spec.ir.variables import Distribution, ParametricCPD, Variable
from bayesppl.spec.ir.zero_scale import split_zero_scale
from bayesppl.spec.scenario import Scenario

# By family: a value at which the density is infinite if the parameter is less than the threshold.
POLES: Mapping[str, tuple[tuple[float, str, float], ...]] = {
    "Beta": ((0, "alpha", 1), (1, "beta", 1)),
    "ChiSquared": ((0, "nu", 2),),
    "Gamma": ((0, "alpha", 1),),
    "Kumaraswamy": ((0, "a", 1), (1, "b", 1)),
    "Weibull": ((0, "alpha", 1),),
}


def check_finite_density(scenario: Scenario, variable: Variable, analysis: RangeAnalysis) -> None:
    """Raise BayespplError if an observed value of `variable` may lie at a pole of its density, or on a point mass."""
    if variable.states or variable.is_integer or variable.event_plate:
        return
    points, evidence = get_point_values(scenario, variable).ravel(), scenario.evidence.get(variable.name)
    repeats = evidence.values if isinstance(evidence, RepeatedEvidence) else ()
    if not len(indices := np.flatnonzero(~np.isnan(points) | bool(repeats))):
        return
    compiler = ExpressionCompiler(scenario, {}, variable.plates, indices if variable.plates else None)
    for cpd, segment in split_by_cpd(variable, compiler):
        if not isinstance(cpd, ParametricCPD) or any(map(has_point_mass, cpd.rows)):
            continue
        values = points if segment.element_indices is None else points[segment.element_indices]
        for states, row in zip(product(*(range(len(parent.states)) for parent in cpd.given)), cpd.rows, strict=True):
            for pole in _iter_poles(scenario, row, analysis):
                is_at_pole = (values == pole) | (pole in repeats)
                for parent, state in zip(cpd.given, states, strict=True):
                    known_states = _get_known_states(segment, parent)
                    is_at_pole &= np.isnan(known_states) | (known_states == state)
                if is_at_pole.any():
                    raise BayespplError(
                        f"{variable.name}={pole:g} has an infinite density for some of its possible parameters, so the "
                        f"posterior does not exist; observe an interval around the value, or change its distribution"
                    )


def _get_known_states(compiler: ExpressionCompiler, parent: Reference) -> np.ndarray:
    """Return the state index of `parent` for each of the compiler's elements, or NaN where it is random."""
    scenario = compiler.scenario
    if parent.kind == "column" and scenario.data is not None:
        return scenario.data.levels[parent.name].codes[compiler.get_input_indices(parent)].astype(np.float64)
    variable = scenario.variables[parent.name]
    values = np.asarray(scenario.interventions.get(parent.name, get_point_values(scenario, variable)), np.float64)
    values = values[compiler.get_input_indices(parent)] if values.ndim else values
    return values - (variable.support.start if variable.support and not variable.states else 0)


def _get_shape_parameters(row: Distribution) -> Mapping[str, Expression]:
    """Return the parameters of `row`. A Gamma or Beta that is given by its mean also gets its concentrations."""
    parameters, one = row.parameters, Constant(Fraction(1))
    if row.family not in ("Beta", "Gamma") or "mu" not in parameters:
        return parameters
    mean, complement = parameters["mu"], Operation("-", (one, parameters["mu"]))
    if (total := parameters.get("nu")) is None:
        total = Operation("/", (mean, Operation("*", (parameters["sigma"], parameters["sigma"]))))
        if row.family == "Beta":
            total = Operation("-", (Operation("*", (total, complement)), one))
    return {"alpha": Operation("*", (mean, total)), "beta": Operation("*", (complement, total))}


def _iter_poles(scenario: Scenario, row: Distribution, analysis: RangeAnalysis) -> Iterator[float]:
    for value, name, threshold in POLES.get(row.family, ()):
        if analysis.compute_range(_get_shape_parameters(row)[name]).low < threshold:
            yield value
    cpd = ParametricCPD((), (row,))
    if analysis.may_have_zero_scale(cpd) and (split := split_zero_scale(cpd)):
        references = [reference for reference in iter_references(split.scale) if reference.kind == "variable"]
        at_zero = RangeAnalysis(
            scenario, [reference.name for reference in references if _may_be_zero(analysis, reference)]
        )
        location = at_zero.compute_range(split.location)
        if location.low == location.high:
            yield location.low


def _may_be_zero(analysis: RangeAnalysis, reference: Reference) -> bool:
    return analysis.compute_range(NumericValue(reference)).may_equal(0)
