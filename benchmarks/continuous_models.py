"""The models of `benchmarks.continuous`: simulated data, the spec, and the peers' parameterizations.

A peer's model is written once against `backend`, which is PyMC or NumPyro. It is non-centered where the data constrain
the effects weakly, and its discrete variables are marginalized by hand.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit

WIDE, HALF = "Normal(mu=0, sigma=5)", "HalfNormal(sigma=1)"


class BenchmarkModel(NamedTuple):
    """`variables` and `columns` make the spec. `build_peer(backend)` returns the same variables by name."""

    variables: dict
    columns: dict
    build_peer: Callable


def _define_rows(distribution, **options):
    return {"per": "row", "dist": distribution, **options}


def _simulate_regression(rng, row_count, column_count, likelihood):
    design = rng.normal(size=(row_count, column_count))
    design[:, 0] = 1
    predictor = design @ rng.normal(0, 0.4, column_count)
    variables = {f"b{k}": {"dist": WIDE} for k in range(column_count)}
    formula = " + ".join(["b0", *(f"b{k} * x{k}" for k in range(1, column_count))])
    y, distribution, priors = {
        "logistic": (rng.binomial(1, expit(predictor)), f"Bernoulli(p=logistic({formula}))", {}),
        "normal": (rng.normal(predictor), f"Normal(mu={formula}, sigma=s)", {"s": HALF}),
        "student": (
            predictor + rng.standard_t(4, row_count),
            f"StudentT(nu=nu, mu={formula}, sigma=s)",
            {"s": HALF, "nu": "Gamma(alpha=2, beta=0.1)"},
        ),
        "counts": (
            rng.negative_binomial(3, 3 / (3 + np.exp(predictor))),
            f"NegativeBinomial(mu=exp({formula}), alpha=s)",
            {"s": "Gamma(alpha=2, beta=0.1)"},
        ),
        "gamma": (
            rng.gamma(3, np.exp(predictor) / 3),
            f"Gamma(alpha=s, beta=s * exp(-({formula})))",
            {"s": "Gamma(alpha=2, beta=0.1)"},
        ),
    }[likelihood]

    def build_peer(backend):
        slopes = backend.add_normal("b", 0, 5, column_count)
        mean, values = backend.math.dot(design, slopes), {f"b{k}": slopes[k] for k in range(column_count)}
        for name, prior in priors.items():
            values[name] = backend.add_half_normal(name, 1) if prior == HALF else backend.add_gamma(name, 2, 0.1)
        if likelihood == "logistic":
            backend.observe_bernoulli(mean, y)
        elif likelihood == "normal":
            backend.observe_normal(mean, values["s"], y)
        elif likelihood == "student":
            backend.observe_student(values["nu"], mean, values["s"], y)
        elif likelihood == "gamma":
            backend.observe_gamma(values["s"], values["s"] * backend.math.exp(-mean), y)
        else:
            backend.observe_negative_binomial(backend.math.exp(mean), values["s"], y)
        return values

    variables |= {name: {"dist": prior} for name, prior in priors.items()} | {"y": _define_rows(distribution)}
    return BenchmarkModel(variables, {f"x{k}": design[:, k] for k in range(1, column_count)} | {"y": y}, build_peer)


def _simulate_groups(rng, row_count, group_count, spread, is_poisson=False, is_centered=False):
    weights = rng.dirichlet(np.full(group_count, 2.0))
    groups = np.sort(
        np.concatenate([np.arange(group_count), rng.choice(group_count, row_count - group_count, p=weights)])
    )
    x = rng.normal(size=row_count)
    predictor = rng.normal(1, spread, group_count)[groups] + 0.5 * x
    y = rng.poisson(np.exp(predictor)) if is_poisson else rng.normal(predictor, 0.8)

    def build_peer(backend):
        mean, slope, tau = backend.add_normal("m", 0, 5), backend.add_normal("b", 0, 5), backend.add_half_normal("t", 1)
        if is_centered:
            effects = backend.add_normal("z", mean, tau, group_count)
        else:
            effects = mean + tau * backend.add_normal("z", 0, 1, group_count)
        values = {"m": mean, "b": slope, "t": tau, "a": effects}
        if is_poisson:
            backend.observe_poisson(backend.math.exp(effects[groups] + slope * x), y)
        else:
            values["s"] = backend.add_half_normal("s", 1)
            backend.observe_normal(effects[groups] + slope * x, values["s"], y)
        return values

    variables = {"m": {"dist": WIDE}, "b": {"dist": WIDE}, "t": {"dist": HALF}}
    variables |= {} if is_poisson else {"s": {"dist": HALF}}
    variables["a"] = {"per": "group", "dist": "Normal(mu=m, sigma=t)"}
    variables["y"] = _define_rows("Poisson(mu=exp(a + b * x))" if is_poisson else "Normal(mu=a + b * x, sigma=s)")
    return BenchmarkModel(variables, {"group": groups, "x": x, "y": y}, build_peer)


def _simulate_item_response(rng, person_count=150, item_count=24):
    persons, items = np.indices((person_count, item_count)).reshape(2, -1)
    y = rng.binomial(1, expit(rng.normal(size=person_count)[persons] - rng.normal(size=item_count)[items]))

    def build_peer(backend):
        tau, difficulty = backend.add_half_normal("t", 1), backend.add_normal("d", 0, 2, item_count)
        ability = backend.add_normal("z", 0, tau, person_count)
        backend.observe_bernoulli(ability[persons] - difficulty[items], y)
        return {"t": tau, "a": ability, "d": difficulty}

    variables = {
        "t": {"dist": HALF},
        "a": {"per": "person", "dist": "Normal(mu=0, sigma=t)"},
        "d": {"per": "item", "dist": "Normal(mu=0, sigma=2)"},
        "y": _define_rows("Bernoulli(p=logistic(a - d))"),
    }
    return BenchmarkModel(variables, {"person": persons, "item": items, "y": y}, build_peer)


def _simulate_crossed_effects(rng, row_count=3_000, subject_count=80, site_count=30):
    subjects, sites = (np.arange(row_count) % count for count in (subject_count, site_count))
    sites[site_count:], x = rng.permutation(sites[site_count:]), rng.normal(size=row_count)
    predictor = 0.4 * x - 0.5 + rng.normal(0, 0.6, subject_count)[subjects] + rng.normal(0, 0.3, site_count)[sites]
    y = rng.binomial(1, expit(predictor))

    def build_peer(backend):
        values = {name: backend.add_normal(name, 0, 5) for name in "mb"}
        values |= {name: backend.add_half_normal(name, 1) for name in "st"}
        values["u"] = values["s"] * backend.add_normal("zu", 0, 1, subject_count)
        values["v"] = values["t"] * backend.add_normal("zv", 0, 1, site_count)
        backend.observe_bernoulli(values["m"] + values["b"] * x + values["u"][subjects] + values["v"][sites], y)
        return values

    variables = {"m": {"dist": WIDE}, "b": {"dist": WIDE}, "s": {"dist": HALF}, "t": {"dist": HALF}} | {
        "u": {"per": "subject", "dist": "Normal(mu=0, sigma=s)"},
        "v": {"per": "site", "dist": "Normal(mu=0, sigma=t)"},
        "y": _define_rows("Bernoulli(p=logistic(m + b * x + u + v))"),
    }
    return BenchmarkModel(variables, {"subject": subjects, "site": sites, "x": x, "y": y}, build_peer)


def _simulate_growth_curve(rng, row_count=600):
    x = rng.uniform(0, 6, row_count)
    y = rng.normal(3 - 2 * np.exp(-0.6 * x), 0.4)

    def build_peer(backend):
        values = {name: backend.add_normal(name, 0, 5) for name in "ab"}
        values |= {"k": backend.add_gamma("k", 2, 2), "s": backend.add_half_normal("s", 1)}
        backend.observe_normal(values["a"] - values["b"] * backend.math.exp(-values["k"] * x), values["s"], y)
        return values

    variables = {"a": {"dist": WIDE}, "b": {"dist": WIDE}, "k": {"dist": "Gamma(alpha=2, beta=2)"}, "s": {"dist": HALF}}
    variables["y"] = _define_rows("Normal(mu=a - b * exp(-k * x), sigma=s)")
    return BenchmarkModel(variables, {"x": x, "y": y}, build_peer)


def _simulate_random_walk(rng, step_count, is_poisson=False):
    path = np.cumsum(rng.normal(0, 0.1 if is_poisson else 0.15, step_count))
    y = rng.poisson(np.exp(1 + path)) if is_poisson else rng.normal(0, np.exp(path / 2))

    def build_peer(backend):
        tau, first = backend.add_half_normal("t", 1), backend.add_normal("first", 0, 5, 1)
        steps = tau * backend.add_normal("z", 0, 1, step_count - 1)
        levels = backend.math.cumsum(backend.math.concatenate([first, steps]))
        if is_poisson:
            backend.observe_poisson(backend.math.exp(levels), y)
        else:
            backend.observe_normal(0, backend.math.exp(levels / 2), y)
        return {"t": tau, "h": levels}

    variables = {
        "t": {"dist": HALF},
        "h": _define_rows("Normal(mu=previous(h), sigma=t)", first=WIDE),
        "y": _define_rows("Poisson(mu=exp(h))" if is_poisson else "Normal(mu=0, sigma=exp(h / 2))"),
    }
    return BenchmarkModel(variables, {"y": y}, build_peer)


def _simulate_two_states(rng, row_count, is_markov):
    in_b = rng.random(row_count) < 0.4
    for row in range(1, row_count if is_markov else 0):
        in_b[row] = in_b[row - 1] ^ (rng.random() > (0.8 if in_b[row - 1] else 0.9))
    y = rng.normal(np.where(in_b, 1.5, -1.5))
    probability_names = ("p", "q") if is_markov else ("p",)

    def build_peer(backend):
        math, values = backend.math, {name: backend.add_beta(name, 2, 2) for name in probability_names}
        values |= {"low": backend.add_normal("low", -2, 0.5), "high": backend.add_normal("high", 2, 0.5)}
        values["s"] = s = backend.add_half_normal("s", 1)
        low, high = (-0.5 * ((y - values[name]) / s) ** 2 - math.log(s) for name in ("low", "high"))
        if not is_markov:
            backend.add_factor(math.logaddexp(math.log1p(-values["p"]) + low, math.log(values["p"]) + high).sum())
            return values

        def update_filter(low, high, prior, p, q):
            """One step of the scaled forward algorithm, where `prior` is the probability of state b."""
            total = (1 - prior) * low + prior * high
            return (1 - p) + (p + q - 1) * prior * high / total, total

        totals = backend.run_scan(update_filter, (math.exp(low), math.exp(high)), 0.5, (values["p"], values["q"]))
        backend.add_factor(math.log(totals).sum())
        return values

    hidden = {"p": {"b": "p"}}
    if is_markov:
        hidden = {"given": "previous z", "first": {"a": 0.5}, "p": {"a": {"a": "p"}, "b": {"b": "q"}}}
    variables = {name: {"dist": "Beta(alpha=2, beta=2)"} for name in probability_names} | {
        "low": {"dist": "Normal(mu=-2, sigma=0.5)"},
        "high": {"dist": "Normal(mu=2, sigma=0.5)"},
        "s": {"dist": HALF},
        "z": {"per": "row", "states": ["a", "b"], **hidden},
        "y": _define_rows({"a": "Normal(mu=low, sigma=s)", "b": "Normal(mu=high, sigma=s)"}, given="z"),
    }
    return BenchmarkModel(variables, {"y": y}, build_peer)


MODELS = {
    "logistic": lambda rng: _simulate_regression(rng, 1_500, 20, "logistic"),
    "student": lambda rng: _simulate_regression(rng, 8_000, 7, "student"),
    "intercepts": lambda rng: _simulate_groups(rng, 970, 70, 0.3),
    "item-response": _simulate_item_response,
    "volatility": lambda rng: _simulate_random_walk(rng, 400),
    "poisson-glmm": lambda rng: _simulate_groups(rng, 2_000, 100, 0.5, is_poisson=True, is_centered=True),
    "mixture": lambda rng: _simulate_two_states(rng, 1_000, is_markov=False),
    "hidden-markov": lambda rng: _simulate_two_states(rng, 500, is_markov=True),
    "100000-rows": lambda rng: _simulate_regression(rng, 100_000, 5, "normal"),
    "5000-parameters": lambda rng: _simulate_groups(rng, 15_000, 5_000, 0.5),
    "negative-binomial": lambda rng: _simulate_regression(rng, 2_000, 8, "counts"),
    "poisson-walk": lambda rng: _simulate_random_walk(rng, 250, is_poisson=True),
    "sparse-glmm": lambda rng: _simulate_groups(rng, 900, 300, 0.2, is_poisson=True),
}
# The sampler was not tuned on these.
HELD_OUT_MODELS = {
    "gamma-regression": lambda rng: _simulate_regression(rng, 3_000, 6, "gamma"),
    "crossed-effects": _simulate_crossed_effects,
    "growth-curve": _simulate_growth_curve,
}
