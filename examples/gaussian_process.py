"""A Gaussian process on 100,000 points, trained through a Nyström approximation of its kernel.

The same training on 2,000 of the points is checked against the exact likelihood. Then the
approximation preconditions conjugate gradients on the exact kernel. An argument sets the size.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.sparse.linalg import LinearOperator, cg

import jaxcur
from jaxcur.operators import Entries

SIZE = int(sys.argv[1]) if sys.argv[1:] else 100_000
RANK, STEPS, GRID = 120, 80, np.linspace(0, 1, 512)

# The points are scattered over a fine grid, so that the last part can afford exact products.
rng = np.random.default_rng(0)
cells = np.divmod(rng.choice(len(GRID) ** 2, SIZE, replace=False), len(GRID))
x = np.float32(GRID[np.transpose(cells)])
truth = np.sin(9 * x[:, 0]) * np.cos(7 * x[:, 1]) + np.sin(11 * x[:, 0] * x[:, 1])
y = np.float32(truth + 0.1 * rng.standard_normal(SIZE))
FIRST_GUESS = jnp.log(jnp.array([0.15, 1.0, 0.3]))  # length, amplitude, noise


def entry(params, i, j):
    x, length, amplitude = params
    return amplitude**2 * jnp.exp(-jnp.sum((x[i] - x[j]) ** 2) / (2 * length**2))


def kernel(logs, x):
    return Entries(entry, (len(x), len(x)), x.dtype, (x, *jnp.exp(logs[:2])))


def approximate_loss(logs, x, y, landmarks):
    """Twice the negative of Titsias's (2009) bound on the log likelihood, for each point."""
    d, (_, signal, noise) = jaxcur.nystrom(kernel(logs, x), landmarks=landmarks), jnp.exp(2 * logs)
    unexplained = jnp.mean(signal - jnp.sum(d.F**2, axis=1)) / noise
    return (y @ d.solve(y, noise) + d.logdet(noise)) / len(y) + unexplained


def exact_kernel(logs, x):
    length, amplitude, noise = jnp.exp(logs)
    K = amplitude**2 * jnp.exp(-jnp.sum((x[:, None] - x) ** 2, axis=2) / (2 * length**2))
    return K + noise**2 * jnp.eye(len(x))


def exact_loss(logs, x, y):
    L = jnp.linalg.cholesky(exact_kernel(logs, x))
    whitened = jax.scipy.linalg.solve_triangular(L, y, lower=True)
    return jnp.mean(whitened**2 + 2 * jnp.log(jnp.diagonal(L)))


def train(loss, *data):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.15, STEPS), b1=0.7, b2=0.9)

    @jax.jit
    def step(logs, state, *data):
        updates, state = optimizer.update(jax.grad(loss)(logs, *data), state)
        return optax.apply_updates(logs, updates), state

    logs, state = FIRST_GUESS, optimizer.init(FIRST_GUESS)
    for _ in range(STEPS):
        logs, state = step(logs, state, *data)
    return logs


def train_approximately(x, y):
    landmarks = jaxcur.nystrom(kernel(FIRST_GUESS, x), RANK).cols  # fixed, for a smooth loss
    logs = train(approximate_loss, x, y, landmarks)
    return logs, landmarks


def show(name, logs, loss):
    length, amplitude, noise = np.exp(logs)
    print(f"{name}: length {length:.4f}, amplitude {amplitude:.3f}, noise {noise:.4f}, loss {loss:.4f}")


few = x[:2000], y[:2000]
logs = train(exact_loss, *few)
show("2,000 points, exact", logs, exact_loss(logs, *few))
logs, landmarks = train_approximately(*few)
show("2,000 points, Nyström", logs, approximate_loss(logs, *few, landmarks))
print(f"The exact loss there is {exact_loss(logs, *few):.4f}.")

logs, landmarks = train_approximately(x, y)
show(f"{SIZE:,} points, Nyström", logs, approximate_loss(logs, x, y, landmarks))
length, amplitude, noise = np.exp(np.float64(logs))
d = jaxcur.nystrom(kernel(logs, x), landmarks=landmarks)
mean = y - noise**2 * d.solve(y, noise**2)
print(f"The posterior mean misses the true function by {np.std(mean - truth):.4f}.")

along_a_side = np.exp(-((GRID[:, None] - GRID) ** 2) / (2 * length**2))


def exact_product(v):
    """(K + noise^2 I) v. On the grid, K is a Kronecker product."""
    image = np.zeros_like(along_a_side)
    image[cells] = v
    return amplitude**2 * (along_a_side @ image @ along_a_side)[cells] + noise**2 * v


system = LinearOperator((SIZE, SIZE), exact_product, dtype=float)
inverse = LinearOperator((SIZE, SIZE), lambda v: np.float64(d.solve(v, noise**2)), dtype=float)
for name, preconditioner in ("alone", None), ("with d.solve", inverse):
    steps = []
    _, failed = cg(system, np.float64(y), rtol=1e-6, M=preconditioner, callback=lambda _, steps=steps: steps.append(1))
    assert not failed
    print(f"Conjugate gradients {name}: {len(steps)} iterations.")
