import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlopass.backend.marker import load_marker_handler


def marker(target, results, **options):
    load_marker_handler()
    return jax.ffi.ffi_call(target, results, **options)


@pytest.mark.parametrize("target", ["pipeline_marker", "xla_pipeline_marker"])
@pytest.mark.parametrize("aliases", [{}, {0: 0, 1: 1}])
def test_stock_jit_runs_a_marker_as_the_identity(target, aliases):
    values = [jnp.arange(6.0).reshape(2, 3), jnp.array([True, False]), jnp.ones((0, 2)), jnp.arange(5).astype("int4")]

    @jax.jit
    def marked(values):
        return marker(target, values, input_output_aliases=aliases)(*values, name="layer0")

    for actual, expected in zip(marked(values), values, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("results", [[jnp.ones(4)], [jnp.ones(3), jnp.ones(3)]])
def test_a_marker_that_is_no_identity_fails(results):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="pipeline marker must have"):
        jax.block_until_ready(marker("pipeline_marker", results)(jnp.ones(3)))
