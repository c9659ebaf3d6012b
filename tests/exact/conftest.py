import pytest

from bayesppl.exact.contraction import sum_product


@pytest.fixture(scope="module", params=["numpy", "numba"])
def backend(request):
    """Force each contraction back end in turn; by default the choice depends on earlier work in the process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sum_product, "should_use_numba", lambda *_, **__: request.param == "numba")
        yield request.param
