"""Checks an OpSharding against the shape that it is on and the number of devices."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence

from hlopass.ir import limits, xla
from hlopass.ir.message import Message
from hlopass.ir.shape import Shape
from hlopass.ir.verifier.op import MalformedError, is_array, plural, require

_SHOWN_DEVICES = 16


def check_sharding(sharding: Message, shape: Shape) -> None:
    """Requires a sharding that suits `shape`."""
    if sharding.type != xla.enum_numbers("OpSharding.Type")["TUPLE"]:
        pairs = [(sharding, leaf) for leaf in shape.leaves]
    else:
        leaves, parts = _sharded_leaves(shape), sharding.tuple_shardings
        require(shape.is_tuple, "its sharding is a tuple, but its shape is not")
        # An empty tuple may have a sharding of its own, or none.
        leaves = leaves if len(parts) == len(leaves) else list(shape.leaves)
        require(len(parts) == len(leaves), f"its sharding has {plural(len(parts), 'element')}, not {len(leaves)}")
        pairs = list(zip(parts, leaves, strict=True))
    for part, leaf in dict.fromkeys(pairs):
        try:
            _check_leaf(part, leaf)
        except MalformedError as fault:
            raise MalformedError(f"its sharding {_describe(part)}{fault}") from None


def check_devices(sharding: Message, count: int, reason: str) -> None:
    """Requires a checked sharding to suit `count` devices. `reason` says who asks for that many."""
    for part in dict.fromkeys(sharding.tuple_shardings or (sharding,)):
        if part.type == xla.enum_numbers("OpSharding.Type")["MAXIMAL"] and part.tile_assignment_devices:
            device = part.tile_assignment_devices[0]
            require(device < count, f"its sharding names device {device}, but {reason}")
        elif (needed := device_count(part)) not in (1, count):
            raise MalformedError(f"its sharding {_describe(part)}needs {needed} devices, but {reason}")


def device_count(sharding: Message) -> int:
    """How many devices a checked sharding tiles over; 1 if it does not say."""
    if sharding.tuple_shardings:
        return max(map(device_count, set(sharding.tuple_shardings)))
    if sharding.named_sharding.data:
        return math.prod(axis.size for axis in sharding.named_sharding.mesh.axes)
    return int(math.prod(sharding.tile_assignment_dimensions))


def check_tiles(tiles: Sequence[int], devices: Sequence[int], iota: Sequence[int], order: Sequence[int]) -> None:
    """Requires each of a grid's tiles to have a device of its own, from a list or from an iota."""
    require(len(tiles) <= 2 * limits.MAX_RANK and len(iota) <= limits.MAX_RANK, "has too many dimensions")
    require(tiles and min(*tiles, *iota, 1) > 0, "should have positive sizes")
    count = math.prod(tiles)
    require(count <= limits.MAX_DEVICES, f"needs {count} devices, and the limit is {limits.MAX_DEVICES}")
    listed = math.prod(iota) if iota else len(devices)
    require(listed == count, f"has {plural(count, 'tile')}, but {plural(listed, 'device')}")
    require(sorted(order) == list(range(len(iota))), "should name each dimension once in its T(...)")
    for device, times in collections.Counter(devices).items():
        if times > 1:
            raise MalformedError(f"repeats device {device}")
        if not 0 <= device < count:
            raise MalformedError(f"names device {device}, but its {count} devices are 0 to {count - 1}")


def _sharded_leaves(shape: Shape) -> list[Shape]:
    return [leaf for element in shape.elements for leaf in _sharded_leaves(element)] if shape.elements else [shape]


@functools.lru_cache(maxsize=4096)
def _check_leaf(sharding: Message, shape: Shape) -> None:
    kinds = xla.enum_numbers("OpSharding.Type")
    require(sharding.type in kinds.values() and not sharding.tuple_shardings, "is of no known kind")
    rank = None
    if sharding.named_sharding.data:
        _check_named(sharding.named_sharding)
        rank = len(sharding.named_sharding.dim_shardings) or None
    elif sharding.type == kinds["OTHER"]:
        tiles = sharding.tile_assignment_dimensions
        check_tiles(tiles, sharding.tile_assignment_devices, sharding.iota_reshape_dims, sharding.iota_transpose_perm)
        rank = len(tiles) - (len(sharding.last_tile_dims) or sharding.replicate_on_last_tile_dim)
    elif sharding.type == kinds["MAXIMAL"]:
        require(len(sharding.tile_assignment_devices) == 1, "should name one device")
        (device,), bound = sharding.tile_assignment_devices, limits.MAX_DEVICES
        require(0 <= device < bound, f"names device {device}, but the devices are 0 to {bound - 1}")
        return
    else:
        require(sharding.type != kinds["TUPLE"] and not sharding.tile_assignment_dimensions, "is of no known kind")
    if rank is not None and is_array(shape):
        require(rank == shape.rank, f"is for an array of rank {rank}, but {shape} has rank {shape.rank}")


def _check_named(named: Message) -> None:
    sizes = [axis.size for axis in named.mesh.axes]
    if sizes:
        devices = named.mesh.device_ids
        check_tiles(sizes, devices, [] if devices else sizes, [] if devices else range(len(sizes)))
    used = [axis for dim in named.dim_shardings for axis in dim.axes]
    spans: dict[int, list[tuple[int, int]]] = {}
    for axis in (*used, *named.replicated_axes, *named.unreduced_axes, *named.manual_axes):
        index, part = axis.mesh_axis_index, axis.sub_axis_info
        require(0 <= index < len(sizes), "uses an axis that its mesh lacks")
        name = named.mesh.axes[index].name
        low, high = (part.pre_size, part.pre_size * part.size) if part.data else (1, sizes[index])
        require(0 < low <= high and sizes[index] % high == 0, f"uses a part of the axis {name!r} that does not fit it")
        taken = spans.setdefault(index, [])
        require(all(high <= begin or end <= low for begin, end in taken), f"uses the axis {name!r} twice")
        taken.append((low, high))


def _describe(sharding: Message) -> str:
    """The start of a tiled sharding's text, and a space."""

    def listed(numbers: Sequence[int]) -> str:
        return ",".join(map(str, numbers[:_SHOWN_DEVICES])) + ",..." * (len(numbers) > _SHOWN_DEVICES)

    if not sharding.tile_assignment_dimensions:
        return ""
    order = sharding.iota_transpose_perm
    devices = listed(sharding.tile_assignment_devices) or f"<=[{listed(sharding.iota_reshape_dims)}]"
    devices += f"T({listed(order)})" if order != tuple(range(len(order))) else ""
    devices += " last_tile_dim_replicate" if sharding.replicate_on_last_tile_dim else ""
    return f"{{devices=[{listed(sharding.tile_assignment_dimensions)}]{devices}}} "
