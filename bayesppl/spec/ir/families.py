"""The single declaration of every distribution family that `dist` may name.

A family's name is that of its PyMC class, and its parameters have PyMC's keywords and defaults.
`FAMILIES` also resolves instances of templates, whose parameters are all scalars: "Truncated[Poisson]" adds
`TRUNCATION_KEYS` to a family, and "OrderedLogistic[2]" has the parameters "cutpoints[0]" and "cutpoints[1]".
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

from bayesppl.spec.ir.constraints import (
    INTEGER,
    LEFT_OPEN_UNIT_INTERVAL,
    NONNEGATIVE,
    NONNEGATIVE_INTEGER,
    OPEN_UNIT_INTERVAL,
    POSITIVE,
    REAL,
    UNIT_INTERVAL,
    Constraint,
)
from bayesppl.spec.ir.expressions import Constant, Expression, Operation

# A constant, or the name of the parameter that is the bound.
type SupportBound = float | str

TRUNCATION_KEYS = ("truncation_lower", "truncation_upper")


class Parameter(NamedTuple):
    """A keyword parameter of a family.

    Attributes:
        name: PyMC's keyword.
        constraint: The valid values.
        example: A valid value. The examples of one parameterization also satisfy the family's joint constraints.
        is_optional: Whether a spec may omit the parameter, in which case `example` is its default.
    """

    name: str
    constraint: Constraint
    example: Fraction | int
    is_optional: bool = False


class JointConstraint(NamedTuple):
    """Requires `build_expression(*parameters)` to lie in `constraint`, wherever all `parameter_names` are present."""

    parameter_names: tuple[str, ...]
    build_expression: Callable[..., Expression]
    constraint: Constraint
    label: str


class Condition(NamedTuple):
    """A validity condition of a distribution: `expression`, called `label` in messages, lies in `constraint`."""

    label: str
    expression: Expression
    constraint: Constraint


@dataclass(frozen=True)
class Family:
    """A univariate distribution family.

    Attributes:
        name: The name in a spec, which is also the name of the PyMC class.
        signatures: The parameters of each accepted parameterization. A call takes the first one that it matches.
        support: The inclusive lower and upper bound of the values. Every parameterization has the bounding parameters.
        is_discrete: Whether the values are integers.
        joint_constraints: Constraints that relate several parameters.
        extra_bounds: Further parameters that bound the values from below and from above, where they are present.
        is_proper: Whether the distribution has total mass 1.
        point_mass: The value with positive probability of a continuous family, or the parameter that is that value.
        base_name: The family that this one truncates, or mixes with a point mass at zero.
        list_parameter: A parameter that takes a non-decreasing list of K numbers. The values are then 0, ..., K.
    """

    name: str
    signatures: tuple[tuple[Parameter, ...], ...]
    support: tuple[SupportBound, SupportBound] = (-math.inf, math.inf)
    is_discrete: bool = False
    joint_constraints: tuple[JointConstraint, ...] = ()
    extra_bounds: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
    is_proper: bool = True
    point_mass: float | str | None = None
    base_name: str = ""
    list_parameter: str = ""

    @property
    def template_name(self) -> str:
        """The name without the argument of a template."""
        return self.name.partition("[")[0]

    def list_element_names(self) -> list[str]:
        """Return the scalar parameters that stand for the elements of `list_parameter`."""
        return [name for name in self.parameters if name.startswith(f"{self.list_parameter}[")]

    def select_bounds[T](self, arguments: Mapping[str, T]) -> tuple[list[T], list[T]]:
        """Return those of `arguments` that bound the values from below, and those that bound them from above."""
        lower, upper = (
            [arguments[name] for name in (bound, *names) if isinstance(name, str) and name in arguments]
            for bound, names in zip(self.support, self.extra_bounds, strict=True)
        )
        return lower, upper

    @cached_property
    def parameterizations(self) -> tuple[tuple[str, ...], ...]:
        """The parameter names of each signature."""
        return tuple(tuple(parameter.name for parameter in signature) for signature in self.signatures)

    @cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        """The parameters of all signatures, by name."""
        return {parameter.name: parameter for signature in self.signatures for parameter in signature}

    @cached_property
    def support_bounds(self) -> tuple[float, float]:
        """Bounds on the values that hold for all valid parameters."""
        lower, upper = self.support
        return (
            self.parameters[lower].constraint.lower if isinstance(lower, str) else lower,
            self.parameters[upper].constraint.upper if isinstance(upper, str) else upper,
        )

    def iter_conditions(self, arguments: Mapping[str, Expression]) -> Iterator[Condition]:
        """Yield the conditions that together are necessary and sufficient for valid parameters.

        Args:
            arguments: The expression of each parameter of one parameterization. A link-scale parameter that a back
                end has substituted, such as `probit_p`, is unconstrained.

        Yields:
            One condition per parameter, then one per applicable joint constraint.
        """
        for name, expression in arguments.items():
            yield Condition(name, expression, self.parameters[name].constraint if name in self.parameters else REAL)
        for names, build_expression, constraint, label in self.joint_constraints:
            if all(name in arguments for name in names):
                yield Condition(label, build_expression(*(arguments[name] for name in names)), constraint)


def _declare_real(name: str, *, is_optional: bool = False) -> Parameter:
    return Parameter(name, REAL, 0, is_optional)


def _declare_positive(name: str, *, is_optional: bool = False) -> Parameter:
    return Parameter(name, POSITIVE, 1, is_optional)


def _build_width(lower: Expression, upper: Expression) -> Expression:
    return Operation("-", (upper, lower))


def _declare_order(smaller: SupportBound, larger: SupportBound, gap: Constraint = NONNEGATIVE) -> JointConstraint:
    """Require `larger - smaller` to lie in `gap`. Each is a parameter's name or a constant."""
    names = tuple(bound for bound in (smaller, larger) if isinstance(bound, str))

    def build_gap(*arguments: Expression) -> Expression:
        remaining = iter(arguments)
        return _build_width(
            *(next(remaining) if isinstance(x, str) else Constant(Fraction(x)) for x in (smaller, larger))
        )

    label = " - ".join(x.replace("_", " ") if isinstance(x, str) else f"{x:g}" for x in (larger, smaller))
    return JointConstraint(names, build_gap, gap, label)


def _build_variance_margin(mu: Expression, sigma: Expression) -> Expression:
    max_variance = Operation("*", (mu, Operation("-", (Constant(Fraction(1)), mu))))
    return Operation("-", (max_variance, Operation("*", (sigma, sigma))))


_HALF = Fraction(1, 2)
_NONNEGATIVE_SUPPORT = (0.0, math.inf)

_ALPHA, _BETA, _NU, _TAU = map(_declare_positive, ("alpha", "beta", "nu", "tau"))
_LOCATION = _declare_real("mu", is_optional=True)
_SCALE = _declare_positive("sigma", is_optional=True)
_POSITIVE_MEAN, _STANDARD_DEVIATION = _declare_positive("mu"), _declare_positive("sigma")
_UNIT_MEAN = Parameter("mu", OPEN_UNIT_INTERVAL, _HALF)
_PROBABILITY, _LOG_ODDS = Parameter("p", UNIT_INTERVAL, _HALF), _declare_real("logit_p")
_COUNT_MEAN, _SUCCESS_PROBABILITY = Parameter("mu", NONNEGATIVE, 1), Parameter("p", LEFT_OPEN_UNIT_INTERVAL, _HALF)
_TRIAL_COUNT = Parameter("n", NONNEGATIVE_INTEGER, 10)

_LOWER, _UPPER = _declare_real("lower", is_optional=True), Parameter("upper", REAL, 1, is_optional=True)
_SHIFT, _PHI = Parameter("alpha", NONNEGATIVE, 0, is_optional=True), _declare_positive("phi")
_SLANT, _LAM = Parameter("alpha", REAL, 1, is_optional=True), _declare_positive("lam", is_optional=True)
_ETA, _CUTPOINTS = _declare_real("eta"), _declare_real("cutpoints")

_BASE_FAMILIES = (
    Family("Normal", ((_LOCATION, _SCALE), (_LOCATION, _TAU))),
    Family("HalfNormal", ((_SCALE,), (_TAU,)), _NONNEGATIVE_SUPPORT),
    Family("LogNormal", ((_LOCATION, _SCALE), (_LOCATION, _TAU)), _NONNEGATIVE_SUPPORT),
    Family("StudentT", ((_NU, _LOCATION, _SCALE), (_NU, _LOCATION, _declare_positive("lam")))),
    Family("HalfStudentT", ((_NU, _SCALE),), _NONNEGATIVE_SUPPORT),
    Family("Cauchy", ((_declare_real("alpha"), _BETA),)),
    Family("HalfCauchy", ((_BETA,),), _NONNEGATIVE_SUPPORT),
    Family("Laplace", ((_declare_real("mu"), _declare_positive("b")),)),
    Family("Logistic", ((_LOCATION, _declare_positive("s", is_optional=True)),)),
    Family(
        "Exponential",
        ((_LAM,), (_declare_positive("scale"),)),
        _NONNEGATIVE_SUPPORT,
    ),
    Family("Gamma", ((_ALPHA, _BETA), (_POSITIVE_MEAN, _STANDARD_DEVIATION)), _NONNEGATIVE_SUPPORT),
    Family(
        "InverseGamma",
        ((_ALPHA, _declare_positive("beta", is_optional=True)), (_POSITIVE_MEAN, _STANDARD_DEVIATION)),
        _NONNEGATIVE_SUPPORT,
    ),
    Family("Weibull", ((_ALPHA, _BETA),), _NONNEGATIVE_SUPPORT),
    Family("Pareto", ((_ALPHA, _declare_positive("m")),), ("m", math.inf)),
    Family(
        "Beta",
        ((_ALPHA, _BETA), (_UNIT_MEAN, Parameter("sigma", POSITIVE, Fraction(1, 4))), (_UNIT_MEAN, _NU)),
        (0.0, 1.0),
        joint_constraints=(
            JointConstraint(("mu", "sigma"), _build_variance_margin, POSITIVE, "mu * (1 - mu) - sigma**2"),
        ),
    ),
    Family(
        "Uniform",
        ((_LOWER, _UPPER),),
        ("lower", "upper"),
        joint_constraints=(_declare_order("lower", "upper", POSITIVE),),
    ),
    Family(
        "Triangular",
        ((_LOWER, _UPPER, Parameter("c", REAL, _HALF, is_optional=True)),),
        ("lower", "upper"),
        joint_constraints=(
            _declare_order("lower", "upper", POSITIVE),
            _declare_order("lower", "c"),
            _declare_order("c", "upper"),
        ),
    ),
    Family("Kumaraswamy", ((_declare_positive("a"), _declare_positive("b")),), (0.0, 1.0)),
    Family("VonMises", ((_LOCATION, _declare_positive("kappa", is_optional=True)),), (-math.pi, math.pi)),
    Family("Gumbel", ((_declare_real("mu"), _BETA),)),
    Family("SkewNormal", ((_SLANT, _LOCATION, _SCALE), (_SLANT, _LOCATION, _TAU))),
    Family("ExGaussian", ((_LOCATION, _SCALE, _NU),)),
    Family("ChiSquared", ((_NU,),), _NONNEGATIVE_SUPPORT),
    Family(
        "Wald",
        ((_POSITIVE_MEAN, _LAM, _SHIFT), (_POSITIVE_MEAN, _PHI, _SHIFT), (_LAM, _PHI, _SHIFT)),
        ("alpha", math.inf),
    ),
    Family("Bernoulli", ((_PROBABILITY,), (_LOG_ODDS,)), (0.0, 1.0), is_discrete=True),
    Family("Binomial", ((_TRIAL_COUNT, _PROBABILITY), (_TRIAL_COUNT, _LOG_ODDS)), (0.0, "n"), is_discrete=True),
    Family("BetaBinomial", ((_TRIAL_COUNT, _ALPHA, _BETA),), (0.0, "n"), is_discrete=True),
    Family("Poisson", ((_COUNT_MEAN,),), _NONNEGATIVE_SUPPORT, is_discrete=True),
    Family(
        "NegativeBinomial",
        ((_COUNT_MEAN, _ALPHA), (_SUCCESS_PROBABILITY, _declare_positive("n"))),
        _NONNEGATIVE_SUPPORT,
        is_discrete=True,
    ),
    Family("Geometric", ((_SUCCESS_PROBABILITY,),), (1.0, math.inf), is_discrete=True),
    Family(
        "DiscreteUniform",
        ((Parameter("lower", INTEGER, 0), Parameter("upper", INTEGER, 10)),),
        ("lower", "upper"),
        is_discrete=True,
        joint_constraints=(_declare_order("lower", "upper"),),
    ),
    Family(
        "HyperGeometric",
        ((Parameter("N", NONNEGATIVE_INTEGER, 20), Parameter("k", NONNEGATIVE_INTEGER, 10), _TRIAL_COUNT),),
        (0.0, "n"),
        is_discrete=True,
        joint_constraints=(_declare_order("k", "N"), _declare_order("n", "N")),
        extra_bounds=((), ("k",)),
    ),
    Family("OrderedLogistic", ((_ETA, _CUTPOINTS),), is_discrete=True, list_parameter="cutpoints"),
    Family("OrderedProbit", ((_ETA, _CUTPOINTS, _SCALE),), is_discrete=True, list_parameter="cutpoints"),
    Family("DiracDelta", ((_declare_real("c"),),), ("c", "c"), point_mass="c"),
    Family("Flat", ((),), is_proper=False),
    Family("HalfFlat", ((),), _NONNEGATIVE_SUPPORT, is_proper=False),
)

# An unnormalized factor: observed at 0, it adds `logp` to the joint log density. Only imported models have it.
LOG_DENSITY = Family("LogDensity", ((_declare_real("logp"),),))


def _declare_zero_modified(prefix: str, base: Family) -> Family:
    """Add `psi` to `base`. A hurdle count needs a base that can be positive."""
    replacements = {_COUNT_MEAN: _POSITIVE_MEAN, _SUCCESS_PROBABILITY: _UNIT_MEAN._replace(name="p")}
    signatures = tuple(
        (
            Parameter("psi", UNIT_INTERVAL, _HALF),
            *(replacements.get(item, item) if prefix == "Hurdle" else item for item in signature),
        )
        for signature in base.signatures
        if _LOG_ODDS not in signature
    )
    point_mass = None if base.is_discrete else 0.0
    return replace(base, name=prefix + base.name, signatures=signatures, point_mass=point_mass, base_name=base.name)


def _iter_degenerate_constraints(base: Family) -> Iterator[JointConstraint]:
    """At a bound of `mu`, `p` or `psi`, a count is a point mass, which the truncation interval must contain."""
    one, (start, end) = Constant(Fraction(1)), base.support

    def declare_constraint(name: str, bound: int, point: SupportBound, is_start: bool) -> JointConstraint:
        def build_margin(value: Expression, limit: Expression, *parameter: Expression) -> Expression:
            location = Constant(Fraction(point)) if not parameter else parameter[0]
            is_included = Operation("<=" if is_start else ">=", (limit, location))
            return Operation("+", (_build_width(value, one) if bound else value, is_included))

        names = (name, TRUNCATION_KEYS[not is_start], *([point] if isinstance(point, str) else []))
        return JointConstraint(names, build_margin, POSITIVE, f"the probability of the interval at {name}={bound}")

    for name in ("mu", "psi"):
        yield declare_constraint(name, 0, 0.0, True)
    yield declare_constraint("p", int(end == math.inf), start, True)
    if end != math.inf and "psi" not in base.parameters:
        yield declare_constraint("p", 1, end, False)


def _declare_truncated(base: Family) -> Family:
    lower, upper = Parameter(TRUNCATION_KEYS[0], REAL, -100), Parameter(TRUNCATION_KEYS[1], REAL, 100)
    gap = NONNEGATIVE if base.is_discrete or base.point_mass is not None else POSITIVE
    constraints = [JointConstraint(TRUNCATION_KEYS, _build_width, gap, "upper - lower")]
    if base.is_discrete:
        constraints += _iter_degenerate_constraints(base)
    # The interval must meet the support.
    (start, end), (extra_starts, extra_ends) = base.support, base.extra_bounds
    for bound in filter(lambda bound: bound != -math.inf, (start, *extra_starts)):
        constraints.append(_declare_order(bound, upper.name, gap))
    for bound in filter(lambda bound: bound != math.inf, (end, *extra_ends)):
        constraints.append(_declare_order(lower.name, bound, gap))
    return replace(
        base,
        name=f"Truncated[{base.name}]",
        signatures=tuple(
            (*signature, *bounds) for signature in base.signatures for bounds in ((lower,), (upper,), (lower, upper))
        ),
        joint_constraints=(*base.joint_constraints, *constraints),
        extra_bounds=((*extra_starts, lower.name), (*extra_ends, upper.name)),
        base_name=base.name,
    )


def _expand_list_parameter(template: Family, length: int) -> Family:
    elements = [Parameter(f"{template.list_parameter}[{k}]", REAL, k) for k in range(length)]
    signatures = tuple(
        tuple(
            item
            for parameter in signature
            for item in (elements if parameter.name == template.list_parameter else [parameter])
        )
        for signature in template.signatures
    )
    constraints = tuple(_declare_order(first.name, second.name) for first, second in pairwise(elements))
    return replace(
        template,
        name=f"{template.name}[{length}]",
        signatures=signatures,
        support=(0.0, float(length)),
        joint_constraints=constraints,
    )


@cache
def _instantiate_template(name: str) -> Family:
    template_name, bracket, argument = name.removesuffix("]").partition("[")
    if bracket and template_name == "Truncated":
        return _declare_truncated(FAMILIES[argument])
    if argument.isdecimal() and FAMILIES[template_name].list_parameter:
        return _expand_list_parameter(FAMILIES[template_name], int(argument))
    raise KeyError(name)


class _FamilyTable(dict[str, Family]):
    """Iterates over the declared families, and also looks up instances of templates."""

    def __missing__(self, name: str) -> Family:
        return LOG_DENSITY if name == LOG_DENSITY.name else _instantiate_template(name)


_ZERO_MODIFIED_BASES = {
    "ZeroInflated": ("Poisson", "Binomial", "NegativeBinomial"),
    "Hurdle": ("Poisson", "NegativeBinomial", "Gamma", "LogNormal"),
}
_ZERO_MODIFIED_FAMILIES = [
    _declare_zero_modified(prefix, base)
    for prefix, base_names in _ZERO_MODIFIED_BASES.items()
    for base in _BASE_FAMILIES
    if base.name in base_names
]
FAMILIES: Mapping[str, Family] = _FamilyTable(
    {family.name: family for family in (*_BASE_FAMILIES, *_ZERO_MODIFIED_FAMILIES)}
)
