import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import hlopass
from examples import pass_inside_jax_jit
from examples.pass_inside_jax_jit import HardTanh

X = np.random.default_rng(0).standard_normal((8, 8, 4), np.float32)


class RowMajor(hlopass.Pass):
    """Passes each array that is not row-major through an op that changes nothing, as a builder makes it."""

    name = "row-major"

    def run(self, module):
        ops = [op for op in module.instructions() if op.shape.layout is not None and op.shape.is_float]
        for op in ops:
            op.replace_uses_with(op.parent.add("copy", op.shape.plain, (op,)))
        return bool(ops)


def test_the_example():
    inside, outside = pass_inside_jax_jit.main()
    np.testing.assert_array_equal(inside, [[0.5, 1.0]])
    np.testing.assert_allclose(outside, np.tanh([[0.5, 2.0]]), rtol=1e-6)


def test_a_function_that_was_compiled_before_gets_the_passes_in_the_block_alone():
    function = jax.jit(jnp.tanh)
    before = function(X)
    with hlopass.passes_in_jit(HardTanh()):
        np.testing.assert_array_equal(function(X), X.clip(-1, 1))
    np.testing.assert_array_equal(function(X), before)


def test_the_cache_on_disk_is_neither_read_nor_written(tmp_path):
    settings = {"jax_compilation_cache_dir": str(tmp_path), "jax_persistent_cache_min_compile_time_secs": 0}
    old = {name: jax.config.values[name] for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        for _ in range(2):
            with hlopass.passes_in_jit(HardTanh()):
                np.testing.assert_array_equal(jax.jit(jnp.tanh)(X), X.clip(-1, 1))
            np.testing.assert_allclose(jax.jit(jnp.tanh)(X), np.tanh(X), rtol=1e-5)
        assert any(tmp_path.iterdir())
    finally:
        for name, value in old.items():
            jax.config.update(name, value)
        jax.experimental.compilation_cache.compilation_cache.reset_cache()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.tanh(x).transpose(2, 0, 1),
        lambda x: jnp.einsum("abc,dbc->da", jnp.tanh(x.transpose(1, 0, 2)), x),
        lambda x: jax.lax.conv(x[None], x[:2, :, None, :3], (1, 1), "SAME"),
        lambda x: jnp.linalg.inv(x[..., 0] + 20 * np.eye(8, dtype="f")),
    ],
)
def test_layouts_survive_a_rewrite(function):
    expected = function(X)
    with hlopass.passes_in_jit([RowMajor(), "cse,dce"]):
        actual = jax.jit(function)(X)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_sharded_function_with_donation():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("d",)), P("d"))
    function = jax.jit(lambda x: x - jnp.tanh(x).sum(0), out_shardings=sharding, donate_argnums=0)
    with hlopass.passes_in_jit(HardTanh()) as modules:
        actual = function(jax.device_put(X, sharding))
    np.testing.assert_allclose(actual, X - X.clip(-1, 1).sum(0), atol=1e-5)
    assert "all-reduce" in hlopass.to_text(modules[-1])


def test_a_pass_that_fails_is_named_and_the_hook_is_gone():
    class Failing(hlopass.Pass):
        name = "failing"

        def run(self, module):
            raise hlopass.HloError("no luck")

    with pytest.raises(hlopass.HloError, match="error in failing: no luck"), hlopass.passes_in_jit(Failing()):
        jax.jit(jnp.sin)(X)
    np.testing.assert_allclose(jax.jit(jnp.sin)(X), np.sin(X), atol=1e-6)


def test_an_unknown_pass_is_refused_on_the_way_in():
    with pytest.raises(hlopass.HloError, match="did you mean 'dce'"), hlopass.passes_in_jit("dcee"):
        pass
