"""Every test sees 8 simulated CPU devices, and the same examples from hypothesis on each run."""

import os

from hypothesis import HealthCheck, settings

# jax reads these once, when it is first used.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
