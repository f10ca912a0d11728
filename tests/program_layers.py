"""The pieces that random programs are made of, each in the ways that people spell it.

A stem makes activations of shape (batch, tokens, width), a layer maps them to others, and a head
gives the loss. Each takes a `programs.Scope`, which makes weights and data as they are asked for.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

STEMS, LAYERS, HEADS = {}, {}, {}
VOCABULARY = 11


def _listed_in(table):
    return lambda function: table.setdefault(function.__name__, function)


stem, layer, head = map(_listed_in, (STEMS, LAYERS, HEADS))


@stem
def features(s, shape):
    return s.floats("x", *shape)


@stem
def embedding(s, shape):
    table, ids = s.table(shape[2]), s.integers("ids", VOCABULARY, *shape[:2])
    h = s.choose(
        lambda: table[ids],
        lambda: jnp.take(table, ids, axis=0),
        lambda: jax.nn.one_hot(ids, VOCABULARY) @ table,
    )()
    positions = s.weight("positions", shape[1] + 2, shape[2])
    return h + s.choose(positions[: shape[1]], positions[jnp.arange(shape[1])], 0.0)


@stem
def patches(s, shape):
    batch, tokens, width = shape
    image = s.floats("image", batch, 2 * tokens, 2, 3)
    return _convolve(s, image, width, (2, 2), (2, 2), "VALID").reshape(shape)


def _activation(s):
    return s.choose(jnp.tanh, jax.nn.gelu, jax.nn.silu, jax.nn.relu, jax.nn.softplus, jnp.sin)


def _project(s, name, h, width=None):
    w = s.weight(name, h.shape[-1], width or h.shape[-1])
    return s.choose(
        lambda: h @ w,
        lambda: jnp.einsum("...d,de->...e", h, w),
        lambda: (h.reshape(-1, h.shape[-1]) @ w).reshape(*h.shape[:-1], -1),
        lambda: jnp.moveaxis(jnp.tensordot(w.T, h, (1, h.ndim - 1)), 0, -1),
    )()


@layer
def dense(s, h):
    return _activation(s)(_project(s, "w", h) + s.weight("b", h.shape[-1]))


@layer
def gated_mlp(s, h):
    gate, up = jnp.split(_project(s, "up", h, 12), 2, axis=-1)
    return h + _project(s, "down", jax.nn.silu(gate) * up, h.shape[-1])


@layer
def shared_weight(s, h):
    w = s.weight("w", h.shape[-1], h.shape[-1])
    return jnp.tanh(h @ w) @ s.choose(w, w.T)


@layer
def token_mixer(s, h):
    return h + jnp.einsum("btd,tu->bud", h, s.weight("w", h.shape[1], h.shape[1]))


@layer
def lora(s, h):
    width = h.shape[-1]
    w, a, b = s.weight("w", width, width), s.weight("a", width, 2), s.weight("b", 2, width)
    return s.choose(
        lambda: h @ (w + a @ b),
        lambda: h @ (w + 0.5 * (a @ b)),
        lambda: h @ (a @ b / 2 + w).T,
        lambda: h @ w + (h @ a) @ b,
    )()


def _queries_keys_values(s, h):
    """Each is (batch, tokens, heads, 2), with four query heads."""
    groups = s.choose(4, 2, 1)
    sizes = {"q": 4, "k": groups, "v": groups}
    return [_project(s, n, h, 2 * k).reshape(*h.shape[:2], k, 2) for n, k in sizes.items()]


def _attention_mask(s, batch, tokens):
    causal = s.choose(
        lambda: np.tril(np.ones((tokens, tokens), bool)),
        lambda: jnp.tril(jnp.ones((tokens, tokens))) > 0,
        lambda: jnp.arange(tokens)[:, None] >= jnp.arange(tokens),
    )()
    padding = s.real_tokens(batch, tokens)[:, None, None, :]
    return s.choose(causal, padding, causal & padding, np.ones((tokens, tokens), bool))


@layer
def attention(s, h):
    q, k, v = _queries_keys_values(s, h)
    k, v = (jnp.repeat(x, 4 // x.shape[2], axis=2) for x in (k, v))
    scores = s.choose(
        lambda: jnp.einsum("bqhd,bkhd->bhqk", q, k),
        lambda: q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1),
    )() / np.sqrt(2)
    mask = _attention_mask(s, *h.shape[:2])
    lowest = s.choose(jnp.finfo(h.dtype).min, -1e9, -1e4, -2.0)
    weights = s.choose(
        lambda: jax.nn.softmax(jnp.where(mask, scores, lowest)),
        lambda: jax.nn.softmax(jnp.where(mask | np.eye(h.shape[1], dtype=bool), scores, -jnp.inf)),
        lambda: jax.nn.softmax(scores + jnp.where(mask, 0.0, min(lowest, -1e30))),
        lambda: jax.nn.softmax(scores + (1.0 - mask) * s.choose(-1e4, -2.0)),
        lambda: jax.nn.softmax(scores, where=mask),
    )()
    mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, v)
    return h + _project(s, "o", mixed.reshape(*h.shape[:2], -1), h.shape[-1])


@layer
def grouped_attention(s, h):
    q, k, v = _queries_keys_values(s, h)
    q = q.reshape(*h.shape[:2], k.shape[2], -1, 2)
    scores = jnp.einsum("bqgrd,bkgd->bgrqk", q, k)
    mask = jnp.expand_dims(_attention_mask(s, *h.shape[:2]), -3)
    weights = jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(h.dtype).min))
    mixed = jnp.einsum("bgrqk,bkgd->bqgrd", weights, v)
    return h + _project(s, "o", mixed.reshape(*h.shape[:2], -1), h.shape[-1])


@layer
def library_attention(s, h):
    real = s.real_tokens(*h.shape[:2])
    masks = s.choose(
        {},
        {"mask": real[:, None, None, :]},
        {"key_value_seq_lengths": real.sum(1, dtype=jnp.int32)},
    )
    q, k, v = _queries_keys_values(s, h)
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=s.choose(True, False), **masks)
    return h + _project(s, "o", mixed.reshape(*h.shape[:2], -1), h.shape[-1])


@layer
def rotary(s, h):
    angles = jnp.arange(h.shape[1])[:, None] / (1.0 + jnp.arange(h.shape[2]))
    turned = s.choose(
        lambda: jnp.concatenate([-h[..., h.shape[2] // 2 :], h[..., : h.shape[2] // 2]], -1),
        lambda: jnp.stack([-h[..., 1::2], h[..., ::2]], -1).reshape(h.shape),
    )()
    return h * jnp.cos(angles) + turned * jnp.sin(angles)


@layer
def norm(s, h):
    normed = s.choose(
        lambda: (h - h.mean(-1, keepdims=True)) / jnp.sqrt(h.var(-1, keepdims=True) + 0.01),
        lambda: h * lax.rsqrt(jnp.mean(h**2, -1, keepdims=True) + 0.01),
        lambda: jax.nn.standardize(h, axis=(1, 2), epsilon=0.01),
    )()
    return normed * s.weight("scale", h.shape[-1]) + s.weight("bias", h.shape[-1])


@layer
def batch_norm(s, h):
    axes = s.choose((0, 1), (0,))
    mean, variance = h.mean(axes), h.var(axes)
    s.report("mean", mean)
    return (h - mean) * lax.rsqrt(variance + 0.01) * s.weight("scale", h.shape[-1])


@layer
def dropout(s, h):
    shape = s.choose(h.shape, (h.shape[0], 1, 1), h.shape[1:])
    return s.choose(
        lambda: jnp.where(jax.random.bernoulli(s.key(), 0.8, shape), h / 0.8, 0),
        lambda: h * (jax.random.uniform(s.key(), shape, jnp.float32) < 0.8),
        lambda: h + 0.1 * jax.random.normal(s.key(), shape),
        lambda: jax.vmap(lambda key, x: x * jax.random.bernoulli(key, 0.8, x.shape))(
            jax.random.split(s.key(), len(h)), h
        ),
    )()


@layer
def soft_prompt(s, h):
    prompt = s.weight("prompt", 2, h.shape[2])
    prompt = s.choose(
        jnp.broadcast_to(prompt, (len(h), *prompt.shape)),
        jnp.tile(prompt[None], (len(h), 1, 1)),
        jnp.repeat(prompt[None], len(h), axis=0),
    )
    return jnp.concatenate(s.choose([prompt, h], [h, prompt]), axis=1)


@layer
def slicing(s, h):
    if h.shape[1] < 3:
        return h[:, ::-1]
    return s.choose(
        h[:, 1:],
        h[:, :-1],
        h[:, ::2],
        h[:, np.array([2, 0, 2])],
        h[-2:],
        lax.dynamic_slice_in_dim(h, s.integers("start", 2), 2, axis=1),
    )


@layer
def padding(s, h):
    return s.choose(
        lambda: jnp.pad(h, ((0, 0), (1, 2), (0, 0))),
        lambda: jnp.pad(h, ((1, 0), (0, 1), (0, 0)), constant_values=0.5),
        lambda: jnp.pad(h, ((0, 0), (1, 1), (0, 0)), mode="edge"),
        lambda: lax.pad(h, 0.0, ((0, 0, 0), (1, -1, 1), (0, 0, 0))),
    )()


@layer
def updating(s, h):
    token = s.weight("token", h.shape[2])
    return s.choose(
        lambda: h.at[:, 0].set(token),
        lambda: h.at[jnp.arange(len(h)), s.integers("at", h.shape[1], len(h))].add(token),
        lambda: lax.dynamic_update_slice(h, token[None, None], (0, 0, 0)),
        lambda: jnp.where(s.real_tokens(*h.shape[:2])[..., None], h, token),
    )()


@layer
def shuffling(s, h):
    batch, tokens, width = h.shape
    return s.choose(
        lambda: h.reshape(tokens, batch, width),
        lambda: h.swapaxes(0, 1),
        lambda: h.reshape(batch, width, tokens).swapaxes(1, 2),
        lambda: h + jnp.roll(h, 1, axis=s.choose(0, 1)),
        lambda: jnp.cumsum(h, axis=s.choose(0, 1)) / 2,
        lambda: jnp.concatenate([h, jnp.sin(h)], axis=s.choose(0, 1)),
        lambda: h * jnp.arange(1, batch + 1)[:, None, None] / batch,
    )()


def _convolve(s, image, width, window, strides, padding, groups=1, dilation=None):
    """Takes and gives channels last, and works in either order."""
    kernel = s.weight("kernel", *window, image.shape[-1] // groups, width) / 2
    options = {"feature_group_count": groups, "rhs_dilation": dilation}
    if s.choose(True, False):
        options["dimension_numbers"] = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(image, kernel, strides, padding, **options)
    image, kernel = image.transpose(0, 3, 1, 2), kernel.transpose(3, 2, 0, 1)
    result = lax.conv_general_dilated(image, kernel, strides, padding, **options)
    return result.transpose(0, 2, 3, 1)


@layer
def convolution(s, h):
    image = h.reshape(*h.shape[:2], -1, 2)
    window, strides = s.choose((3, 3), (1, 1), (2, 3)), s.choose((1, 1), (2, 1), (2, 2))
    padding = s.choose("SAME", ((2, 1), (1, 1)))
    groups, dilation = s.choose((1, None), (1, None), (2, None), (1, (2, 1)))
    image = _convolve(s, image, 4, window, strides, padding, groups, dilation)
    image = _activation(s)(image + s.weight("b", 4))
    return _project(s, "w", image.reshape(*image.shape[:2], -1), h.shape[2])


@layer
def pooling(s, h):
    order = s.choose((0, 1, 2, 3), (0, 3, 1, 2))
    window, strides = s.choose(((2, 2), (2, 2)), ((3, 3), (2, 2)), ((2, 1), (1, 1)))
    window, strides = ([(1, *sizes, 1)[axis] for axis in order] for sizes in (window, strides))
    start, combine = s.choose((-jnp.inf, lax.max), (0.0, lax.add))
    image = h.reshape(*h.shape[:2], -1, 2).transpose(order)
    image = lax.reduce_window(image, start, combine, window, strides, "SAME")
    image = image.transpose(np.argsort(order))
    return _project(s, "w", image.reshape(*image.shape[:2], -1), h.shape[2])


@layer
def stacked_scan(s, h):
    width = h.shape[2]
    stack = s.weight("w", 3, width, width), s.weight("b", 3, width)

    def block(h, weights):
        h = h + jnp.tanh(h @ weights[0] + weights[1])
        return h, h.mean(-1)

    block = s.choose(block, jax.checkpoint(block))
    h, means = lax.scan(block, h, stack, reverse=s.choose(False, True), unroll=s.choose(1, 2))
    return h + s.choose(0.0, means[1][..., None])


@layer
def recurrence(s, h):
    w, start = s.weight("w", h.shape[2], h.shape[2]), s.weight("start", h.shape[2])

    def step(carry, x):
        state, previous, count = carry
        return (jnp.tanh(previous @ w + x), state, count + 1), state / count

    carry = h[:, 0] * start, jnp.zeros_like(h[:, 0]), 1
    return h + lax.scan(step, carry, h.swapaxes(0, 1))[1].swapaxes(0, 1)


@layer
def branching(s, h):
    a, b = (s.weight(name, h.shape[2], h.shape[2]) for name in "ab")
    branches = lambda x: jnp.tanh(x @ a), lambda x: x @ b, lambda x: x
    return s.choose(
        lambda: lax.cond(s.integers("flag", 2) > 0, *branches[:2], h),
        lambda: lax.switch(s.integers("way", 3), branches, h),
        lambda: jax.vmap(lambda k, x: lax.switch(k, branches, x))(s.integers("ways", 3, len(h)), h),
    )()


@layer
def looping(s, h):
    w = s.weight("w", h.shape[2], h.shape[2])
    if s.choose(True, False):
        return lax.fori_loop(0, 2, lambda k, x: jnp.tanh(x @ w) + k, h)
    # JAX cannot differentiate a `while`, so this one only steers.
    steps, fixed = s.integers("steps", 3), lax.stop_gradient(w)
    _, gate = lax.while_loop(
        lambda carry: carry[0] < steps,
        lambda carry: (carry[0] + 1, jnp.cos(carry[1] @ fixed)),
        (0, lax.stop_gradient(h)),
    )
    return h * jnp.cos(gate)


@layer
def wrapped(s, h):
    inner = s.choose(dense, gated_mlp, norm, attention, dropout, batch_norm)
    wrap = s.choose(
        jax.jit,
        jax.checkpoint,
        lambda f: jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable),
        lambda f: jax.jit(jax.checkpoint(jax.jit(f))),
        jax.named_scope("scoped"),
    )
    return wrap(lambda x: inner(s.without_reports(), x))(h)


@layer
def mapped(s, h):
    w, axis = s.weight("w", h.shape[2], h.shape[2]), s.choose(0, 1)

    def one(x):
        return jnp.tanh(x @ w) - x.mean(0)

    return s.choose(jax.vmap(one, axis, axis), lambda x: lax.map(one, x))(h)


@jax.custom_jvp
def _straight_through(x):
    return jnp.round(x * 4 + 0.123) / 4


@jax.custom_vjp
def _centre_gradient(x):
    """Its gradient couples the examples, though its value does not."""
    return x


_straight_through.defjvps(lambda tangent, *_: tangent)
_centre_gradient.defvjp(lambda x: (x, None), lambda _, g: (g - g.mean(0) / 2,))


@layer
def custom_rule(s, h):
    return s.choose(_straight_through, _centre_gradient)(_project(s, "w", h))


@layer
def cut_branch(s, h):
    side = _project(s, "w", h)
    return s.choose(
        lambda: h + lax.stop_gradient(side),
        lambda: lax.stop_gradient(h) + side,
        lambda: h + jnp.floor(side + 0.123),
        lambda: h * (1 + (side > 0.123)),
        lambda: s.report("side", side) or h,
    )()


def _pool(s, h):
    real = s.real_tokens(*h.shape[:2])
    return s.choose(
        lambda: h[:, 0],
        lambda: h[:, -1, :],
        lambda: h.mean(1),
        lambda: (h * real[..., None]).sum(1) / jnp.maximum(real.sum(1, keepdims=True), 1),
        lambda: h[jnp.arange(len(h)), real.sum(1) - 1],
    )()


def _cross_entropy(s, logits, labels):
    """One loss for each label."""
    log_p, one_hot = jax.nn.log_softmax(logits), jax.nn.one_hot(labels, VOCABULARY)
    rows, flat = jnp.arange(labels.size), log_p.reshape(-1, VOCABULARY)
    return s.choose(
        lambda: -jnp.take_along_axis(log_p, labels[..., None], -1)[..., 0],
        lambda: -(one_hot * log_p).sum(-1),
        lambda: -flat[rows, labels.ravel()].reshape(labels.shape),
        lambda: (
            jax.nn.logsumexp(logits, -1)
            - jnp.take_along_axis(logits, labels[..., None], -1).squeeze(-1)
        ),
    )()


@head
def classifier(s, h):
    logits = _project(s, "w", _pool(s, h), VOCABULARY) + s.weight("b", VOCABULARY)
    s.report("logits", logits)
    return _cross_entropy(s, logits, s.integers("labels", VOCABULARY, len(h))).mean()


@head
def language_model(s, h):
    is_tied = s.choose(True, False)
    logits = h @ s.table(h.shape[2]).T if is_tied else _project(s, "w", h, VOCABULARY)
    labels = s.integers("labels", VOCABULARY, *h.shape[:2])
    labels = jnp.where(s.real_tokens(*h.shape[:2]), labels, -100)
    if h.shape[1] > 1 and s.choose(True, False):
        logits, labels = logits[:, :-1], labels[:, 1:]
    counts = labels != -100
    losses = _cross_entropy(s, logits, s.choose(jnp.where(counts, labels, 0), labels.clip(0)))
    s.report("count", counts.sum())
    kept = s.choose(losses * counts, jnp.where(counts, losses, 0), losses)
    return kept.sum() / jnp.maximum(counts.sum(), 1)


@head
def contrastive(s, h):
    a, b = (_project(s, name, _pool(s, h)) for name in "ab")
    a, b = (x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 0.01) for x in (a, b))
    log_p = jax.nn.log_softmax(a @ b.T * jnp.exp(s.weight("temperature")), s.choose(0, 1))
    return -s.choose(jnp.diag(log_p).mean(), jnp.trace(log_p), (log_p * jnp.eye(len(h))).sum())


@head
def regression(s, h):
    error = _project(s, "w", h, 2) - s.floats("y", *h.shape[:2], 2)
    decay = s.choose(0.0, 0.1 * jnp.sum(s.weight("w", h.shape[2], 2) ** 2))
    return s.choose(jnp.mean(error**2), jnp.sqrt(jnp.sum(error**2)), error[1:, -1].sum()) + decay


@head
def two_heads(s, h):
    return classifier(s.child("first"), h) + 0.5 * regression(s.child("second"), h)
