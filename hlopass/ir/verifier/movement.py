"""Shape checks of ops that move elements: by fixed positions, or by indices."""

from __future__ import annotations

from collections.abc import Sequence

from hlopass.ir.shape import Shape
from hlopass.ir.verifier.op import Op, checks, one_or_tuple, require, require_count, require_dims, without


@checks("broadcast")
def _broadcast(op: Op) -> None:
    (operand,), dims = op.arrays(1), op.attrs.dimensions
    op.gives(operand.with_dims(op.shape.dims))
    require_count("dimensions", dims, operand.rank)
    require_dims("dimensions", dims, op.shape.rank)
    op.operand_is(0, operand.with_dims(op.shape.dims[dim] for dim in dims))


@checks("reshape")
def _reshape(op: Op) -> None:
    (operand,) = op.arrays(1)
    op.gives(operand.with_dims(op.shape.dims))
    require(operand.size == op.shape.size, f"it has {op.shape.size} elements, but its operand has {operand.size}")


@checks("bitcast")
def _bitcast(op: Op) -> None:
    op.takes(1)


@checks("transpose")
def _transpose(op: Op) -> None:
    (operand,), dims = op.arrays(1), op.attrs.dimensions
    require_count("dimensions", dims, operand.rank)
    require_dims("dimensions", dims, operand.rank)
    op.gives(operand.with_dims(operand.dims[dim] for dim in dims))


@checks("reverse")
def _reverse(op: Op) -> None:
    op.gives(op.arrays(1)[0])
    require_dims("dimensions", op.attrs.dimensions, op.shape.rank)


@checks("slice")
def _slice(op: Op) -> None:
    (operand,), ranges = op.arrays(1), op.attrs.slice_dimensions
    require_count("slice", ranges, operand.rank)
    for size, taken in zip(operand.dims, ranges, strict=True):
        require(
            0 <= taken.start <= taken.limit <= size and taken.stride > 0,
            f"[{taken.start}:{taken.limit}:{taken.stride}] is not a slice of a dimension of size {size}",
        )
    op.gives(operand.with_dims(len(range(taken.start, taken.limit, taken.stride)) for taken in ranges))


@checks("pad")
def _pad(op: Op) -> None:
    operand, padding = op.arrays(2)[0], op.attrs.padding_config.dimensions
    op.operand_is(1, Shape(operand.dtype))
    require_count("padding", padding, operand.rank)
    require(all(dim.interior_padding >= 0 for dim in padding), "interior padding cannot be negative")
    sizes = [
        size + dim.edge_padding_low + dim.edge_padding_high + max(size - 1, 0) * dim.interior_padding
        for size, dim in zip(operand.dims, padding, strict=True)
    ]
    op.gives(operand.with_dims(sizes))


@checks("concatenate")
def _concatenate(op: Op) -> None:
    first = op.arrays()[0]
    require_count("dimensions", op.attrs.dimensions, 1)
    require_dims("dimensions", op.attrs.dimensions, first.rank)
    (dim,) = op.attrs.dimensions
    for number, operand in enumerate(op.operands):
        op.operand_is(number, first.with_dim(dim, operand.dims[dim]) if operand.rank == first.rank else first)
    op.gives(first.with_dim(dim, sum(operand.dims[dim] for operand in op.operands)))


@checks("dynamic-slice")
def _dynamic_slice(op: Op) -> None:
    operand = op.arrays()[0]
    _require_starts(op, 1)
    _require_fit("dynamic_slice_sizes", op.attrs.dynamic_slice_sizes, operand.dims)
    op.gives(operand.with_dims(op.attrs.dynamic_slice_sizes))


@checks("dynamic-update-slice")
def _dynamic_update_slice(op: Op) -> None:
    operand, update, *_ = op.arrays(at_least=2)
    _require_starts(op, 2)
    op.operand_is(1, operand.with_dims(update.dims))
    _require_fit("its update", update.dims, operand.dims)
    op.gives(operand)


def _require_starts(op: Op, first: int) -> None:
    op.takes(first + op.operands[0].rank)
    for number in range(first, len(op.operands)):
        require(op.operands[number].is_integer, f"operand {number} is an index, and should be an integer")
        op.operand_is(number, Shape(op.operands[first].dtype))


def _require_fit(name: str, block: Sequence[int], whole: Sequence[int]) -> None:
    fits = len(block) == len(whole) and all(0 <= part <= size for part, size in zip(block, whole, strict=True))
    require(fits, f"{name}, {list(block)}, should fit in {list(whole)}")


@checks("gather")
def _gather(op: Op) -> None:
    (operand, indices), numbers = op.arrays(2), op.attrs.gather_dimension_numbers
    sizes, dropped = op.attrs.gather_slice_sizes, numbers.collapsed_slice_dims + numbers.operand_batching_dims
    _require_fit("slice_sizes", sizes, operand.dims)
    require_dims("collapsed_slice_dims and operand_batching_dims", dropped, operand.rank)
    require(all(sizes[dim] <= 1 for dim in dropped), "a collapsed or batching dimension needs a slice size of 1")
    batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    batch = _index_batch(operand, indices, numbers.index_vector_dim, numbers.start_index_map, *batching)
    op.gives(operand.with_dims(_interleave("offset_dims", numbers.offset_dims, without(sizes, dropped), batch)))


@checks("scatter")
def _scatter(op: Op) -> None:
    count, numbers = len(op.arrays(at_least=3)) // 2, op.attrs.scatter_dimension_numbers
    op.takes(2 * count + 1)
    op.callees(1)
    operands, indices, update = op.operands[:count], op.operands[count], op.operands[-1]
    dropped = numbers.inserted_window_dims + numbers.input_batching_dims
    require_dims("inserted_window_dims and input_batching_dims", dropped, operands[0].rank)
    require_dims("update_window_dims", numbers.update_window_dims, update.rank)
    window = [update.dims[dim] for dim in numbers.update_window_dims]
    _require_fit("the window of its updates", window, without(operands[0].dims, dropped))
    batching = numbers.input_batching_dims, numbers.scatter_indices_batching_dims
    batch = _index_batch(
        operands[0], indices, numbers.index_vector_dim, numbers.scatter_dims_to_operand_dims, *batching
    )
    update_dims = _interleave("update_window_dims", numbers.update_window_dims, window, batch)
    for number, operand in enumerate(operands):
        op.operand_is(number, operand.with_dims(operands[0].dims))
        op.operand_is(count + 1 + number, operand.with_dims(update_dims))
    op.folds(0, operands)
    op.gives(one_or_tuple(operands))


def _index_batch(
    operand: Shape,
    indices: Shape,
    vector_dim: int,
    index_map: tuple[int, ...],
    operand_batching: tuple[int, ...],
    indices_batching: tuple[int, ...],
) -> list[int]:
    """Checks the indices of a gather or scatter, and returns the sizes of their batch dimensions."""
    require(indices.is_integer, f"its indices should be integers, not {indices.dtype}")
    require(0 <= vector_dim <= indices.rank, f"index_vector_dim should be from 0 to {indices.rank}")
    require_count("its map from indices to dimensions", index_map, (*indices.dims, 1)[vector_dim])
    require_dims("its indexed and batching dimensions", index_map + operand_batching, operand.rank)
    require_dims("the batching dimensions of its indices", indices_batching, indices.rank)
    require(vector_dim not in indices_batching, "index_vector_dim cannot be a batching dimension")
    require(
        [operand.dims[dim] for dim in operand_batching] == [indices.dims[dim] for dim in indices_batching],
        "the batching dimensions of its operand and of its indices differ in size",
    )
    return without(indices.dims, [vector_dim])


def _interleave(name: str, window_dims: Sequence[int], window: list[int], batch: list[int]) -> list[int]:
    """The sizes of `window` at `window_dims`, and those of `batch` in the other places."""
    require_count(name, window_dims, len(window))
    require_dims(name, window_dims, len(window) + len(batch))
    require(list(window_dims) == sorted(window_dims), f"{name} should be in increasing order")
    dims = list(batch)
    for dim, size in zip(window_dims, window, strict=True):
        dims.insert(dim, size)
    return dims
