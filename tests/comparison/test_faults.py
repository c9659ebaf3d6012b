"""A seeded slice of the fault suite in benchmarks/faults.py."""

import pytest

from tests.comparison import fault_models
from tests.comparison.faults import FAULTS, run_sampler

# These faults change a rare event, so they need the full number of draws.
RARE_FAULT_MODELS = (
    fault_models.sample_rare_states,
    fault_models.sample_asked_rare_state,
    fault_models.sample_uniform_count,
    fault_models.sample_normal,
    fault_models.sample_student,
)
TWIN_MODELS = ("gibbs", "product", "ab_test", "derived", "thinning", "large_count", "parity", "importance", "mixture")


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_fault_is_diagnosed(fault):
    shape = (4, 85_000 if fault.model in RARE_FAULT_MODELS else 8_000)
    verdict, cause = run_sampler(fault.model, fault.sample, 1, shape=shape)
    assert cause == fault.cause
    assert verdict == {"error": "error", "unvisited": "inconclusive", "rare": "inconclusive"}.get(cause, "disagree")


@pytest.mark.parametrize("name", TWIN_MODELS)
def test_correct_twin_agrees(name):
    model = getattr(fault_models, f"sample_{name}")
    assert run_sampler(model, model.sample, 1, is_sequential=True) == ("agree", "")
