"""Feeds batches to a sharded step ahead of time."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from hlopass.frontend.layout import check_fit, leaf_shardings
from hlopass.ir import HloError

_END = object()


def prefetch(
    batches: Iterable[Any], mesh: jax.sharding.Mesh, specs: Any, *, size: int = 2, per_process: bool = False
) -> Generator[Any, None, None]:
    """Yields each batch, a pytree of host arrays, sharded as `specs` says. Each device is sent only its own part.

    A thread reads and sends up to `size` batches ahead, and an error that it meets is raised in the batch's
    turn. Every process passes the whole batch; or, with `per_process`, only the part that its devices hold.
    """
    if size < 1:
        raise HloError(f"size is the number of batches to keep ready, so it must be at least 1, not {size}")
    return _prefetched(iter(batches), mesh, specs, size, per_process)


def _prefetched(
    source: Iterator[Any], mesh: jax.sharding.Mesh, specs: Any, size: int, per_process: bool
) -> Generator[Any, None, None]:
    def fetch() -> Any:
        batch = next(source, _END)
        if batch is _END:
            return batch
        leaves = jax.tree.leaves_with_path(batch)
        shardings = [s or jax.NamedSharding(mesh, jax.P()) for s in leaf_shardings(specs, batch, mesh, "specs")]
        rows = zip(leaves, shardings, strict=True)
        return jax.tree.unflatten(
            jax.tree.structure(batch),
            [_put(leaf, s, f"batch{jax.tree_util.keystr(path)}", per_process) for (path, leaf), s in rows],
        )

    worker = ThreadPoolExecutor(1, "hlopass-prefetch")
    try:
        ready = deque(worker.submit(fetch) for _ in range(size))
        while (batch := ready.popleft().result()) is not _END:
            ready.append(worker.submit(fetch))
            yield batch
    finally:
        worker.shutdown(wait=False, cancel_futures=True)


def _put(leaf: Any, sharding: jax.sharding.Sharding, name: str, per_process: bool) -> Any:
    # A copy: the source may refill its buffer, which a CPU device would share and a transfer may still be reading.
    array = leaf if isinstance(leaf, jax.Array) else np.array(leaf)
    if per_process and not sharding.is_fully_addressable:
        return jax.make_array_from_process_local_data(sharding, array)
    check_fit(sharding, array.shape, name)
    if isinstance(array, jax.Array):
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
