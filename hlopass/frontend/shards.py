"""Puts arrays onto their shards, and takes them apart again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from hlopass.backend import xla
from hlopass.frontend.layout import named_shardings
from hlopass.ir import HloError


def to_shards(array: jax.Array) -> dict[Any, jax.Array]:
    """The shard on each device of this process, in the order of the mesh. Nothing is copied."""
    held = {shard.device: shard.data for shard in array.addressable_shards}
    return {device: held[device] for device in xla.devices_of(array.sharding) if device in held}


def from_shards(shards: Mapping[Any, Any] | Sequence[Any], mesh: jax.sharding.Mesh, spec: Any) -> jax.Array:
    """Undoes `to_shards`. `shards` has a NumPy or JAX array for each device of this process, by device or in order.

    A shard that is on its device already is not copied. Shards that `spec` makes copies of one another must be equal.
    """
    sharding = named_shardings(spec, mesh)
    devices = [device for device in xla.devices_of(sharding) if device in sharding.addressable_devices]
    if len(shards) != len(devices) or (isinstance(shards, Mapping) and set(shards) != set(devices)):
        raise HloError(f"one shard is needed for each of the {len(devices)} devices {devices}; got {len(shards)}")
    ordered = [shards[device] for device in devices] if isinstance(shards, Mapping) else list(shards)
    placed = jax.device_put([np.asarray(s) if isinstance(s, list) else s for s in ordered], devices)
    first = placed[0]
    for number, shard in enumerate(placed):
        if (shard.shape, shard.dtype) != (first.shape, first.dtype):
            raise HloError(f"shard {number} is {jax.typeof(shard)}, but shard 0 is {jax.typeof(first)}")
    if any(sharding.spec[first.ndim :]):
        raise HloError(f"the shards have the shape {first.shape}, which has too few dimensions for {sharding.spec}")
    # Every count of tiles divides the number of devices.
    counts = [mesh.size // size for size in sharding.shard_shape((mesh.size,) * first.ndim)]
    shape = tuple(size * count for size, count in zip(first.shape, counts, strict=True))
    return jax.make_array_from_single_device_arrays(shape, sharding, placed)
