"""Training through hlopass from JAX."""

from hlopass.frontend.broadcast import broadcast_params
from hlopass.frontend.hook import passes_in_jit
from hlopass.frontend.jitted import Jitted, jit
from hlopass.frontend.loader import prefetch
from hlopass.frontend.loss_scaling import DynamicLossScale, check_finite_and_unscale, update_loss_scaling
from hlopass.frontend.marks import accumulate, mark_pipeline, pipeline_stage
from hlopass.frontend.pipelined import Pipelined, pipeline_jit
from hlopass.frontend.shards import from_shards, to_shards

__all__ = [
    "DynamicLossScale",
    "Jitted",
    "Pipelined",
    "accumulate",
    "broadcast_params",
    "check_finite_and_unscale",
    "from_shards",
    "jit",
    "mark_pipeline",
    "passes_in_jit",
    "pipeline_jit",
    "pipeline_stage",
    "prefetch",
    "to_shards",
    "update_loss_scaling",
]
