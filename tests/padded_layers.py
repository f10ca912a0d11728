"""Pieces of random programs whose padding cannot reach the loss, so that their rows are packed."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.program_layers import VOCABULARY, _cross_entropy, _project, head, layer, stem


@stem
def counted_positions(s, shape):
    """Positions count the real tokens, as they do under left padding."""
    real = s.real_tokens(*shape[:2])
    positions = s.weight("positions", shape[1] + 1, shape[2])[jnp.cumsum(real, 1) * real]
    return s.table(shape[2])[s.integers("ids", VOCABULARY, *shape[:2])] + positions


@stem
def class_token(s, shape):
    batch, tokens, width = shape
    first = jnp.broadcast_to(s.weight("first", width), (batch, 1, width))
    rest = jnp.tanh(_project(s, "w", s.floats("x", batch, tokens - 1, width)))
    return jnp.concatenate([first, rest], axis=1)


def _visible(s, batch, tokens):
    """By example, head, query and key."""
    real, at = s.real_tokens(batch, tokens), jnp.arange(tokens)
    keys, distance = real[:, None, None, :], at[:, None] - at
    return s.choose(
        keys,
        keys,
        keys & (distance >= 0),
        keys & real[:, None, :, None],
        keys & (abs(distance) <= 2),
        keys | (distance == 0),
        np.tril(np.ones((1, 1, tokens, tokens), bool)),
    )


def _weights(s, scores, visible):
    lowest = s.choose(jnp.finfo(scores.dtype).min, -1e9, -2.38e38)
    scores = s.choose(
        lambda: jnp.where(visible, scores, lowest),
        lambda: jnp.where(~visible, lowest, scores),
        lambda: scores + (1.0 - visible) * min(lowest, -1e35),
    )()

    def by_hand(top):
        exps = jnp.exp(scores - top(scores.max(-1, keepdims=True)))
        return exps / exps.sum(-1, keepdims=True)

    return s.choose(
        lambda: jax.nn.softmax(scores),
        lambda: jax.nn.softmax(scores),
        lambda: by_hand(lax.stop_gradient),
        lambda: by_hand(lambda top: top),
    )()


def _attend(s, h, matrices, visible):
    batch, tokens, width = h.shape
    q, k, v = ((h @ w).reshape(batch, tokens, 2, -1).swapaxes(1, 2) for w in matrices)
    if s.choose(False, False, True):  # Examples and heads share an axis, as in PyTorch's `bmm`.
        q, k, v = (x.reshape(2 * batch, tokens, -1) for x in (q, k, v))
        visible = jnp.broadcast_to(visible, (batch, 2, tokens, tokens)).reshape(-1, tokens, tokens)
    scores = q @ k.swapaxes(-1, -2) + s.choose(0.0, 0.0, s.weight("relative", tokens, tokens))
    weights = _weights(s, scores, visible)
    if s.choose(False, False, True):
        weights = jnp.where(jax.random.bernoulli(s.key(), 0.8, weights.shape), weights, 0)
    mixed = (weights @ v).reshape(batch, 2, tokens, -1)
    return h + mixed.swapaxes(1, 2).reshape(batch, tokens, width)


@layer
def masked_attention(s, h):
    matrices = [s.weight(name, h.shape[2], h.shape[2]) for name in "qkv"]
    visible = _visible(s, *h.shape[:2])
    attend = s.choose(lambda f: f, lambda f: f, jax.checkpoint)
    return attend(lambda h: _attend(s, h, matrices, visible))(h)


@layer
def scanned_attention(s, h):
    stacks = [s.weight(name, 3, h.shape[2], h.shape[2]) for name in "qkv"]
    visible = _visible(s, *h.shape[:2])

    def block(h, matrices):
        return jnp.tanh(_attend(s, h, matrices, visible)), None

    return lax.scan(s.choose(block, jax.checkpoint(block)), h, stacks)[0]


@layer
def zeroed_padding(s, h):
    real = s.real_tokens(*h.shape[:2])[..., None]
    h = s.choose(h * real, jnp.where(real, h, 0))
    return h + s.choose(
        0.0,
        jnp.tanh(h.sum(1, keepdims=True)),
        jnp.cumsum(h, 1) * real,
        jnp.pad(h[:, :-1], ((0, 0), (1, 0), (0, 0))),
    )


@head
def pooled(s, h):
    real = s.real_tokens(*h.shape[:2])
    count = jnp.maximum(real.sum(1, keepdims=True), 1)
    vector = s.choose(
        lambda: h[:, 0],
        lambda: h[:, -1],
        lambda: h[:, :2].mean(1),
        lambda: (h * real[..., None]).sum(1) / count,
        lambda: jnp.einsum("btd,bt->bd", h, real / count),
        lambda: (_weights(s, h @ s.weight("query", h.shape[2]), real)[..., None] * h).sum(1),
        lambda: h[jnp.arange(len(h)), count[:, 0] - 1],
        lambda: jnp.take_along_axis(h, count[..., None] - 1, axis=1)[:, 0],
    )()
    logits = _project(s, "w", vector, VOCABULARY) + s.weight("b", VOCABULARY)
    labels = s.integers("labels", VOCABULARY, len(h))
    s.report("logits", logits)
    s.report("right", (logits.argmax(-1) == labels).sum())
    return _cross_entropy(s, logits, labels).mean()


@head
def tagged(s, h):
    """Some real tokens have a label, which may be the next token's."""
    logits = h @ s.choose(s.table(h.shape[2]).T, s.weight("w", h.shape[2], VOCABULARY))
    labels = s.integers("labels", VOCABULARY, *h.shape[:2])
    counts = s.real_tokens(*h.shape[:2]) & (labels > s.choose(-1, 4))
    if s.choose(True, False):
        logits, labels, counts = logits[:, :-1], labels[:, 1:], counts[:, 1:]
    losses = _cross_entropy(s, logits, labels)
    losses = s.choose(losses * counts, jnp.where(counts, losses, 0), jnp.where(~counts, 0, losses))
    s.report("losses", s.choose(losses, losses.sum(1)))
    s.report("right", s.choose(jnp.sum((logits.argmax(-1) == labels) & counts), counts.sum()))
    by_example = (losses.sum(1) / jnp.maximum(counts.sum(1), 1)).mean()
    return s.choose(losses.sum() / jnp.maximum(counts.sum(), 1), by_example)
