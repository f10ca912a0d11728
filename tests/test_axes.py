"""Checks every entry of the axis table mechanically, by running ops on pieces of their operands."""

import functools
import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import random as extend_random
from jax.interpreters import ad

from ir import axes, fused_attention
from ir.cuts import resized
from ir.graph import Const
from ir.jaxpr import from_function
from planner.emit import run_op

pytestmark = pytest.mark.usefixtures("quick_compiles")

_rng = np.random.default_rng(0)


def floats(*shape):
    return _rng.uniform(0.1, 0.9, shape).astype(np.float32)


def ints(*shape, limit=5, dtype=np.int32):
    return _rng.integers(limit, size=shape).astype(dtype)


X, ROW, CUBE = floats(3, 4), floats(1, 4), floats(4, 3, 6)
Z = X + 1j * floats(3, 4)

# For each primitive, calls that contain it: a function, then its arguments.
CASES = {}


def case(name, function, *args):
    CASES.setdefault(name, []).append((function, args))


def lax_cases(names, *args, **options):
    for name in names.split():
        if hasattr(lax, name):
            case(name, functools.partial(getattr(lax, name), **options), *args)


# Primitives that the oldest supported JAX does not have.
NEWER = "acospi asinpi atan2pi atanpi cospi exp2m1 fma fmuladd log2 log2p1"
NEWER += " one_minus_square polynomial sinpi tanpi"

lax_cases(
    """abs acos acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cbrt cos cosh cospi
    digamma erf erf_inv erfc exp exp2 exp2m1 expm1 is_finite lgamma log log1p log2 log2p1 logistic
    neg one_minus_square rsqrt sin sinh sinpi sqrt square stop_gradient tan tanh tanpi""",
    X,
)
lax_cases("acosh ceil floor round", 1 + 9 * X)
lax_cases("sign", X - 0.5)
lax_cases("conj imag real", Z)
lax_cases("clz population_count", ints(3, 4))
lax_cases(
    "add atan2 atan2pi complex div ge gt igamma igammac le lt max min mul nextafter pow rem sub",
    X,
    ROW,
)
lax_cases("add div mul sub", X, np.float32(2))
lax_cases("eq ne shift_left shift_right_arithmetic shift_right_logical", ints(3, 4), ints(3, 1))
lax_cases("fma fmuladd", X, ROW, floats(3, 4))
lax_cases("clamp", np.float32(0.3), X, floats(3, 4))
lax_cases("select_n", ints(3, 4, limit=3), X, floats(3, 4), floats(3, 4))
lax_cases("select_n", np.True_, X, floats(3, 4))
lax_cases("polygamma", np.float32(1), X)
lax_cases("polynomial", X, [ROW, np.float32(2), floats(3, 4)])
lax_cases("integer_pow", X, y=3)
lax_cases("convert_element_type", X, new_dtype=jnp.bfloat16)
lax_cases("bitcast_convert_type", X, new_dtype=np.int32)
lax_cases("reduce_precision", X, exponent_bits=5, mantissa_bits=3)
for _name in ("and", "or", "xor"):
    case(_name, getattr(lax, f"bitwise_{_name}"), ints(3, 4), ints(1, 4))
for _name in ("eq_to", "le_to", "lt_to"):
    case(_name, getattr(lax, f"{_name}_p").bind, X, ROW)
case("not", lax.bitwise_not, ints(3, 4))
case("add_any", ad.add_jaxvals, X, floats(3, 4))
case("copy", jnp.copy, X)
case("name", lambda x: checkpoint_name(x, "kept"), X)
case("threefry2x32", extend_random.threefry2x32_p.bind, *ints(4, 3, 4, dtype=np.uint32))


def _sum_and_product(a, b):
    return a[0] + b[0], a[1] * b[1]


lax_cases("reduce_max reduce_min reduce_prod reduce_sum", CUBE, axes=(1,))
lax_cases("reduce_sum", CUBE, axes=(0, 2))
lax_cases("reduce_and reduce_or reduce_xor", ints(4, 3, 6), axes=(1,))
case(
    "reduce", lambda *xs: lax.reduce(xs, (0.0, 1.0), _sum_and_product, (1,)), CUBE, floats(4, 3, 6)
)
lax_cases("argmax argmin", CUBE, axis=1, index_dtype=np.int32)
lax_cases("cumlogsumexp cummax cummin cumprod cumsum", CUBE, axis=1)
lax_cases("cumsum", CUBE, axis=2, reverse=True)


def pool(start, combine, window, strides, padding="VALID", **dilations):
    return lambda x: lax.reduce_window(x, start, combine, window, strides, padding, **dilations)


def pulled_back(function):
    """The backward pass of a function of one array, with a cotangent that differs everywhere."""
    return jax.grad(lambda x: jnp.sum(jnp.sin(function(x))))


for _window in (
    ((1, 2, 1), (1, 1, 1), "SAME"),
    ((1, 1, 1), (1, 1, 2), "VALID"),
    ((1, 1, 1), (1, 1, 1), ((0, 0), (1, 0), (0, 0))),
):
    case("reduce_window_max", pool(-np.inf, lax.max, *_window), CUBE)
    case("reduce_window_min", pool(np.inf, lax.min, *_window), CUBE)
    case("reduce_window_sum", pool(0.0, lax.add, *_window), CUBE)
    case("select_and_scatter_add", pulled_back(pool(-np.inf, lax.max, *_window)), CUBE)
case("reduce_window_sum", pool(0.0, lax.add, (1, 1, 1), (1, 1, 1), base_dilation=(1, 2, 1)), CUBE)

lax_cases("broadcast_in_dim", floats(3, 1), shape=(2, 3, 4), broadcast_dimensions=(1, 2))
lax_cases("concatenate", [CUBE, floats(4, 2, 6)], dimension=1)
lax_cases("pad", CUBE, np.float32(7), padding_config=((0, 0, 0), (1, -1, 0), (0, 0, 1)))
lax_cases("rev", CUBE, dimensions=(1,))
lax_cases("sort", (CUBE, floats(4, 3, 6)), dimension=1)
lax_cases("split", CUBE, sizes=(2, 4), axis=2)
lax_cases("squeeze", floats(3, 1, 4), dimensions=(1,))
lax_cases("stack", [X, floats(3, 4)], axis=1)
lax_cases("unstack", CUBE, axis=1)
lax_cases("tile", CUBE, reps=(1, 2, 1))
lax_cases("top_k", CUBE, k=6)
lax_cases("top_k", CUBE, k=2, axis=1)
lax_cases("transpose", CUBE, permutation=(2, 0, 1))
lax_cases("slice", CUBE, start_indices=(0, 1, 0), limit_indices=(4, 3, 6), strides=(1, 1, 2))
lax_cases("slice", floats(4, 1), start_indices=(0, 0), limit_indices=(4, 1))
lax_cases("dynamic_slice", CUBE, [np.int32(k) for k in (2, 1, 0)], slice_sizes=(4, 2, 6))
lax_cases("dynamic_update_slice", CUBE, floats(4, 2, 6), [np.int32(k) for k in (2, 1, 0)])
case("iota", lambda: lax.broadcasted_iota(np.int32, (3, 4, 2), 1))
for _sizes in ((12, 6), (4, 18), (2, 2, 1, 3, 6), (6, 12), (8, 9), (72,), (4, 3, 2, 3)):
    lax_cases("reshape", CUBE, new_sizes=_sizes)

lax_cases("dot_general", X, floats(4, 5), dimension_numbers=(((1,), (0,)), ((), ())))
for _numbers in ((((2,), (0,)), ((1,), (2,))), (((2, 1), (0, 2)), ((), ()))):
    lax_cases("dot_general", CUBE, floats(6, 2, 3), dimension_numbers=_numbers)

_SAME = {"window_strides": (2,), "padding": "SAME"}
lax_cases("conv_general_dilated", floats(3, 4, 5), floats(6, 4, 2), **_SAME)
lax_cases("conv_general_dilated", floats(3, 4, 5), floats(6, 2, 2), **_SAME, feature_group_count=2)
lax_cases("conv_general_dilated", floats(4, 3, 5), floats(6, 3, 2), **_SAME, batch_group_count=2)
_LAST = {"dimension_numbers": ("NWC", "WIO", "WCN")}
lax_cases("conv_general_dilated", floats(3, 5, 4), floats(2, 4, 6), **_SAME, **_LAST)

IDS = ints(4, 3, limit=3)
for _take in (
    lambda x: x[IDS],
    lambda x: x[:, IDS],
    lambda x: x[IDS[0], 1:3, IDS[1]],
    lambda x: jnp.take_along_axis(x, IDS[..., None], axis=2),
    lambda x: jax.vmap(lambda row, at: lax.dynamic_slice_in_dim(row, at, 2))(x, IDS[:, 0]),
):
    case("gather", _take, CUBE)
    case("scatter-add", pulled_back(_take), CUBE)
case("gather", lambda x: x.at[IDS + 3].get(mode="fill", fill_value=7), CUBE)
case("scatter-add", lambda x, rows: x.at[IDS + 2].add(rows), CUBE, floats(4, 3, 3, 6))
case("scatter", lambda x, rows: x.at[:, np.array([2, 0])].set(rows), CUBE, floats(4, 2, 6))
case("scatter", jax.vmap(lambda x, at, row: x.at[at].set(row)), CUBE, IDS[:, 0], floats(4, 6))

# Fused attention runs only on a GPU; test_kernels.py checks its links.
TABLE = sorted(axes._LINK_RULES.keys() - fused_attention.NAMES)


def run(op, operands):
    return [np.asarray(result) for result in run_op(op, {}, operands)]


def ops_with_operands(name):
    """Each op of that name in its cases, with the arrays that it reads."""
    if name == "stage":  # JAX drops it as it traces, so no call contains it.
        yield from (
            (replace(op, primitive=lax.stage_p), xs) for op, xs in ops_with_operands("copy")
        )
        return
    assert name in CASES, "an entry of the axis table needs a case here"
    for function, args in CASES[name]:
        leaves, tree = jax.tree.flatten(args)

        def flat(*leaves, function=function, tree=tree):
            return function(*tree.unflatten(leaves))

        graph = from_function(flat, leaves)
        env = dict(zip(graph.inputs, leaves, strict=True))
        assert name in [op.name for op in graph.ops]
        for op in graph.ops:
            operands = [
                np.asarray(v.data, v.dtype) if isinstance(v, Const) else env[v] for v in op.inputs
            ]
            if op.name == name:
                yield op, operands
            env.update(zip(op.outputs, run(op, operands), strict=True))


def positions(size, link, blocks):
    return np.arange(size).reshape(link.extent, -1)[blocks].ravel()


def cut(arrays, link, link_axes, blocks):
    return [
        x if axis in (None, axes.SUM) else x.take(positions(x.shape[axis], link, blocks), axis)
        for x, axis in zip(arrays, link_axes, strict=True)
    ]


def run_resized(op, operands, like):
    inputs = [value.resized(np.shape(x)) for value, x in zip(op.inputs, operands, strict=True)]
    return run(resized(op, inputs, [x.shape for x in like]), operands)


def assert_same(got, want):
    for mine, theirs in zip(got, want, strict=True):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        rtol = 1e-6 if np.issubdtype(mine.dtype, np.inexact) else 0
        np.testing.assert_allclose(
            mine.astype(complex), theirs.astype(complex), rtol, equal_nan=False
        )


def check_link(op, operands, link):
    """Pieces of one block and of the rest, the second out of order."""
    whole = run(op, operands)
    totals = [np.zeros_like(result) for result in whole]
    for number, blocks in enumerate(([1], [*range(2, link.extent), 0])):
        given, want = (
            cut(operands, link, link.inputs, blocks),
            cut(whole, link, link.outputs, blocks),
        )
        for _, position in link.seeds if number else ():
            given[position] = np.zeros_like(given[position])
        for k, result in enumerate(run_resized(op, given, want)):
            if link.outputs[k] == axes.SUM:
                totals[k] += result
            else:
                assert_same([result], [want[k]])
    summed = [axis == axes.SUM for axis in link.outputs]
    assert_same(itertools.compress(totals, summed), itertools.compress(whole, summed))


def check_two_links_at_once(op, operands, links):
    given, want = operands, run(op, operands)
    for link in links:
        given, want = cut(given, link, link.inputs, [1]), cut(want, link, link.outputs, [1])
    assert_same(run_resized(op, given, want), want)


def check_zero_group(op, operands, link, group):
    """Zeroes one block of the operands that the link cuts, and all of the others in the group."""
    given = list(operands)
    for position in group:
        array, axis = np.array(given[position]), link.inputs[position]
        where = (
            () if axis is None else (*[slice(None)] * axis, positions(array.shape[axis], link, [1]))
        )
        array[where] = 0
        given[position] = array
    if link.outputs[0] == axes.SUM:
        given = cut(given, link, link.inputs, [1])
        results = run_resized(op, given, run(op, operands))
    else:
        results = cut(run(op, given), link, link.outputs, [1])
    assert not np.any(results[0])


@pytest.mark.parametrize("name", TABLE)
def test_an_op_on_a_piece_gives_that_piece_of_the_op(name):
    if name in NEWER.split() and not hasattr(lax, f"{name}_p"):
        pytest.skip("this version of JAX has no such primitive")
    for op, operands in ops_with_operands(name):
        links = axes.links(op)
        assert links
        for link in links:
            check_link(op, operands, link)
            for group in axes.zero_groups(op):
                check_zero_group(op, operands, link, group)
        parallel = [link for link in links if axes.SUM not in link.outputs]
        for pair in itertools.combinations(parallel, 2):
            check_two_links_at_once(op, operands, pair)


def test_every_primitive_that_passes_zeros_is_in_the_table():
    assert set(TABLE).issuperset(axes._ZERO_WITH_FIRST_OPERAND)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.fft.fft(x + 0j),
        lambda x: lax.reshape(x, (4, 3), dimensions=(1, 0)),
        lambda x: lax.bitcast_convert_type(x, np.uint8),
        lambda x: jnp.sin(x[:0]),
        lambda x: jax.debug.print("{}", x),
    ],
)
def test_an_op_that_the_table_does_not_cover_has_no_links(function):
    assert axes.links(from_function(function, [X]).ops[-1]) == []


def test_the_check_catches_a_wrong_link():
    op, operands = next(ops_with_operands("cumsum"))
    with pytest.raises(AssertionError):
        check_link(op, operands, axes.Link((1,), (1,), 3))
