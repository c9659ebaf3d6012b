"""Identifies the common derivation mistake that would produce a wrong claim, by making each mistake in turn."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial

import numpy as np

from bayesppl.comparison.claim_statistics import Marginal, evaluate_claim, solve_distribution
from bayesppl.errors import BayespplError
from bayesppl.exact.hybrid.queries.named_marginals import format_distribution_call
from bayesppl.exact.posterior import Posterior
from bayesppl.exact.solver import compute_posterior
from bayesppl.spec.claims import Claim, NumberClaim
from bayesppl.spec.ir.data import Observations
from bayesppl.spec.ir.expressions import Constant
from bayesppl.spec.ir.variables import ParametricCPD
from bayesppl.spec.scenario import Scenario

MAX_SEARCH_SECONDS = 10
MAX_OMITTED_ITEMS = 30
# The rate parameter of each family that is also commonly parameterized by a scale, and the reverse.
_RATE_PARAMETERS = {"Gamma": ("beta",), "InverseGamma": ("beta",), "Exponential": ("lam", "scale")}
_FLAT_PRIORS = {(-math.inf, math.inf): "Flat()", (0, math.inf): "HalfFlat()"}
_PRIOR_IGNORED = "the prior ignored"
_RATE_AS_SCALE = "rate taken for scale"

# The name of a mistake, its description, and a function that computes the marginal to which it leads.
type Mistake = tuple[str, str, Callable[[], Marginal]]


def find_mistake(claims: Sequence[Claim], posterior: Posterior) -> str | None:
    """Return the first mistake under which all `claims`, which are about one quantity, would be correct."""
    deadline = time.monotonic() + MAX_SEARCH_SECONDS
    for name, description, compute_marginal in _iter_mistakes(claims, posterior):
        if time.monotonic() > deadline:
            break
        with suppress(BayespplError):  # The mistaken scenario may have no answer.
            marginal = compute_marginal()
            if all(evaluate_claim(claim, marginal, posterior.error).is_correct for claim in claims):
                return f"{name}: {description}"
    return None


def _iter_mistakes(claims: Sequence[Claim], posterior: Posterior) -> Iterator[Mistake]:
    key, scenario = claims[0].key, posterior.scenario
    solve_prior = cache(partial(_solve_marginal, _omit_evidence(scenario, None), key))
    observed_names = [*scenario.evidence, *(name for name in scenario.observations if _has_data(scenario, name))]
    if observed_names:
        yield "evidence left out", "it is the prior", solve_prior
        if all(isinstance(claim, NumberClaim) and claim.statistic == "state" for claim in claims):
            yield from _iter_bayes_rule_mistakes(key, posterior, solve_prior)
    for name in observed_names[:MAX_OMITTED_ITEMS] if len(observed_names) > 1 else ():
        label = scenario.format_evidence(name) if name in scenario.evidence else f"the observed values of {name}"
        solve = partial(_solve_marginal, _omit_evidence(scenario, name), key)
        yield "evidence left out", f"it is the answer without {label}", solve
    yield from _iter_update_mistakes(key, posterior)
    yield from _iter_prior_mistakes(key, scenario)


def _solve_marginal(scenario: Scenario, key: str) -> Marginal:
    return compute_posterior(scenario.asking(key))[key]


def _has_data(scenario: Scenario, name: str) -> bool:
    observations = scenario.observations[name]
    return bool(observations.partial) or not np.isnan(observations.values).all()


def _omit_evidence(scenario: Scenario, omitted_name: str | None) -> Scenario:
    """Remove the evidence on one variable, or on all if `omitted_name` is None."""
    return scenario.replace_records(
        evidence={name: item for name, item in scenario.evidence.items() if omitted_name not in (None, name)},
        observations={
            name: Observations(np.full_like(observations.values, np.nan), {})
            for name, observations in scenario.observations.items()
            if omitted_name in (None, name)
        },
    )


def _iter_bayes_rule_mistakes(key: str, posterior: Posterior, solve_prior: Callable[[], Marginal]) -> Iterator[Mistake]:
    def compute_ratios() -> dict[str, float]:
        prior = solve_prior()
        assert isinstance(prior, Mapping)
        return {state: p / prior[state] if p else 0.0 for state, p in posterior[key].items()}

    def scale_values(values: Mapping[str, float], factor: float) -> dict[str, float]:
        return {state: value * factor for state, value in values.items()}

    if posterior.log_evidence is not None:
        evidence = float(posterior.evidence_probability)
        yield (
            "the conditional reversed",
            f"it is the probability of the evidence given {key}",
            lambda: scale_values(compute_ratios(), evidence),
        )
        yield (
            "the likelihood not normalized",
            "it is prior × likelihood, not yet divided by the probability of the evidence",
            lambda: scale_values(posterior[key], evidence),
        )
    yield (
        _PRIOR_IGNORED,
        f"it is the answer if all states of {key} are equally likely beforehand",
        lambda: scale_values(ratios := compute_ratios(), 1 / sum(ratios.values())),
    )


def _iter_update_mistakes(key: str, posterior: Posterior) -> Iterator[Mistake]:
    """Yield the mistakes in writing down a closed-form posterior."""
    for update in getattr(posterior, "updates", ()):
        if update.name != key:
            continue
        for name in set(_RATE_PARAMETERS.get(update.family, ())) & update.posterior.keys():
            call = format_distribution_call(update.family, {**update.posterior, name: 1 / update.posterior[name]})
            description = f"it follows from using the posterior's {name}={update.posterior[name]:.6g} as its reciprocal"
            yield _RATE_AS_SCALE, description, partial(solve_distribution, call)
        increments = {name: value - update.prior.get(name, 0) for name, value in update.posterior.items()}
        call = format_distribution_call(update.family, increments)
        yield _PRIOR_IGNORED, f"it is {call}, without the prior's parameters added", partial(solve_distribution, call)
    marginal = posterior[key]
    if str(getattr(marginal, "closed_form", "")).startswith("Normal("):
        call = format_distribution_call("Normal", {"mu": marginal.mean, "sigma": marginal.sd**2})
        yield "variance taken for sd", f"the sd is {marginal.sd:.6g}", partial(solve_distribution, call)


def _iter_prior_mistakes(key: str, scenario: Scenario) -> Iterator[Mistake]:
    """Yield the mistakes in reading a distribution of the spec."""

    def solve_edited(path: str, value: object) -> Marginal:
        return _solve_marginal(scenario.set(path, value), key)

    for name, variable in scenario.variables.items():
        if not isinstance(variable.cpd, ParametricCPD) or variable.cpd.given:
            continue
        (distribution,) = variable.cpd.rows
        if name == key:
            low, high = distribution.support_bounds
            uniform = f"{'Discrete' * variable.is_integer}Uniform(lower={low:.17g}, upper={high:.17g})"
            flat_prior = _FLAT_PRIORS.get((low, high), uniform)
            description = f"it is the answer under a flat prior on {key}"
            yield _PRIOR_IGNORED, description, partial(solve_edited, f"{name}.dist", flat_prior)
        for parameter in _RATE_PARAMETERS.get(distribution.family, ()):
            if isinstance(argument := distribution.parameters.get(parameter), Constant) and argument.value != 1:
                description = f"it is the answer if {parameter} of {name} were {float(1 / argument.value):.6g}"
                yield _RATE_AS_SCALE, description, partial(solve_edited, f"{name}.dist.{parameter}", 1 / argument.value)
