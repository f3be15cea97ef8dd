"""A Gaussian process on 100,000 points, trained through a Nyström approximation of its kernel.

On 2,000 of the points, its loss, gradient and posterior mean are checked against exact ones. Then
the approximation preconditions conjugate gradients on the exact kernel. An argument sets the size.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg
from scipy.sparse.linalg import LinearOperator, cg
from scipy.spatial.distance import cdist
from tqdm import tqdm

import jaxcur
from jaxcur.operators import Entries

SIZE = int(sys.argv[1]) if sys.argv[1:] else 100_000
RANK, STEPS, GRID = 100, 30, np.linspace(0, 1, 512)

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


def exact_loss_and_mean(logs, x, y):
    """In NumPy's float64, from the whole kernel."""
    length, amplitude, noise = np.exp(np.float64(logs))
    K = amplitude**2 * np.exp(-cdist(x, x, "sqeuclidean") / (2 * length**2))
    L = scipy.linalg.cho_factor(K + noise**2 * np.eye(len(x)))
    weights = scipy.linalg.cho_solve(L, y)
    return np.mean(y * weights + 2 * np.log(L[0].diagonal())), K @ weights


def posterior_mean(logs, x, y, landmarks):
    noise = jnp.exp(2 * logs[2])
    return y - noise * jaxcur.nystrom(kernel(logs, x), landmarks=landmarks).solve(y, noise)


def train(x, y):
    landmarks = jaxcur.nystrom(kernel(FIRST_GUESS, x), RANK).cols  # fixed, for a smooth loss
    optimizer = optax.adam(optax.cosine_decay_schedule(0.15, STEPS), b1=0.6, b2=0.9)
    logs, state = FIRST_GUESS, optimizer.init(FIRST_GUESS)
    for _ in tqdm(range(STEPS), leave=False, disable=None):
        updates, state = optimizer.update(loss_and_gradient(logs, x, y, landmarks)[1], state)
        logs = optax.apply_updates(logs, updates)
    print(
        "{:,} points: length {:.3f}, amplitude {:.2f}, noise {:.4f}".format(len(x), *np.exp(logs))
    )
    return logs, landmarks


loss_and_gradient = jax.jit(jax.value_and_grad(approximate_loss))
few = x[:2000], y[:2000]
logs, landmarks = train(*few)
(loss, gradient), (exact, mean) = (
    loss_and_gradient(logs, *few, landmarks),
    exact_loss_and_mean(logs, *few),
)
slopes = [
    (exact_loss_and_mean(np.float64(logs) + h, *few)[0] - exact) / 1e-6 for h in 1e-6 * np.eye(3)
]
print(f"  loss {loss:.5f}, exact {exact:.5f}")
print(f"  gradient {np.round(np.float64(gradient), 4)}, exact {np.round(slopes, 4)}")
print(f"  posterior means differ by {np.std(posterior_mean(logs, *few, landmarks) - mean):.1e}")

logs, landmarks = train(x, y)
miss = np.std(posterior_mean(logs, x, y, landmarks) - truth)
print(f"  the posterior mean misses the true function by {miss:.4f}")

length, amplitude, noise = np.exp(np.float64(logs))
d = jaxcur.nystrom(kernel(logs, x), landmarks=landmarks)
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
    _, failed = cg(
        system,
        np.float64(y),
        rtol=1e-6,
        M=preconditioner,
        callback=lambda _, steps=steps: steps.append(1),
    )
    assert not failed
    print(f"  conjugate gradients {name}: {len(steps)} iterations.")
