"""`reorder` multiplies chains of matrices in their cheapest order."""

import jax
import jax.numpy as jnp
import pytest

import planner
from ir.graph import Phase
from tests.helpers import checked_plan, fired_passes, normal, switches
from tests.inspection import shapes_made, values_made

pytestmark = pytest.mark.usefixtures("quick_compiles")

INPUTS, OUTPUTS, RANK = 32, 48, 2
ADAPTER = {"trainable": ["a", "b"], "expect": ["a", "b"]}

SPELLINGS = {
    "plain": lambda x, w, a, b: x @ (w + a @ b),
    "scaled": lambda x, w, a, b: x @ (0.5 * (a @ b) / 3 + w),
    "transposed": lambda x, w, a, b: x @ (w.T + b.T @ a.T).T,
    "weights first": lambda x, w, a, b: jnp.einsum("io,bti->bto", w + a @ b, x),
    "heads": lambda x, w, a, b: jnp.einsum("bti,ihd->bhtd", x, (w + a @ b).reshape(INPUTS, 4, -1)),
    "two adapters": lambda x, w, a, b: x @ (w + a @ b + jnp.sin(a) @ b),
}


def adapted(dtype=None, rank=RANK):
    shapes = {"w": (INPUTS, OUTPUTS), "a": (INPUTS, rank), "b": (rank, OUTPUTS)}
    params = {
        name: normal(k, *shape, dtype=dtype) for k, (name, shape) in enumerate(shapes.items())
    }
    return params, normal(9, 3, 7, INPUTS, dtype=dtype)


def loss_of(layer):
    return lambda p, x: jnp.sum(jnp.abs(layer(x, **p)) ** 2)


def has_dense_value(plan, phase=None):
    return any(value.size == INPUTS * OUTPUTS for value in values_made(plan, phase, "dot_general"))


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_merged_adapter_builds_no_dense_weight_or_gradient(name):
    assert not has_dense_value(checked_plan(loss_of(SPELLINGS[name]), *adapted(), **ADAPTER))


@pytest.mark.usefixtures("float64")
def test_complex_factors_and_a_trained_scale():
    params, x = adapted()
    params = {name: leaf * (1 + 2j) for name, leaf in params.items()} | {"scale": jnp.array(0.3j)}
    loss = loss_of(lambda x, w, a, b, scale: x @ (w + scale * (a @ b)))
    trained = ["a", "b", "scale"]
    assert not has_dense_value(
        checked_plan(loss, params, 1j * x, trainable=trained, expect=trained)
    )


@pytest.mark.usefixtures("float64")
def test_a_merged_weight_that_is_also_returned_is_still_right():
    def loss(p, x):
        merged = p["w"] + p["a"] @ p["b"]
        return jnp.sum(jnp.sin(x @ merged)), merged

    plan = checked_plan(loss, *adapted(), has_aux=True, **ADAPTER)
    assert not has_dense_value(plan, Phase.BACKWARD)


def test_bfloat16_forward_products_keep_their_order_and_their_bits():
    def loss(p, x):
        y = SPELLINGS["plain"](x, **p)
        return jnp.sum(y**2, dtype=jnp.float32), y

    params, x = adapted(jnp.bfloat16)
    plan = checked_plan(loss, params, x, has_aux=True, **ADAPTER)
    assert has_dense_value(plan, Phase.FORWARD)
    assert not has_dense_value(plan, Phase.BACKWARD)
    assert jnp.array_equal(plan(params, x)[0][1], jax.jit(loss)(params, x)[1])


def test_without_the_pass_the_dense_gradient_exists():
    with switches(disable="reorder"):
        plan = planner.compile(loss_of(SPELLINGS["plain"]), *adapted(), trainable=["a", "b"])
    assert {(INPUTS, OUTPUTS), (OUTPUTS, INPUTS)} & shapes_made(plan, Phase.BACKWARD)


@pytest.mark.parametrize(
    ("layer", "rank"),
    [(SPELLINGS["plain"], INPUTS), (lambda x, w, a, b: x @ (w * jnp.tanh(a @ b)), RANK)],
    ids=["full rank", "not a sum"],
)
def test_a_chain_that_gains_nothing_is_left_alone(layer, rank):
    with fired_passes() as fired:
        planner.compile(loss_of(layer), *adapted(rank=rank), trainable=["a", "b"])
    assert "reorder" not in fired


def attention_block(params, x, tokens):
    q, k, v = ((x @ params[n] + params[n + "b"]).reshape(*x.shape[:2], 2, -1) for n in "qkv")
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
    return jnp.sum(jnp.einsum("bhqk,bkhd->bqhd", weights, v)[:, tokens] ** 2)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("tokens", "projects_keys"), [(slice(1), False), (slice(None), True)])
def test_one_query_needs_no_keys_or_values_of_its_own(tokens, projects_keys):
    width, x = 64, normal(0, 3, 40, 64)
    params = {n: normal(k, width, width) for k, n in enumerate("qkv")}
    params |= {n + "b": normal(k, width) for k, n in enumerate("qkv")} | {"x": x}
    plan = checked_plan(lambda p: attention_block(p, p["x"], tokens), params)
    assert (plan.report.flops > 2 * x.size * width) == projects_keys


def test_scores_are_not_spread_over_an_adapters_sum():
    def loss(params, x):
        q = x @ params["w"] + params["bias"] + x @ params["a"] @ params["b"]
        return jnp.sum(jnp.einsum("bqd,bkd->bqk", q, jnp.sin(q)) ** 2)

    params, x = adapted()
    with fired_passes() as fired:
        planner.compile(loss, params | {"bias": normal(3, OUTPUTS)}, x, trainable=["a", "b"])
    assert "reorder" not in fired
