import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import planner
from tests.frameworks.common import assert_same, normal

keras = pytest.importorskip("keras")
# Keras converts its own variables in a way that NumPy has deprecated.
pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:__array__ implementation")]

X, Y = normal(8, 4), jnp.arange(8) % 3


def net(rate=0.25, **head):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((4,)),
            layers.Dense(4, name="stem", kernel_regularizer="l2"),
            layers.BatchNormalization(momentum=0.5),
            layers.Activation("tanh", activity_regularizer="l1"),
            layers.Dropout(rate, seed=1),
            layers.Dense(3, name="head", **head),
        ],
        name="net",
    )


def cross_entropy():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def loss_fn(model, x, y):
    return cross_entropy()(y, model(x, training=True)) + sum(model.losses)


def own_grads(model, x=X, y=Y, measure=None, training=True):
    """The loss and the gradients by Keras's stateless call. The model's state advances."""

    def loss(trained, others):
        predicted, others, losses = model.stateless_call(
            trained, others, x, training=training, return_losses=True
        )
        return (measure or cross_entropy())(y, predicted) + sum(losses), others

    groups = model.trainable_variables, model.non_trainable_variables
    step = jax.jit(jax.value_and_grad(loss, has_aux=True))
    (value, others), grads = step(*([v.value for v in group] for group in groups))
    for variable, array in zip(groups[1], others, strict=True):
        variable.assign(array)
    return [value, *grads]


def own_step(model, x=X, y=Y):
    for variable, grad in zip(model.trainable_variables, own_grads(model, x, y)[1:], strict=True):
        variable.assign_sub(0.1 * grad)


def values(model):
    return [jnp.copy(variable.value) for variable in model.variables]


def trainer_of(model, **options):
    return planner.Trainer(loss_fn, model, optax.sgd(0.1), **options)


@pytest.mark.parametrize("is_compiled", [True, False])
def test_gradients_and_state_are_those_of_keras_and_a_changed_flag_is_seen(is_compiled):
    model, twin = net(), net()
    step = planner.compile(loss_fn, model, X, Y) if is_compiled else planner.value_and_grad(loss_fn)
    for frozen in (), (0, 1), ():
        for each in model, twin:
            for k, layer in enumerate(each.layers):
                layer.trainable = k not in frozen
        loss, grads = step(model, X, Y)
        assert_same(jax.tree.leaves((loss, grads)), own_grads(twin))
        assert_same(values(model), values(twin))
        assert list(grads) == [variable.path for variable in model.variables]
        assert (grads["net/stem/kernel"] is None) == bool(frozen)


def test_selections():
    model = net()
    head = model.get_layer("head")
    for trainable in "net/head", head, head.weights, lambda path, _: "head" in path:
        plan = planner.compile(loss_fn, model, X, Y, trainable=trainable)
        chosen = [path for path, x in plan.trainable(model).items() if x is not None]
        assert chosen == ["net/head/kernel", "net/head/bias"]
    assert "net/stem" in plan.report.skipped and len(plan.check(model, X, Y)) == 2
    head.trainable = False
    for trainable, count in ("*", 6), ("!net/stem", 2):
        plan = planner.compile(loss_fn, model, X, Y, trainable=trainable)
        assert len(jax.tree.leaves(plan.trainable(model))) == count


@pytest.mark.parametrize("quantised", [False, True])
def test_lora(quantised):
    model = net(rate=0)
    if quantised:
        model.get_layer("head").quantize("int8")
    for name in "stem", "head":
        layer = model.get_layer(name)
        layer.enable_lora(2)
        layer.lora_kernel_b.assign(normal(*layer.lora_kernel_b.shape))  # It is zero at first.
    loss, grads = planner.value_and_grad(loss_fn)(model, X, Y)
    assert grads["net/head/kernel"] is None and np.any(grads["net/head/lora_kernel_a"])
    assert_same(jax.tree.leaves((loss, grads)), own_grads(model))


def test_updates_go_into_the_model():
    model, other, twin = net(), net(), net()
    step = planner.grad(loss_fn)
    updates = jax.tree.map(lambda grad: -0.1 * grad, step(model, X, Y))
    assert planner.apply_updates(model, updates) is model
    keras.optimizers.SGD(0.1).apply(jax.tree.leaves(step(other, X, Y)), other.trainable_variables)
    own_step(twin)
    assert_same([values(model), values(other)], [values(twin)] * 2)


def test_a_trainer_keeps_the_model_up_to_date_and_follows_it():
    model, twin = net(), net()
    trainer, kept = trainer_of(model), []

    def both_step():
        trainer.step(X, Y)
        own_step(twin)
        assert_same(values(model), values(twin))
        kept.append(model.layers[0].kernel.value)

    both_step()
    model.predict(X, verbose=0)  # It donates the model's arrays, and puts others in their place.
    both_step()
    for each in model, twin:
        each.layers[0].kernel.assign(jnp.eye(4))
        each.layers[1].trainable = False
    both_step()
    trainer.backward(X, Y)
    assert trainer.grads[model.layers[1].gamma.path] is None
    trainer.update()
    own_step(twin)
    both_step()
    assert trainer.params is model and not kept[-2].is_deleted()
    model.trainable = False
    with pytest.raises(planner.PlanError, match="Nothing is trainable"):
        trainer.step(X, Y)
    trainer.set_trainable("net/head")
    trainer.step(X, Y)
    model.layers[0].enable_lora(2)
    with pytest.raises(planner.PlanError, match=r"lora_kernel_a.*new Trainer"):
        trainer.step(X, Y)


def test_assigned_low_precision_weights_are_not_overwritten():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, dtype="bfloat16")])
    trainer = planner.Trainer(loss_fn, model, optax.sgd(1e-6))
    trainer.step(X, Y)
    model.layers[0].kernel.assign(jnp.ones((4, 3)))
    trainer.step(X, Y)
    assert (model.layers[0].kernel.value == 1).all()


@pytest.mark.parametrize("adapts", [False, True])
@pytest.mark.parametrize("by_flag", [False, True])
def test_frozen_batch_norm(by_flag, adapts):
    model = net()
    for layer in model.layers[:2]:
        layer.trainable = not by_flag
    trainable = None if by_flag else "net/head"
    trainer = trainer_of(model, trainable=trainable, adapt_statistics=adapts)
    trainer.step(X, Y)
    norm = model.layers[1]
    assert np.any(norm.moving_mean.value) == adapts and "Frozen batch norm" in str(trainer.plan)
    assert norm.trainable == norm.gamma.trainable == (not by_flag)


def test_fit_and_a_checkpoint_in_a_model_that_is_built_again(tmp_path):
    def fitted(cache):
        model = net()
        trainer = trainer_of(model, trainable="net/head")
        trainer.fit((X, Y), batch_size=4, epochs=2, cache=cache)
        return model, trainer

    model, trainer = fitted(True)
    assert "Cached:" in str(trainer.plan)
    assert_same(values(model), values(fitted(False)[0]))
    assert np.any(model.get_layer("head").bias.value)
    trainer.save(tmp_path)
    again = net()  # Its unnamed layers have other numbers.
    resumed = trainer_of(again)
    resumed.restore(tmp_path)
    assert_same(values(again), values(model), 0)
    assert resumed.step(X, Y) == trainer.step(X, Y)


def test_compute_loss_and_a_teacher_as_an_argument():
    def distil(student, teacher, x):
        return student.compute_loss(x, teacher(x), student(x))

    student, teacher = net(), net(bias_initializer="ones")
    student.compile(loss="mse")
    step = planner.value_and_grad(distil)
    for _ in range(2):
        want = own_grads(student, X, teacher(X), keras.losses.MeanSquaredError(), training=False)
        assert_same(jax.tree.leaves(step(student, teacher, X)), want)
        teacher.get_layer("head").bias.assign(jnp.arange(3.0))


def test_a_layers_own_metric_advances_in_a_model_with_two_outputs():
    class Counting(keras.Layer):
        def __init__(self):
            super().__init__()
            self.seen = keras.metrics.Sum()

        def call(self, x):
            self.seen.update_state(len(x))
            return x

        def compute_output_shape(self, shape):
            return shape

    def loss(model, x):
        return model.compute_loss(x, [x, x], model(x))

    x, counting = keras.Input((4,)), Counting()
    model = keras.Model(x, [keras.layers.Dense(4)(counting(x)), keras.layers.Dense(4)(x)])
    model.compile(loss=["mse", "mae"])
    planner.grad(loss)(model, X)
    planner.Trainer(loss, model, optax.sgd(0.1)).step(X)
    assert counting.seen.result() == 16
    assert np.isfinite(loss(model, X))  # The logs that Keras made in the trace hold no tracers.


def test_a_model_that_is_built_in_part_is_refused_and_left_usable():
    class Classifier(keras.Model):
        def __init__(self):
            super().__init__()
            self.body, self.head = net(), keras.layers.Dense(3)

        def call(self, x):
            return self.head(self.body(x))

    model = Classifier()
    with pytest.raises(planner.PlanError, match="a part of it was not built"):
        planner.compile(loss_fn, model, X, Y)
    assert len(planner.compile(loss_fn, model, X, Y).check(model, X, Y)) == 8


def test_what_would_be_lost_is_refused():
    outside = keras.layers.Dropout(0.5)
    with pytest.raises(planner.PlanError, match="not the model's"):
        planner.compile(lambda model: loss_fn(model, outside(X, training=True), Y), net())
    with pytest.raises(planner.PlanError, match="'net/head/kernel' has a constraint"):
        trainer_of(net(kernel_constraint="max_norm"))
    with pytest.raises(planner.PlanError, match="not built"):
        planner.compile(loss_fn, keras.layers.Dense(3), X, Y)
    model = net()
    with pytest.raises(planner.PlanError, match="cannot be assigned inside jit"):
        jax.jit(lambda x: planner.grad(loss_fn)(model, x, Y))(X)
