"""A module in the rules package adds an elimination rule, with no change to any other file."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import integrate, stats

from bayesppl.exact.hybrid import rules
from bayesppl.exact.hybrid.rules.registry import discover_rules
from tests.exact.hybrid.rules import gauss_hermite_rule
from tests.exact.hybrid.specs import declare_per_row, solve_spec

COUNTS = np.array([[0, 1], [2, 3], [1, 1], [4, 2], [0, 0]])
DATA = {"g": np.repeat(list("abcde"), 2), "y": COUNTS.ravel()}
POISSON_GLMM = {
    "mu": "Normal(mu=0, sigma=0.5)",
    "effect": {"per": "g", "dist": "Normal(mu=mu, sigma=1)"},
    "y": declare_per_row("Poisson(mu=exp(effect))"),
}


@pytest.fixture
def example_rule(tmp_path, monkeypatch):
    shutil.copy(Path(gauss_hermite_rule.__file__), tmp_path / "gauss_hermite.py")
    monkeypatch.setattr(rules, "__path__", [*rules.__path__, str(tmp_path)])
    discover_rules.cache_clear()
    yield
    sys.modules.pop(f"{rules.__name__}.gauss_hermite", None)
    discover_rules.cache_clear()


def test_example_rule_is_not_registered_by_default():
    assert "Gauss-Hermite" not in solve_spec(POISSON_GLMM, DATA, ask=["mu"]).method


def test_example_rule_solves_glmm(example_rule):
    mu, effect = np.linspace(-4, 4, 401), np.linspace(-12, 8, 2001)
    likelihoods = stats.poisson.pmf(COUNTS[..., None], np.exp(effect)).prod(axis=1)
    integrands = stats.norm.pdf(effect, mu[:, None, None]) * likelihoods
    group_integrals = integrate.trapezoid(integrands, effect)
    joint = stats.norm.pdf(mu, scale=0.5) * group_integrals.prod(axis=1)
    conditional_means = integrate.trapezoid(integrands[:, 3] * effect, effect) / group_integrals[:, 3]

    posterior = solve_spec(POISSON_GLMM, DATA)
    assert posterior.method == "quadrature over mu; Gauss-Hermite for effect"
    assert posterior.log_evidence == pytest.approx(np.log(integrate.trapezoid(joint, mu)), abs=1e-3)
    assert posterior["mu"].mean == pytest.approx(np.average(mu, weights=joint), abs=1e-3)
    assert posterior["effect[d]"].mean == pytest.approx(np.average(conditional_means, weights=joint), abs=1e-3)


@pytest.mark.parametrize("observe", [{}, {"mu": 0.2}], ids=["one axis", "no axis"])
def test_rule_error_reaches_posterior(example_rule, observe):
    assert solve_spec(POISSON_GLMM, DATA, observe=observe).error >= 0.99 * gauss_hermite_rule.REPORTED_ERROR


def test_cheaper_closed_form_is_preferred(example_rule):
    posterior = solve_spec(POISSON_GLMM | {"y": declare_per_row("Normal(mu=effect, sigma=1)")}, DATA)
    assert posterior.method == "closed form: linear Gaussian for mu, effect"
