"""The model builder takes every family-specific fact from the declarations in `spec.ir.families`."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from bayesppl.mcmc.libraries import pm, pytensor
from bayesppl.mcmc.model.builder import to_pymc
from bayesppl.spec.ir.families import FAMILIES
from bayesppl.spec.parser import distributions
from tests.mcmc.specs import parse_scenario

SIGNATURES = [
    pytest.param(family, signature, id=f"{family.name}({','.join(parameter.name for parameter in signature)})")
    for family in FAMILIES.values()
    if family.is_proper and not family.list_parameter
    for signature in family.signatures
]


def build_switch_model(first_call, second_call):
    """Return a model in which `x` follows `first_call` if z is 0, and `second_call` if z is 1."""
    return to_pymc(
        parse_scenario(f"""
variables:
  z: {{p: {{first: 0.5, second: 0.5}}}}
  x: {{given: z, dist: {{first: "{first_call}", second: "{second_call}"}}}}
""")
    )


def compute_conditional_logp(model, state, value):
    """Return log p(x = value | z = state). The Python linker raises an error if any branch has invalid parameters."""
    x = model["x"]
    logp = pm.logp(x, np.asarray(value, x.dtype), warn_rvs=False)
    return pytensor.function([model["z"]], logp, mode=pytensor.compile.mode.Mode("py", None))(state)


@pytest.mark.parametrize(("family", "signature"), SIGNATURES)
def test_inactive_branch_has_valid_placeholder_parameters(family, signature):
    arguments = ", ".join(f"{parameter.name}={float(parameter.example)}" for parameter in signature)
    active_call, expected = (
        ("Poisson(mu=3)", stats.poisson.logpmf(2, 3))
        if family.is_discrete
        else ("Laplace(mu=1, b=3)", stats.laplace.logpdf(2, 1, 3))
    )
    model = build_switch_model(active_call, f"{family.name}({arguments})")
    assert compute_conditional_logp(model, 0, 2) == pytest.approx(expected)


def test_new_family_requires_only_declaration(monkeypatch):
    family = replace(FAMILIES["Logistic"], name="Moyal", signatures=FAMILIES["Normal"].signatures[:1])
    monkeypatch.setitem(FAMILIES, family.name, family)
    monkeypatch.setitem(distributions._FAMILY_BY_LOWERCASE_NAME, family.name.lower(), family)
    model, moyal = (
        build_switch_model("Moyal(mu=1, sigma=2)", "Truncated(Moyal(mu=1, sigma=2), upper=3)"),
        stats.moyal(1, 2),
    )
    assert compute_conditional_logp(model, 0, 2) == pytest.approx(moyal.logpdf(2))
    assert compute_conditional_logp(model, 1, 2) == pytest.approx(moyal.logpdf(2) - moyal.logcdf(3))
    assert compute_conditional_logp(model, 1, 6) == -math.inf
