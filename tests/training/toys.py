"""Small models, and training written out by hand to compare the trainer with."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import planner

ROOT = Path(__file__).parents[2]


def draw(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def make_params():
    return jax.device_put(
        {
            "body": {"w": draw(0, 3, 4), "b": draw(1, 4)},
            "head": {"w": draw(2, 4, 2), "b": draw(3, 2)},
        }
    )


def loss_fn(params, x, y):
    hidden = jnp.tanh(x @ params["body"]["w"] + params["body"]["b"])
    return jnp.mean((hidden @ params["head"]["w"] + params["head"]["b"] - y) ** 2)


def stack_loss(params, x, y):
    for layer in params["stack"]:
        x = jnp.tanh(x @ layer)
    return jnp.mean((x[:, :2] - y) ** 2)


def batch(seed=0, size=5):
    return draw(100 + seed, size, 3), draw(200 + seed, size, 2)


def make_trainer(optimizer=None, trainable="head", **options):
    optimizer = optimizer or optax.adamw(0.05, weight_decay=0.1)
    return planner.Trainer(loss_fn, make_params(), optimizer, trainable=trainable, **options)


gradient = jax.jit(jax.grad(loss_fn))


def by_hand(optimizer, batches, names=("head",)):
    """Plain Optax on the named entries alone."""
    params = make_params()
    state, update = (
        optimizer.init({name: params[name] for name in names}),
        jax.jit(optimizer.update),
    )
    for args in batches:
        trained, grads = (
            {name: t[name] for name in names} for t in (params, gradient(params, *args))
        )
        updates, state = update(grads, state, trained)
        params = params | optax.apply_updates(trained, updates)
    return params


def clipped(tree, limit):
    norm = np.sqrt(sum(np.sum(np.square(leaf)) for leaf in jax.tree.leaves(tree)))
    return jax.tree.map(lambda leaf: leaf * min(1, limit / norm), tree)


def adam_by_element(loss, params, masks, rate, before=np.inf, after=np.inf):
    """Adam in which every element counts its own steps. `masks` says what trains at each step.

    The gradient is clipped to the norm `before`, and Adam's direction to the norm `after`.
    """
    tmap, grad = jax.tree.map, jax.jit(jax.grad(loss))
    params = tmap(lambda leaf: np.asarray(leaf, np.float64), params)
    count = mean = square = tmap(np.zeros_like, params)
    for step, mask in enumerate(masks):
        on = jax.tree.broadcast(mask, params)
        grads = clipped(
            tmap(lambda g, o: np.asarray(g) * o, grad(params, *batch(step)), on), before
        )
        count = tmap(np.add, count, on)
        mean = tmap(lambda m, g, o: m + 0.1 * (g - m) * o, mean, grads, on)
        square = tmap(lambda v, g, o: v + 0.001 * (g * g - v) * o, square, grads, on)
        direction = clipped(tmap(_adam_direction, count, mean, square, on), after)
        params = tmap(np.subtract, params, tmap(lambda d, step=step: rate(step) * d, direction))
    return params


def _adam_direction(count, mean, square, on):
    count = np.maximum(count, 1)
    return on * mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8)


def assert_close(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for left, right in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(left, right, rtol=2e-5, atol=1e-5)


def bits(tree):
    """Equal only for trees with the same structure, types and bits."""
    leaves, structure = jax.tree.flatten(tree)
    is_key = [jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key) for leaf in leaves]
    arrays = [
        np.asarray(jax.random.key_data(x) if k else x) for x, k in zip(leaves, is_key, strict=True)
    ]
    return structure, [(array.dtype, array.shape, array.tobytes()) for array in arrays]


def everything(trainer):
    return bits(
        (trainer.params, trainer.opt_state, trainer.state, trainer.grads, trainer.step_count)
    )


@contextlib.contextmanager
def compilations():
    """Collects an entry for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def start_python(code, *args, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **options)


def run_python(code, *args):
    with start_python(code, *args) as process:
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 0
    return output


def stop_if(process, condition):
    """Leaves the process stopped, and says so, if the condition holds while it is."""
    if not condition():
        return False
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    if not (holds := condition()):
        process.send_signal(signal.SIGCONT)
    return holds
