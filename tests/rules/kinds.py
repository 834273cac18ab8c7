"""Small JAX programs of the kinds on which partitioners tend to gather without need, or to go wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from tests.programs import array

X, ROWS, COLUMNS, WHOLE = "x", P("x"), P(None, "x"), P()
GRID = "a=2,b=4"


def rows(*dims, dtype=np.float32):
    return array(*dims, spec=ROWS, dtype=dtype)


def columns(*dims, dtype=np.float32):
    return array(*dims, spec=COLUMNS, dtype=dtype)


def whole(*dims, dtype=np.float32):
    return array(*dims, spec=WHOLE, dtype=dtype)


def grid(*dims, spec=("a", "b")):
    return array(*dims, spec=P(*spec))


def index(*dims):
    return whole(*dims, dtype=np.int32)


def conv(x, w, strides=(1, 1), padding="SAME", **options):
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options)


def pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def positive_definite(x):
    return x @ x.mT + 8 * jnp.eye(x.shape[-1])


def accumulated_gradient(w, batches):
    def add(total, x):
        return total + jax.grad(lambda w: jnp.tanh(x @ w).sum())(w), None

    return lax.scan(add, jnp.zeros_like(w), batches)[0] / len(batches)


def stencil(x):
    p = jnp.pad(x, 1, mode="wrap")
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * x


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


def write_cache(cache, new, position):
    return lax.dynamic_update_slice(cache, new, (0, position, 0))


def recurrent_loss(w, u, xs):
    def cell(state, x):
        i, f, g, o = jnp.split(x @ w + state[0] @ u, 4, -1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return (lax.scan(cell, (jnp.zeros(xs.shape[1:]),) * 2, xs)[1] ** 2).mean()


def bits(key):
    return jax.random.bits(jax.random.wrap_key_data(key, impl="rbg"), (64, 32))


# name: (function, arguments, the result's spec, the mesh if it is not x=8)
KINDS = {
    "halo": (conv, [columns(2, 64, 16, 4), whole(3, 3, 4, 4)], COLUMNS),
    "halo_strided": (functools.partial(conv, strides=(2, 2)), [columns(2, 64, 16, 4), whole(3, 3, 4, 4)], COLUMNS),
    "halo_dilated": (functools.partial(conv, rhs_dilation=(3, 1)), [columns(2, 64, 16, 4), whole(3, 3, 4, 4)], COLUMNS),
    "halo_wider_than_a_tile": (conv, [columns(2, 16, 16, 4), whole(7, 1, 4, 4)], COLUMNS),
    "halo_on_two_axes": (conv, [grid(2, 32, 32, 4, spec=(None, "a", "b")), whole(3, 3, 4, 4)], P(None, "a", "b"), GRID),
    "halo_gradients": (
        jax.grad(lambda x, w: (conv(x, w, (2, 2)) ** 2).sum(), (0, 1)),
        [columns(2, 64, 16, 4), whole(3, 3, 4, 4)],
        (COLUMNS, WHOLE),
    ),
    "depthwise_by_channel": (
        functools.partial(conv, feature_group_count=16),
        [array(2, 8, 8, 16, spec=P(None, None, None, X)), whole(3, 3, 1, 16)],
        P(None, None, None, X),
    ),
    "pool_gradient": (jax.grad(lambda x: pool(x).sum()), [columns(2, 64, 16, 4)], COLUMNS),
    "reverse": (lambda x: x[::-1], [rows(64, 32)], ROWS),
    "reverse_uneven": (lambda x: x[:61][::-1].cumsum(1).sum(0), [rows(64, 32)], WHOLE),
    "reverse_on_two_axes": (jnp.flip, [grid(64, 64)], P("a", "b"), GRID),
    "fft_shift_on_two_axes": (jnp.fft.fftshift, [grid(64, 64)], P("a", "b"), GRID),
    "difference": (lambda x: jnp.diff(x, axis=0, prepend=0.0), [rows(64, 32)], ROWS),
    "stride": (lambda x: x[::2], [rows(128, 32)], ROWS),
    "interleave": (lambda x, y: jnp.stack([x, y], 1).reshape(128, 32), [rows(64, 32), rows(64, 32)], ROWS),
    "halves": (lambda x: x[:64] * x[64:], [rows(128, 32)], ROWS),
    "rotate_half": (lambda x: jnp.concatenate([-x[:, 32:], x[:, :32]], 1), [columns(16, 64)], COLUMNS),
    "roll": (lambda x: jnp.roll(x, 3, 0), [rows(64, 32)], ROWS),
    "roll_on_two_axes": (lambda x: jnp.roll(x, (1, -2), (0, 1)), [grid(64, 64)], P("a", "b"), GRID),
    "roll_by_a_traced_shift": (lambda x, n: jnp.roll(x, n, 0), [rows(64, 32), index()], ROWS),
    "periodic_stencil": (stencil, [rows(64, 32)], ROWS),
    "periodic_stencil_on_two_axes": (stencil, [grid(64, 64)], P("a", "b"), GRID),
    "reflected_border": (lambda x: (p := jnp.pad(x, ((2, 2), (0, 0)), "reflect"))[4:] - p[:-4], [rows(64, 32)], ROWS),
    "repeated_border": (lambda x: (p := jnp.pad(x, ((1, 1), (0, 0)), "edge"))[2:] - p[:-2], [rows(64, 32)], ROWS),
    "repeat": (lambda x: jnp.repeat(x, 2, 0), [rows(64, 32)], ROWS),
    "tile": (lambda x: jnp.tile(x, (2, 1)), [rows(64, 32)], ROWS),
    "merge_dimensions": (lambda x: x.reshape(-1, 8), [columns(4, 16, 8)], ROWS),
    "cumulative_sum": (lambda x: jnp.cumsum(x, 0), [rows(512, 4)], ROWS),
    "cumulative_maximum_backwards": (lambda x: lax.cummax(x, 0, reverse=True), [rows(512, 4)], ROWS),
    "associative_scan": (lambda x: lax.associative_scan(jnp.add, x), [rows(64, 16)], ROWS),
    "argmax": (lambda x: x.argmax(1), [columns(4, 512)], WHOLE),
    "top_k": (lambda x: tuple(lax.top_k(x, 4)), [columns(4, 512)], (WHOLE, WHOLE)),
    "top_k_by_sort": (lambda x: jnp.sort(x, 1)[:, -4:], [columns(4, 512)], WHOLE),
    "top_k_by_batch": (lambda x: lax.top_k(x, 4)[1], [rows(16, 64)], ROWS),
    "sort": (lambda x: jnp.sort(x, 0), [rows(64, 32)], ROWS),
    "argsort_by_batch": (lambda x: jnp.argsort(x, 1), [rows(64, 32)], ROWS),
    "fft": (lambda x: jnp.fft.fft(x, axis=0), [rows(64, 32, dtype=np.complex64)], ROWS),
    "fft_round_trip": (lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x) * 2), [rows(64, 62)], ROWS),
    "fft_in_three_dimensions": (lambda x: jnp.abs(jnp.fft.fftn(x)), [grid(16, 16, 16)], P(None, "a", "b"), GRID),
    "lookup": (lambda table, ids: table[ids], [rows(512, 16), index(8)], WHOLE),
    "lookup_gradient": (jax.grad(lambda table, ids: (table[ids] ** 2).sum()), [rows(512, 16), index(8)], ROWS),
    "lookup_by_batch": (lambda x, i: jnp.take_along_axis(x, i, 1), [rows(16, 64), rows(16, 4, dtype=np.int32)], ROWS),
    "cross_entropy": (jax.value_and_grad(cross_entropy), [columns(8, 512), index(8)], (WHOLE, COLUMNS)),
    "segment_sum": (lambda x, i: jax.ops.segment_sum(x, i, 4), [rows(512, 8), rows(512, dtype=np.int32)], WHOLE),
    "histogram": (lambda i: jnp.bincount(i, length=16), [rows(4096, dtype=np.int32)], WHOLE),
    "set_rows": (lambda x, i, new: x.at[i].set(new), [rows(64, 32), index(), whole(32)], ROWS),
    "set_odd_rows": (lambda x, new: x.at[1::2].set(new), [rows(128, 16), rows(64, 16)], ROWS),
    "set_border": (lambda x: x.at[0].set(x[1]).at[-1].set(x[-2]), [rows(64, 32)], ROWS),
    "write_cache": (write_cache, [columns(2, 256, 16), whole(2, 3, 16), index()], COLUMNS),
    "read_one_row": (lambda x, i: x[i], [rows(64, 32), index()], WHOLE),
    "read_a_window": (lambda x, i: lax.dynamic_slice_in_dim(x, i, 256), [rows(512, 8), index()], ROWS),
    "diagonal": (jnp.diagonal, [rows(64, 64)], ROWS),
    "trace": (jnp.trace, [rows(64, 64)], WHOLE),
    "triangle": (jnp.tril, [rows(64, 64)], ROWS),
    "cholesky": (lambda x: jnp.linalg.cholesky(positive_definite(x)), [rows(16, 8, 8)], ROWS),
    "solve": (lambda x: jnp.linalg.solve(positive_definite(x), x), [rows(16, 8, 8)], ROWS),
    "eigenvalues": (lambda x: jnp.linalg.eigvalsh(positive_definite(x)), [rows(16, 8, 8)], ROWS),
    "singular_values": (jnp.linalg.svdvals, [rows(16, 8, 8)], ROWS),
    "qr": (lambda x: jnp.linalg.qr(x)[1], [rows(16, 8, 8)], ROWS),
    "random_bits": (bits, [whole(4, dtype=np.uint32)], ROWS),
    "dropout": (
        lambda key, x: x * jax.random.bernoulli(key, 0.5, x.shape),
        [whole(2, dtype=np.uint32), rows(64, 32)],
        ROWS,
    ),
    "transpose_the_mesh": (lambda x: x + 1, [grid(64, 64)], P("b", "a"), GRID),
    "swap_the_axes_of_one_dimension": (lambda x: x + 1, [grid(64, 64, spec=[("a", "b")])], P(("b", "a")), GRID),
    "one_axis_to_the_other": (lambda x: x + 1, [grid(64, 64, spec="a")], P("b"), GRID),
    "concatenate_partly_replicated": (lambda x: jnp.concatenate([x, x * 2]), [grid(64, 16, spec="b")], P("b"), GRID),
    "accumulated_gradient": (accumulated_gradient, [whole(32, 32), columns(6, 16, 32)], WHOLE),
    "recurrent_gradient": (
        jax.grad(recurrent_loss, (0, 1)),
        [whole(32, 128), whole(32, 128), columns(6, 16, 32)],
        (WHOLE, WHOLE),
    ),
    "sum_of_products": (lambda x, y, z: x @ y + x**2 @ z, [columns(16, 64), rows(64, 16), rows(64, 16)], WHOLE),
    "global_norm": (lambda x, y: jnp.sqrt((x**2).sum() + (y**2).sum()), [rows(64, 8), columns(8, 64)], WHOLE),
    "softmax": (jax.nn.softmax, [columns(4, 512)], COLUMNS),
    "scan_over_cut_layers": (
        lambda x, ws: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, ws)[0],
        [rows(16, 32), rows(8, 32, 32)],
        ROWS,
    ),
    "loop_for_each_row": (
        jax.vmap(lambda x: lax.while_loop(lambda x: (x**2).sum() < 9999, lambda x: 2 * x + 0.1, x)),
        [rows(64, 64)],
        ROWS,
    ),
    "resize": (lambda x: jax.image.resize(x, (128, 32), "nearest"), [rows(64, 16)], ROWS),
    "four_bit_weights": (
        lambda x, w: x @ w.astype(jnp.int4).astype(x.dtype),
        [rows(64, 64), rows(64, 16, dtype=np.int8)],
        ROWS,
    ),
    "nothing": (lambda x, y: jnp.concatenate([x, y]).sum(1), [rows(0, 4), rows(16, 4)], ROWS),
}
