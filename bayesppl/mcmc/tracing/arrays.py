"""Arrays with named batch axes, and the operations that rearrange their elements."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesppl.mcmc.graph.errors import UnsupportedGraphError
from bayesppl.mcmc.graph.indexing import BatchedArray, Shape, apply_index, compute_index_layout, concatenate_arrays

NO_ELEMENT = -1


class BatchAxis(NamedTuple):
    """A named batch axis, over draws or over the states of a discrete variable.

    All elements of a discrete vector share one axis, as in plated enumeration.

    Attributes:
        source: What the axis enumerates.
        size: Its length.
        element_ids: For each element of the array, the element of `source` whose state the axis gives, or
            `NO_ELEMENT`. It broadcasts to the core shape, and is 0-dimensional if all elements have the same id.
    """

    source: Hashable
    size: int
    element_ids: NDArray[np.int64]


class TracedArray(NamedTuple):
    """The value of a variable. `data` has axes (*batch_axes, *core), and holds tape slots if `is_taped`."""

    data: NDArray
    batch_axes: tuple[BatchAxis, ...] = ()
    is_taped: bool = False

    @property
    def core_shape(self) -> Shape:
        return self.data.shape[len(self.batch_axes) :]

    @property
    def core_ndim(self) -> int:
        return self.data.ndim - len(self.batch_axes)

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def has_elementwise_axes(self) -> bool:
        """Whether some batch axis refers to different source elements in different elements of the array."""
        return any(axis.element_ids.ndim for axis in self.batch_axes)

    def require_unbatched(self) -> NDArray:
        """Return a value that determines a shape, and therefore must be constant."""
        if self.batch_axes or self.is_taped:
            raise UnsupportedGraphError("a shape depends on a random variable")
        return self.data


def align_arrays(operands: Sequence[TracedArray]) -> tuple[tuple[BatchAxis, ...], list[NDArray]]:
    """Return the union of the batch axes, and the data of each operand transposed to broadcast along them."""
    merged_axes, destinations = _merge_axes([operand.batch_axes for operand in operands])
    return merged_axes, [
        _move_batch_axes(operand.data, destination, len(merged_axes))
        for operand, destination in zip(operands, destinations, strict=True)
    ]


def _merge_axes(axis_groups: Sequence[Sequence[BatchAxis]]) -> tuple[tuple[BatchAxis, ...], list[list[int]]]:
    """Return the union of `axis_groups`, and the indices of each group's axes in it."""
    merged: list[BatchAxis] = []
    destinations = []
    for axes in axis_groups:
        destination: list[int] = []
        for axis in axes:
            matches = (k for k, other in enumerate(merged) if k not in destination and _are_compatible(axis, other))
            index = next(matches, len(merged))
            if index == len(merged):
                merged.append(axis)
            elif axis.element_ids is not merged[index].element_ids:
                merged[index] = axis._replace(element_ids=np.maximum(axis.element_ids, merged[index].element_ids))
            destination.append(index)
        destinations.append(destination)
    return tuple(merged), destinations


def _are_compatible(first: BatchAxis, second: BatchAxis) -> bool:
    if first.source != second.source:
        return False
    first_ids, second_ids = first.element_ids, second.element_ids
    return first_ids is second_ids or bool(((first_ids == second_ids) | (first_ids < 0) | (second_ids < 0)).all())


def _move_batch_axes(data: NDArray, destination: Sequence[int], batch_ndim: int) -> NDArray:
    """Move the leading axes of `data` to `destination`, among `batch_ndim` axes of which the others have length 1."""
    if list(destination) == list(range(batch_ndim)):
        return data
    expanded = data[(slice(None),) * len(destination) + (None,) * (batch_ndim - len(destination))]
    return np.moveaxis(expanded, range(len(destination)), destination)


def _map_element_ids(source: TracedArray, function: Callable[[NDArray], NDArray]) -> tuple[BatchAxis, ...]:
    """Return the batch axes of `source`, with `function` applied to element ids that have the core shape."""
    return tuple(
        axis._replace(element_ids=function(np.broadcast_to(axis.element_ids, source.core_shape)))
        if axis.element_ids.ndim
        else axis
        for axis in source.batch_axes
    )


def rearrange_elements(source: TracedArray, function: Callable[[NDArray], NDArray]) -> TracedArray:
    """Apply `function`, which acts on the trailing core axes only, to both the data and the element ids."""
    return TracedArray(function(source.data), _map_element_ids(source, function), source.is_taped)


def expand_core_dims(source: TracedArray, before: int, after: int = 0) -> TracedArray:
    """Insert axes of length 1 before and after the core axes."""
    return rearrange_elements(
        source, lambda array: BatchedArray(array, source.core_ndim).expand_core_dims(before, after)
    )


def broadcast_core(source: TracedArray, shape: Shape) -> TracedArray:
    """Broadcast to a core shape with the same number of axes."""
    return rearrange_elements(
        source, lambda array: np.broadcast_to(array, array.shape[: array.ndim - len(shape)] + shape)
    )


def concatenate_traced(operands: Sequence[TracedArray], core_axis: int) -> TracedArray:
    """Concatenate `operands`, of which all or none are taped, along `core_axis`."""
    operands = [operand for operand in operands if operand.core_shape[core_axis]] or operands
    lengths = [operand.core_shape[core_axis] for operand in operands]
    if max(lengths) > 1:
        offsets = np.cumsum([0, *lengths]).tolist()
        operands = [
            _pad_element_ids(operand, core_axis, offset, offsets[-1])
            for operand, offset in zip(operands, offsets, strict=False)
        ]
    axes, arrays = align_arrays(operands)
    data = concatenate_arrays([BatchedArray(array, operands[0].core_ndim) for array in arrays], core_axis)
    return TracedArray(data, axes, operands[0].is_taped)


def _pad_element_ids(operand: TracedArray, core_axis: int, offset: int, total_length: int) -> TracedArray:
    """Pad the element ids of `operand`, but not its data, to the shape of a concatenation."""
    pad_widths = [(0, 0)] * operand.core_ndim
    pad_widths[core_axis] = (offset, total_length - offset - operand.core_shape[core_axis])
    axes = _map_element_ids(operand, lambda element_ids: np.pad(element_ids, pad_widths, constant_values=NO_ELEMENT))
    return operand._replace(batch_axes=axes)


def index_traced(source: TracedArray, index: Sequence[TracedArray | slice]) -> TracedArray:
    """Compute `source[index]`. The index arrays may have batch axes, but must not be taped.

    Raises:
        UnsupportedGraphError: If a batched index selects among elements that depend on different discrete elements.
    """
    arrays = [entry for entry in index if not isinstance(entry, slice)]
    layout = compute_index_layout(index, source.core_ndim)
    index_axes, index_data = align_arrays(
        [array._replace(batch_axes=expand_core_dims(array, *layout.get_padding(array)).batch_axes) for array in arrays]
    )

    def select_elements(data: NDArray, destination: Sequence[int], batch_ndim: int) -> NDArray:
        """Index `data`, with the batch axes of the index at `destination`."""
        entries = (
            BatchedArray(
                _move_batch_axes(aligned, destination, batch_ndim) if destination else aligned, array.core_ndim
            )
            for aligned, array in zip(index_data, arrays, strict=True)
        )
        batched_index = [entry if isinstance(entry, slice) else next(entries) for entry in index]
        return np.asarray(apply_index(BatchedArray(data, source.core_ndim), batched_index))

    def select_element_ids(element_ids: NDArray) -> NDArray:
        dimensions = tuple(range(len(index_axes)))
        selected = select_elements(element_ids, dimensions, len(dimensions))
        common_ids = selected.max(axis=dimensions, keepdims=True, initial=NO_ELEMENT)
        if not ((selected == common_ids) | (selected < 0)).all():
            raise UnsupportedGraphError("a discrete index selects among the elements of another discrete variable")
        return np.asarray(common_ids).squeeze(dimensions)

    source_axes = _map_element_ids(source, select_element_ids)
    axes, (source_destination, index_destination) = _merge_axes([source_axes, index_axes])
    data = _move_batch_axes(source.data, source_destination, len(axes)) if source_axes else source.data
    return TracedArray(select_elements(data, index_destination, len(axes)), axes, source.is_taped)
