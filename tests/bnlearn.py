"""The 24 networks of the bnlearn repository, and random evidence for them. Shared with the benchmarks."""

import importlib.util
from pathlib import Path

import numpy as np

import bayesppl as bp

NETWORK_NAMES = (
    *("asia", "cancer", "earthquake", "sachs", "survey", "alarm", "barley", "child", "insurance", "mildew", "water"),
    *("hailfinder", "hepar2", "win95pts", "andes", "diabetes", "link", "munin1", "pathfinder", "pigs"),
    *("munin", "munin2", "munin3", "munin4"),
)


def get_network_path(name, directory=None):
    """Return the path of `name`.bif.gz in `directory`, which defaults to pgmpy's example models."""
    if directory is None:
        pgmpy = importlib.util.find_spec("pgmpy")
        if pgmpy is None:
            raise SystemExit("the networks are distributed with pgmpy: install it, or pass --networks DIRECTORY")
        directory = Path(pgmpy.origin).parent / "utils" / "example_models"
    return Path(directory) / f"{name}.bif.gz"


def load_network(name, directory=None):
    return bp.load(get_network_path(name, directory))


def sample_forward(scenario, count, rng):
    """Return `{name: state indices}` by ancestral sampling of a tabular network, independently of the solver."""
    draws = {}
    for name, variable in scenario.variables.items():
        cumulative = variable.cpd.values[tuple(draws[parent] for parent in variable.parents)].cumsum(axis=-1)
        draws[name] = (rng.random((count, 1)) * cumulative[..., -1:] >= cumulative).sum(axis=-1)
    return draws


def sample_with_missing_values(scenario, names, count, missing_fraction, rng):
    """Return a categorical DataFrame in which each value is missing with probability `missing_fraction`."""
    import pandas as pd

    draws = sample_forward(scenario, count, rng)
    codes = {name: np.where(rng.random(count) < missing_fraction, -1, draws[name]) for name in names}
    return pd.DataFrame(
        {name: pd.Categorical.from_codes(codes[name], scenario.variables[name].states) for name in names}
    )


def sample_leaf_evidence(scenario, rng, count=1):
    """Return `count` evidence mappings of positive probability, each on a random half of the leaf variables."""
    parents = {parent for variable in scenario.variables.values() for parent in variable.parents}
    leaves = [name for name in scenario.variables if name not in parents]
    draws = sample_forward(scenario, count, rng)
    subsets = [rng.permutation(len(leaves))[: max(1, len(leaves) // 2)] for _ in range(count)]
    return [
        {leaves[leaf]: scenario.variables[leaves[leaf]].states[draws[leaves[leaf]][row]] for leaf in subset}
        for row, subset in enumerate(subsets)
    ]
