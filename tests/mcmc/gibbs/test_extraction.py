"""Extracted factor graphs, against PyMC's own evaluation of the log-probability in every state."""

import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import poisson

from bayesppl.errors import BayespplError
from bayesppl.mcmc.gibbs.extraction.factor_graph import extract_factor_graph
from bayesppl.mcmc.libraries import pm, pt
from tests.mcmc.gibbs.enumeration import enumerate_log_probabilities, evaluate_factors

TABLE = np.array([[0.2, 0.8, 0.0], [0.5, 0.1, 0.4], [0.0, 0.3, 0.7]])
OBSERVATIONS = np.array([0.3, -1.0, 2.0, 0.5])


def evaluate_graph(graph, states, point):
    """Return the log-probability under `graph`, up to a constant, for each row of values in `states`."""
    dynamic_values = graph.evaluate_dynamic_terms(point) if graph.dynamic_terms else None
    indices = states - [support[0] for support in graph.supports]
    return evaluate_factors(indices, graph.factors, graph.noisy_ors, dynamic_values)


def build_scalars():
    a = pm.Categorical("a", TABLE[1])
    n = pm.DiscreteUniform("n", 2, 3 + a)
    k = pm.Binomial("k", n, pm.Deterministic("probability", (a + 1) / 5))
    pm.Poisson("y", k + 0.5, observed=2)
    pm.Potential("rule", pt.switch(pt.eq(k, n), -np.inf, 0.3 * a))


def build_counts_with_vector_bound():
    pm.Binomial("k", pm.DiscreteUniform("n", 1, 3, shape=2), 0.4)


def build_observed_parent_and_data():
    a = pm.Categorical("a", TABLE[1], observed=1)
    b = pm.Categorical("b", pm.Data("table", TABLE)[a])
    pm.Normal("y", b, 1, observed=pm.Data("observations", OBSERVATIONS))


def build_invalid_parameter_in_one_state():
    a = pm.DiscreteUniform("a", -1, 2)
    pm.Normal("y", 0, a, observed=0.4)


def build_invalid_parameter_in_one_element():
    z = pm.Categorical("z", TABLE[1], shape=3)
    pm.Normal("y", 0, z + np.array([0, 1, 0]), observed=OBSERVATIONS[:3])


def build_mixture():
    weights, means = pm.Dirichlet("weights", np.ones(2)), pm.Normal("means", shape=2)
    z = pm.Categorical("z", weights, shape=4)
    pm.Normal("y", means[z], pm.HalfNormal("scales", shape=2)[z], observed=OBSERVATIONS)


def build_censored_mixture():
    z = pm.Bernoulli("z", 0.3, shape=4)
    scales = pm.HalfNormal("scales", shape=2)
    pm.Censored("y", pm.Normal.dist(z, scales[z]), lower=-1, upper=None, observed=OBSERVATIONS)


def build_markov_chain():
    def compute_logp(value, length, table):
        return pt.concatenate([pt.log(table[1, value[:1]]), pt.log(table[value[:-1], value[1:]])])

    z = pm.CustomDist("z", np.zeros(4), TABLE, logp=compute_logp, signature="(t),(k,k)->(t)", dtype="int64")
    z.owner.op.finite_support = range(3)
    pm.Normal("y", z, 1, observed=OBSERVATIONS)


def build_lattice():
    s = 2 * pm.Bernoulli("s", 0.4, shape=(2, 3)) - 1
    energy = (s[:-1] * s[1:]).sum() + 2 * pt.sum(s[:, :-1] * s[:, 1:]) - pt.sum(s * np.arange(3)) / 7
    pm.Potential("field", -pm.Normal("beta", 0.5) * energy)


def build_groups_and_softmax():
    g, cause = pm.Categorical("g", TABLE[1], shape=2), pm.Bernoulli("cause", 0.5)
    logits = pt.as_tensor(TABLE)[g[[0, 1, 1, 0]]] * (1 + cause)
    pm.Categorical("y", logit_p=logits, observed=[0, 2, 1, 1])


def build_assignment_and_mask():
    z = pm.Bernoulli("z", 0.3, shape=3)
    combined = pt.set_subtensor(pt.ones(4)[[3, 0]], z[:2]) + pt.inc_subtensor(pt.zeros(4)[1:], z)
    pm.Normal("y", combined[OBSERVATIONS > 0], 1, observed=OBSERVATIONS[:3])


def build_dynamic_index():
    z = pm.Bernoulli("z", 0.3, shape=3)
    pm.Normal("y", z[pt.argmax(pm.Normal("scores", shape=3))], 1, observed=0.8)


def build_state_dependent_bounds():
    a = pm.Bernoulli("a", 0.3)
    pm.Normal("y", pm.Uniform("x", 0, 1 + a), 1, observed=1.2)


def build_change_point():
    tau, rates = pm.DiscreteUniform("tau", -1, 6), pm.Exponential("rates", 1, shape=2)
    rows = np.array([3, 0, 1, 4, 4, 2])
    pm.Poisson("y", pt.switch(tau >= rows, rates[0], rates[1]), observed=[0, 4, 5, 1, 0, 3])
    pm.Normal("w", pt.switch(pt.lt(rows, 5 - tau), rates[0], 0), 1, observed=np.arange(6))
    pm.Normal("v", pt.gt(tau, rows) * tau, 1, observed=np.arange(6))


def build_noisy_or():
    causes, strengths = pt.stack([pm.Bernoulli(f"c{k}", 0.2) for k in range(8)]), np.linspace(0.1, 1, 8)
    pm.Bernoulli("hidden", 1 - 0.9 * pt.prod(1 - strengths * causes))


def build_nonlinear_product():
    causes = pm.Bernoulli("causes", 0.2, shape=5)
    pm.Bernoulli("y", (1 - 0.9 * pt.prod(1 - 0.5 * causes)) ** 2, observed=1)


@pytest.mark.parametrize(
    ("build_variables", "max_scope_size", "noisy_or_count"),
    [
        (build_scalars, 3, 0),
        (build_observed_parent_and_data, 1, 0),
        (build_invalid_parameter_in_one_state, 1, 0),
        (build_invalid_parameter_in_one_element, 1, 0),
        (build_mixture, 1, 0),
        (build_censored_mixture, 1, 0),
        (build_markov_chain, 2, 0),
        (build_lattice, 2, 0),
        (build_groups_and_softmax, 2, 0),
        (build_assignment_and_mask, 2, 0),
        (build_dynamic_index, 3, 0),
        (build_state_dependent_bounds, 1, 0),
        (build_change_point, 1, 0),
        (build_noisy_or, 1, 1),
        (build_nonlinear_product, 5, 0),
        (build_counts_with_vector_bound, 2, 0),
    ],
)
def test_factors_sum_to_log_probability(build_variables, max_scope_size, noisy_or_count):
    with pm.Model() as model:
        build_variables()
    graph, rng = extract_factor_graph(model), np.random.default_rng(0)
    assert [site.name for site in graph.sites] == [value.name for value in model.discrete_value_vars]
    assert (max(len(factor.scope) for factor in graph.factors), len(graph.noisy_ors)) == (
        max_scope_size,
        noisy_or_count,
    )
    point = {
        value.name: rng.normal(size=graph.reference_point[value.name].shape) for value in model.continuous_value_vars
    }
    states, expected = enumerate_log_probabilities(model, {s.name: (s.support, s.shape) for s in graph.sites}, **point)
    np.testing.assert_allclose(log_softmax(evaluate_graph(graph, states, point)), log_softmax(expected), 1e-6, 1e-6)


def test_long_change_point_avoids_quadratic_table():
    counts = np.random.default_rng(0).poisson(3, 30_000)
    with pm.Model() as model:
        tau, rate = pm.DiscreteUniform("tau", 0, len(counts)), pm.Exponential("rate", 1)
        pm.Poisson("y", pt.switch(np.arange(len(counts)) < tau, rate, 2.5), observed=counts)
    log_probabilities = evaluate_graph(
        extract_factor_graph(model), np.arange(len(counts) + 1)[:, None], {"rate_log__": np.log(3.0)}
    )
    np.testing.assert_allclose(
        np.diff(log_probabilities), poisson.logpmf(counts, 3) - poisson.logpmf(counts, 2.5), atol=1e-8
    )


def test_unsupported_variables_are_excluded():
    with pm.Model() as model:
        count = pm.Poisson("unbounded", 3)
        pm.Binomial("unbounded_child", count, 0.5)
        pm.Normal("a", pm.Bernoulli("dense", 0.5, shape=40) @ np.arange(40.0), 1, observed=3)
        pm.Normal("b", pt.as_tensor(OBSERVATIONS)[: pm.DiscreteUniform("length", 1, 4)].sum(), 1, observed=3)
        pm.Normal("c", pt.as_tensor(OBSERVATIONS)[pm.DiscreteUniform("out_of_bounds", 0, 4)], 1, observed=3)
        pm.Normal("d", pm.Bernoulli("sliced", 0.5, shape=9)[:count].sum(), 1, observed=3)
        pm.Normal("e", pm.Bernoulli("supported", 0.5) + count, 1, observed=3)
    assert [site.name for site in extract_factor_graph(model).sites] == ["supported"]


def test_failing_nested_parameter_check_raises():
    with pm.Model() as model:
        z, shift = pm.Bernoulli("z", 0.3, shape=4), pm.Normal("shift")
        pm.Potential("y", pt.switch(OBSERVATIONS > 0, pm.logp(pm.Normal.dist(0, 2 + shift * z), OBSERVATIONS), 0))
    with pytest.raises(BayespplError, match="cannot tabulate the log-probability of y"):
        extract_factor_graph(model).evaluate_dynamic_terms({"shift": np.array(-3.0)})
