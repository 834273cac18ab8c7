"""Runs a pass of your own inside stock `jax.jit`: here, one that replaces tanh with a cheaper approximation."""

import jax
import jax.numpy as jnp

import hlopass


@hlopass.pattern("tanh(x)")
def hard_tanh(op, builder, x):
    return builder.clamp(-1, x, 1)


class HardTanh(hlopass.PatternPass):
    name = "hard-tanh"
    patterns = (hard_tanh,)


@jax.jit
def layer(x, w):
    return jnp.tanh(x @ w)


def main():
    x, w = jnp.array([[0.5, 2.0]]), jnp.eye(2)
    with hlopass.passes_in_jit(HardTanh()) as modules:
        inside = layer(x, w)
    outside = layer(x, w)
    print(f"the pass ran on {[module.name for module in modules]}\nwith it: {inside}\nwithout: {outside}")
    return inside, outside


if __name__ == "__main__":
    main()
