"""The planted sampler faults. The tests run them on few draws, and benchmarks/faults.py runs them in full."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

import bayesppl as bp
from tests.comparison import fault_models as models

SHAPE = (4, 85_000)


class Fault(NamedTuple):
    """A faulty twin of `model`'s sampler, and the kind of cause that the report should give first."""

    name: str
    model: models.Model
    sample: Callable
    cause: str


def change_options(name, model, cause, **options):
    return Fault(name, model, partial(model.sample, **options), cause)


def change_draws(name, model, cause, **changes):
    """Return the fault that replaces each named array by `change(draws, rng)`."""

    def sample_changed(rng, shape):
        draws = model.sample(rng, shape)
        return draws | {key: change(draws, rng) for key, change in changes.items()}

    return Fault(name, model, sample_changed, cause)


def shuffle_columns(name, model, cause, *keys):
    return change_draws(name, model, cause, **{key: partial(shuffle_array, key) for key in keys})


def change_values(name, model, cause, change, key="x"):
    return change_draws(name, model, cause, **{key: lambda draws, _: change(draws[key])})


def shuffle_array(key, draws, rng):
    return rng.permuted(draws[key], axis=1)


def set_last_draw(values, value):
    values = values.copy()
    values[-1, -1] = value
    return values


def snap_to_grid(x):
    """Move each draw to the middle of its 5% quantile interval, except in the tails."""
    return np.where(np.abs(x) < 1.6448, special.ndtri((np.floor(20 * special.ndtr(x)) + 0.5) / 20), x)


def prepend_warmup(x):
    return x + np.append(np.geomspace(40, 0.01, 20), np.zeros(x.shape[1] - 20))


def sample_without_weights(rng, shape):
    return {"x": models.sample_importance.sample(rng, shape)["x"]}


def sample_misnamed_column(rng, shape):
    return {
        "slop" if key == "slope" else key: values for key, values in models.sample_regression.sample(rng, shape).items()
    }


FAULTS = (
    change_options("Gibbs updates read stale values", models.sample_gibbs, "joint", reads_stale_values=True),
    change_values("one coordinate negated", models.sample_gibbs, "joint", np.negative, "y"),
    change_values("one column lags a draw", models.sample_gibbs, "joint", lambda y: np.roll(y, 1, axis=1), "y"),
    change_options("correlation 0.5 for 0.6", models.sample_correlated, "joint", correlation=0.5),
    shuffle_columns("regression columns shuffled", models.sample_regression, "joint", "intercept", "slope", "noise"),
    shuffle_columns("noise scale updated apart", models.sample_regression, "joint", "noise"),
    Fault("asked column misspelt", models.sample_regression, sample_misnamed_column, "error"),
    change_options("c = -ab for c = ab", models.sample_product, "joint", sign=-1),
    shuffle_columns("funnel scale ignored", models.sample_funnel, "joint", "x"),
    change_draws(
        "three signs tied, pairs right",
        models.sample_independent_normals,
        "joint",
        z=lambda draws, _: np.abs(draws["z"]) * np.sign(draws["x"] * draws["y"]),
    ),
    change_draws(
        "antithetic variates across variables",
        models.sample_independent_normals,
        "joint",
        y=lambda draws, _: -draws["x"],
    ),
    change_options("one stream for both arms", models.sample_ab_test, "joint", reuses_stream=True),
    change_options("one noise for all plate elements", models.sample_hierarchy, "joint", reuses_noise=True),
    change_options("table rows not normalized", models.sample_dirichlet, "impossible", is_normalized=False),
    change_values("mixture labels swapped", models.sample_mixture, "joint", lambda z: 1 - z, "z"),
    shuffle_columns("count drawn apart from its rate", models.sample_gamma_poisson, "joint", "k"),
    shuffle_columns("dependent Bernoulli counts drawn apart", models.sample_bernoulli_pair, "joint", "b"),
    shuffle_columns("k drawn apart from n", models.sample_thinning, "impossible", "k"),
    change_draws(
        "k exceeds n in one draw",
        models.sample_thinning,
        "impossible",
        k=lambda draws, _: set_last_draw(draws["k"], draws["n"][-1, -1] + 1),
    ),
    change_draws(
        "a moving bound crossed in one draw",
        models.sample_triangle,
        "impossible",
        y=lambda draws, _: set_last_draw(draws["y"], 1.001 * draws["x"][-1, -1]),
    ),
    change_values("derived comparison negated", models.sample_derived, "impossible", np.logical_not, "positive"),
    change_values(
        "derived value stale", models.sample_derived, "impossible", lambda y: np.roll(y, 1, axis=1), "square"
    ),
    change_options("state of 0.005 never drawn", models.sample_rare_states, "unvisited", p=(0.5025, 0.4965, 0, 0.001)),
    change_options("0.001 sampled as 0.0001", models.sample_rare_states, "rare", p=(0.5005, 0.4944, 0.005, 0.0001)),
    change_options("asked 0.0003 sampled as 0.0007", models.sample_asked_rare_state, "bias", probability=0.0007),
    change_options("rare states swapped", models.sample_rare_states, "permuted", p=(0.5, 0.494, 0.001, 0.005)),
    change_values("draws above 3.2 become 1e9", models.sample_normal, "tail", lambda x: np.where(x > 3.2, 1e9, x)),
    change_values("one placeholder value", models.sample_normal, "tail", lambda x: set_last_draw(x, -999)),
    change_values("warm-up kept", models.sample_normal, "tail", prepend_warmup),
    change_values("draws clipped at 3", models.sample_normal, "unvisited", lambda x: np.clip(x, -3, 3)),
    change_values(
        "heavy tail truncated", models.sample_student, "unvisited", lambda x: np.where(np.abs(x) > 9, x / 9, x)
    ),
    change_values("values confined to a coarse grid", models.sample_normal, "bias", snap_to_grid),
    change_values("scale 3% too large", models.sample_normal, "bias", lambda x: 1.03 * x),
    change_options("Jacobian of the log omitted", models.sample_gamma, "bias", alpha=2.0),
    change_values("count always even", models.sample_large_count, "bias", lambda k: k + k % 2 * (k % 4 - 2), "k"),
    change_values("count a multiple of 5", models.sample_large_count, "bias", lambda k: (k + 2) // 5 * 5, "k"),
    change_options("upper bound exclusive", models.sample_uniform_count, "bias", upper=299),
    change_values("one value skipped", models.sample_uniform_count, "bias", lambda k: k + (k == 137), "k"),
    change_draws(
        "third coin is the parity of two", models.sample_coins, "joint", z=lambda draws, _: draws["x"] ^ draws["y"]
    ),
    change_values("parity of nine parents inverted", models.sample_parity, "joint", lambda z: 1 - z, "z"),
    shuffle_columns("sequence drawn from its marginals", models.sample_umbrella, "joint", "weather"),
    Fault("importance weights dropped", models.sample_importance, sample_without_weights, "evidence"),
    change_options("importance weights squared", models.sample_importance, "bias", weight_power=2.0),
)


def run_sampler(model, sample, seed, is_sequential=False, shape=SHAPE):
    """Return the verdict and the kind of the first cause. Both are "error" if the draws are refused."""
    scenario = model.build_scenario()
    try:
        if is_sequential:
            report = bp.check(
                scenario,
                lambda draws, seed: sample(np.random.default_rng(seed), (4, draws)),
                seed=seed,
                max_seconds=60,
                index_base=0,
            )
        else:
            report = bp.compare(scenario, sample(np.random.default_rng(seed), shape), index_base=0)
    except bp.BayespplError:
        return "error", "error"
    return report.verdict, report.causes[0].kind if report.causes else ""
