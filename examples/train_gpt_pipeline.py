"""Trains a small GPT as 2 stages x (2 data x 2 tensor), with 1F1B and 4 microbatches, beside one device.

python examples/train_gpt_pipeline.py
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import hlopass

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS, BATCH = 64, 16, 32, 4, 4, 16
OPTIMIZER = optax.adam(3e-3)
SPECS = {
    "qkv": P(None, None, "tensor"),
    "out": P("tensor"),
    "up": P(None, "tensor"),
    "down": P("tensor"),
    "embedding": P("tensor"),
}


def init(seed: int = 0) -> Any:
    rng = np.random.default_rng(seed)

    def normal(*shape: int) -> Any:
        return rng.standard_normal(shape, np.float32) / np.float32(WIDTH**0.5)

    def block() -> Any:
        head = WIDTH // HEADS
        attention = {"qkv": normal(3, WIDTH, HEADS, head), "out": normal(HEADS, head, WIDTH)}
        return attention | {"up": normal(WIDTH, 4 * WIDTH), "down": normal(4 * WIDTH, WIDTH)}

    blocks = [block() for _ in range(LAYERS)]
    params = {"embedding": normal(VOCABULARY, WIDTH), "positions": normal(LENGTH, WIDTH), "blocks": blocks}
    return params, OPTIMIZER.init(params)


def run_blocks(blocks: Any, x: jax.Array) -> jax.Array:
    for weights in blocks:
        q, k, v = (jnp.einsum("bsd,dhk->bshk", jax.nn.standardize(x), weights["qkv"][n]) for n in range(3))
        scores = jnp.einsum("bshk,bthk->bhst", q, k) / (WIDTH // HEADS) ** 0.5
        attention = jax.nn.softmax(jnp.where(jnp.tri(LENGTH, dtype=bool), scores, -1e9))
        x += jnp.einsum("bshk,hkd->bsd", jnp.einsum("bhst,bthk->bshk", attention, v), weights["out"])
        x += jax.nn.gelu(jax.nn.standardize(x) @ weights["up"]) @ weights["down"]
    return x


@hlopass.pipeline_stage("lower")
def lower(embedding: jax.Array, positions: jax.Array, blocks: Any, tokens: jax.Array) -> jax.Array:
    return run_blocks(blocks, embedding[tokens] + positions)


@hlopass.pipeline_stage("upper")
def upper(embedding: jax.Array, blocks: Any, x: jax.Array, targets: jax.Array) -> Any:
    logits = jax.nn.standardize(run_blocks(blocks, x)) @ embedding.T  # tied to the first stage's weights
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def loss_of(params: Any, text: jax.Array) -> Any:
    x = lower(params["embedding"], params["positions"], params["blocks"][: LAYERS // 2], text[:, :-1])
    return upper(params["embedding"], params["blocks"][LAYERS // 2 :], x, text[:, 1:])


def train_step(state: Any, text: jax.Array) -> Any:
    params, slots = state
    loss, grads = hlopass.accumulate(jax.value_and_grad(loss_of)(params, text))
    updates, slots = OPTIMIZER.update(grads, slots, params)
    return (optax.apply_updates(params, updates), slots), loss


def batches(steps: int) -> Iterator[Any]:
    """Sequences that count up from a random token."""
    rng = np.random.default_rng(1)
    for _ in range(steps):
        yield ((rng.integers(VOCABULARY, size=(BATCH, 1)) + np.arange(LENGTH + 1)) % VOCABULARY).astype(np.int32)


def train(step: Any, steps: int) -> list[float]:
    state, losses = init(), []
    for text in batches(steps):
        state, loss = step(state, text)
        losses.append(loss)
    return list(map(float, losses))


def pipelined() -> Any:
    meshes = [Mesh(devices, ("data", "tensor")) for devices in np.reshape(jax.devices()[:8], (2, 2, 2))]
    specs = jax.tree.map_with_path(lambda path, _: SPECS.get(getattr(path[-1], "key", ""), P()), init())
    return hlopass.pipeline_jit(
        train_step, meshes, batch_argnums=1, microbatches=4, in_shardings=(specs, P("data")), donate_argnums=0
    )


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    print("step  pipeline  one device")
    for number, (ours, plain) in enumerate(zip(train(pipelined(), 20), train(jax.jit(train_step), 20), strict=True)):
        print(f"{number:4}  {ours:8.5f}  {plain:10.5f}")
