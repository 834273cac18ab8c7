"""Trains in f16 with a dynamic loss scale. A step that overflows is skipped, and sends no gradient.

python examples/train_mixed_precision.py
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import hlopass


def init(dtype: Any = jnp.float16) -> Any:
    rng = np.random.default_rng(0)
    params = [(rng.standard_normal(shape) / 8).astype(dtype) for shape in ((16, 64), (64, 16))]
    return params, hlopass.DynamicLossScale(2.0**22, backoff_factor=2**-4, growth_interval=4)


def train_step(state: Any, x: jax.Array) -> Any:
    params, scale = state

    def loss_of(params: Any) -> Any:
        inputs = x.astype(params[0].dtype)
        loss = jnp.mean((jnp.tanh(inputs @ params[0]) @ params[1] - x) ** 2)
        return scale.scale_loss(loss), loss

    grads, loss = jax.grad(loss_of, has_aux=True)(params)
    grads, found_inf = scale.unscale(grads, keep_partial=True)
    params = jax.lax.cond(found_inf, lambda: params, lambda: jax.tree.map(jnp.subtract, params, grads))
    return (params, scale.update(found_inf)), loss, found_inf


def train(step: Any, state: Any, steps: int) -> list[tuple[float, float, bool]]:
    """The loss, the next scale, and whether it was skipped, for each step."""
    rng, history = np.random.default_rng(1), []
    for _ in range(steps):
        state, loss, found_inf = step(state, rng.standard_normal((64, 16), np.float32))
        history.append((float(loss), float(state[1].scale), bool(found_inf)))
    return history


def sharded_step() -> Any:
    return hlopass.jit(train_step, mesh=Mesh(jax.devices(), ("data",)), in_shardings=(P(), P("data")))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    for loss, scale, was_skipped in train(sharded_step(), init(), 12):
        print(f"loss {loss:.4f}, scale {scale:9.0f}{', skipped' * was_skipped}")
