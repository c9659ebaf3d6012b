"""A quick slice of the differential test. benchmarks/differential.py runs all of it."""

import pytest

from tests.exact.hybrid.random_specs import check_spec


@pytest.mark.parametrize("seed", range(40))
def test_random_spec_matches_oracle(seed):
    outcome, description = check_spec(seed)
    assert outcome == "right", description
