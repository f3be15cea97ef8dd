"""On scikit-learn's digits: learn which 8 pixels to read, and repair a classifier by its cores.

python examples/digits.py [seeds]
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxcur
from jaxcur import nn

STEPS, PIXELS = 1000, 8


def init(key, *widths):
    keys, draw = jax.random.split(key, len(widths) - 1), jax.nn.initializers.he_normal()
    shapes = zip(keys, widths, widths[1:], strict=False)
    return [{"w": draw(key, (m, n)), "b": jnp.zeros(n)} for key, m, n in shapes]


def logits(layers, x):
    for layer in layers[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ layers[-1]["w"] + layers[-1]["b"]


def cross_entropy(layers, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits(layers, x), y).mean()


def accuracy(layers, x, y):
    return float((logits(layers, x).argmax(1) == y).mean())


def train(loss, params, optimizer, key, x, y):
    """`loss(params, x, y, step, key)`, on random batches."""

    def step(state, t):
        params, moments = state
        for_batch, for_loss = jax.random.split(jax.random.fold_in(key, t))
        batch = jax.random.randint(for_batch, (256,), 0, len(x))
        gradient = jax.grad(loss)(params, x[batch], y[batch], t, for_loss)
        updates, moments = optimizer.update(gradient, moments, params)
        return (optax.apply_updates(params, updates), moments), None

    return jax.lax.scan(step, (params, optimizer.init(params)), jnp.arange(STEPS))[0][0]


@functools.partial(jax.jit, static_argnames="parts")
def fit(layers, key, x, y, parts=""):
    optimizer = nn.train_only(optax.adamw(optax.cosine_decay_schedule(1e-2, STEPS)), parts)
    return train(lambda p, x, y, *_: cross_entropy(p, x, y), layers, optimizer, key, x, y)


@jax.jit
def learn_pixels(key, x, y):
    temperature = nn.SoftSelector.schedule(STEPS)

    def loss(params, x, y, step, key):
        selector, layers = params
        return cross_entropy(layers, selector.apply(x, temperature(step), key), y)

    params = nn.SoftSelector.init(x, PIXELS), init(key, PIXELS, 64, 10)
    return train(loss, params, optax.adam(3e-2), key, x, y)[0].indices()


def experiment(seed):
    """Held-out accuracies, by name."""
    images, labels = load_digits(return_X_y=True)
    split = train_test_split(images / 8, labels, test_size=0.3, random_state=seed)
    x, x_test, y, y_test = map(jnp.asarray, split)
    x, x_test, key = x - x.mean(0), x_test - x.mean(0), jax.random.key(seed)

    results = {}
    for name, pixels in {
        "8 random pixels": jax.random.permutation(key, 64)[:PIXELS],
        "8 pivoted pixels": jaxcur.select_columns(x, PIXELS).indices,
        "8 learned pixels": learn_pixels(key, x, y),
    }.items():
        layers = fit(init(key, PIXELS, 64, 10), key, x[:, pixels], y)
        results[name] = accuracy(layers, x_test[:, pixels], y_test)

    dense = fit(init(key, 64, 128, 128, 10), key, x, y)
    blind, _ = nn.compress(dense, 0.3, max_error=1, progress=False)
    factored, _ = nn.compress(dense, 0.3, logits, x, narrow=False, progress=False)
    models = {
        "dense classifier": dense,
        "factored to 30% without calibration": blind,
        "the same, with its cores trained": fit(blind, key, x, y, parts="core"),
        "factored to 30% with calibration": factored,
        "that, with its cores trained": fit(factored, key, x, y, parts="core"),
        "narrowed to 30% (the default)": nn.compress(dense, 0.3, logits, x, progress=False)[0],
    }
    return results | {name: accuracy(model, x_test, y_test) for name, model in models.items()}


if __name__ == "__main__":
    runs = [experiment(seed) for seed in range(int(sys.argv[1]) if sys.argv[1:] else 5)]
    print("| model | mean accuracy, % | by seed |\n|---|---|---|")
    for name in runs[0]:
        scores = 100 * np.array([run[name] for run in runs])
        print(f"| {name} | {scores.mean():.1f} | {', '.join(f'{s:.1f}' for s in scores)} |")
