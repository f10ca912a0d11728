import json
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import planner
from tests.training import toys
from tests.training.toys import assert_close, batch, bits, everything, make_trainer

STORED = Path(__file__).parent / "stored"


def rich_trainer(seed=0):
    """It has every kind of thing that a checkpoint holds."""

    def loss(params, x, y, state, key):
        x = x + jax.random.normal(key, x.shape) + state["mean"]
        return toys.loss_fn(params, x, y), {"mean": x.mean(0), "seed": state["seed"]}

    params = toys.make_params()
    params["head"]["w"] = params["head"]["w"].astype(jnp.bfloat16)
    state = {"mean": jnp.zeros(3), "seed": jax.random.key(seed, impl="rbg")}
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(lambda n: 0.1 / (1 + n)))
    key = jax.random.key(seed)
    return planner.Trainer(loss, params, optimizer, trainable="head", state=state, key=key)


def first_half(trainer):
    trainer.fit(batch(size=4), batch_size=2)
    trainer.set_trainable({"head/w": True, "body/w": np.s_[2:]})
    trainer.step(*batch(1))
    trainer.backward(*batch(2), weight=3)


def second_half(trainer):
    trainer.step(*batch(3))
    trainer.set_trainable(None)
    trainer.fit(batch(size=4), batch_size=2)


RESUME = """
import sys
from tests.training.test_checkpoints import rich_trainer, second_half, everything
trainer = rich_trainer(seed=9)
trainer.restore(sys.argv[1])
second_half(trainer)
print(everything(trainer))
"""


def test_resuming_in_a_new_process_is_bit_identical_across_an_unfreeze(tmp_path):
    trainer = rich_trainer()
    first_half(trainer)
    trainer.save(tmp_path)
    saved = everything(trainer)
    second_half(trainer)
    assert toys.run_python(RESUME, tmp_path) == f"{everything(trainer)}\n"
    trainer.restore(tmp_path)  # Going back undoes the training of what thawed since.
    assert everything(trainer) == saved


def test_only_what_has_trained_is_written(tmp_path):
    params = {"frozen": jnp.ones((300, 300)), "table": jnp.ones((300, 300)), "once": jnp.ones(2)}

    def make():
        def loss(p):
            return (p["frozen"] * p["table"]).sum() + p["once"].sum()

        return planner.Trainer(loss, params, optax.adam(0.1), trainable="once")

    trainer, restored = make(), make()
    trainer.step()
    trainer.set_trainable({"table": np.array([7])})
    trainer.step()
    trainer.save(tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 10_000
    restored.restore(tmp_path)
    assert everything(restored) == everything(trainer)
    params["table"] = params["table"].at[8, 0].set(2)
    with pytest.raises(planner.PlanError, match=r"different base.*'table'"):
        make().restore(tmp_path)


@pytest.fixture
def folder(tmp_path):
    trainer = make_trainer()
    trainer.step(*batch())
    trainer.save(tmp_path)
    return tmp_path


def assert_refused(trainer, folder, message):
    before = everything(trainer)
    with pytest.raises(planner.PlanError, match=message):
        trainer.restore(folder)
    assert everything(trainer) == before


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"w": toys.draw(0, 3, 4), "b": toys.draw(7, 4)}, "different base.*'body/b' do"),
        ({"w": toys.draw(0, 3, 4)}, "extra 'body/b'"),
        ({"w": toys.draw(0, 3, 4), "b": toys.draw(1, 4), "c": 1.0}, "missing 'body/c'"),
        ({"w": toys.draw(0, 4, 3), "b": toys.draw(1, 4)}, r"body/w has shape \(3, 4\)"),
    ],
)
def test_another_model_is_refused_by_name(folder, body, message):
    params = toys.make_params() | {"body": body}
    assert_refused(planner.Trainer(toys.loss_fn, params, optax.adamw(0.1)), folder, message)


def test_another_optimizer_or_state_is_refused_by_name(folder):
    assert_refused(make_trainer(optax.sgd(0.1, momentum=0.9)), folder, "ScaleByAdamState")
    keyed = planner.Trainer(
        lambda p, key: 0.0, toys.make_params(), optax.adamw(0.1), key=jax.random.key(0)
    )
    assert_refused(keyed, folder, "missing 'key'")


def edit_manifest(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, **changes):
    arrays = safetensors.numpy.load_file(path) | changes
    safetensors.numpy.save_file({k: v for k, v in arrays.items() if v is not None}, path)


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.json", lambda p: p.write_bytes(p.read_bytes()[:99]), "trainer.json is truncated"),
        ("*.json", lambda p: edit_manifest(p, format_version=2), "version 2, newer"),
        ("*.json", lambda p: edit_manifest(p, optimizer={}), "trainer.json is truncated"),
        ("*.json", lambda p: edit_manifest(p, files={"tensors": "../x"}), "'../x' is not"),
        ("*.json", Path.unlink, "no trainer.json"),
        ("*.safetensors", lambda p: p.write_bytes(p.read_bytes()[:-4]), "safetensors is truncated"),
        ("*.safetensors", lambda p: p.write_bytes(p.read_bytes()[:-4] + b"oops"), "checksum"),
        ("*.safetensors", lambda p: edit_tensors(p, **{"params/head/b": None}), "missing 'params"),
        ("*.safetensors", lambda p: edit_tensors(p, stray=np.ones(1)), "extra 'stray'"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(folder, pattern, damage, message):
    damage(next(folder.glob(pattern)))
    trainer = make_trainer()
    assert_refused(trainer, folder, message)
    trainer.save(folder)
    trainer.restore(folder)
    assert trainer.step_count == 0


def test_a_save_never_deletes_files_that_it_did_not_write(folder):
    theirs = ["notes.txt", "model.safetensors", f"trainer-{'0' * 32}.safetensors", "a.partial"]
    for name in theirs:
        (folder / name).write_text("mine")
    make_trainer().save(folder)
    assert [(folder / name).read_text() for name in theirs] == ["mine"] * 4
    assert len(list(folder.iterdir())) == 4 + 2
    (folder / "trainer.json").write_text('{"mine": 1}')
    with pytest.raises(planner.PlanError, match="would be overwritten"):
        make_trainer().save(folder)
    assert (folder / "trainer.json").read_text() == '{"mine": 1}'


def counter():
    return planner.Trainer(lambda w: w.sum(), jnp.zeros(4_000_000), optax.sgd(1.0))


SAVE_FOR_EVER = """
import resource, sys
import planner
from tests.training.test_checkpoints import counter
trainer = counter()
trainer.step()
trainer.save(sys.argv[1])
trainer.step()
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
try:
    trainer.save(sys.argv[1])
except planner.PlanError as error:
    print(error, flush=True)
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
input()
while True:
    trainer.save(sys.argv[1])
    trainer.step()
"""


def test_a_full_disk_or_a_kill_during_a_save_leaves_the_previous_checkpoint_whole(tmp_path):
    trainer = counter()
    with toys.start_python(SAVE_FOR_EVER, tmp_path, stdin=-1) as process:
        try:
            assert "could not write" in process.stdout.readline()
            trainer.restore(tmp_path)
            assert (trainer.step_count, len(list(tmp_path.iterdir()))) == (1, 2)
            print(file=process.stdin, flush=True)
            deadline = time.monotonic() + 60
            while not toys.stop_if(process, lambda: any(tmp_path.glob("*.partial/*.json"))):
                assert time.monotonic() < deadline
        finally:
            process.kill()
    assert any(tmp_path.glob("*.partial"))
    trainer.restore(tmp_path)
    assert trainer.step_count >= 1
    assert (np.asarray(trainer.params) == -trainer.step_count).all()
    trainer.save(tmp_path)
    assert not any(tmp_path.glob("*.partial"))


def test_odd_keys_stay_text_and_never_name_a_file(tmp_path):
    params = {"../up": 1.0, "__metadata__": 2.0, 'é"\n': 3.0}

    def make():
        return planner.Trainer(lambda p: sum(p.values()), params, optax.sgd(1.0))

    trainer, restored = make(), make()
    trainer.step()
    trainer.save(tmp_path / "run")
    restored.restore(tmp_path / "run")
    assert restored.params == {name: value - 1 for name, value in params.items()}
    assert sorted(path.suffix for path in tmp_path.rglob("*")) == ["", ".json", ".safetensors"]


def stored_job():
    """What the files in `stored` were made from. It must never change."""

    def loss(params, x, state, key):
        return (params["table"] * x).sum() + params["gain"].sum() * params["frozen"], state + 1

    params = {
        "table": jnp.ones((3, 2)),
        "gain": jnp.ones(2, jnp.bfloat16),
        "frozen": jnp.array(2.0),
    }
    options = {"trainable": {"table": np.s_[1:]}, "state": 0, "key": jax.random.key(0)}
    return planner.Trainer(loss, params, optax.adam(0.25), **options)


def write_stored_checkpoint(folder):
    trainer = stored_job()
    trainer.step(1.0)
    trainer.set_trainable({"table": np.s_[1:], "gain": True})
    trainer.step(1.0)
    trainer.backward(1.0)
    trainer.save(folder)


def test_a_checkpoint_of_format_1_still_opens():
    trainer = stored_job()
    trainer.restore(STORED / "trainer-1")
    trainer.update()
    assert_close(trainer.params["table"][:, 0], np.array([1, 0.25, 0.25]))
    assert bits(trainer.params["gain"]) == bits(jnp.full(2, 0.5, jnp.bfloat16))
    assert (trainer.state, trainer.step_count) == (3, 3)
