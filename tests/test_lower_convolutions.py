"""Lowered convolutions and pooling: their structure, their numbers, and what is left alone."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import planner
from ir.graph import Phase
from ir.jaxpr import from_function
from ir.verify import verify
from planner.emit import run_graph
from planner.passes.inline import inline_calls
from planner.passes.lower.convolutions import lower_convolutions, runs_well_in_loop
from planner.target import Target


def draw(*shape, seed=0):
    """Small integers, whose sums and products are exact in any order, and often tie."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(np.float32)


def trace(function, *arrays):
    return inline_calls(from_function(function, [jax.typeof(array) for array in arrays]))


def lowered(function, *arrays):
    """The lowered graph of a function and its gradients, once its results are seen to be JAX's."""

    def both(cotangent, *arrays):
        result, pull_back = jax.vjp(function, *arrays)
        return [result, *pull_back(cotangent)]

    result = jax.eval_shape(function, *arrays)
    arrays = draw(*result.shape, seed=1).astype(result.dtype), *arrays
    graph = lower_convolutions(trace(both, *arrays), Target())
    verify(graph)
    results = jax.jit(functools.partial(run_graph, graph, {}))(*arrays)
    for got, want in zip(results, jax.jit(both)(*arrays), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    return graph


def names(graph):
    return [op.name for op in graph.walk()]


def convolve(image, kernel, stride=1, padding="SAME", first=False, **options):
    space = "DHW"[5 - image.ndim :]
    layout = (f"NC{space}", f"OI{space}") if first else (f"N{space}C", f"{space}IO")
    strides = (stride,) * len(space) if isinstance(stride, int) else stride
    return lax.conv_general_dilated(
        image, kernel, strides, padding, dimension_numbers=(*layout, layout[0]), **options
    )


def pool(image, size=3, stride=2, padding="SAME", combine=lax.max, axes=(1, 2)):
    start = {lax.max: -math.inf, lax.min: math.inf, lax.add: 0.0}[combine]
    window, strides = ([n if k in axes else 1 for k in range(image.ndim)] for n in (size, stride))
    return lax.reduce_window(image, start, combine, window, strides, padding)


CONVOLUTIONS = {
    "plain": ((2, 7, 6, 9), (3, 3, 9, 10), {}),
    "pointwise": ((2, 5, 5, 9), (1, 1, 9, 10), {}),
    "shortcut": ((2, 6, 7, 9), (1, 1, 9, 10), {"stride": 2}),
    "stem": ((2, 12, 11, 3), (7, 7, 3, 18), {"stride": 2, "padding": [(3, 3)] * 2}),
    "wide": ((2, 7, 6, 17), (3, 5, 17, 18), {"rhs_dilation": (2, 1)}),
    "wide and strided": ((2, 9, 11, 9), (5, 5, 9, 10), {"stride": (2, 1)}),
    "thin result": ((2, 6, 6, 16), (3, 3, 16, 3), {}),
    "deep": ((2, 3, 4, 256), (3, 3, 256, 256), {}),
    "patches": ((2, 17, 16, 3), (8, 8, 3, 5), {"stride": 8, "padding": "VALID"}),
    "uneven": ((2, 9, 11, 4), (2, 4, 4, 5), {"stride": (3, 2), "padding": [(0, 3), (2, 0)]}),
    "cropped": ((2, 9, 11, 4), (3, 3, 4, 5), {"stride": 2, "padding": [(-1, 0), (1, -3)]}),
    "dilated": ((2, 11, 9, 4), (3, 3, 4, 5), {"stride": (2, 1), "rhs_dilation": (3, 2)}),
    "wider than the image": ((2, 1, 2, 3), (7, 7, 3, 9), {"stride": 2}),
    "transposed": ((2, 4, 5, 6), (4, 3, 6, 5), {"lhs_dilation": (2, 3), "padding": [(2, 1)] * 2}),
    "resampled": (
        (2, 4, 5, 6),
        (3, 3, 6, 5),
        {"lhs_dilation": (2, 3), "stride": 2, "padding": [(2, 1)] * 2},
    ),
    "depthwise": ((2, 6, 7, 5), (3, 3, 1, 5), {"feature_group_count": 5}),
    "strided depthwise": ((2, 8, 7, 5), (5, 3, 1, 5), {"feature_group_count": 5, "stride": 2}),
    "multiplier": ((2, 6, 7, 3), (3, 3, 1, 6), {"feature_group_count": 3, "stride": 2}),
    "grouped": ((2, 6, 7, 6), (3, 3, 2, 12), {"feature_group_count": 3, "stride": 2}),
    "grouped and transposed": (
        (2, 4, 3, 6),
        (3, 3, 2, 12),
        {"feature_group_count": 3, "lhs_dilation": (2, 2), "padding": [(1, 2)] * 2},
    ),
    "1-D": ((2, 13, 9), (5, 9, 10), {"stride": 2}),
    "causal": ((2, 13, 6), (4, 1, 6), {"feature_group_count": 6, "padding": [(3, 0)]}),
    "3-D": ((2, 4, 5, 4, 3), (3, 2, 3, 3, 4), {"stride": (2, 1, 2)}),
}


@pytest.mark.parametrize("first", [False, True], ids=["channels last", "channels first"])
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_a_convolution_and_its_gradients_can_run_in_a_loop(case, first):
    image, kernel, options = CONVOLUTIONS[case]
    image, kernel = draw(*image), draw(*kernel)
    if first:
        image, kernel = np.moveaxis(image, -1, 1), np.moveaxis(kernel, (-1, -2), (0, 1))
    graph = lowered(functools.partial(convolve, first=first, **options), image, kernel)
    assert all(map(runs_well_in_loop, graph.walk()))


@pytest.mark.parametrize("padding", [(6, -3), (-3, 6)])
def test_an_image_that_is_cropped_away_gives_zeros(padding):
    """JAX 0.10 returns garbage here, so it cannot be the reference."""
    arrays = draw(2, 2, 9), draw(2, 9, 10)
    graph = trace(functools.partial(convolve, padding=[padding]), *arrays)
    step = jax.jit(functools.partial(run_graph, lower_convolutions(graph, Target()), {}))
    np.testing.assert_array_equal(step(*arrays)[0], np.zeros((2, 4, 10), np.float32), strict=True)


POOLS = {
    "overlapping": ((2, 8, 7, 3), {"padding": [(0, 0), (1, 1), (1, 1), (0, 0)]}),
    "side by side": ((2, 7, 8, 3), {"size": 2, "padding": "VALID"}),
    "unit stride": ((2, 5, 6, 3), {"stride": 1}),
    "with gaps": ((2, 9, 8, 3), {"size": 2, "stride": 3}),
    "channels first": ((2, 3, 7, 8), {"axes": (2, 3)}),
    "no batch": ((7, 8, 3), {"axes": (0, 1)}),
    "3-D": ((2, 4, 5, 4, 3), {"size": 2, "axes": (1, 2, 3)}),
}


@pytest.mark.parametrize("combine", [lax.max, lax.min, lax.add])
@pytest.mark.parametrize("case", POOLS)
def test_pooling_becomes_elementwise(case, combine):
    shape, options = POOLS[case]
    graph = lowered(functools.partial(pool, combine=combine, **options), draw(*shape))
    assert not any("window" in name or "scatter" in name for name in names(graph))


@pytest.mark.parametrize("combine", [lax.max, lax.min])
@pytest.mark.parametrize("before", [lambda x: x, jax.nn.relu], ids=["alone", "after relu"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_pooling_treats_nan_and_infinity_as_jax_does(combine, before, dtype):
    odd = [np.nan, np.inf, -np.inf, -np.inf, np.inf, 0.0, -0.0, 1.0, -1.0]
    image = np.random.default_rng(0).choice(odd, (4, 7, 9, 16)).astype(dtype)
    image[0], image[1, :3] = -np.inf, np.inf
    lowered(lambda x: pool(before(x), combine=combine), image)


def test_a_bias_before_relu_and_pooling_needs_no_gradient_of_the_image():
    image = draw(2, 8, 8, 3)
    graph = lowered(lambda bias: pool(jax.nn.relu(image + bias)), draw(3))
    assert not any(value.dtype == np.int8 for op in graph.ops for value in op.outputs)


def test_the_backward_pass_reads_only_a_byte_for_each_window():
    def loss(params, image):
        return jnp.square(pool(jax.nn.relu(image * params["scale"]))).sum()

    plan = planner.compile(loss, {"scale": draw(3)}, draw(2, 8, 8, 3), trainable=["scale"])
    ops = plan.runner.program.graph.ops
    made = {v for op in ops if op.origin.phase is Phase.FORWARD for v in op.outputs}
    read = {v for op in ops if op.origin.phase is not Phase.FORWARD for v in op.inputs}
    assert any(value.dtype == np.int8 for value in made & read)
    assert max(value.size for value in made & read) == 2 * 4 * 4 * 3


def repeat_each(image, axes=(1, 2)):
    return jnp.repeat(jnp.repeat(image, 2, axes[0]), 3, axes[1])


def repeat_at_once(image):
    batch, height, width, channels = image.shape
    blocks = jnp.broadcast_to(image[:, :, None, :, None], (batch, height, 2, width, 3, channels))
    return blocks.reshape(batch, 2 * height, 3 * width, channels)


@pytest.mark.parametrize("repeat", [repeat_each, repeat_at_once])
@pytest.mark.parametrize("size", [1, 3, 4])
def test_an_upsampled_image_never_exists(repeat, size):
    arrays = draw(2, 4, 5, 11), draw(size, size, 11, 2)
    graph = lowered(lambda image, kernel: convolve(repeat(image), kernel), *arrays)
    assert (2, 8, 15, 11) not in [value.shape for op in graph.ops for value in op.outputs]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: convolve(repeat_each(x), w, stride=2),
        lambda x, w: convolve(repeat_each(x), w, rhs_dilation=(2, 1)),
        lambda x, w: convolve(repeat_each(x, (0, 1)), w),
        lambda x, w: convolve(jnp.tile(x, (1, 2, 2, 1)), w),
        lambda x, w: convolve(up := repeat_each(x), w) + up,
        lambda x, w: convolve(repeat_each(x, (2, 3)), w.T, first=True),
        lambda x, w: convolve(repeat_each(x), w[:, :, :1], feature_group_count=4),
    ],
)
def test_other_uses_of_repeats(function):
    lowered(function, draw(2, 4, 5, 4), draw(3, 3, 4, 4))


def test_a_channels_first_model_is_transposed_only_at_its_ends():
    kernel = draw(9, 9, 3, 3)

    def model(image, bias):
        for _ in range(2):
            hidden = jax.nn.relu(convolve(image, kernel, first=True) + bias[:, None, None])
            image = pool(hidden + image, stride=1, axes=(2, 3))
        return image.sum(axis=(2, 3))

    graph = lowered(model, draw(2, 9, 5, 6), draw(9))
    moved = {
        op.inputs[0] for op in graph.ops if op.name == "transpose" and op.inputs[0].size == 540
    }
    assert len(moved) == 2


def test_a_whole_step_runs_in_one_loop_over_the_batch():
    def loss(params, image):
        hidden = pool(jax.nn.relu(convolve(image, params["stem"], stride=2)))
        hidden = convolve(hidden, params["depthwise"], stride=2, feature_group_count=32)
        return jnp.tanh(convolve(repeat_each(hidden), params["last"])).mean()

    shapes = {"stem": (5, 5, 3, 32), "depthwise": (3, 3, 1, 32), "last": (3, 3, 32, 3)}
    params = {name: draw(*shape) / 16 for name, shape in shapes.items()}
    image = draw(32, 96, 96, 3)
    plan = planner.compile(loss, params, image, trainable=["*"])
    plan.check(params, image)
    assert [op.name for op in plan.runner.program.graph.ops].count("scan") == 1


def test_convolutions_in_the_models_own_loop_are_lowered():
    def model(image, kernels):
        return lax.scan(lambda x, w: (pool(convolve(x, w), stride=1), None), image, kernels)[0]

    graph = lowered(model, draw(2, 5, 5, 3), draw(2, 3, 3, 3, 3))
    assert all(map(runs_well_in_loop, graph.walk()))


def test_a_forward_product_below_float32_stays_one_convolution():
    def model(image, kernel):
        return convolve(repeat_each(image, (2, 3)), kernel, first=True, feature_group_count=4)

    arrays = [array.astype(jnp.bfloat16) for array in (draw(2, 4, 5, 5), draw(4, 1, 3, 3))]
    graph = lower_convolutions(trace(model, *arrays), Target())
    (conv,) = (op for op in graph.ops if op.name == "conv_general_dilated")
    assert runs_well_in_loop(conv)
    assert conv.inputs[0].shape == (2, 10, 15, 4)
    np.testing.assert_array_equal(run_graph(graph, {}, *arrays)[0], model(*arrays), strict=True)


@pytest.mark.usefixtures("float64")
def test_rounding_errors_stay_near_those_of_jax():
    def loss(params, image):
        hidden = pool(jnp.tanh(convolve(image, params["stem"], stride=2)), combine=lax.add)
        hidden = convolve(hidden / 9, params["depthwise"], feature_group_count=20)
        return jnp.square(convolve(repeat_each(hidden), params["last"]) - 1).mean()

    rng = np.random.default_rng(0)
    shapes = {"stem": (5, 5, 3, 20), "depthwise": (3, 3, 1, 20), "last": (3, 3, 20, 3)}
    params = {name: rng.normal(size=shape).astype(np.float32) / 4 for name, shape in shapes.items()}
    arrays = params, rng.normal(size=(4, 32, 32, 3)).astype(np.float32)
    wide = jax.tree.map(lambda array: array.astype(np.float64), arrays)
    exact, theirs = (jax.jit(jax.grad(loss))(*each) for each in (wide, arrays))
    precise, ours = (
        planner.compile(loss, *each, trainable=["*"])(*each)[1] for each in (wide, arrays)
    )
    for name, want in exact.items():
        ulp = np.finfo(np.float32).eps * np.abs(want).max()
        assert np.abs(ours[name] - want).max() <= 4 * np.abs(theirs[name] - want).max() + 2 * ulp
        assert np.abs(precise[name] - want).max() <= 1e-6 * ulp


def test_gradients_below_float32_match():
    def loss(params, image):
        hidden = convolve(image, params["first"], feature_group_count=4)
        return convolve(pool(hidden), params["second"], stride=2).astype(np.float32).sum()

    params = {"first": draw(3, 3, 1, 4), "second": draw(3, 3, 4, 5)}
    params, image = jax.tree.map(jnp.bfloat16, (params, draw(2, 9, 9, 4)))
    planner.compile(loss, params, image, trainable=["*"]).check(params, image)


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (convolve, [draw(2, 5, 5, 3).astype(np.int32), draw(3, 3, 3, 4).astype(np.int32)]),
        (convolve, [draw(2, 5, 5, 3) * 1j, draw(3, 3, 3, 4) * 1j]),
        (convolve, [draw(0, 5, 5, 3), draw(3, 3, 3, 4)]),
        (functools.partial(pool, size=8), [draw(2, 9, 9, 3)]),
        (functools.partial(pool, combine=lax.add), [draw(2, 9, 9, 3).astype(jnp.bfloat16)]),
    ],
    ids=["integers", "complex", "empty", "large window", "low-precision sum"],
)
def test_left_alone(function, arrays):
    graph = trace(function, *arrays)
    assert lower_convolutions(graph, Target()).ops == graph.ops
