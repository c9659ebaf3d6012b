"""Improper priors, and point masses among densities, through `solve`, `sample` and `check`."""

import json

import numpy as np
import pytest
from scipy import integrate, stats

import bayesppl as bp

X, Y = np.arange(6.0), np.array([0.3, 1.4, 1.7, 3.4, 3.8, 5.3])
ROWS = [{"x": x, "y": y, "z": int(x > 2)} for x, y in zip(X.tolist(), Y.tolist(), strict=True)]


def build_scenario(variables, **keys):
    """Parse `variables`, in which text is a `dist`. The names y and z are per row if there are data."""
    variables = {
        name: {"dist": value} | ({"per": "row"} if name in "yz" and "data" in keys else {})
        if isinstance(value, str)
        else value
        for name, value in variables.items()
    }
    return bp.Scenario.from_dict({"variables": variables, **keys})


def test_flat_regression_is_least_squares():
    scenario = build_scenario({"a": "Flat()", "b": "Flat()", "y": "Normal(mu=a + b * x, sigma=2)"}, data=ROWS)
    posterior, fit = bp.solve(scenario), stats.linregress(X, Y)
    assert (posterior["a"].mean, posterior["b"].mean) == pytest.approx((fit.intercept, fit.slope))
    assert posterior["b"].sd == pytest.approx(2 / np.sqrt(((X - X.mean()) ** 2).sum()))
    assert posterior.log_evidence is None and "closed form" in posterior.method
    assert "No log evidence" in str(posterior)
    assert bp.sweep(scenario, "y.dist.sigma", [1, 2]).answers["b"]["mean"] == pytest.approx([fit.slope] * 2)


def test_flat_location_and_scale_give_student_t():
    scenario = build_scenario({"m": "Flat()", "s": "HalfFlat()", "y": "Normal(mu=m, sigma=s)"}, data=ROWS)
    expected = stats.t(4, Y.mean(), np.sqrt(Y.var() / 4))
    assert bp.solve(scenario)["m"].quantile(0.9) == pytest.approx(expected.ppf(0.9))
    report = bp.check(scenario, seed=1)
    assert report.verdict == "agree" and json.loads(json.dumps(report.to_dict()))["log_evidence"] is None


def test_half_flat_rate_is_conjugate():
    posterior = bp.solve(build_scenario({"rate": "HalfFlat()", "k": "Poisson(mu=2 * rate)"}, observe={"k": 3}))
    assert (posterior["rate"].mean, posterior["rate"].sd) == pytest.approx((2, 1))
    assert "closed form" in posterior.method


def test_flat_log_odds():
    posterior = bp.solve(build_scenario({"a": "Flat()", "k": "Binomial(n=10, logit_p=a)"}, observe={"k": 3}))
    assert posterior["a"].cdf(0) == pytest.approx(stats.beta.cdf(0.5, 3, 7))


@pytest.mark.parametrize("function", [bp.solve, bp.sample])
@pytest.mark.parametrize(
    ("variables", "keys"),
    [
        ({"a": "Flat()", "k": "Normal(mu=a)"}, {}),
        ({"a": "Flat()", "b": "Flat()", "y": "Normal(mu=0.3 * a + 0.7 * b)"}, {"data": ROWS}),
        ({"a": "Flat()", "b": "Flat()", "z": "Bernoulli(logit_p=a + b)"}, {"data": ROWS}),
        ({"a": "Flat()", "b": "Flat()", "z": "Bernoulli(logit_p=a + b * x)"}, {"data": ROWS}),
        ({"a": "Flat()", "k": "Binomial(n=10, logit_p=a)"}, {"observe": {"k": 10}}),
        ({"a": "Flat()", "k": "Normal(mu=a)"}, {"observe": {"k": {"above": 1}}}),
        ({"s": "HalfFlat()", "k": "Normal(sigma=s)"}, {"observe": {"k": 1}}),
        ({"m": "Flat()", "s": "HalfFlat()", "y": "StudentT(nu=4, mu=m, sigma=s)"}, {"data": ROWS[:2]}),
        ({"s": "HalfFlat()", "k": "Normal(sigma=s)"}, {"observe": {"k": {"repeated": [0, 0]}}}),
    ],
)
def test_improper_posterior_is_an_error(function, variables, keys):
    with pytest.raises(bp.BayespplError, match="the posterior is improper"):
        function(build_scenario(variables, **keys))


def build_crossed_scenario(variables, outcomes):
    """Return a scenario with `variables`, and with crossed heavy-tailed effects `u` and `v`, 40 of each."""
    rng = np.random.default_rng(0)
    rows = [
        {"g": f"g{index % 40}", "h": f"h{index // 4}", "x": x, "w": w, "y": float(outcomes(x, w, rng))}
        for index, (x, w) in enumerate(rng.normal(size=(160, 2)).tolist())
    ]
    effects = {name: {"per": plate, "dist": "StudentT(nu=4, sigma=0.2)"} for name, plate in ("ug", "vh")}
    return build_scenario(effects | variables, data=rows)


FLAT_COEFFICIENTS = dict.fromkeys("abc", "Flat()")
GROUP_EFFECT = {"u": {"per": "g", "dist": "StudentT(nu=4, mu=a, sigma=0.2)"}}


@pytest.mark.parametrize(
    ("variables", "outcomes"),
    [
        ({"a": "Flat()", "y": "Bernoulli(logit_p=a * x + u + v)"}, lambda x, w, rng: x > 0),
        ({"a": "Flat()", "b": "Flat()", "y": "Poisson(mu=exp(a + b + u + v))"}, lambda x, w, rng: rng.poisson(2)),
        ({"a": "Flat()", **GROUP_EFFECT, "y": "Poisson(mu=exp(u + v))"}, lambda x, w, rng: 0),
        (
            {"a": "Flat()", "b": "Flat()", **GROUP_EFFECT, "y": "Bernoulli(logit_p=b + u + v)"},
            lambda x, w, rng: rng.random() < 0.5,
        ),
        (
            FLAT_COEFFICIENTS | {"y": "Bernoulli(logit_p=a + b * (x > 0) + c * (x <= 0) + u + v)"},
            lambda x, w, rng: rng.random() < 0.5,
        ),
        (
            FLAT_COEFFICIENTS | {"y": "Bernoulli(logit_p=a + b * x + c * w + u + v)"},
            lambda x, w, rng: 0.3 + x - 0.7 * w > 0,
        ),
    ],
)
def test_improper_posterior_with_crossed_effects_is_an_error(variables, outcomes):
    with pytest.raises(bp.BayespplError, match="the posterior is improper"):
        bp.sample(build_crossed_scenario(variables, outcomes), draws=200, chains=2, seed=1)


def test_drifting_chains_are_an_error():
    """The likelihood is constant on a hyperbola and on none of the tested rays."""
    scenario = build_scenario({"a": "HalfFlat()", "b": "HalfFlat()", "k": "Poisson(mu=a * b)"}, observe={"k": 3})
    with pytest.raises(bp.BayespplError, match=r"the posterior (is|may be) improper"):
        bp.sample(scenario, draws=200, chains=2, seed=1)


@pytest.mark.parametrize("outcomes", [(0, 0, 1, 0, 1, 1), (1, 0, 0, 0, 0, 1)])
def test_overlapping_outcomes_are_sampled(outcomes):
    rows = [{"x": x, "z": z} for x, z in enumerate(outcomes)]
    scenario = build_scenario({"a": "Flat()", "b": "Flat()", "z": "Bernoulli(logit_p=a + b * x)"}, data=rows)
    draws, marginal = bp.sample(scenario, seed=1).posterior["b"], bp.solve(scenario)["b"]
    assert draws.mean() == pytest.approx(marginal.mean, abs=0.2 * marginal.sd)


def test_proper_posterior_with_crossed_effects_is_sampled():
    variables = {"a": "Flat()", "b": "Flat()", "s": "HalfFlat()", **GROUP_EFFECT}
    scenario = build_crossed_scenario(
        variables | {"y": "StudentT(nu=5, mu=b * x + u + v, sigma=s)"}, lambda x, w, rng: 1 + 2 * x + rng.normal()
    )
    assert bp.sample(scenario, draws=200, chains=2, seed=1).posterior["b"].mean() == pytest.approx(2, abs=0.3)


def test_improper_prior_cannot_be_sampled_or_explained():
    scenario = build_scenario({"a": "Flat()", "k": "Normal(mu=a)"}, observe={"k": 1})
    for function in (lambda: bp.sample(scenario, prior=True), lambda: bp.explain(scenario)):
        with pytest.raises(bp.BayespplError, match="prior of a is improper"):
            function()


GRADES = {
    "country": {"p": {"usa": 0.25, "india": 0.75}},
    "record": {"p": {"perfect": 0.01, "other": 0.99}},
    "gpa": {
        "given": ["country", "record"],
        "dist": {
            "usa": {"perfect": "DiracDelta(c=4)", "other": "Uniform(lower=0, upper=4)"},
            "india": {"perfect": 10, "other": "Uniform(lower=0, upper=10)"},
        },
    },
}


@pytest.mark.parametrize(
    ("evidence", "usa", "india"),
    [
        (4, 0.01, 0),
        (10, 0, 0.01),
        (3, 0.99 / 4, 0.99 / 10),
        ({"at_least": 4}, 0.01, 0.604),
        ({"above": 4}, 0, 0.604),
        ({"above": 3, "below": 4}, 0.99 / 4, 0.099),
        ({"above": 3, "at_most": 4}, 0.01 + 0.99 / 4, 0.099),
        ({"repeated": [4, 4]}, 0.01, 0),
    ],
)
def test_point_mass_outranks_density(evidence, usa, india):
    scenario, total = build_scenario(GRADES, observe={"gpa": evidence}), 0.25 * usa + 0.75 * india
    posterior = bp.solve(bp.Scenario.from_dict(scenario.to_dict()))
    assert (posterior["country"]["usa"], posterior.evidence_probability) == pytest.approx((0.25 * usa / total, total))
    assert bp.check(scenario, seed=1).verdict == "agree"


def test_excluded_atom_is_an_ordinary_value():
    posterior = bp.solve(build_scenario(GRADES, observe={"gpa": 4, "country": "india"}))
    assert posterior["record"]["other"] == 1


@pytest.mark.parametrize("evidence", [4, {"repeated": [4, 4]}])
def test_atom_excluded_by_indirect_evidence_is_an_ordinary_value(evidence):
    award = {"given": "record", "p": {"perfect": {"won": 1, "lost": 0}, "other": {"won": 0.1, "lost": 0.9}}}
    scenario = build_scenario(GRADES | {"award": award}, observe={"gpa": evidence, "award": "lost"})
    usa, india = np.array([0.25, 0.75]) / np.array([4, 10]) ** (1 if evidence == 4 else 2)
    posterior = bp.solve(scenario)
    assert posterior["country"]["usa"] == pytest.approx(usa / (usa + india))
    assert posterior.evidence_probability == pytest.approx(0.99 * 0.9 * (usa + india))
    assert bp.check(scenario, seed=1).verdict == "agree"
    draws = bp.sample(scenario, seed=1).posterior
    assert (draws["country"] == 0).mean() == pytest.approx(usa / (usa + india), abs=0.04)
    assert bp.solve(posterior.scenario.observe({"award": None}))["country"]["usa"] == 1


CAPPED_ROWS = {
    "share": "Beta(alpha=1, beta=1)",
    "kind": {"per": "row", "states": ["capped", "free"], "p": {"capped": "share"}},
    "y": {"per": "row", "given": "kind", "dist": {"capped": 5, "free": "Normal(mu=5, sigma=0.2)"}},
}


def test_atom_is_excluded_only_in_rows_with_indirect_evidence():
    z = {"per": "row", "given": "kind", "dist": {"capped": "Bernoulli(p=0)", "free": "Bernoulli(p=0.5)"}}
    rows = [{"y": 5, "z": 0}, {"y": 5, "z": 1}, {"y": 5, "z": 0}, {"y": 4.9, "z": 0}, {"y": 5, "z": 1}]
    scenario = build_scenario(CAPPED_ROWS | {"z": z}, data=rows, ask="share")
    posterior = bp.solve(scenario)
    assert posterior["share"].mean == pytest.approx(3 / 7)
    assert posterior.predict_rows([{}], ask="kind").iloc[0, 0] == pytest.approx(3 / 7)
    assert bp.check(scenario, seed=1).verdict == "agree"


def test_counted_rows_at_an_atom():
    rows = [{"y": 5, "count": 6}, {"y": 4.9, "count": 2}]
    scenario = build_scenario(CAPPED_ROWS, data=rows, row_counts="count", ask="share")
    assert bp.solve(scenario)["share"].mean == pytest.approx(7 / 10)


@pytest.mark.parametrize("function", [bp.solve, bp.sample])
def test_mutually_exclusive_atoms_are_refused(function):
    variables = {
        "side": {"p": {"left": 0.5, "right": 0.5}},
        "u": {"given": "side", "dist": {"left": 0, "right": "Normal()"}},
        "v": {"given": "side", "dist": {"left": "Normal()", "right": 0}},
    }
    with pytest.raises(bp.BayespplError, match=r"u=0, v=0 .* exclude each other"):
        function(build_scenario(variables, observe={"u": 0, "v": 0}))


def test_marginal_with_atoms():
    marginal = bp.solve(build_scenario(GRADES))["gpa"]
    assert marginal.mean == pytest.approx(0.25 * 2.02 + 0.75 * 5.05)
    assert marginal.cdf(4) - marginal.cdf(4 - 1e-9) == pytest.approx(0.0025, abs=1e-8)


def test_spike_and_slab():
    effect = {"given": "model", "dist": {"spike": "DiracDelta(c=0)", "slab": "Normal(mu=0, sigma=2)"}}
    variables = {"model": {"p": {"spike": 0.5, "slab": 0.5}}, "effect": effect, "k": "Normal(mu=effect, sigma=1)"}
    scenario, (spike, slab) = build_scenario(variables, observe={"k": 2}), stats.norm.pdf(2, 0, [1, 5**0.5])
    posterior = bp.solve(scenario)
    assert posterior["model"]["slab"] == pytest.approx(slab / (spike + slab))
    assert posterior["effect"].mean == pytest.approx(1.6 * slab / (spike + slab))
    assert bp.check(scenario, seed=1).verdict == "agree"


def test_rows_at_an_atom_inform_its_probability():
    kind = {"per": "row", "states": ["capped", "free"], "p": {"capped": "share"}}
    y = {"per": "row", "given": "kind", "dist": {"capped": 5.3, "free": "Normal(mu=m, sigma=2)"}}
    variables = {"share": "Beta(alpha=1, beta=1)", "m": "Normal(sigma=2)", "kind": kind, "y": y}
    scenario = build_scenario(variables, data=ROWS, ask=["share", "m"])
    posterior = bp.solve(scenario)
    assert (posterior["share"].mean, posterior["m"].mean) == pytest.approx((2 / 8, Y[:5].sum() / 6))
    assert bp.check(scenario, seed=1).verdict == "agree"


def test_latent_hurdle():
    scenario = build_scenario(
        {"cost": "HurdleGamma(psi=0.6, alpha=2, beta=1)", "k": "Normal(mu=cost)"}, observe={"k": 1}
    )
    mass, moment = (
        0.6 * integrate.quad(lambda x, k=k: x**k * stats.gamma.pdf(x, 2) * stats.norm.pdf(1 - x), 0, 20)[0]
        for k in (0, 1)
    )
    assert bp.solve(scenario)["cost"].mean == pytest.approx(moment / (mass + 0.4 * stats.norm.pdf(1)))
    assert bp.check(scenario, seed=1).verdict == "agree"


def test_truncation_without_mass_is_undefined():
    variables = {"on": "Bernoulli(p=0.75)", "k": "Truncated(Poisson(mu=2 * on), lower=1)"}
    scenario = build_scenario(variables)
    assert bp.check(scenario, seed=1).verdict == "agree"
    marginal = bp.solve(scenario)["k"]
    assert (marginal.undefined_probability, marginal.mean) == pytest.approx((0.25, 2 / -np.expm1(-2)))
