"""Builders of large networks with regular structure."""

import numpy as np

import bayesppl as bp
from bayesppl.spec.parser.cpt_arrays import TableEntry


def build_binary_network(get_parents, size, seed=0):
    """Build variables v0, v1, ... with states a and b and random CPTs. `get_parents` maps an index to its parents."""
    rng = np.random.default_rng(seed)
    parents = [tuple(f"v{parent}" for parent in get_parents(k)) for k in range(size)]
    return bp.Scenario.from_tables(
        TableEntry(f"v{k}", ("a", "b"), given, rng.dirichlet([2, 2], (2,) * len(given)))
        for k, given in enumerate(parents)
    )


def build_chain(size):
    return build_binary_network(lambda k: [k - 1] * (k > 0), size)


def build_star(child_count):
    return build_binary_network(lambda k: [0] * (k > 0), child_count + 1)


def build_grid(side):
    return build_binary_network(lambda k: [k - 1] * (k % side > 0) + [k - side] * (k >= side), side * side)


def build_coin_flips(flip_count, fair=0.5, biased=0.51):
    """Build a coin that is fair or biased with equal probability, and one variable for each flip."""
    table = np.array([[fair, 1 - fair], [biased, 1 - biased]])
    entries = [TableEntry(f"flip{k}", ("heads", "tails"), ("coin",), table) for k in range(flip_count)]
    return bp.Scenario.from_tables([TableEntry("coin", ("fair", "biased"), (), np.array([0.5, 0.5])), *entries])


def build_diagnosis_network(priors, symptoms, leak="0.01"):
    """Build diseases d0, d1, ... and noisy-or symptoms f0, f1, ..., each given as {disease index: strength}."""
    variables = {f"d{k}": {"states": ["yes", "no"], "p": {"yes": str(prior)}} for k, prior in enumerate(priors)}
    for k, strengths in enumerate(symptoms):
        causes = {f"d{disease}": str(strength) for disease, strength in strengths.items()}
        variables[f"f{k}"] = {"states": ["yes", "no"], "noisy_or": {"causes": causes, "leak": leak}}
    return bp.Scenario.from_dict({"variables": variables})
