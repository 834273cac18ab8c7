"""Shape checks of collectives, and of their groups."""

from __future__ import annotations

import math

from hlopass.ir import limits
from hlopass.ir.shape import Shape
from hlopass.ir.verifier.op import Op, checks, one_or_tuple, require, require_count, require_dims


def _group_size(op: Op) -> int | None:
    """Checks the groups, and returns their size where it alone says how many devices take part."""
    iota = op.attrs.iota_collective_device_list
    groups = [group.replica_ids for group in op.attrs.replica_groups or op.attrs.collective_device_list.replica_groups]
    if iota.data:
        count = iota.num_replica_groups * iota.num_devices_per_group
        require(0 < count <= limits.MAX_DEVICES, f"its groups should hold 1 to {limits.MAX_DEVICES} devices")
        require(count == math.prod(iota.iota_reshape_dims), f"its groups need {count} devices, but list another number")
        require(min(iota.num_replica_groups, *iota.iota_reshape_dims) > 0, "its groups should have positive sizes")
        require_dims("the order of its groups' axes", iota.iota_transpose_perm, len(iota.iota_reshape_dims))
        sizes = {iota.num_devices_per_group}
    else:
        _require_devices("its groups", [device for group in groups for device in group])
        sizes = {len(group) for group in groups}
    # With a channel and without global ids, a group of replicas also spans all their partitions.
    spans_partitions = op.attrs.channel_id and not op.attrs.use_global_device_ids and op.opcode != "all-to-all"
    return (sizes.pop() or None) if len(sizes) == 1 and not spans_partitions else None


def _require_devices(name: str, devices: list[int]) -> None:
    require(len(set(devices)) == len(devices), f"{name} repeat a device")
    require(all(0 <= device < limits.MAX_DEVICES for device in devices), f"{name} name a device that is out of range")


def _dimension(op: Op) -> int:
    require_count("dimensions", op.attrs.dimensions, 1)
    for operand in op.arrays():
        require_dims("dimensions", op.attrs.dimensions, operand.rank)
    return int(op.attrs.dimensions[0])


@checks("all-reduce all-reduce-start")
def _all_reduce(op: Op) -> None:
    _group_size(op)
    op.callees(1)
    op.gives(one_or_tuple(op.arrays()))
    op.folds(0, op.operands[:1])


@checks("all-gather reduce-scatter")
def _resizing(op: Op) -> None:
    dim, size, results = _dimension(op), _group_size(op), op.shape.elements or (op.shape,)
    if op.opcode == "reduce-scatter":
        op.callees(1)
        op.folds(0, op.operands[:1])
    require(len(results) == len(op.operands), "it should have one result for each operand")
    for operand, result in zip(op.operands, results, strict=True):
        require(result.rank == operand.rank, "it should keep its operand's rank")
        op.expect("its shape", result, operand.with_dim(dim, result.dims[dim]))
        part, whole = (operand, result) if op.opcode == "all-gather" else (result, operand)
        parts = size or whole.dims[dim] // max(part.dims[dim], 1)
        require(
            part.dims[dim] * parts == whole.dims[dim],
            f"{whole} is not {size or 'a number of'} parts of {part} along dimension {dim}",
        )


@checks("all-to-all")
def _all_to_all(op: Op) -> None:
    size = _group_size(op)
    if op.attrs.dimensions:
        op.gives(op.arrays(1)[0])
        require(op.shape.dims[_dimension(op)] % (size or 1) == 0, f"its split dimension is not a multiple of {size}")
    else:
        op.arrays(size)
        op.gives(Shape.tuple_of(op.operands))


@checks("collective-permute")
def _permute(op: Op) -> None:
    _require_devices("its sources", [pair.source for pair in op.attrs.source_target_pairs])
    _require_devices("its targets", [pair.target for pair in op.attrs.source_target_pairs])
    if not op.attrs.dynamic_slice_sizes:  # the in-place form has a buffer and indices too
        op.gives(one_or_tuple(op.arrays()))


@checks("collective-broadcast")
def _collective_broadcast(op: Op) -> None:
    _group_size(op)
    op.arrays()
