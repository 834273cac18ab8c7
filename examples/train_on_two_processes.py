"""Trains on 2 processes of 4 CPU devices: data parallel, and then as a pipeline with a stage in each process.

python examples/train_on_two_processes.py 0 127.0.0.1:7531 &
python examples/train_on_two_processes.py 1 127.0.0.1:7531
"""

import json
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import hlopass


def init(seed: int) -> Any:
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((16, 16), np.float32) / 4 for _ in range(2)]


def train_step(params: Any, x: jax.Array) -> Any:
    def loss_of(params: Any) -> jax.Array:
        hidden = hlopass.pipeline_stage("first")(lambda w, x: jnp.tanh(x @ w))(params[0], x)
        return hlopass.pipeline_stage("second")(lambda w, h, x: jnp.mean((h @ w - x) ** 2))(params[1], hidden, x)

    loss, grads = hlopass.accumulate(jax.value_and_grad(loss_of)(params))
    return jax.tree.map(jnp.subtract, params, grads), loss


def batches(steps: int) -> Any:
    rng = np.random.default_rng(7)
    return (rng.standard_normal((32, 16), np.float32) for _ in range(steps))


def train(step: Any, params: Any, data: Any) -> list[float]:
    losses = []
    for x in data:
        params, loss = step(params, x)
        losses.append(float(loss))
    return losses


def join(process: int, coordinator: str) -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    jax.distributed.initialize(
        coordinator, 2, process, coordinator_bind_address=coordinator, heartbeat_timeout_seconds=10
    )


def data_parallel(steps: int) -> list[float]:
    mesh = Mesh(jax.devices(), ("data",))
    params = hlopass.broadcast_params(init(seed=jax.process_index()), mesh)
    return train(hlopass.jit(train_step, mesh=mesh), params, hlopass.prefetch(batches(steps), mesh, P("data")))


def pipelined(steps: int) -> list[float]:
    meshes = [Mesh(devices, ("data",)) for devices in np.reshape(jax.devices(), (2, 4))]
    step = hlopass.pipeline_jit(train_step, meshes, batch_argnums=1, microbatches=4, in_shardings=(P(), P("data")))
    return train(step, init(seed=0), batches(steps))


if __name__ == "__main__":
    join(int(sys.argv[1]), sys.argv[2])
    print(json.dumps({"data parallel": data_parallel(5), "pipeline": pipelined(5)}))
