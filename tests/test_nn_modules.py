"""Attention, transformer blocks and residual CNNs, from the module classes of each framework."""

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from adapters import KEY
from reference import gaussian, relative_error

from jaxcur import nn

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

E, HEADS, DEPTH, UNITS = 8, 2, 8, 24
TOKENS, IMAGES = gaussian(2, 200, 5, E), gaussian(2, 60, 6, 6, 3)


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x, _=None):
        x += linen.MultiHeadDotProductAttention(HEADS, qkv_features=HEADS * DEPTH)(x)
        return x + linen.Dense(E)(linen.gelu(linen.Dense(UNITS)(linen.LayerNorm()(x)))), None


class LinenStack(linen.Module):
    @linen.compact
    def __call__(self, x):
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
        return linen.scan(linen.remat(LinenBlock), **options)()(x, None)[0]


class LinenCNN(linen.Module):
    @linen.compact
    def __call__(self, x):
        h = linen.relu(linen.BatchNorm(use_running_average=True)(linen.Conv(12, (3, 3))(x)))
        x = linen.relu(linen.Conv(12, (1, 1))(x + linen.Conv(3, (3, 3))(h)))
        return linen.Dense(4)(linen.max_pool(x, (3, 3), (3, 3)).mean((1, 2)))


class NNXBlock(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(HEADS, E, HEADS * DEPTH, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(E, UNITS, rngs=rngs), nnx.Linear(UNITS, E, rngs=rngs)

    def __call__(self, x):
        x += self.attention(x)
        return x + self.down(nnx.gelu(self.up(x)))


class NNXStack(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.vmap(lambda key: NNXBlock(nnx.Rngs(key)))(jax.random.split(rngs(), 2))

    def __call__(self, x):
        return nnx.scan(lambda x, block: (block(x), None))(x, self.blocks)[0]


class NNXCNN(nnx.Module):
    def __init__(self, rngs):
        self.a, self.b = nnx.Conv(3, 12, (3, 3), rngs=rngs), nnx.Conv(12, 3, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(12, use_running_average=True, rngs=rngs)
        self.c, self.head = nnx.Conv(3, 12, (1, 1), rngs=rngs), nnx.Linear(12, 4, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.c(x + self.b(nnx.relu(self.norm(self.a(x))))))
        return self.head(nnx.avg_pool(x, (3, 3), (3, 3)).mean((1, 2)))


class EquinoxBlock(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, key):
        self.attention = eqx.nn.MultiheadAttention(HEADS, E, qk_size=DEPTH, vo_size=DEPTH, key=key)
        self.mlp = eqx.nn.MLP(E, E, UNITS, 1, key=key)

    def __call__(self, x):
        x += self.attention(x, x, x)
        return x + jax.vmap(self.mlp)(x)


class EquinoxCNN(eqx.Module):
    layers: list

    def __init__(self, key):
        sizes = (3, 12, 3), (12, 3, 3), (3, 12, 1)
        self.layers = [eqx.nn.Conv2d(*size, padding="SAME", key=key) for size in sizes]
        self.layers.append(eqx.nn.Linear(12, 4, key=key))

    def __call__(self, x):
        (a, b, c, head), x = self.layers, jnp.moveaxis(x, -1, 0)
        x = jax.nn.relu(c(x + b(jax.nn.relu(a(x)))))
        return head(eqx.nn.MaxPool2d(3, 3)(x).mean((1, 2)))


def through_linen(model, budget, x, unseen, path):
    variables = jax.jit(model().init)(KEY, x)
    small, report = nn.linen.compress(model(), variables, budget, x, progress=False)
    run = jax.jit(lambda variables: nn.linen.apply(model(), variables, unseen))
    return report, run(variables), run(small)


def through_nnx(model, budget, x, unseen, path):
    original = nnx.jit(lambda: model(nnx.Rngs(0)))()
    small, report = nn.nnx.compress(original, budget, x, progress=False)
    nn.nnx.save(path, small)
    run = nnx.jit(lambda model: model(unseen))
    return report, run(original), run(nn.nnx.load(path, original))


def through_equinox(model, budget, x, unseen, path):
    original = eqx.filter_jit(model)(KEY)
    small, report = nn.equinox.compress(original, budget, x, progress=False)
    nn.equinox.save(path, small)
    run = eqx.filter_jit(lambda model: jax.vmap(model)(unseen))
    return report, run(original), run(nn.equinox.load(path, original))


def block(head_size, others=0):
    """The size of a block with one hidden unit, whose attention has one head of one dimension."""
    return head_size + (2 * E + 1 + E) + others


CNN = (27 + 1) + (27 + 3) + (3 + 1) + (4 + 4)  # with one channel in each hidden layer
FLAX_HEAD = 4 * E + 3 + E


@pytest.mark.parametrize(
    ("adapter", "model", "data", "least"),
    [
        (through_linen, LinenStack, TOKENS, 2 * block(FLAX_HEAD, others=2 * E)),
        (through_linen, LinenCNN, IMAGES, CNN + 4),
        (through_nnx, NNXBlock, TOKENS, block(FLAX_HEAD)),
        (through_nnx, NNXStack, TOKENS, 2 * block(FLAX_HEAD)),
        (through_nnx, NNXCNN, IMAGES, CNN + 4),
        (through_equinox, EquinoxBlock, TOKENS, block(HEADS * 4 * E)),  # it keeps its heads
        (through_equinox, EquinoxCNN, IMAGES, CNN),
    ],
)
@pytest.mark.exhaustive(but="LinenStack|NNXCNN")
def test_every_part_can_shrink_and_stays_dense(adapter, model, data, least, tmp_path):
    with pytest.raises(ValueError, match=rf"the least is {least}\."):
        adapter(model, 1, *data, tmp_path / "model")
    report, before, after = adapter(model, 0.8, *data, tmp_path / "model")
    assert all(layer.route != "factored" and layer.note for layer in report.layers.values())
    assert report.size_after <= 0.8 * report.size_before
    assert report.output_error < 0.25
    np.testing.assert_allclose(relative_error(before, after), report.output_error, rtol=0.35)
