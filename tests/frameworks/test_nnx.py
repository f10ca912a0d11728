import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import planner
from tests.frameworks.common import assert_same, by_path, normal

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
pytestmark = pytest.mark.heavy

X = normal(8, 4)


class Net(nnx.Module):
    def __init__(self, seed=0, rate=0.25):
        rngs = nnx.Rngs(seed)
        self.stem = nnx.Linear(4, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(rate, rngs=rngs)
        self.head = nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(jnp.tanh(self.norm(self.stem(x)))))


class Tied(nnx.Module):
    def __init__(self):
        self.encoder = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        self.decoder = nnx.Linear(4, 4, rngs=nnx.Rngs(1))
        self.decoder.kernel = self.encoder.kernel

    def __call__(self, x):
        return self.decoder(jnp.tanh(self.encoder(x)))


class Stack(nnx.Module):
    def __init__(self, has_norm=False):
        def block(rngs):
            norm = [nnx.BatchNorm(4, rngs=rngs)] if has_norm else []
            return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), *norm, jnp.tanh)

        self.stack = nnx.split_rngs(splits=4)(nnx.vmap(block))(nnx.Rngs(0))

    def __call__(self, x):
        layer = nnx.remat(lambda x, block: block(x))
        return nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.stack)


def loss_fn(model, x):
    return jnp.mean((model(x) - 1) ** 2)


def own_grads(model, wrt=nnx.Param, x=X):
    return nnx.jit(nnx.value_and_grad(loss_fn, argnums=nnx.DiffState(0, wrt)))(model, x)


def own_training(model, steps, wrt=nnx.Param):
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=wrt)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, own_grads(model, wrt)[1]))
    for _ in range(steps):
        step(model, optimizer)
    return nnx.state(model)


def trainer_of(model, loss=loss_fn, **options):
    return planner.Trainer(loss, model, optax.sgd(0.1, momentum=0.9), **options)


@pytest.mark.parametrize("how", ["compile", "value_and_grad", "in nnx.jit"])
def test_gradients_and_state_are_those_of_nnx(how):
    model, twin = Net(), Net()
    step = planner.value_and_grad(loss_fn)
    if how != "value_and_grad":
        step = planner.compile(loss_fn, model, X) if how == "compile" else nnx.jit(step)
    for _ in range(2):
        loss, grads = step(model, X)
        assert_same((loss, grads), own_grads(twin))
        assert_same(nnx.state(model), nnx.state(twin))
    assert isinstance(grads, nnx.State) and model.drop.rngs.count[...] == 2


def test_planning_and_checking_advance_nothing_and_shapes_are_enough():
    model = Net()
    plan = planner.compile(loss_fn, nnx.eval_shape(Net), X, trainable="head")
    assert set(plan.check(model, X)) == {"head/bias", "head/kernel"}
    assert_same(nnx.state(model), nnx.state(Net()), 0)
    assert plan.report.skipped == ["stem", "norm", "drop"]
    assert "frozen" in plan.why("stem/kernel")


@pytest.mark.parametrize(
    "trainable",
    ["*", "norm", "!head", True, ..., nnx.PathContains("norm"), lambda path, leaf: True],
    ids=str,
)
def test_no_selection_gives_statistics_a_gradient(trainable):
    model = Net()
    model.eval()  # They now reach the loss.
    chosen = by_path(planner.compile(loss_fn, model, X, trainable=trainable).trainable(model))
    assert "norm/scale" in chosen and not {"norm/mean", "norm/var"} & set(chosen)


def test_bad_selections():
    for trainable, words in [
        ("norm/mean", "a statistic"),
        (nnx.LoRAParam, "matches no floating-point parameter"),
        (nnx.BatchStat, "matches no floating-point parameter"),
        (Net().head, "holds values"),
        ("haed", "did you mean 'head'"),
    ]:
        with pytest.raises(planner.PlanError, match=words):
            planner.compile(loss_fn, Net(), X, trainable=trainable)


def test_filters_patterns_and_flags_choose_alike():
    model = Net()
    flags = jax.tree.map_with_path(lambda keys, _: keys[0].key == "head", nnx.state(model))
    head = nnx.All(nnx.Param, nnx.PathContains("head"))
    for trainable in head, flags, [nnx.Param, "!stem", "!norm"], "head/*":
        plan = planner.compile(loss_fn, model, X, trainable=trainable)
        assert set(by_path(plan.trainable(model))) == {"head/bias", "head/kernel"}


def test_other_variables_train_only_when_named():
    class Table(nnx.Variable):
        pass

    model = Net(rate=0)
    model.head.table = Table(jnp.ones(2))

    def loss(model, x):
        return jnp.sum(model(x) * model.head.table[...])

    assert "head/table" not in by_path(planner.grad(loss, trainable="head")(model, X))
    trainer = trainer_of(model, loss, trainable=Table)
    trainer.step(X)
    assert (trainer.params.head.table[...] != 1).all()
    with pytest.raises(planner.PlanError, match="holds it as state"):
        trainer_of(model, loss).set_trainable(Table)


def test_a_plan_follows_the_mode_and_refuses_another_model():
    model, twin = Net(), Net()
    plan = planner.compile(loss_fn, model, X)
    model.eval()
    twin.eval()
    assert_same(plan(model, X), own_grads(twin))
    assert model.drop.rngs.count[...] == 0
    with pytest.raises(planner.PlanError, match="tree differs"):
        plan(Tied(), X)


def test_updates_go_through_either_optimizer():
    model, other, twin = Net(), Net(), Net()
    wrt = nnx.All(nnx.Param, nnx.PathContains("head"))
    plan, rule = planner.compile(loss_fn, model, X, trainable=wrt), optax.sgd(0.1, momentum=0.9)
    state, optimizer = rule.init(plan.trainable(model)), nnx.Optimizer(other, rule, wrt=wrt)
    for _ in range(2):
        updates, state = rule.update(plan(model, X)[1], state, plan.trainable(model))
        model = planner.apply_updates(model, updates)
        optimizer.update(other, plan(other, X)[1])
    want = own_training(twin, 2, wrt)
    assert_same(nnx.state(model), want)
    assert_same(nnx.state(other), want)


def test_a_tied_parameter_is_one_with_the_summed_gradient():
    assert_same(planner.value_and_grad(loss_fn)(Tied(), X), own_grads(Tied()))
    trainer = trainer_of(Tied(), trainable="*/kernel")
    trainer.step(X)
    trained = trainer.params
    assert trained.encoder.kernel is trained.decoder.kernel
    assert_same(nnx.state(trained), own_training(Tied(), 1, nnx.PathContains("kernel")))


@pytest.mark.parametrize(
    "trainable", ["encoder", "decoder", "!decoder", nnx.PathContains("encoder")]
)
def test_a_tied_parameter_cannot_be_frozen_under_one_name(trainable):
    with pytest.raises(planner.PlanError, match="'decoder/kernel' and 'encoder/kernel' are one"):
        planner.compile(loss_fn, Tied(), X, trainable=trainable)


def test_equal_arrays_in_a_dict_are_two_parameters():
    w = jnp.ones(2)
    grads = planner.grad(lambda p: jnp.sum(p["a"] + 2 * p["b"]))({"a": w, "b": w})
    assert_same(grads, {"a": w, "b": 2 * w})


def test_a_scanned_stack_trains_in_part():
    model, part = Stack(), {"stack": np.s_[3:]}
    plan = planner.compile(loss_fn, model, X, trainable=part)
    loss, whole = own_grads(model)
    got = plan(model, X)
    assert_same(jax.tree.leaves(got), [loss, *(x[3:] for x in jax.tree.leaves(whole))])
    assert plan.report.flops < 0.6 * planner.compile(loss_fn, model, X).report.flops
    trainer = trainer_of(model, trainable=part)
    trainer.step(X)
    want = jax.tree.map(lambda w, g: w.at[3:].add(-0.1 * g[3:]), nnx.state(model), whole)
    assert_same(nnx.state(trainer.params), want)
    assert_same(
        nnx.state(planner.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, got[1]))), want
    )


def test_batch_norm_in_a_stack():
    with pytest.raises(planner.PlanError, match=r"some layers of a stack.*adapt_statistics"):
        trainer_of(Stack(has_norm=True), trainable={"stack": np.s_[3:]}).step(X)
    trainer = trainer_of(Stack(has_norm=True), trainable="*/kernel")
    trainer.step(X)
    assert not trainer.params.stack.layers[1].mean[...].any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Qwix's own use of Flax
@pytest.mark.parametrize("weights", [None, "int8", "nf4"])
def test_qwix_lora(weights):
    qwix = pytest.importorskip("qwix")
    rule = qwix.LoraProvider(module_path="stem", rank=2, alpha=4.0, weight_qtype=weights)
    model = qwix.apply_lora_to_model(Net(rate=0), rule, X, rngs=nnx.Rngs(1))
    model.eval()
    factors = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda x: normal(*x.shape), factors))  # B is zero at first.
    plan = planner.compile(loss_fn, model, X, trainable=nnx.LoRAParam)
    assert_same(plan(model, X), own_grads(model, nnx.LoRAParam))
    assert list(plan.graph) == ["stem", "norm", "head"]
    assert not any("/array/" in path for path in by_path(trainer_of(model).opt_state))
    trainer = trainer_of(model, trainable=nnx.LoRAParam)
    trainer.step(X)
    own_training(model, 1, nnx.LoRAParam)
    assert_same(loss_fn(trainer.params, X), loss_fn(model, X))


def test_a_trainer_advances_state_once_a_step_on_its_own_copy():
    model = Net()
    trainer = trainer_of(model)
    trainer.step(X)
    trainer.backward(X)
    assert set(by_path(trainer.grads)) == set(by_path(nnx.state(model, nnx.Param)))
    trainer.update()
    trainer.step(X)
    assert_same(nnx.state(trainer.params), own_training(Net(), 3))
    assert_same(nnx.state(model), nnx.state(Net()), 0)
    assert trainer.state is None
    with pytest.raises(planner.NonFiniteError):
        trainer.step(X * jnp.nan)
    assert trainer.params.drop.rngs.count[...] == 3


def test_frozen_batch_norm_keeps_its_statistics_until_it_thaws():
    head, twin = nnx.All(nnx.Param, nnx.PathContains("head")), Net()
    trainer = trainer_of(Net(), trainable="head")
    trainer.step(X)
    twin.norm.use_running_average = True
    assert_same(nnx.state(trainer.params), own_training(twin, 1, head))
    assert "Frozen batch norm ('norm') runs in inference mode" in str(trainer.plan)
    assert trainer.plan.report.skipped == ["stem", "norm", "drop"]
    assert trainer.params.norm.use_running_average is False
    assert set(trainer.plan.check(trainer.params, X)) == {"head/bias", "head/kernel"}
    assert_same(trainer.plan(trainer.params, X), own_grads(twin, head))
    trainer.set_trainable(["norm/bias", "head"])
    trainer.step(X)
    assert trainer.params.norm.mean[...].all() and "batch norm" not in str(trainer.plan)

    adapting = trainer_of(Net(), trainable="head", adapt_statistics=True)
    adapting.step(X)
    assert_same(nnx.state(adapting.params), own_training(Net(), 1, head))


def test_a_loss_that_picks_the_mode_of_frozen_batch_norm_is_refused():
    def loss(model, x):
        model.train()
        return loss_fn(model, x)

    with pytest.raises(planner.PlanError, match=r"'norm'.*use_running_average.*adapt_statistics"):
        trainer_of(Net(), loss, trainable="head").step(X)


def test_batch_norm_without_parameters_follows_the_layers_around_it():
    def net():
        rngs = nnx.Rngs(0)
        norm = nnx.BatchNorm(4, use_bias=False, use_scale=False, rngs=rngs)
        return nnx.Sequential(nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), norm), Tied())

    for trainable, moves in (None, True), ("layers/1", False):
        trainer = trainer_of(net(), trainable=trainable)
        trainer.step(X)
        assert trainer.params.layers[0].layers[1].mean[...].any() == moves


def test_a_loss_that_writes_to_a_parameter():
    def loss(model, x):
        model.head.bias[...] += 1
        return loss_fn(model, x)

    model = Net()
    planner.grad(loss)(model, X)
    assert (model.head.bias[...] == 1).all()
    with pytest.raises(planner.PlanError, match="assigns to 'head/bias'"):
        trainer_of(model, loss).step(X)


def test_rngs_as_an_argument_advance():
    def loss(model, x, rngs):
        return loss_fn(model, nnx.Dropout(0.5)(x, rngs=rngs)), {"mean": x.mean()}

    own, ours, trainers = nnx.Rngs(3), nnx.Rngs(3), nnx.Rngs(3)
    step = planner.value_and_grad(loss, has_aux=True)
    trainer = planner.Trainer(loss, Tied(), optax.sgd(0), has_aux=True)
    for method in trainer.step, trainer.step, trainer.backward:
        want = nnx.value_and_grad(loss, has_aux=True)(Tied(), X, own)
        assert_same(step(Tied(), X, ours), want)
        assert_same(method(X, trainers), want[0])
    model = Net()
    with pytest.raises(planner.PlanError, match="one variable"):
        step(model, X, model.drop.rngs)


def test_state_and_key_of_the_users_own():
    def loss(model, x, state, key):
        return loss_fn(model, x + jax.random.normal(key)), (state + 1, {"size": jnp.sum(x)})

    trainer = trainer_of(Net(), loss, state=jnp.zeros(()), key=jax.random.key(0), has_aux=True)
    history = trainer.fit((X,), batch_size=4)
    assert trainer.state == trainer.params.drop.rngs.count[...] == len(history["size"]) == 2


def test_fit_caches_through_frozen_batch_norm_and_a_checkpoint_resumes(tmp_path):
    def fitted(cache):
        trainer = trainer_of(Net())
        trainer.step(X)  # The statistics that are then frozen are not the first ones.
        trainer.set_trainable("head")
        trainer.fit((X,), batch_size=4, epochs=2, cache=cache)
        return trainer

    trainer = fitted(True)
    assert "prefix up to 'norm'" in str(trainer.plan)
    assert_same(nnx.state(trainer.params), nnx.state(fitted(False).params))
    with pytest.raises(planner.PlanError, match=r"Trainer.fit"):
        planner.stage(loss_fn, Net(), X)
    trainer.save(tmp_path)
    resumed = trainer_of(Net())
    resumed.restore(tmp_path)
    assert resumed.step(X) == trainer.step(X)
    assert_same(nnx.state(resumed.params), nnx.state(trainer.params), 0)


def test_a_saved_plan_goes_on_advancing_state(tmp_path):
    model = Net()
    plan = planner.compile(loss_fn, model, X)
    plan.save(tmp_path, model)
    loaded, params = planner.load(tmp_path)
    for _ in range(2):
        assert_same(loaded(params, X), plan(model, X))
    assert_same(params, nnx.state(model))


def test_a_state_or_several_modules_as_params():
    graph, state = nnx.split(Net(rate=0))
    grads = planner.grad(lambda state, x: loss_fn(nnx.merge(graph, state), x))(state, X)
    assert_same(grads, own_grads(Net(rate=0))[1])
    pair = {"a": Tied(), "b": Net()}
    step = planner.grad(lambda pair, x: loss_fn(pair["b"], pair["a"](x)), trainable="b/head")
    assert set(by_path(step(pair, X))) == {"b/head/bias", "b/head/kernel"}
    assert pair["b"].drop.rngs.count[...] == 1


def test_only_the_adapters_of_add_lora_train_by_default():
    model = planner.add_lora(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), "*", rank=2)
    grads = planner.grad(lambda model, x: planner.merge_lora(model)(x).sum())(model, np.ones(4))
    assert [leaf.shape for leaf in jax.tree.leaves(grads)] == [(4, 2), (2, 4)]
