"""Spreads PartitionSpecs over pytrees, as `in_shardings` is."""

from __future__ import annotations

from typing import Any

import jax

from hlopass.ir import HloError


def named_shardings(specs: Any, mesh: jax.sharding.Mesh) -> Any:
    """The same pytree, with each PartitionSpec as a NamedSharding on `mesh`. None stays None."""

    def named(spec: object) -> jax.sharding.Sharding:
        if isinstance(spec, jax.sharding.Sharding):
            return spec
        if not isinstance(spec, jax.P):
            raise HloError(f"expected a PartitionSpec such as P('data'), a Sharding or None, not {spec!r}")
        try:
            return jax.NamedSharding(mesh, spec)
        except Exception as error:  # JAX's error for a repeated axis has no public class
            raise HloError(f"{spec} does not fit the mesh {dict(mesh.shape)}: {error}") from None

    return jax.tree.map(named, specs)


def leaf_shardings(specs: Any, tree: Any, mesh: jax.sharding.Mesh, what: str) -> list[Any]:
    """A sharding or None for each leaf of `tree`. A spec in place of a subtree applies to all of it."""
    structure: Any
    shardings, structure = jax.tree.flatten(named_shardings(specs, mesh), is_leaf=lambda spec: spec is None)
    try:
        subtrees = structure.flatten_up_to(tree)
    except (TypeError, ValueError) as error:
        raise HloError(
            f"{what} must have the structure of the arrays, or of a prefix of them: {error!s:.300}"
        ) from None
    return [s for s, subtree in zip(shardings, subtrees, strict=True) for _ in jax.tree.leaves(subtree)]


def check_fit(sharding: jax.sharding.Sharding, shape: tuple[int, ...], name: str) -> None:
    """Raises unless a `jax.Array` of this shape can have this sharding."""
    spec = getattr(sharding, "spec", None)
    if spec is not None and any(spec[len(shape) :]):
        raise HloError(f"{name} has the shape {shape}, which has too few dimensions for {spec}")
    try:
        sharding.shard_shape(shape)
    except ValueError:
        raise HloError(
            f"{name} has the shape {shape}, which {spec or sharding} does not divide evenly; pad it"
        ) from None
