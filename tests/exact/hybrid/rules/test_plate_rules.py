"""Group effects and per-site counts, against brute-force integration on dense grids."""

import numpy as np
import pytest
from scipy import special, stats

import bayesppl as bp
from tests.exact.hybrid.specs import declare_per_row, solve_spec

COUNTS = np.array([[0, 0, 0], [2, 3, 1], [1, 1, 0], [9, 7, 8], [0, 0, 0], [4, 2, 5]])
DATA = {"g": np.repeat(list("abcdef"), 3), "y": COUNTS.ravel()}
EFFECTS = 4 * np.sinh(np.linspace(-4.5, 3, 12_501))


class GridReference:
    """The posterior of one hyperparameter and the group effects, from densities (hyperparameter, group, effect)."""

    def __init__(self, hyperparameters, prior_masses, effects, masses):
        self.effects, integrals = effects, masses.sum(axis=-1)
        joint = prior_masses * integrals.prod(axis=1)
        self.log_evidence, self.mean = np.log(joint.sum()), np.average(hyperparameters, weights=joint)
        self.masses = np.average(masses / integrals[..., None], axis=0, weights=joint)

    def compute_cdf(self, group, x):
        return np.interp(x, self.effects, np.cumsum(self.masses[group]) - self.masses[group] / 2)


def build_reference(prior, likelihoods, effects=EFFECTS):
    """The hyperparameter is Uniform(0.5, 3), and `prior` maps it to the distribution of the effects."""
    nodes, weights = np.polynomial.legendre.leggauss(24)
    scales = 1.75 + 1.25 * nodes
    masses = prior(scales[:, None, None]).pdf(effects) * likelihoods * np.gradient(effects)
    return GridReference(scales, weights / 2, effects, masses)


def solve_glmm(effect, outcome, data=DATA, **variables):
    hierarchy = {"s": "Uniform(lower=0.5, upper=3)", "b": {"per": "g", "dist": effect}, "y": declare_per_row(outcome)}
    return solve_spec(hierarchy | variables, data, ask=["s"])


def compute_likelihoods(densities):
    return densities(COUNTS[..., None]).prod(axis=1)


POISSON = compute_likelihoods(lambda y: stats.poisson.pmf(y, np.exp(EFFECTS)))
POSITIVE_EFFECTS = np.exp(np.linspace(-60, 5, 13001))


@pytest.mark.parametrize(
    ("effect", "outcome", "reference"),
    [
        ("Normal(sigma=s)", "Poisson(mu=exp(b))", lambda: build_reference(lambda s: stats.norm(0, s), POISSON)),
        (
            "StudentT(nu=8, sigma=s)",
            "Binomial(n=9, logit_p=b)",
            lambda: build_reference(
                lambda s: stats.t(8, 0, s), compute_likelihoods(lambda y: stats.binom.pmf(y, 9, special.expit(EFFECTS)))
            ),
        ),
        (
            "Normal(sigma=s)",
            "Normal(mu=b * b * b - 3 * b, sigma=2)",
            lambda: build_reference(
                lambda s: stats.norm(0, s),
                compute_likelihoods(lambda y: stats.norm.pdf(y, EFFECTS**3 - 3 * EFFECTS, 2)),
            ),
        ),
        (
            "Weibull(alpha=s, beta=2)",
            "Poisson(mu=b)",
            lambda: build_reference(
                lambda s: stats.weibull_min(s, scale=2),
                compute_likelihoods(lambda y: stats.poisson.pmf(y, POSITIVE_EFFECTS)),
                POSITIVE_EFFECTS,
            ),
        ),
    ],
    ids=["log-concave", "heavy tails", "several modes", "positive effects"],
)
def test_group_effects_match_brute_force(effect, outcome, reference):
    posterior, expected = solve_glmm(effect, outcome), reference()
    assert "one integral for each element of b" in posterior.method
    for group, label in [(0, "a"), (3, "d")]:
        marginal, levels = posterior[f"b[{label}]"], np.array([0.02, 0.3, 0.6, 0.97])
        quantiles = marginal.quantile(levels)
        assert expected.compute_cdf(group, quantiles) == pytest.approx(levels, abs=posterior.error + 1e-4)
        mean = expected.masses[group] @ expected.effects
        sd = np.sqrt(expected.masses[group] @ (expected.effects - mean) ** 2)
        assert (marginal.mean, marginal.sd) == pytest.approx((mean, sd), abs=(5 * posterior.error + 1e-4) * sd)
    assert posterior.error < 3e-3
    assert posterior.log_evidence == pytest.approx(expected.log_evidence, abs=posterior.error + 2e-4)
    assert posterior["s"].mean == pytest.approx(expected.mean, abs=2 * posterior.error + 1e-4)


def test_effects_with_a_kink_use_cubature():
    posterior = solve_glmm(
        "Laplace(mu=0, b=s)", "Poisson(mu=exp(b))", {key: column[:9] for key, column in DATA.items()}
    )
    assert posterior.method == "cubature over s, b"
    expected = build_reference(lambda s: stats.laplace(0, s), POISSON[:3])
    assert posterior["b[a]"].cdf(-2) == pytest.approx(expected.compute_cdf(0, -2), abs=posterior.error)
    assert posterior.log_evidence == pytest.approx(expected.log_evidence, abs=posterior.error)


def test_derived_quantities_predictions_and_draws():
    data = {"g": [*DATA["g"], "d"], "y": [*DATA["y"], None]}
    rate = {"per": "g", "is": "exp(-b)"}
    posterior = solve_glmm("Normal(sigma=s)", "Poisson(mu=exp(b))", data, rate=rate)
    expected = build_reference(lambda s: stats.norm(0, s), POISSON)
    assert posterior["rate[b]"].cdf(0.5) == pytest.approx(1 - expected.compute_cdf(1, np.log(2)), abs=1e-4)
    prediction = list(posterior["y"].values())[-1]
    assert prediction.cdf(6) == pytest.approx(expected.masses[3] @ stats.poisson.cdf(6, np.exp(EFFECTS)), abs=1e-5)
    draws = posterior.draw_arrays(4000, np.random.default_rng(1))["b"]
    assert stats.kstest(draws[:, 0], lambda x: expected.compute_cdf(0, x)).pvalue > 1e-4


def test_vanishing_scale_is_a_point_mass():
    variables = {
        "m": "Normal(mu=1, sigma=1)",
        "b": {"per": "g", "dist": "Normal(mu=m, sigma=1e-20)"},
        "y": declare_per_row("Poisson(mu=exp(b))"),
    }
    joint = stats.norm.pdf(EFFECTS, 1) * POISSON.prod(axis=0) * np.gradient(EFFECTS)
    assert solve_spec(variables, DATA, ask=["m"]).log_evidence == pytest.approx(np.log(joint.sum()), abs=1e-4)


N_MIXTURE = {"N": {"per": "g", "dist": "Poisson(mu=m)"}, "y": declare_per_row("Binomial(n=N, p=0.3)")}


def test_site_counts_match_brute_force():
    means, counts = np.linspace(0.05, 40, 800), np.arange(200)
    masses = stats.poisson.pmf(counts, means[:, None, None]) * compute_likelihoods(
        lambda y: stats.binom.pmf(y, counts, 0.3)
    )
    expected = GridReference(means, stats.lognorm.pdf(means, 1, scale=np.e) * 0.05, counts, masses)
    posterior = solve_spec({"m": "LogNormal(mu=1, sigma=1)", **N_MIXTURE}, DATA)
    assert (posterior.log_evidence, posterior["m"].mean) == pytest.approx((expected.log_evidence, expected.mean))
    assert posterior["N[d]"].mean == pytest.approx(expected.masses[3] @ counts, rel=1e-6)
    assert posterior["N[d]"].cdf(18) == pytest.approx(expected.masses[3, :19].sum(), abs=1e-6)
    draws = posterior.draw_arrays(4000, np.random.default_rng(1))["N"]
    assert draws[:, 3].mean() == pytest.approx(posterior["N[d]"].mean, abs=4 * posterior["N[d]"].sd / np.sqrt(4000))


def test_site_counts_beyond_the_term_limit_are_refused(monkeypatch):
    monkeypatch.setattr("bayesppl.exact.hybrid.rules.plate_sum._MAX_TERM_COUNT", 64)
    variables = N_MIXTURE | {"m": "Gamma(alpha=400, beta=4)", "y": declare_per_row("Binomial(n=N, p=0.03)")}
    with pytest.raises(bp.NoExactAnswerError):
        solve_spec(variables, DATA, ask=["m"])
