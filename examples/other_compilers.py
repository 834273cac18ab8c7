"""Three ways to use hlopass from a compiler that holds none of its objects.

python examples/other_compilers.py
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import hlopass


def lowered() -> Any:
    mesh = jax.sharding.Mesh(jax.devices()[:8], ("model",))
    specs = [jax.P(), jax.P(None, "model"), jax.P("model")]
    mlp = jax.jit(lambda x, up, down: jnp.tanh(x @ up) @ down, in_shardings=[jax.NamedSharding(mesh, s) for s in specs])
    return mlp.lower(*[np.zeros(shape, np.float32) for shape in ((8, 16), (16, 64), (64, 16))])


def protos() -> bytes:
    """An HloModuleProto in, and the partitioned one out."""
    return hlopass.run(lowered().compiler_ir("hlo").as_serialized_hlo_module_proto(), "spmd", num_partitions=8)


def stablehlo() -> str:
    """StableHLO with Shardy's dialect in, and partitioned StableHLO out."""
    return hlopass.run(lowered().as_text(), "spmd")


def shardings_only() -> str:
    """HLO with hlopass's choice on every op, for XLA's own partitioner."""
    return hlopass.run(lowered().as_text(), "export-shardings", format="hlo")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    print(f"a proto of {len(protos())} bytes\n\n{stablehlo()}\n{shardings_only()}")
