"""Batched indexing against NumPy's indexing of each batch member."""

import numpy as np
import pytest

from bayesppl.mcmc.graph.indexing import BatchedArray, apply_index

# In a pattern, "a" is an index array, "s" a scalar index and ":" a slice.
INDEX_SHAPES = {"a": (2, 6), "s": ()}


@pytest.mark.parametrize("pattern", ["a", ":a", "a:a", ":aa", "as", "s:a", ":sa", "s", "::", "sa:"])
@pytest.mark.parametrize(("source_batch", "index_batch"), [((2,), (2,)), ((2,), ()), ((), (2,)), ((2, 1), (3,))])
def test_apply_index_matches_numpy(pattern, source_batch, index_batch):
    rng = np.random.default_rng(0)
    source, batch_shape = rng.random((*source_batch, 3, 4, 5)), np.broadcast_shapes(source_batch, index_batch)
    index = [
        slice(1, None)
        if code == ":"
        else BatchedArray(rng.integers(-3, 3, index_batch + INDEX_SHAPES[code]), len(INDEX_SHAPES[code]))
        for code in pattern
    ]
    result = apply_index(BatchedArray(source, 3), index)

    def select_member(array, member):
        return np.broadcast_to(array.value, batch_shape + array.core_shape)[member]

    for member in np.ndindex(batch_shape):
        member_index = tuple(entry if isinstance(entry, slice) else select_member(entry, member) for entry in index)
        expected = select_member(BatchedArray(source, 3), member)[member_index]
        np.testing.assert_array_equal(select_member(BatchedArray(result, expected.ndim), member), expected)
