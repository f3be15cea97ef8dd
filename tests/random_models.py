"""Models composed at random from the parts of real ones, and from parts that must not be narrowed.

`python tests/random_models.py FIRST LAST` checks a range of seeds.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcur.nn.calibration import Calibration
from jaxcur.nn.candidates import Candidates, by_dimension
from jaxcur.nn.model import Model
from jaxcur.nn.narrowing import PairNarrowing
from jaxcur.nn.parts import Weights
from jaxcur.nn.removal import shrunk
from jaxcur.nn.rescaling import Comparison
from jaxcur.nn.widths import KINDS

E, TOKENS = 8, 6

# Steps between two products. The first ones keep the units apart.
BETWEEN = [
    jax.nn.gelu,
    lambda h: jnp.tanh(h) / h.shape[-1] ** 0.5,
    lambda h: jax.checkpoint(jnp.sin)(h),
    lambda h: h - h.mean(1, keepdims=True),
    lambda h: jnp.pad(h, ((0, 0), (1, 0), (0, 0)))[:, :-1] * h,
    lambda h: jnp.tanh(h.reshape(-1, h.shape[-1])).reshape(h.shape),
    lambda h: jnp.concatenate(jnp.split(h, 2, -1)[::-1], -1) * h,
    lambda h: jnp.stack([h[..., 1::2], h[..., ::2]], -1).reshape(h.shape) + h * h,
    lambda h: jax.nn.softmax(h.reshape(*h.shape[:2], -1, 4)).reshape(h.shape),
    lambda h: jax.nn.standardize(h.reshape(*h.shape[:2], 3, -1)).reshape(h.shape),
    lambda h: h.reshape(*h.shape[:2], 2, -1).mT.reshape(h.shape) * h,
    lambda h: jnp.concatenate([h[..., :4], jnp.tanh(h[..., 4:])], -1),
    lambda h: jnp.tile(h[..., : h.shape[-1] // 2], (1, 1, 2)) * h,
    lambda h: h * jnp.arange(h.shape[-1])[None, None],
    lambda h: jnp.roll(h, 3, -1) * h,
    lambda h: h[..., ::-1] * h,
    lambda h: h + h.shape[-1],
    lambda h: h * h[..., 2:3],
    lambda h: h + jnp.tanh(h @ h.mT) @ h,
    lambda h: jnp.cumsum(h, -1),
    jax.nn.softmax,
]


def mlp(rng, style=None):
    style, between = style or rng.choice(["plain", "fused", "shared"]), rng.choice(BETWEEN)
    shapes = {"up": (E, 24 if style == "fused" else 12), "down": (12, E), "bias": (1, 1, E)}

    def block(p, x):
        h = x @ p["up"]
        h = between(jnp.multiply(*jnp.split(h, 2, -1)) if style == "fused" else h)
        return x + h @ p["down"] + p["bias"] + (h @ p["up"].T if style == "shared" else 0)

    return shapes, block


def rotated(x, frequencies, style):
    angles = jnp.arange(x.shape[1])[None, :, None, None] * frequencies[None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    if style == "interleaved":
        a, b = x[..., ::2], x[..., 1::2]
        return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)
    a, b = jnp.split(x, 2, -1)
    cos, sin = (jnp.concatenate([y, y], -1) for y in (cos, sin))
    return x * cos + jnp.concatenate([-b, a], -1) * sin


def attention(rng, layout=None, rotary=None, scale=None, repeats=None):
    layout = layout or rng.choice(["3d", "heads fixed", "depth fixed", "fused", "fused by head"])
    rotary = rotary or rng.choice(["none", "none", "halves", "interleaved", "computed"])
    scale = scale or rng.choice(["scores", "queries", "constant", "library"])
    H, D, R = 3, 4, repeats or (1 if "fused" in layout else rng.integers(1, 3))
    sizes = {"q": (H * R, D), "k": (H, D), "v": (H, D)}
    shapes = {n: (E, *s) if layout == "3d" else (E, s[0] * s[1]) for n, s in sizes.items()}
    if "fused" in layout:
        shapes = {"qkv": (E, 3 * H * D), "qkv_bias": (1, 1, 3 * H * D)}
    shapes["o"] = (H * R * D, E)
    if rotary in ("halves", "interleaved"):
        shapes["frequencies"] = (H, D // 2)

    def block(p, x):
        lead = x.shape[:2]
        if layout == "3d":
            q, k, v = (jnp.einsum("bte,ehd->bthd", x, p[n]) for n in "qkv")
        elif layout == "fused":
            q, k, v = jnp.unstack((x @ p["qkv"] + p["qkv_bias"]).reshape(*lead, 3, H, -1), axis=2)
        elif layout == "fused by head":
            q, k, v = jnp.split((x @ p["qkv"] + p["qkv_bias"]).reshape(*lead, -1, 3 * D), 3, -1)
        else:
            tails = [(-1, D) if layout == "depth fixed" else (sizes[n][0], -1) for n in "qkv"]
            q, k, v = ((x @ p[n]).reshape(*lead, *t) for n, t in zip("qkv", tails, strict=True))
        repeats = q.shape[2] // k.shape[2]
        if rotary != "none":
            f = p.get("frequencies")
            if f is None:
                f = jnp.ones((k.shape[2], 1)) * 0.5 ** jnp.arange(k.shape[3] // 2)[None]
            q, k = rotated(q, jnp.repeat(f, repeats, 0), rotary), rotated(k, f, rotary)
        if scale == "library":
            mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        else:
            k, v = (jnp.repeat(y, repeats, 2) for y in (k, v))
            q = q / jnp.sqrt(q.shape[-1]) if scale == "queries" else q
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
            scores *= q.shape[-1] ** -0.5 if scale == "scores" else 0.5
            mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)
        return x + mixed.reshape(*lead, -1) @ p["o"]

    return shapes, block


def convolution(rng):
    between, depthwise, stride = rng.choice(BETWEEN[:9]), rng.random() < 0.5, rng.integers(1, 3)
    shapes = {"a": (3, E, 12), "scale": (1, 1, 12), "each": (3, 1, 12), "b": (2, 12, E)}

    def convolve(x, kernel, stride=1, **options):
        numbers = "NWC", "WIO", "NWC"
        return lax.conv_general_dilated(x, kernel, [stride], "SAME", None, None, numbers, **options)

    def block(p, x):
        h = between(convolve(x, p["a"]) * p["scale"])
        h = convolve(h, p["each"], feature_group_count=h.shape[-1]) if depthwise else h
        h = lax.reduce_window(h, -jnp.inf, lax.max, (1, 2, 1), (1, 1, 1), "SAME")
        return x + jnp.repeat(convolve(h, p["b"], stride), stride, 1)

    return shapes, block


def stacked(part, how):
    shapes, block = part

    def run(p, x):
        if how == "loop":
            for i in range(2):
                x = block(jax.tree.map(lambda w: w[i], p), x)  # noqa: B023
            return x
        body = jax.checkpoint(lambda x, p: (block(p, x), None))
        return lax.scan(body, x, p, reverse=how == "reversed")[0]

    return {name: (2, *shape) for name, shape in shapes.items()}, run


def assembled(parts, rng):
    """Parameters, a forward pass, and a batch."""
    params = [
        {name: np.float32(rng.normal(size=shape) / 4) for name, shape in shapes.items()}
        for shapes, _ in parts
    ]

    def apply(params, x):
        for p, (_, block) in zip(params, parts, strict=True):
            x = block(p, x)
        return x

    return params, apply, np.float32(rng.normal(size=(5, TOKENS, E)))


def random_model(rng):
    parts = [rng.choice([mlp, attention, attention, convolution])(rng) for _ in range(3)]
    hows = rng.choice(["", "", "", "scan", "reversed", "loop"], 3)
    return assembled([stacked(p, h) if h else p for p, h in zip(parts, hows, strict=True)], rng)


def check_narrowing(params, apply, x, rng):
    """Dropping random positions must give what zeroing them gives. Returns the kinds dropped.

    This is what `compress` relies on, without the run that would catch a failure there.
    """
    model = Model(params, apply, None, None)
    batch = Calibration(model, x, None).first
    comparison = Comparison(model, batch)
    found = Candidates(model, batch.trace, comparison, KINDS, False, lambda items, _: items)
    counts = by_dimension({group: rng.integers(1, group[0].full) for group in found.groups})

    padded = Weights(model.weights)
    for route in found.routes:
        for each in route.sums:
            groups, full, _ = route.blocks(each).shape
            route.orders[each] = rng.random((groups, full)).argsort()
            if each.can_rotate:
                route.bases[each] = np.eye(full) + rng.normal(size=(groups, full, full)) / 10
        route.prepare(padded, counts)
    original = model.forward(model.weights, x)
    tolerance = 1e-4 * abs(original).max()
    np.testing.assert_allclose(model.forward(list(padded), x), original, atol=tolerance)

    for route in found.routes:
        if isinstance(route, PairNarrowing):
            route.drop(padded, counts)
        else:
            layer, W = route.product, np.array(route.product.matrix(padded))
            W[np.setdiff1d(range(len(W)), route.kept(counts))] = 0
            layer.weight.write_matrix(padded, W, layer.rows + layer.columns)
    small = shrunk(padded, found.routes, counts, comparison)
    if small is None:  # The code takes some widths but not these, so compress would keep them.
        return None
    assert sum(w.size for w in small) == model.size(counts)
    expected = model.forward(list(padded), x)
    np.testing.assert_allclose(model.forward(small, x), expected, atol=1e-4 * abs(expected).max())
    return {each.kind for route in found.routes for each in route.sums}


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        rng = np.random.default_rng(seed)
        try:
            print(seed, check_narrowing(*random_model(rng), rng), flush=True)
        except Exception as error:
            print(seed, "FAULT", repr(error)[:200], flush=True)
