"""Joint draws of hybrid posteriors, against closed forms and against rejection from the prior."""

import numpy as np
import pytest
from scipy import special, stats

import bayesppl as bp
from bayesppl.exact.hybrid.quadrature.rejection import RejectionSampler
from bayesppl.exact.hybrid.rules.base import EliminationRule
from bayesppl.exact.hybrid.rules.registry import discover_rules
from tests.exact.hybrid.specs import build_scenario, declare_derived, declare_per_row

DRAW_COUNT = 40_000
PRIOR_COUNT = 400_000
MIN_P_VALUE = 1e-5


def draw_spec(variables, data=None, **spec_keys):
    posterior = bp.solve(build_scenario(variables, data, **spec_keys))
    return posterior.draw_arrays(DRAW_COUNT, np.random.default_rng(1))


def assert_distributed_as(values, distribution):
    assert stats.kstest(values, distribution.cdf).pvalue > MIN_P_VALUE


def assert_same_joint(draws, prior_draws, likelihood):
    """Compare each column, and random projections of all ranks, with prior draws accepted by their likelihood."""
    rng = np.random.default_rng(2)
    is_accepted = rng.random(len(likelihood)) * likelihood.max() < likelihood
    assert is_accepted.sum() > 10_000
    expected = np.column_stack(list(prior_draws.values()))[is_accepted][:DRAW_COUNT]
    pooled = np.vstack([np.column_stack([draws[name] for name in prior_draws]), expected]).astype(float)
    ranks = stats.zscore(stats.rankdata(pooled[:, np.ptp(pooled, axis=0) > 0], axis=0))
    projections = (ranks @ rng.normal(size=(ranks.shape[1], 8))).round(9)
    for column in (*pooled.T, *projections.T):
        assert stats.ks_2samp(column[:DRAW_COUNT], column[DRAW_COUNT:], method="asymp").pvalue > MIN_P_VALUE


def test_every_rule_draws_its_variables():
    assert [rule for rule in discover_rules() if rule.draw_variables is EliminationRule.draw_variables] == []


def test_axis_is_continuous():
    # The square root hides the conjugacy: rate | y is Gamma(5, 2).
    draws = draw_spec({"rate": "Gamma(alpha=2, beta=1)", "y": "Poisson(mu=sqrt(rate * rate))"}, observe={"y": 3})
    assert len(np.unique(draws["rate"])) == DRAW_COUNT
    assert_distributed_as(draws["rate"], stats.gamma(5, scale=0.5))


# The evidence y = 0 is almost uninformative, and makes its inputs quadrature axes.
@pytest.mark.parametrize(
    ("second", "standardize"),
    [
        ("Logistic(mu=5 * a, s=0.01)", lambda a, b: (b - 5 * a) / 0.01),
        ("Logistic(mu=a * a, s=0.1)", lambda a, b: (b - a * a) / 0.1),
        ("Logistic(mu=0, s=exp(a))", lambda a, b: b / np.exp(a)),
    ],
    ids=["ridge", "banana", "funnel"],
)
def test_two_dependent_axes(second, standardize):
    variables = {"a": "Normal(mu=0, sigma=1)", "b": second, "y": "Cauchy(alpha=logistic(a + b), beta=1e6)"}
    draws = draw_spec(variables, observe={"y": 0}, ask=["a"])
    residuals = standardize(draws["a"], draws["b"])
    assert_distributed_as(draws["a"], stats.norm)
    assert_distributed_as(residuals, stats.logistic)
    assert_distributed_as((special.ndtri(special.expit(residuals)) + draws["a"]) / np.sqrt(2), stats.norm)


def test_evidence_on_a_derived_value():
    uniform = "Uniform(lower=-1, upper=1)"
    variables = {"a": uniform, "b": uniform, "inside": declare_derived("a * a + b * b < 1")}
    draws = draw_spec(variables, observe={"inside": "yes"}, ask=["a"])
    squared_radius = draws["a"] ** 2 + draws["b"] ** 2
    assert squared_radius.max() < 1
    assert_distributed_as(squared_radius, stats.uniform)


def test_multimodal_axes():
    rng = np.random.default_rng(3)
    a, b = rng.logistic(size=(2, PRIOR_COUNT))
    variables = {"a": "Logistic(mu=0, s=1)", "b": "Logistic(mu=a, s=1)", "y": "Normal(mu=b * b, sigma=0.5)"}
    draws = draw_spec(variables, observe={"y": 4}, ask=["a"])
    assert_same_joint(draws, {"a": a, "b": a + b}, stats.norm.pdf(4, (a + b) ** 2, 0.5))


def test_three_axes():
    rng = np.random.default_rng(4)
    a, b, c = rng.logistic(size=(3, PRIOR_COUNT))
    variables = dict.fromkeys("abc", "Logistic(mu=0, s=1)") | {"y": "Normal(mu=a + b - c, sigma=0.5)"}
    draws = draw_spec(variables, observe={"y": 1}, ask=["a"])
    draws["sum"] = draws["a"] + draws["b"] - draws["c"]
    assert_same_joint(draws, {"a": a, "b": b, "c": c, "sum": a + b - c}, stats.norm.pdf(1, a + b - c, 0.5))


def test_state_space_with_forecast_and_unknown_scale():
    rng = np.random.default_rng(5)
    scale, drift = np.abs(rng.normal(size=PRIOR_COUNT)), rng.normal(size=PRIOR_COUNT)
    steps = drift[:, None] + scale[:, None] * rng.normal(size=(PRIOR_COUNT, 5))
    steps[:, 0] = rng.normal(size=PRIOR_COUNT)
    x = steps.cumsum(axis=1)
    y = x + rng.normal(size=x.shape)
    y[:, [0, 2]] = 0.5, 1.5
    variables = {
        "scale": "HalfNormal(sigma=1)",
        "drift": "Normal(mu=0, sigma=1)",
        "x": declare_per_row("Normal(mu=previous(x) + drift, sigma=scale)") | {"first": "Normal(mu=0, sigma=1)"},
        "y": declare_per_row("Normal(mu=x, sigma=1)"),
    }
    draws = draw_spec(variables, {"y": [0.5, None, 1.5, None, None]})
    likelihood = stats.norm.pdf([0.5, 1.5], x[:, [0, 2]]).prod(axis=1)
    assert_same_joint(draws, {"scale": scale, "drift": drift, "x": x, "y": y}, likelihood)


def test_hidden_markov_chain_with_unknown_transition():
    rng = np.random.default_rng(6)
    stay = rng.beta(3, 2, PRIOR_COUNT)
    switches = rng.random((PRIOR_COUNT, 7)) > np.column_stack([np.full(PRIOR_COUNT, 0.7), *[stay] * 6])
    z = switches.cumsum(axis=1) % 2
    observed = [0.2, 1.1, -0.3, 0.9, 1.4]
    chain = {"per": "row", "given": "previous z", "first": {"a": 0.7, "b": 0.3}}
    variables = {
        "stay": "Beta(alpha=3, beta=2)",
        "z": chain | {"p": {"a": {"a": "stay", "b": "1 - stay"}, "b": {"a": "1 - stay", "b": "stay"}}},
        "y": declare_per_row("Normal(mu=z == 'b', sigma=1)"),
    }
    draws = draw_spec(variables, {"y": [*observed, None, None]}, ask=["stay"])
    assert_same_joint(draws, {"stay": stay, "z": z}, stats.norm.pdf(observed, z[:, :5]).prod(axis=1))


@pytest.mark.parametrize("is_nested", [False, True])
def test_mixture_labels(is_nested):
    rng = np.random.default_rng(7)
    shift, observed = rng.logistic(size=PRIOR_COUNT), [0.5, 2.0, 0.5]
    z = rng.random((PRIOR_COUNT, 3)) < 0.4
    k = rng.binomial(2, 0.2 + 0.5 * z) * is_nested
    variables = {"shift": "Logistic(mu=0, s=1)", "z": declare_per_row("Bernoulli(p=0.4)")}
    variables["k"] = declare_per_row("Binomial(n=2, p=0.2 + 0.5 * z)") if is_nested else {"per": "row", "is": "0 * z"}
    variables["y"] = declare_per_row("Normal(mu=shift * z + k, sigma=1.5)")
    draws = draw_spec(variables, {"y": observed}, ask=["shift"])
    likelihood = stats.norm.pdf(observed, shift[:, None] * z + k, 1.5).prod(axis=1)
    assert_same_joint(draws, {"shift": shift, "z": z, "k": k}, likelihood)


def test_counts_with_set_evidence():
    rng = np.random.default_rng(8)
    n = rng.poisson(4, PRIOR_COUNT)
    k, extra = rng.binomial(n, 0.5), rng.poisson(1 + n)
    variables = {
        "n": "Poisson(mu=4)",
        "k": "Binomial(n=n, p=0.5)",
        "extra": "Poisson(mu=1 + n)",
        "y": "Normal(mu=k, sigma=1)",
    }
    draws = draw_spec(variables, observe={"y": 2.5, "extra": {"one_of": [3, 5, 6]}})
    assert (draws["k"] <= draws["n"]).all()
    assert draws["n"].dtype == np.int64
    assert_same_joint(draws, {"n": n, "k": k, "extra": extra}, stats.norm.pdf(2.5, k) * np.isin(extra, [3, 5, 6]))


def test_censored_values_and_predictions():
    variables = {"rate": "Gamma(alpha=2, beta=1)", "time": declare_per_row("Exponential(lam=rate)")}
    draws = draw_spec(variables, {"time": [1.0, ">2", None]})
    rate, time = draws["rate"], draws["time"]
    assert (time[:, 0] == 1).all()
    assert_distributed_as(rate, stats.gamma(3, scale=1 / 4))
    assert_distributed_as((time[:, 1] - 2) * rate, stats.expon)
    assert_distributed_as(time[:, 2] * rate, stats.expon)


@pytest.mark.parametrize("evidence", ["x", {"repeated": {"x": 2}}])
def test_dirichlet_tables(evidence):
    rng = np.random.default_rng(9)
    table = rng.dirichlet([1, 1, 1], (PRIOR_COUNT, 2))
    cause = (rng.random(PRIOR_COUNT) > 0.3).astype(int)
    variables = {
        "cause": {"p": {"a": 0.3, "b": 0.7}},
        "effect": {"states": ["x", "y", "z"], "given": "cause", "dirichlet": 1},
    }
    draws = draw_spec(variables, observe={"effect": evidence})
    assert draws["effect.p"].shape == (DRAW_COUNT, 2, 3)
    draws["effect.p"] = draws["effect.p"].reshape(DRAW_COUNT, -1)
    likelihood = table[np.arange(PRIOR_COUNT), cause, 0] ** (1 if evidence == "x" else 2)
    assert_same_joint(draws, {"cause": cause, "effect.p": table.reshape(PRIOR_COUNT, -1)}, likelihood)


def test_rejection_refuses_a_proposal_that_misses_mass():
    def draw_proposals(count, rng):
        return rng.random((count, 1)), np.zeros(count)

    def compute_log_density(points):
        return stats.uniform(0, 1.01).logpdf(points[:, 0])

    assert RejectionSampler(draw_proposals, compute_log_density, 0.0).draw_points(10, np.random.default_rng(0)) is None


def test_invalid_parameters_give_nan_in_all_descendants():
    variables = {
        "rate": "Normal(mu=1, sigma=1)",
        "count": "Poisson(mu=rate)",
        "many": declare_derived("count > 2"),
        "label": {"given": "many", "p": {"yes": {"a": 0.9, "b": 0.1}, "no": {"a": 0.2, "b": 0.8}}},
    }
    draws = draw_spec(variables, ask=["rate"])
    assert_distributed_as(draws["rate"], stats.norm(1))
    for name in ("count", "many", "label"):
        assert (np.isnan(draws[name]) == (draws["rate"] < 0)).all()


@pytest.mark.parametrize("declaration", [{}, {"per": "row"}])
def test_sparse_dirichlet_has_no_point_mass_at_zero(declaration):
    variables = {"w": {"dist": "Dirichlet(a=[7, 0.005, 0.005])", **declaration}, "y": declare_per_row("Normal()")}
    posterior = bp.solve(build_scenario(variables, {"y": [0.0, 1.0]}))
    draws = posterior.draw_arrays(DRAW_COUNT, np.random.default_rng(0), ["w"])["w"].reshape(-1, 3)
    for threshold in (1e-200, 1e-20):
        expected = stats.beta.cdf(threshold, 0.005, 7.005)
        assert (draws[:, 1:] < threshold).mean(axis=0) == pytest.approx([expected] * 2, abs=0.01)
