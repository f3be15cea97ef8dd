"""A matrix differential equation, stepped at low rank without ever forming the matrix.

The state is a field u(x, y) that obeys the Allen-Cahn equation, du/dt = nu (u_xx + u_yy) + u - u^3.
The cube has no cheap factored form, but any entry of the next state follows from five entries of
this one. So each step is a CUR of `Entries`, which starts from the last step's rows and columns.
"""

import jax
import jax.numpy as jnp

import jaxcur
from jaxcur.operators import Entries

SIDE, RANK, STEPS, DT = 256, 12, 50, 0.01


def initial(dtype, i, j):
    x, y = (2 * jnp.pi * k.astype(dtype) / SIDE for k in (i, j))
    return jnp.sin(x) * jnp.cos(2 * y) / 2 + 0.4 / (2 + jnp.cos(x + 1) + jnp.sin(y) / 2) - 0.2


def advanced(u, nu, i, j):
    """One explicit Euler step at (i, j), where `u(i, j)` gives the present state."""
    here, (up, down), (left, right) = u(i, j), *(((k - 1) % SIDE, (k + 1) % SIDE) for k in (i, j))
    differences = (
        (u(up, j) - here) + (u(down, j) - here) + (u(i, left) - here) + (u(i, right) - here)
    )
    return here + DT * (nu * (SIDE / (2 * jnp.pi)) ** 2 * differences + here - here**3)


def first_entry(nu, i, j):
    return initial(nu.dtype, i, j)


def next_entry(params, i, j):
    d, nu = params
    return advanced(d.entries, nu, i, j)


def low_rank(nu):
    """The mean square of the final state."""

    def step(d, _):
        return jaxcur.cur(Entries(next_entry, d.shape, d.dtype, (d, nu)), RANK, start=d), None

    d = jaxcur.cur(Entries(first_entry, (SIDE, SIDE), nu.dtype, nu), RANK)
    return (jax.lax.scan(step, d, length=STEPS)[0].norm() / SIDE) ** 2


def full(nu):
    """The same from the whole matrix, as a check."""
    i, j = jnp.arange(SIDE)[:, None], jnp.arange(SIDE)

    def step(u, _):
        return advanced(lambda i, j: u[i, j], nu, i, j), None

    return jnp.mean(jax.lax.scan(step, initial(nu.dtype, i, j), length=STEPS)[0] ** 2)


value, slope = map(float, jax.jit(jax.value_and_grad(low_rank))(jnp.float32(0.01)))
print(f"Rank {RANK}, float32: value {value:.7f}, derivative in nu {slope:.6f}")
jax.config.update("jax_enable_x64", True)
value, exact = map(float, jax.jit(jax.value_and_grad(full))(jnp.float64(0.01)))
print(f"Full rank, float64: value {value:.7f}, derivative in nu {exact:.6f}")
print(f"The derivatives differ by {abs(slope / exact - 1):.1e} of their size.")
assert abs(slope / exact - 1) < 1e-3
