"""A trainer on four devices follows the one on a single device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import planner
from planner.training.homes import SMALLEST_SPLIT
from tests.helpers import normal
from tests.on_a_mesh.meshes import AUTO, EXPLICIT, context, make_mesh, put
from tests.training.toys import assert_close, bits, compilations

WIDE = SMALLEST_SPLIT // 8


def make_params():
    shapes = {
        "table": (12, 8),
        "up": (8, WIDE),
        "down": (WIDE, 8),
        "bias": (8,),
        "spare": (8, WIDE),
    }
    return {name: normal(k, *shape) for k, (name, shape) in enumerate(shapes.items())}


def loss_fn(params, tokens, y, key):
    x = jax.nn.one_hot(tokens, 12) @ params["table"]
    x = x * jax.random.bernoulli(key, 0.8, x.shape)
    return jnp.square(jnp.tanh(x @ params["up"]) @ params["down"] + params["bias"] - y).mean()


def examples(count, seed=0):
    rng = np.random.default_rng(seed)
    return rng.integers(12, size=count, dtype=np.int32), rng.normal(size=(count, 8)).astype("f")


def make_trainer(params=None, trainable=("down", "bias"), **options):
    # With a small `eps`, Adam would blow up the rounding noise of a gradient near zero.
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.01, eps=1e-3))
    params, key = params or make_params(), jax.random.key(0)
    return planner.Trainer(loss_fn, params, optimizer, trainable=trainable, key=key, **options)


def assert_same_training(trainer, expected):
    for leaf in jax.tree.leaves(trainer.params):
        copies = {(str(shard.index), bits(shard.data)[1][0]) for shard in leaf.addressable_shards}
        assert len(copies) == len({index for index, _ in copies}), "replicas differ"
    assert_close(*jax.device_get([(t.params, t.opt_state) for t in (trainer, expected)]))


def held_by_a_device(trainer):
    """For each leaf that has moments, the share of them that the first device holds."""
    moments = {name: jax.tree.leaves(x)[0] for name, x in trainer.opt_state["leaves"].items()}
    return {name: x.addressable_data(0).size / x.size for name, x in moments.items()}


def run(trainer):
    """With an unused head, a batch that four does not divide, and an unfreeze."""
    losses = [trainer.step(*examples(8, seed)) for seed in range(2)]
    with pytest.warns(planner.PlanWarning, match="spare"):
        trainer.set_trainable(["up", "down", "bias", "spare"])
        losses.append(trainer.backward(*examples(8)))
    losses.append(trainer.backward(*examples(7)))
    trainer.update()
    return list(map(float, losses))


@pytest.fixture(scope="module")
def alone():
    trainer = make_trainer()
    return trainer, run(trainer)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_mesh_splits_large_moments_and_changes_no_result(kind, alone):
    mesh, params = make_mesh(kind), make_params()
    trainer = make_trainer(params, mesh=mesh)
    table = trainer.params["table"].addressable_data(1).unsafe_buffer_pointer()
    with context(mesh):
        losses = run(trainer)
    np.testing.assert_allclose(losses, alone[1], rtol=1e-5)
    assert_same_training(trainer, alone[0])
    assert held_by_a_device(trainer) == {"up": 1 / 4, "down": 1 / 4, "bias": 1}
    assert trainer.params["table"].addressable_data(1).unsafe_buffer_pointer() == table
    assert bits(params) == bits(make_params())  # The caller's arrays were not donated.


def test_split_weights_stay_split(alone):
    mesh, params = make_mesh(data=2, model=2), make_params()
    params["up"], params["down"] = (
        put(params["up"], mesh, None, "model"),
        put(params["down"], mesh, "model"),
    )
    trainer = make_trainer(params, mesh=mesh)
    run(trainer)
    assert_same_training(trainer, alone[0])
    assert held_by_a_device(trainer) == {"up": 1 / 4, "down": 1 / 4, "bias": 1}
    assert trainer.params["up"].sharding.is_equivalent_to(params["up"].sharding, 2)


@pytest.mark.parametrize("is_given", [True, False])
def test_one_program_serves_and_nothing_travels_but_the_batch(is_given):
    mesh = make_mesh()
    trainer, args = make_trainer(mesh=mesh if is_given else None), put(examples(8), mesh, "data")
    trainer.step(*args)
    with compilations() as compiled, jax.transfer_guard_device_to_device("disallow"):
        trainer.step(*args)
        trainer.step(*args)
    assert not compiled


def test_a_failed_step_changes_no_device():
    trainer, (tokens, y) = make_trainer(mesh=make_mesh()), examples(8)
    trainer.step(tokens, y)
    before = bits((trainer.params, trainer.opt_state))
    y[-1] = np.nan
    with pytest.raises(planner.NonFiniteError):
        trainer.step(tokens, y)
    assert bits((trainer.params, trainer.opt_state)) == before


def test_fit_caches_and_a_checkpoint_restores_onto_another_device_count(tmp_path):
    def loss(params, tokens, y):  # Without `jax.set_mesh`, explicit axes ask nothing of a model.
        hidden = jnp.tanh(params["table"][tokens] @ params["up"])
        return jnp.square(hidden @ params["down"] - y).mean()

    def trainer_on(mesh):
        optimizer = optax.sgd(0.1, momentum=0.9)
        return planner.Trainer(loss, make_params(), optimizer, trainable="down", mesh=mesh)

    four, two, one = map(trainer_on, (make_mesh(EXPLICIT), make_mesh(data=2), None))
    for trainer in (four, one):
        trainer.fit(examples(19), batch_size=8, epochs=2)
    assert "19 examples take" in four.plan.cache
    assert_same_training(four, one)
    four.save(tmp_path)
    two.restore(tmp_path)
    assert held_by_a_device(two) == {"down": 1 / 2}
    for trainer in (two, one):
        trainer.step(*examples(8))
    assert_same_training(two, one)
