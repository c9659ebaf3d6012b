"""GibbsChains: reproducibility, output layout and wide noisy-or models."""

import pickle
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import numpy as np
import pytest

from bayesppl.errors import BayespplError
from bayesppl.mcmc.gibbs import bulk
from bayesppl.mcmc.gibbs.bulk import GibbsChains, is_fully_tabulable
from bayesppl.mcmc.libraries import pm, pt


class RetryingExecutor(Executor):
    """Pickles each call and runs it twice on the same arguments, as a cluster that retries a task would."""

    def submit(self, function, *arguments):
        function, arguments = pickle.loads(pickle.dumps((function, arguments)))
        function(*arguments)
        future = Future()
        future.set_result(function(*arguments))
        return future


@pytest.fixture(scope="module")
def ring():
    with pm.Model() as model:
        s = pm.Bernoulli("s", 0.4, shape=(2, 3))
        pm.Potential("ring", pt.eq(s, s[:, [1, 2, 0]]).sum() + pt.eq(s[0], s[1]).sum())
        pm.DiscreteUniform("large", 200 + s[0, 0], 300)
    return model


@pytest.mark.parametrize("max_cells", [None, 2])
def test_draws_depend_only_on_seed(ring, max_cells, monkeypatch):
    expected = GibbsChains(ring, 3, 7, max_cells).draw_samples(5000)
    monkeypatch.setattr(bulk, "MAX_TASK_COST", 1e5)
    with ThreadPoolExecutor(3) as pool:
        for executor in (None, pool, RetryingExecutor()):
            chains = GibbsChains(ring, 3, 7, max_cells, executor)
            first, rest = chains.draw_samples(13), chains.draw_samples(4987)
            assert all(np.array_equal(np.concatenate([first[n], rest[n]], axis=1), expected[n]) for n in expected)
    assert not np.array_equal(expected["s"][0], expected["s"][1])
    assert not np.array_equal(expected["s"], GibbsChains(ring, 3, 8, max_cells).draw_samples(5000)["s"])


def test_draws_are_values_in_compact_dtype(ring):
    draws = GibbsChains(ring, 2, 0).draw_samples(3000)
    assert (draws["s"].shape, draws["large"].shape, draws["large"].dtype) == ((2, 3000, 2, 3), (2, 3000), np.int16)
    assert (draws["large"].min(), draws["large"].max()) == (200, 300)
    assert (draws["large"] >= 200 + draws["s"][..., 0, 0]).all()


def test_interrupt_leaves_chain_state_unchanged(ring, monkeypatch):
    chains, calls, continue_chain = GibbsChains(ring, 2, 0, 2), [], bulk.continue_chain

    def interrupt_second_call(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return continue_chain(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bulk, "continue_chain", interrupt_second_call)
        chains.draw_samples(100)
    np.testing.assert_array_equal(chains.draw_samples(100)["s"], GibbsChains(ring, 2, 0, 2).draw_samples(100)["s"])


@pytest.mark.parametrize("max_cells", [None, 2])
def test_wide_noisy_or_matches_closed_form(max_cells):
    prior, strengths = 0.03, np.linspace(0.2, 1, 40)
    with pm.Model() as model:
        causes = pm.Bernoulli("causes", prior, shape=40)
        pm.Bernoulli("present", 1 - pt.prod(1 - strengths * causes), observed=1)
        pm.Bernoulli("absent", 1 - pt.prod(1 - 0.5 * causes), observed=0)
        pm.Bernoulli("unobserved", 1 - pt.prod(1 - 0.25 * causes))
    chains = GibbsChains(model, 2, 0, max_cells)
    draws = chains.draw_samples(20_000)
    # The absent effect only lowers each prior. The remaining values follow from P(all causes inhibited), a product.
    probability = 0.5 * prior / (1 - 0.5 * prior)
    inhibition = 1 - probability * strengths
    evidence = 1 - inhibition.prod()
    expected_causes = probability * (1 - (1 - strengths) * inhibition.prod() / inhibition) / evidence
    expected_unobserved = (
        1 - ((1 - probability / 4) ** 40 - (1 - probability + probability * 0.75 * (1 - strengths)).prod()) / evidence
    )
    assert chains.is_independent == (max_cells is None)
    np.testing.assert_allclose(draws["causes"].mean(axis=(0, 1)), expected_causes, atol=0.008)
    assert draws["unobserved"].mean() == pytest.approx(expected_unobserved, abs=0.012)


def test_model_with_unbounded_count_is_rejected():
    with pm.Model() as model:
        a = pm.Bernoulli("a", 0.5)
        assert is_fully_tabulable(model)
        pm.Poisson("count", 1 + a)
    assert not is_fully_tabulable(model)
    with pytest.raises(BayespplError, match="cannot tabulate count"):
        GibbsChains(model, 2, 0)
