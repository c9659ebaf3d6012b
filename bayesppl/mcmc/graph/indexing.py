"""NumPy indexing and concatenation for arrays and indices with leading batch axes."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from pytensor.graph.basic import Variable
from pytensor.tensor.subtensor import BaseSubtensor, indices_from_subtensor

from bayesppl.mcmc.graph.errors import UnsupportedGraphError

type Shape = tuple[int, ...]


class IndexOperand(Protocol):
    """An array that can be an entry of an index or a bound of a slice."""

    @property
    def core_ndim(self) -> int: ...

    @property
    def dtype(self) -> np.dtype: ...

    def require_unbatched(self) -> NDArray: ...


class BatchedArray(NamedTuple):
    """An array with axes (*batch, *core). The last `core_ndim` axes are those of the PyTensor variable."""

    value: NDArray
    core_ndim: int

    @property
    def batch_shape(self) -> Shape:
        return np.shape(self.value)[: np.ndim(self.value) - self.core_ndim]

    @property
    def core_shape(self) -> Shape:
        return np.shape(self.value)[np.ndim(self.value) - self.core_ndim :]

    @property
    def dtype(self) -> np.dtype:
        return np.asarray(self.value).dtype

    def require_unbatched(self) -> NDArray:
        """Return a value that determines a shape, and therefore must not have batch axes."""
        if self.batch_shape:
            raise UnsupportedGraphError("a shape depends on a random variable")
        return self.value

    def expand_core_dims(self, before: int, after: int = 0) -> NDArray:
        """Insert axes of length 1 before and after the core axes."""
        return np.reshape(self.value, self.batch_shape + (1,) * before + self.core_shape + (1,) * after)


class IndexLayout(NamedTuple):
    """In a result with `ndim` core axes, the broadcast index arrays occupy the axes from `start` to `stop`."""

    start: int
    stop: int
    ndim: int

    def get_padding(self, entry: IndexOperand) -> tuple[int, int]:
        """Return how many axes to insert before and after those of `entry` to align it with the result."""
        return self.stop - entry.core_ndim, self.ndim - self.stop


def get_ndim(variable: Variable) -> int:
    """Return the number of core axes of `variable`, which is 0 unless it is a tensor."""
    return getattr(variable.type, "ndim", 0)


def build_index[T: IndexOperand](op: BaseSubtensor, operands: Sequence[T]) -> list[T | BatchedArray | slice]:
    """Reconstruct the index of `op` from its index operands, with boolean masks converted to integer arrays.

    Raises:
        UnsupportedGraphError: If a mask or a slice bound is batched.
    """
    index: list[T | BatchedArray | slice] = []
    for entry in indices_from_subtensor(list(operands), op.idx_list):
        if isinstance(entry, slice):
            bounds = (entry.start, entry.stop, entry.step)
            index.append(slice(*(None if bound is None else int(bound.require_unbatched()) for bound in bounds)))
        elif entry.dtype == bool:
            index += [BatchedArray(indices, 1) for indices in np.nonzero(entry.require_unbatched())]
        else:
            index.append(entry)
    return index


def compute_index_layout(index: Sequence[IndexOperand | slice], source_ndim: int) -> IndexLayout:
    """Apply NumPy's rule: the axes of adjacent index arrays stay in position, and otherwise come first."""
    ndims = {axis: entry.core_ndim for axis, entry in enumerate(index) if not isinstance(entry, slice)}
    broadcast_ndim = max(ndims.values(), default=0)
    start = min(ndims) if ndims and max(ndims) - min(ndims) < len(ndims) else 0
    return IndexLayout(start, start + broadcast_ndim, source_ndim - len(ndims) + broadcast_ndim)


def expand_index(index: Sequence[BatchedArray | slice], source_shape: Shape) -> tuple[list[NDArray], int]:
    """Convert `index` to one integer array for each source axis.

    Returns:
        The arrays, with axes that broadcast to (*batch, *result), and the number of result axes.
    """
    layout = compute_index_layout(index, len(source_shape))
    sliced_axes = iter([*range(layout.start), *range(layout.stop, layout.ndim)])
    full_index = [*index, *[slice(None)] * (len(source_shape) - len(index))]
    index_arrays: list[NDArray] = []
    for entry, length in zip(full_index, source_shape, strict=True):
        if isinstance(entry, slice):
            axis, selected = next(sliced_axes), BatchedArray(np.arange(*entry.indices(length)), 1)
            index_arrays.append(selected.expand_core_dims(axis, layout.ndim - axis - 1))
        else:
            index_arrays.append(entry.expand_core_dims(*layout.get_padding(entry)))
    return index_arrays, layout.ndim


def gather_elements(source: BatchedArray, index_arrays: Sequence[NDArray], result_ndim: int) -> NDArray:
    """Gather from each batch member of `source`, given the results of `expand_index`."""
    if all(indices.ndim <= result_ndim for indices in index_arrays):
        return np.asarray(source.value)[..., *index_arrays]  # type: ignore[arg-type]
    batch_indices = np.indices(source.batch_shape + (1,) * result_ndim, sparse=True)[: len(source.batch_shape)]
    return np.asarray(source.value)[*batch_indices, *index_arrays]


def apply_index(source: BatchedArray, index: Sequence[BatchedArray | slice]) -> NDArray:
    """Compute `source[index]` for each batch member. The result has axes (*batch, *result)."""
    arrays = [entry for entry in index if not isinstance(entry, slice)]
    if not source.batch_shape:
        if not any(array.batch_shape for array in arrays):
            return np.asarray(source.value)[*(entry if isinstance(entry, slice) else entry.value for entry in index)]
        if not any(isinstance(entry, slice) for entry in index[: len(arrays)]):
            # NumPy puts the axes of leading index arrays first, so the slices need no expansion.
            ndim = max(array.core_ndim for array in arrays)
            aligned = [
                entry if isinstance(entry, slice) else entry.expand_core_dims(ndim - entry.core_ndim) for entry in index
            ]
            return np.asarray(source.value)[tuple(aligned)]
    return gather_elements(source, *expand_index(index, source.core_shape))


def concatenate_arrays(arrays: Sequence[BatchedArray], core_axis: int) -> NDArray:
    """Broadcast the batch axes of `arrays`, and concatenate them along `core_axis`."""
    batch_shape = np.broadcast_shapes(*(array.batch_shape for array in arrays))
    values = [np.broadcast_to(array.value, batch_shape + array.core_shape) for array in arrays]
    return np.concatenate(values, axis=len(batch_shape) + core_axis)
