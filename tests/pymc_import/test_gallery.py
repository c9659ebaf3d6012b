import pytest

import bayesppl as bp
from tests.pymc_import.gallery_models import build_model


@pytest.mark.parametrize("name", ["sprinkler", "custom_likelihood", "mediation", "dirichlet_multinomial"])
def test_gallery_model_agrees_with_its_own_draws(name):
    assert bp.check(build_model(name), seed=1, tolerance=0.05).verdict == "agree"
