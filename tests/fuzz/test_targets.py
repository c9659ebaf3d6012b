"""Smoke test of the fuzz targets with seeded mutations. It does not need atheris."""

import random

import pytest

from tests.fuzz.targets import TARGETS, run_target

pytestmark = pytest.mark.filterwarnings("error")


def mutate_seed(seed, rng):
    """Replace a random slice of `seed` with another slice of it."""
    start, source = (rng.randrange(len(seed)) for _ in range(2))
    return seed[:start] + seed[source : source + rng.randrange(8)] + seed[start + rng.randrange(8) :]


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_seeds_raise_only_bayesppl_error(tmp_path, name):
    target, rng = TARGETS[name], random.Random(0)
    seeds = target.load_seeds()
    assert seeds
    for seed in seeds:
        target.parse_input(seed, tmp_path)
    for _ in range(200):
        run_target(target, mutate_seed(rng.choice(seeds), rng), tmp_path)
