"""The family declarations agree with PyMC, and the parser enforces them."""

import inspect
import math
from fractions import Fraction

import pymc as pm
import pytest

import bayesppl as bp
from bayesppl.spec.ir.constraints import NONNEGATIVE, OPEN_UNIT_INTERVAL, REAL
from bayesppl.spec.ir.families import FAMILIES, Family, Parameter
from bayesppl.spec.parser import distributions

SIGNATURES = [
    pytest.param(family, signature, id=f"{family.name}({','.join(parameter.name for parameter in signature)})")
    for family in FAMILIES.values()
    if not family.list_parameter and family.name != "DiracDelta"
    for signature in family.signatures
]


def parse_variable(call):
    return bp.Scenario.from_dict({"variables": {"x": {"dist": call}}}).variables["x"]


def format_call(family, arguments):
    return f"{family.name}({', '.join(f'{name}={value}' for name, value in arguments.items())})"


@pytest.mark.parametrize(("family", "signature"), SIGNATURES)
def test_signature_matches_pymc(family, signature):
    pymc_class = getattr(pm, family.name)
    arguments = {parameter.name: parameter.example for parameter in signature}
    assert arguments.keys() <= inspect.signature(pymc_class.dist).parameters.keys()
    assert (
        pymc_class.dist(**{name: float(value) for name, value in arguments.items()}).dtype.startswith("int")
        == family.is_discrete
    )
    variable = parse_variable(format_call(family, arguments))
    assert variable.is_integer == family.is_discrete
    assert {name: argument.value for name, argument in variable.cpd.rows[0].parameters.items()} == arguments


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_declaration_is_consistent(family):
    for signature in family.signatures:
        assert all(family.parameters[parameter.name] == parameter for parameter in signature)
        assert {bound for bound in family.support if isinstance(bound, str)} <= {name for name, *_ in signature}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("Normal(tau=0)", "tau must be positive, not 0"),
        ("Poisson(mu=-1)", "mu must be non-negative, not -1"),
        ("Bernoulli(p=1.5)", r"p must be in \[0, 1\], not 1.5"),
        ("Geometric(p=0)", r"p must be in \(0, 1\], not 0"),
        ("Binomial(n=-1, p=0.5)", "n must be a non-negative integer, not -1"),
        ("Beta(mu=1, nu=2)", r"mu must be in \(0, 1\), not 1"),
        ("Beta(mu=0.5, sigma=0.5)", r"mu \* \(1 - mu\) - sigma\*\*2 must be positive, not 0"),
        ("NegativeBinomial(p=0, n=1)", r"p must be in \(0, 1\], not 0"),
        ("HyperGeometric(N=5, k=6, n=2)", "N - k must be non-negative, not -1"),
        ("Triangular(c=2)", "upper - c must be non-negative, not -1"),
        ("HurdlePoisson(psi=0.5, mu=0)", "mu must be positive, not 0"),
        ("OrderedLogistic(eta=0, cutpoints=[1, 0])", r"cutpoints\[1\] - cutpoints\[0\] must be non-negative"),
        ("OrderedLogistic(eta=0, cutpoints=1)", "cutpoints must be a list"),
        ("TruncatedNormal(lower=1, upper=1)", "upper - lower must be positive, not 0"),
        ("Truncated(Beta(alpha=1, beta=1), lower=2)", "1 - truncation lower must be positive, not -1"),
        ("Truncated(Poisson(mu=1))", "needs a distribution, and `lower`, `upper` or both"),
        ("Truncated(Flat(), lower=0)", "Flat cannot be truncated"),
        ("Uniform(lower=1)", "upper - lower must be positive, not 0"),
        ("DiscreteUniform(lower=0.5, upper=2)", "lower must be an integer, not 0.5"),
        ("DiscreteUniform(lower=3, upper=2)", "upper - lower must be non-negative, not -1"),
    ],
)
def test_invalid_constant_parameter(call, message):
    with pytest.raises(bp.BayespplError, match=message):
        parse_variable(call)


@pytest.mark.parametrize(
    ("call", "expected_bounds", "expected_support"),
    [
        ("Cauchy(alpha=-1, beta=1)", (-math.inf, math.inf), None),
        ("Pareto(alpha=1, m=3)", (3, math.inf), None),
        ("Truncated(Poisson(mu=2), lower=0.5, upper=4.5)", (1, 4), range(1, 5)),
        ("Truncated(dist=Binomial(n=3, p=0.5), lower=-2, upper=9)", (0, 3), range(4)),
        ("Truncated(TruncatedNormal(lower=0, upper=5), lower=-1, upper=2)", (0, 2), None),
        ("HyperGeometric(N=20, k=3, n=5)", (0, 3), range(4)),
        ("OrderedProbit(eta=0, cutpoints=[0, 1])", (0, 2), range(3)),
        ("DiracDelta(c=3)", (3, 3), range(3, 4)),
        ("Uniform(lower=-2)", (-2, 1), None),
        ("Poisson(mu=0)", (0, math.inf), None),
        ("NegativeBinomial(p=0.5, n=2.5)", (0, math.inf), None),
        ("Bernoulli(p=1)", (0, 1), range(2)),
        ("BetaBinomial(n=3, alpha=1, beta=1)", (0, 3), range(4)),
        ("Binomial(n=1000000, p=0)", (0, 1_000_000), None),
        ("DiscreteUniform(lower=-2, upper=-2)", (-2, -2), range(-2, -1)),
    ],
)
def test_support(call, expected_bounds, expected_support):
    variable = parse_variable(call)
    assert (variable.cpd.rows[0].support_bounds, variable.support) == (expected_bounds, expected_support)


def test_parameter_names_imply_no_constraint_or_bound(monkeypatch):
    parameters = (
        Parameter("p", REAL, 0),
        Parameter("m", NONNEGATIVE, 0),
        Parameter("lower", OPEN_UNIT_INTERVAL, Fraction(1, 2), is_optional=True),
        Parameter("cap", REAL, 1),
    )
    family = Family("Custom", (parameters,), (-math.inf, "cap"))
    monkeypatch.setitem(FAMILIES, "Custom", family)
    monkeypatch.setitem(distributions._FAMILY_BY_LOWERCASE_NAME, "custom", family)
    distribution = parse_variable("Custom(p=7, m=3, cap=-5)").cpd.rows[0]
    assert distribution.support_bounds == (-math.inf, -5)
    assert distribution.parameters["lower"].value == Fraction(1, 2)
