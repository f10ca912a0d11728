import json
import shutil
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import planner
from tests.training import toys
from tests.training.test_checkpoints import STORED, edit_manifest
from tests.training.toys import assert_close, batch, bits

SELECTION = {"head/w": np.s_[1:], "head/b": True}

RECEIVER = """
import pickle, sys
import numpy as np, optax, planner
pickle.load = pickle.loads = None
plan, params = planner.load(sys.argv[1])
x, y = np.ones((5, 3), np.float32), np.ones((5, 2), np.float32)
optimizer = optax.adam(0.1)
state = optimizer.init(plan.trainable(params))
for _ in range(2):
    loss, grads = plan(params, x, y)
    updates, state = optimizer.update(grads, state, plan.trainable(params))
    params = planner.apply_updates(params, updates)
assert "tests.training.toys" not in sys.modules
plan.save(sys.argv[1], params)
"""


def sent(folder, loss, params, *args, **options):
    plan = planner.compile(loss, params, *args, **options)
    plan.save(folder, params)
    return plan, *planner.load(folder)


def test_a_process_without_the_source_goes_on_training(tmp_path):
    sent(tmp_path, toys.loss_fn, toys.make_params(), *batch(), trainable=SELECTION)
    toys.run_python(RECEIVER, tmp_path)
    trainer = toys.make_trainer(optax.adam(0.1), SELECTION)
    trainer.fit([(np.ones((5, 3), np.float32), np.ones((5, 2), np.float32))] * 2)
    assert_close(planner.load(tmp_path)[1], trainer.params)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(("prune", "products", "outputs"), [(True, 3, 3), (False, 6, 8)])
def test_the_same_results_from_the_same_work(tmp_path, prune, products, outputs):
    options = {"trainable": SELECTION, "prune": prune}
    plan, loaded, params = sent(tmp_path, toys.loss_fn, toys.make_params(), *batch(), **options)
    assert bits(params) == bits(toys.make_params())
    assert bits(loaded(params, *batch(1))) == bits(plan(params, *batch(1)))
    assert bits(loaded.trainable(params)) == bits(plan.trainable(params))
    assert loaded.compiled.as_text().count(" dot(") == products
    assert loaded.compiled.out_tree.num_leaves == outputs
    assert (repr(loaded), loaded.report.skipped) == (repr(plan), plan.report.skipped)
    assert loaded.report.temp_bytes == plan.report.temp_bytes


def test_plain_containers_and_every_dtype_come_back_as_they_were(tmp_path):
    table = toys.draw(0, 5000, 2)
    params = {
        "z": [jnp.ones(2), None, (), {}, (jnp.ones(2, jnp.bfloat16), np.full(2, 0.1))],
        "a": {10: jnp.array(1j), 9: jnp.ones(3, jnp.int4), 2: jnp.zeros((0, 2))},
        "1": {("t", 1): jax.random.key(3), ("t", 0): np.arange(6).reshape(2, 3).T},
    }

    def loss(p, key, extra):
        value = (table * p["z"][0] * p["z"][4][0]).sum() * jax.random.uniform(key) * extra["scale"]
        return value, {"key": jax.random.fold_in(p["1"]["t", 1], 1), "pair": (value, [None])}

    args = jax.random.key(1), {"scale": 2.0}
    plan, loaded, back = sent(tmp_path, loss, params, *args, has_aux=True, trainable="z/0")
    assert bits(back) == bits(params)
    assert (list(back), list(back["a"])) == (["z", "a", "1"], [10, 9, 2])
    assert bits(loaded(back, *args)) == bits(plan(params, *args))
    assert loaded.compiled.out_tree.num_leaves == 4


def test_other_containers_come_back_as_dicts_and_are_matched_by_path(tmp_path):
    params = namedtuple("Layer", "weight bias")(jnp.array(2.0), jnp.array(3.0))
    _, loaded, back = sent(tmp_path, lambda p: p.weight**2 + p.bias, params, trainable="weight")
    assert back == {"weight": 2, "bias": 3}
    assert loaded(back) == (7, {"weight": 4, "bias": None})
    assert loaded(params) == (7, (4, None))
    assert loaded.trainable(back) == {"weight": 2, "bias": None}


@pytest.mark.parametrize(
    "callback",
    [lambda x: jax.pure_callback(np.sin, x, x), lambda x: (jax.debug.print("{}", x), x)[1]],
)
def test_a_plan_with_a_callback_is_refused(tmp_path, callback):
    with pytest.raises(planner.PlanError, match="callback"):
        sent(tmp_path, lambda w, x: w * callback(x), jnp.array(1.0), jnp.array(1.0))
    assert not any(tmp_path.iterdir())


def test_other_shapes_and_trees_are_refused_by_name(tmp_path):
    plan, loaded, params = sent(tmp_path, toys.loss_fn, toys.make_params(), *batch())
    with pytest.raises(planner.PlanError, match=r"args/0 has shape \(2, 3\)"):
        loaded(params, *batch(size=2))
    with pytest.raises(planner.PlanError, match="missing 'args/1'"):
        loaded(params, batch()[0])
    with pytest.raises(planner.PlanError, match="source"):
        loaded.why("head")
    with pytest.raises(planner.PlanError, match="lacks params/body/b"):
        plan.save(tmp_path, {"head": params["head"]})
    with pytest.raises(planner.PlanError, match="only a shape"):
        plan.save(tmp_path, jax.eval_shape(toys.make_params))


def write_stored_plan(folder):
    """What the files in `stored` were made from. It must never change."""
    params = {"layers": [(jnp.arange(3.0), jnp.array(2, jnp.bfloat16))]}
    loss = lambda p, x: (p["layers"][0][0] * x).sum() * p["layers"][0][1]  # noqa: E731
    sent(folder, loss, params, np.ones(3, np.float32), trainable={"layers/0/0": np.s_[1:]})


def assert_stored_weights_open(folder):
    plan, params = planner.load(folder)
    assert bits(params) == bits({"layers": [(jnp.arange(3.0), jnp.array(2, jnp.bfloat16))]})
    part = planner.Slice(jnp.array([1.0, 2.0]), np.s_[1:])
    assert bits(plan.trainable(params)) == bits({"layers": [(part, None)]})
    return plan, params


def test_a_plan_of_format_1_still_opens():
    plan, params = assert_stored_weights_open(STORED / "plan-1")
    loss, grads = plan(params, np.ones(3, np.float32))
    assert (loss, grads["layers"][0][0].value.tolist(), grads["layers"][0][1]) == (6, [2, 2], None)


@pytest.mark.parametrize("fault", ["refused", "damaged"])
def test_where_the_program_cannot_run_the_weights_load_and_the_call_names_the_jax(
    tmp_path, monkeypatch, fault
):
    def refuse(_):
        raise NotImplementedError("too old")

    folder = shutil.copytree(STORED / "plan-1", tmp_path / "plan")
    facts = json.loads((folder / "plan.json").read_text())["plan"]
    edit_manifest(folder / "plan.json", plan=facts | {"jax_version": "0.4.99"})
    if fault == "refused":
        monkeypatch.setattr(jax.export, "deserialize", refuse)
    else:
        next(folder.glob("*.export")).write_bytes(b"nothing")
    plan, params = assert_stored_weights_open(folder)
    with pytest.raises(planner.PlanError, match=r"jax==0\.4\.99"):
        plan(params, np.ones(3, np.float32))
