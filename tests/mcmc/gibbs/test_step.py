"""BlockGibbs as a PyMC step method."""

import cloudpickle
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import norm

from bayesppl.errors import BayespplError, ImpossibleEvidenceError
from bayesppl.mcmc.gibbs.bulk import GibbsChains
from bayesppl.mcmc.gibbs.step import BlockGibbs
from bayesppl.mcmc.libraries import pm, pt, pytensor
from tests.mcmc.gibbs.enumeration import assert_matches_distribution, enumerate_log_probabilities

OBSERVATIONS = np.array([-1.2, 0.1, 2.0])


@pytest.fixture(autouse=True)
def disable_compilation():
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield


def run_pm_sample(model, step, draws, cores=1, tune=20):
    options = {"progressbar": False, "compute_convergence_checks": False}
    return pm.sample(
        draws, tune=tune, step=step, chains=2, cores=cores, random_seed=1, model=model, **options
    ).posterior


def run_steps(step, point, step_count):
    points = []
    for _ in range(step_count):
        point, _ = step.step(point)
        points.append(point)
    return points


def build_deterministic_or_model():
    """Return a model in which no single-site update leads from either=0 to either=1, and its supports."""
    with pm.Model() as model:
        a, b = pm.Bernoulli("a", 0.1), pm.Categorical("b", [0.7, 0.2, 0.1])
        either = pm.Bernoulli("either", pt.or_(a > 0, b > 1) * 1.0)
        pm.Bernoulli("sign", 0.1 + 0.7 * either, observed=1)
        pm.Binomial("later", 2, 0.2 + 0.3 * a)
    return model, {"a": (range(2), ()), "b": (range(3), ()), "either": (range(2), ()), "later": (range(3), ())}


@pytest.mark.parametrize(("max_cells", "thinning"), [(None, 1), (1, 8)])
def test_step_and_bulk_chains_match_enumeration(max_cells, thinning):
    model, supports = build_deterministic_or_model()
    states, log_probabilities = enumerate_log_probabilities(model, supports)
    chains = GibbsChains(model, 2, 0, max_cells)
    assert chains.is_independent == (max_cells is None)
    for draws in (
        run_pm_sample(model, BlockGibbs(max_cells=max_cells, model=model), 600 * thinning),
        chains.draw_samples(5000 * thinning),
    ):
        assert_matches_distribution(
            np.stack([np.ravel(draws[name][:, ::thinning]) for name in supports], axis=1), states, log_probabilities
        )


def test_draws_are_independent_of_core_count():
    model, supports = build_deterministic_or_model()
    serial, parallel = (run_pm_sample(model, BlockGibbs(max_cells=2, model=model), 50, cores) for cores in (1, 2))
    assert all(np.array_equal(serial[name], parallel[name]) for name in supports)
    assert not np.array_equal(serial["b"][0], serial["b"][1])


def test_mixture_alternating_with_nuts():
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.4, shape=3)
        pm.Normal("y", pm.Normal("shift", 1, 1) * z, 1, observed=OBSERVATIONS)
        step = BlockGibbs()
    shifts = np.linspace(-6, 8, 2001)[:, None]
    on, off = 0.4 * norm.pdf(OBSERVATIONS, shifts), 0.6 * norm.pdf(OBSERVATIONS)
    weights = softmax(norm.logpdf(shifts[:, 0], 1) + np.log(on + off).sum(axis=1))
    draws = run_pm_sample(model, step, 600, tune=100)
    assert [value.name for value in step.vars] == ["z"]
    assert step.is_exact
    np.testing.assert_allclose(draws["z"].mean(("chain", "draw")), weights @ (on / (on + off)), atol=0.07)
    assert float(draws["shift"].mean()) == pytest.approx(weights @ shifts[:, 0], abs=0.2)


@pytest.mark.parametrize(("max_cells", "thinning"), [(None, 1), (1, 4), (2, 3)])
def test_dynamic_tables_depend_on_point(max_cells, thinning):
    with pm.Model() as model:
        s, coupling = pm.Bernoulli("s", 0.4, shape=4), pm.Normal("coupling")
        pm.Potential("ring", coupling * pt.eq(s, s[[1, 2, 3, 0]]).sum())
    step, point = BlockGibbs(max_cells=max_cells, model=model, rng=0), {"s": np.zeros(4, int)}
    assert step.is_exact == (max_cells is None)
    for coupling in (np.array(0.7), np.array(-1.0)):
        points = run_steps(step, point | {"coupling": coupling}, 1000 * thinning)
        expected = enumerate_log_probabilities(model, {"s": (range(2), (4,))}, coupling=coupling)
        assert_matches_distribution(np.array([visited["s"] for visited in points[::thinning]]), *expected)


def test_pickled_step_resumes_from_sampling_state():
    model, supports = build_deterministic_or_model()
    step = BlockGibbs(max_cells=1, model=model, rng=0)
    restored = cloudpickle.loads(cloudpickle.dumps(step))
    point = run_steps(step, dict.fromkeys(reversed(supports), np.array(0)), 5)[-1]
    restored.sampling_state = step.sampling_state
    assert list(point) == list(reversed(supports))
    assert run_steps(restored, point, 30) == run_steps(step, point, 30)


def test_unsupported_variables_use_pymc_steps():
    with pm.Model() as model:
        a, b = pm.Bernoulli("a", 0.5), pm.Bernoulli("b", 0.5)
        count = pm.Poisson("count", 1 + a + b)
        assert [value.name for value in BlockGibbs().vars] == ["a", "b"]
        assert [value.name for value in BlockGibbs([b, count]).vars] == ["b"]
        step = BlockGibbs([count])
    assert not step.vars
    assert set(run_pm_sample(model, step, 5).data_vars) == {"a", "b", "count"}


def test_changed_data_is_extracted_again():
    with pm.Model() as model:
        pm.Normal("y", 10 * pm.Bernoulli("a", 0.5), 1, observed=pm.Data("observation", 0.0))
        step = BlockGibbs()
        pm.set_data({"observation": 10.0})
    assert run_pm_sample(model, step, 20)["a"].all()


def test_impossible_evidence_raises():
    with pm.Model():
        a = pm.Bernoulli("a", 0.5)
        pm.Bernoulli("copies", pt.stack([a, a]) * 1.0, observed=[0, 1])
        with pytest.raises(ImpossibleEvidenceError, match="no state of a"):
            BlockGibbs()


def test_infeasible_continuous_initial_value_raises():
    with pm.Model():
        pm.Uniform("y", 0, pm.Normal("top", 5) + pm.Bernoulli("a", 0.5), observed=3)
        with pytest.raises(BayespplError, match="initvals"):
            BlockGibbs().step({"top": np.array(1.0), "a": np.array(0)})


@pytest.mark.parametrize("max_cells", [0, 2.5, True, "16"])
def test_invalid_max_cells_raises(max_cells):
    with pytest.raises(BayespplError, match="max_cells"):
        BlockGibbs(max_cells=max_cells, model=build_deterministic_or_model()[0])
