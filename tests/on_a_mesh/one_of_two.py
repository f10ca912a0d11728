"""One of two processes that train together. `tests/test_two_processes.py` starts them.

Its arguments are its number, the coordinator's port, a folder, and `start` or `resume`.
"""

import functools
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jaxlib import _jax

import planner
from planner.training.homes import SMALLEST_SPLIT

FIT = {"batch_size": 8, "epochs": 2, "progress": False}


def loss_fn(params, x, y, key):
    hidden = jnp.tanh(x @ params["body"])
    hidden *= jax.random.bernoulli(key, 0.9, hidden.shape)
    return jnp.square(hidden @ params["head"] + params["bias"] - y).mean()


def draw(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def make_trainer(mesh=None, seed=0):
    wide = SMALLEST_SPLIT // 4
    params = {"body": draw(seed, 3, wide), "head": draw(1, wide, 4) / 64, "bias": draw(2, 4)}
    optimizer, key = optax.sgd(1e-3, momentum=0.9), jax.random.key(0)
    return planner.Trainer(
        loss_fn, params, optimizer, trainable=["head", "bias"], key=key, mesh=mesh
    )


def examples():
    """Two devices do not divide the last batch."""
    return draw(3, 19, 3), draw(4, 19, 4)


def join(number, port):
    """Every socket is on loopback: Gloo would otherwise listen on the host name's address."""
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=number,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=30,
        shutdown_timeout_seconds=10,
    )
    on_loopback = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    with mock.patch.object(_jax, "make_gloo_tcp_collectives", on_loopback):
        return jax.make_mesh((jax.device_count(),), ("data",))


def start(mesh, folder):
    """Saves after one `fit`, and goes on until it is stopped."""
    with pytest.raises(planner.PlanError, match="differ in their params"):
        make_trainer(mesh, seed=jax.process_index())
    trainer = make_trainer(mesh)
    with pytest.raises(planner.PlanError, match="differ in their batch"):
        trainer.step(draw(jax.process_index(), 8, 3), draw(0, 8, 4))
    trainer.fit(examples(), **FIT)
    with pytest.raises(planner.PlanError, match=r"trainer\.save"):
        trainer.save(__file__)
    trainer.save(folder / "first")
    print("saved", flush=True)
    while True:
        trainer.fit(examples(), **FIT)


def resume(mesh, folder):
    trainer = make_trainer(mesh)
    trainer.restore(folder / "first")
    trainer.fit(examples(), **FIT)
    trainer.save(folder / "second")
    np.save(folder / f"head{jax.process_index()}.npy", trainer.params["head"])


if __name__ == "__main__":
    number, port, folder, task = sys.argv[1:]
    {"start": start, "resume": resume}[task](join(int(number), port), Path(folder))
