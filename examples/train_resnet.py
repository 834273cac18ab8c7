"""Trains a small ResNet with Flax and Optax. Only the mesh and the specs differ between the layouts.

python examples/train_resnet.py [data|fsdp|tensor]
"""

import sys
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import hlopass

# The mesh, the spec of the batch, and the spec of each convolution's kernel. All else is replicated.
LAYOUTS = {
    "data": ({"data": 8}, P("data"), P()),
    "fsdp": ({"data": 2, "fsdp": 4}, P(("data", "fsdp")), P(None, None, None, "fsdp")),
    "tensor": ({"data": 2, "fsdp": 2, "tensor": 2}, P(("data", "fsdp")), P(None, None, "fsdp", "tensor")),
}


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def layer(x: jax.Array) -> jax.Array:
            return nn.BatchNorm(use_running_average=False)(nn.Conv(16, (3, 3), use_bias=False)(x))

        x = nn.relu(layer(x))
        for _ in range(2):
            x = nn.relu(x + layer(nn.relu(layer(x))))
        return nn.Dense(4)(x.mean((1, 2)))


OPTIMIZER = optax.sgd(0.1, momentum=0.9)


def init() -> Any:
    variables = jax.jit(ResNet().init)(jax.random.key(0), np.zeros((1, 8, 8, 4), np.float32))
    return variables["params"], variables["batch_stats"], OPTIMIZER.init(variables["params"])


def train_step(state: Any, batch: Any) -> Any:
    (params, statistics, slots), (images, labels) = state, batch

    def loss_of(params: Any) -> Any:
        logits, updated = ResNet().apply({"params": params, "batch_stats": statistics}, images, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updated["batch_stats"]

    (loss, statistics), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
    updates, slots = OPTIMIZER.update(grads, slots)
    return (optax.apply_updates(params, updates), statistics, slots), loss


def batches(steps: int) -> Iterator[Any]:
    """Noise, labelled with its brightest channel."""
    rng = np.random.default_rng(0)
    for _ in range(steps):
        labels = rng.integers(4, size=32, dtype=np.int32)
        yield rng.standard_normal((32, 8, 8, 4), np.float32) + np.eye(4, dtype=np.float32)[labels, None, None], labels


def set_up(layout: str) -> tuple[Mesh, P, Any]:
    """The mesh, the batch's spec, and the state on its shards."""
    sizes, batch_spec, kernel_spec = LAYOUTS[layout]
    mesh, state = Mesh(np.reshape(jax.devices()[:8], list(sizes.values())), tuple(sizes)), init()
    shardings = jax.tree.map(lambda leaf: jax.NamedSharding(mesh, kernel_spec if leaf.ndim == 4 else P()), state)
    return mesh, batch_spec, jax.device_put(state, shardings)


def train(layout: str, steps: int) -> tuple[Any, Any, list[float]]:
    mesh, batch_spec, state = set_up(layout)
    step, losses = hlopass.jit(train_step, mesh=mesh, donate_argnums=0), []
    for batch in hlopass.prefetch(batches(steps), mesh, batch_spec):
        state, loss = step(state, batch)
        losses.append(loss)
    return step, state, list(map(float, losses))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    step, _, losses = train(sys.argv[1] if len(sys.argv) > 1 else "data", 20)
    print(f"{step.report}\nthe loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
