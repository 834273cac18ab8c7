"""Training steps to measure on. They are only traced, so they need no devices and may have any size."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import hlopass

Specs = dict[str, tuple[tuple[int, ...], P]]


def _step(
    loss: Callable[..., jax.Array], layers: list[Specs], batch: tuple[tuple[int, ...], P], mesh: str
) -> hlopass.Module:
    """One step of gradient descent with momentum."""
    grid = hlopass.Mesh.parse(mesh)
    devices = jax.sharding.AbstractMesh(grid.shape, grid.names, (jax.sharding.AxisType.Auto,) * len(grid.shape))

    def struct(shape: tuple[int, ...], spec: P) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=jax.NamedSharding(devices, spec))

    def step(params: Any, momentum: Any, x: jax.Array) -> Any:
        value, grads = jax.value_and_grad(loss)(params, x)
        momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, grads)
        return jax.tree.map(lambda p, m: p - 0.01 * m, params, momentum), momentum, value

    params = [{name: struct(*entry) for name, entry in layer.items()} for layer in layers]
    kept = jax.tree.map(lambda leaf: leaf.sharding, params)
    jitted = jax.jit(step, out_shardings=(kept, kept, jax.NamedSharding(devices, P())))
    lowered = jitted.trace(params, params, struct(*batch)).lower(lowering_platforms=("cpu",))
    return hlopass.parse_module(lowered.as_text(debug_info=True))


def transformer(
    layers: int = 4, mesh: str = "data=2,model=4", *, fsdp: bool = False, batch: int = 16, heads: int = 8
) -> hlopass.Module:
    """Megatron's shardings; with `fsdp`, the weights are cut over `data` too."""
    width, rest = 16 * heads, "data" if fsdp else None

    def loss(params: Any, x: jax.Array) -> jax.Array:
        for w in params:
            q, k, v = (jnp.einsum("bsd,dhk->bshk", jax.nn.standardize(x), w[name]) for name in "qkv")
            attention = jax.nn.softmax(jnp.einsum("bshk,bthk->bhst", q, k) / 4)
            x += jnp.einsum("bshk,hkd->bsd", jnp.einsum("bhst,bthk->bshk", attention, v), w["out"])
            x += jax.nn.gelu(jax.nn.standardize(x) @ w["up"]) @ w["down"]
        return jnp.mean(x**2)

    layer: Specs = dict.fromkeys("qkv", ((width, heads, 16), P(rest, "model")))
    layer["out"] = (heads, 16, width), P("model", None, rest)
    layer |= {"up": ((width, 4 * width), P(rest, "model")), "down": ((4 * width, width), P("model", rest))}
    return _step(loss, [layer] * layers, ((batch, 64, width), P("data")), mesh)


def experts() -> hlopass.Module:
    """A dense mixture of experts, one expert on each device."""

    def loss(params: Any, x: jax.Array) -> jax.Array:
        for w in params:
            gates, chosen = jax.lax.top_k(jax.nn.softmax(x @ w["router"]), 2)
            weights = (jax.nn.one_hot(chosen, 8) * gates[..., None]).sum(1)
            hidden = jax.nn.relu(jnp.einsum("td,edf->etf", x, w["up"]))
            x += jnp.einsum("te,etd->td", weights, jnp.einsum("etf,efd->etd", hidden, w["down"]))
        return jnp.mean(x**2)

    layer: Specs = {"router": ((64, 8), P()), "up": ((8, 64, 256), P("x")), "down": ((8, 256, 64), P("x"))}
    return _step(loss, [layer] * 3, ((512, 64), P("x")), "x=8")


def spatial_convnet() -> hlopass.Module:
    """Images that are cut by rows."""

    def loss(params: Any, x: jax.Array) -> jax.Array:
        for number, w in enumerate(params):
            strides, numbers = (1 + number % 2,) * 2, ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, w["kernel"], strides, "SAME", dimension_numbers=numbers)
            x = jax.nn.relu(jax.nn.standardize(x, (0, 1, 2)))
        return jnp.mean(x**2)

    return _step(loss, [{"kernel": ((3, 3, 16, 16), P())}] * 4, ((4, 64, 64, 16), P("data", "rows")), "data=2,rows=4")


MODELS: dict[str, Callable[[], hlopass.Module]] = {
    "transformer_megatron": transformer,
    "transformer_fsdp": lambda: transformer(fsdp=True),
    "transformer_deep": lambda: transformer(48, "data=8,model=1", fsdp=True),
    "experts": experts,
    "spatial_convnet": spatial_convnet,
}
