"""The axis table: which axes of a primitive's operands and results run together.

A primitive with no entry has no links, so it always runs whole.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

from ir import fused_attention, primitives
from ir.graph import Op, Shape

SUM: Final = -1  # in place of a result's axis: the results of all the pieces add up


class Link(NamedTuple):
    """One way to cut an op into pieces.

    Each axis named here is `extent` equal blocks. Given some of the blocks of each operand, the
    op gives the same blocks of each result. `None` marks a value that is the same for every piece.
    `seeds` pairs a `SUM` result with the operand that it adds onto, which must be counted once.
    """

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    extent: int
    seeds: tuple[tuple[int, int], ...] = ()


def links(op: Op) -> list[Link]:
    """The links of an op with no regions. Any number of them can be cut at once."""
    rule = _LINK_RULES.get(op.name)
    is_empty = not all(v.size for v in (*op.inputs, *op.outputs))
    # Fused attention takes an empty array for each option that is left out.
    if rule is None or op.has_effects or (is_empty and op.name not in fused_attention.NAMES):
        return []
    return [link for link in rule(op) if link.extent > 1]


def has_entry(op: Op) -> bool:
    return op.name in _LINK_RULES


def resized_params(op: Op, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Mapping[str, Any]:
    """The parameters of an op whose linked axes were cut to give these shapes."""
    if op.name not in _SIZE_PARAMS:
        return op.params
    key, follows_operand = _SIZE_PARAMS[op.name]
    if not follows_operand:
        return {**op.params, key: outputs[0]}
    sizes = zip(op.params[key], op.inputs[0].shape, inputs[0], strict=True)
    return {**op.params, key: tuple(new if n == old else min(n, new) for n, old, new in sizes)}


def zero_groups(op: Op) -> list[Sequence[int]]:
    """Groups of operands such that, along any link, the result is zero where a whole group is."""
    if op.name in ("mul", "dot_general", "conv_general_dilated"):
        return [(0,), (1,)]
    if op.name in ("add", "add_any", "sub", "pad", "dynamic_update_slice"):
        return [(0, 1)]
    if op.name == "select_n":
        return [range(1, len(op.inputs)), (0, 1)]
    if op.name == "scatter-add":
        return [(0, 2)]
    return [(0,)] if op.name in _ZERO_WITH_FIRST_OPERAND else []


_ZERO_WITH_FIRST_OPERAND = primitives.IDENTITIES | {
    *("broadcast_in_dim", "conj", "convert_element_type", "cumsum", "div", "dynamic_slice"),
    *("imag", "neg", "real", "reduce_sum", "reduce_window_sum", "reshape", "rev"),
    *("select_and_scatter_add", "slice", "squeeze", "transpose"),
}

# The parameter that holds sizes, and whether it follows the first operand's shape or the result's.
_SIZE_PARAMS = {
    "broadcast_in_dim": ("shape", False),
    "iota": ("shape", False),
    "reshape": ("new_sizes", False),
    "slice": ("limit_indices", True),
    "dynamic_slice": ("slice_sizes", True),
    "gather": ("slice_sizes", True),
}


def other_axes(rank: int, *taken: Iterable[int]) -> list[int]:
    skipped = {axis for axes in taken for axis in axes}
    return [axis for axis in range(rank) if axis not in skipped]


def _in_place(op: Op, untouched: Callable[[int], bool]) -> Iterator[Link]:
    """Links for an op that keeps its axes where they are. Scalars and size-1 axes broadcast."""
    for axis, size in enumerate(op.outputs[0].shape):
        if untouched(axis):
            inputs = tuple(axis if v.shape and v.shape[axis] == size else None for v in op.inputs)
            yield Link(inputs, (axis,) * len(op.outputs), size)


def _all_but(param: str) -> Callable[[Op], Iterator[Link]]:
    def rule(op: Op) -> Iterator[Link]:
        taken = op.params[param]
        taken = taken if isinstance(taken, Sequence) else (taken,)
        return _in_place(op, lambda axis: axis not in taken)

    return rule


def _elementwise(op: Op) -> Iterator[Link]:
    return _in_place(op, lambda _: True)


def _bitcast(op: Op) -> Iterable[Link]:
    return _elementwise(op) if op.inputs[0].shape == op.outputs[0].shape else ()


def _same_size(op: Op) -> Iterator[Link]:
    """For slices and repeats: an axis that keeps its size is untouched."""
    return _in_place(op, lambda axis: op.inputs[0].shape[axis] == op.outputs[0].shape[axis])


def _tile(op: Op) -> Iterable[Link]:
    return _same_size(op) if len(op.inputs[0].shape) == len(op.outputs[0].shape) else ()


def _update_slice(op: Op) -> Iterator[Link]:
    return _in_place(op, lambda axis: op.inputs[0].shape[axis] == op.inputs[1].shape[axis])


def _pad(op: Op) -> Iterator[Link]:
    return _in_place(op, lambda axis: not any(op.params["padding_config"][axis]))


def _top_k(op: Op) -> Iterator[Link]:
    return _in_place(op, lambda axis: axis != op.params["axis"] % len(op.inputs[0].shape))


def _window(op: Op) -> Iterator[Link]:
    steps = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")

    def untouched(axis: int) -> bool:
        plain = all(op.params[key][axis] == 1 for key in steps if key in op.params)
        return plain and not any(op.params["padding"][axis])

    return _in_place(op, untouched)


def _dropping(op: Op, dropped: Sequence[int]) -> Iterator[Link]:
    shape = op.inputs[0].shape
    for position, axis in enumerate(other_axes(len(shape), dropped)):
        yield Link((axis,), (position,) * len(op.outputs), shape[axis])


def _reduction(op: Op) -> Iterator[Link]:
    yield from _dropping(op, op.params["axes"])
    if op.name == "reduce_sum":
        yield from (Link((axis,), (SUM,), op.inputs[0].shape[axis]) for axis in op.params["axes"])


def _variadic_reduction(op: Op) -> Iterator[Link]:
    """The operands are as many arrays as there are results, then as many scalars to start from."""
    count = len(op.outputs)
    for link in _dropping(op, op.params["dimensions"]):
        yield link._replace(inputs=link.inputs * count + (None,) * count)


def _stack(op: Op) -> Iterator[Link]:
    shape = op.outputs[0].shape
    for position, axis in enumerate(other_axes(len(shape), [op.params["axis"]])):
        yield Link((position,) * len(op.inputs), (axis,), shape[axis])


def _transpose(op: Op) -> Iterator[Link]:
    for axis, source in enumerate(op.params["permutation"]):
        yield Link((source,), (axis,), op.outputs[0].shape[axis])


def _broadcast(op: Op) -> Iterator[Link]:
    sources = {axis: k for k, axis in enumerate(op.params["broadcast_dimensions"])}
    for axis, size in enumerate(op.outputs[0].shape):
        is_read = axis in sources and op.inputs[0].shape[sources[axis]] == size
        yield Link((sources[axis] if is_read else None,), (axis,), size)


def _reshape(op: Op) -> Iterator[Link]:
    """Two axes share their blocks when as many elements come before each."""
    if op.params["dimensions"] is not None:
        return
    old, new = op.inputs[0].shape, op.outputs[0].shape
    starts = {math.prod(old[:axis]): axis for axis, size in enumerate(old) if size > 1}
    for axis, size in enumerate(new):
        source = starts.get(math.prod(new[:axis]))
        if source is not None:
            yield Link((source,), (axis,), math.gcd(old[source], size))


def _dot(op: Op) -> Iterator[Link]:
    (left_sum, right_sum), (left_batch, right_batch) = op.params["dimension_numbers"]
    left, right = (value.shape for value in op.inputs)
    sources: list[tuple[int | None, int | None]] = [*zip(left_batch, right_batch, strict=True)]
    sources += [(axis, None) for axis in other_axes(len(left), left_sum, left_batch)]
    sources += [(None, axis) for axis in other_axes(len(right), right_sum, right_batch)]
    for axis, pair in enumerate(sources):
        yield Link(pair, (axis,), op.outputs[0].shape[axis])
    for summed in zip(left_sum, right_sum, strict=True):
        yield Link(summed, (SUM,), left[summed[0]])


def _convolution(op: Op) -> Iterator[Link]:
    image, kernel, result = op.params["dimension_numbers"]
    shape = op.outputs[0].shape
    if op.params["batch_group_count"] == 1:
        yield Link((image[0], None), (result[0],), shape[result[0]])
    if op.params["feature_group_count"] == 1:
        yield Link((image[1], kernel[1]), (SUM,), op.inputs[0].shape[image[1]])
        if op.params["batch_group_count"] == 1:
            yield Link((None, kernel[0]), (result[1],), shape[result[1]])


def _indexed(
    table: Shape,
    rows: Shape,
    window_axes: Sequence[int],
    dropped: Sequence[int],
    indexed: Sequence[int],
    batching: Mapping[int, int],
) -> Iterator[tuple[int | None, int | None, int]]:
    """The (table, indices, rows) axes that run together in a gather or a scatter."""
    for index_axis, axis in enumerate(other_axes(len(rows), window_axes)):
        yield batching.get(index_axis), index_axis, axis
    kept = other_axes(len(table), dropped, batching.values())
    for table_axis, axis in zip(kept, window_axes, strict=True):
        if table_axis not in indexed and table[table_axis] == rows[axis]:
            yield table_axis, None, axis


def _gather(op: Op) -> Iterator[Link]:
    dims, rows = op.params["dimension_numbers"], op.outputs[0].shape
    batching = dict(zip(dims.start_indices_batching_dims, dims.operand_batching_dims, strict=True))
    layout = dims.offset_dims, dims.collapsed_slice_dims, dims.start_index_map, batching
    for table_axis, index_axis, axis in _indexed(op.inputs[0].shape, rows, *layout):
        yield Link((table_axis, index_axis), (axis,), rows[axis])


def _scatter(op: Op) -> Iterator[Link]:
    dims, rows = op.params["dimension_numbers"], op.inputs[2].shape
    pairs = zip(dims.scatter_indices_batching_dims, dims.operand_batching_dims, strict=True)
    layout = dims.update_window_dims, dims.inserted_window_dims, dims.scatter_dims_to_operand_dims
    for table_axis, index_axis, axis in _indexed(op.inputs[0].shape, rows, *layout, dict(pairs)):
        if table_axis is not None:
            yield Link((table_axis, index_axis, axis), (table_axis,), rows[axis])
        elif op.name == "scatter-add":
            yield Link((None, index_axis, axis), (SUM,), rows[axis], seeds=((0, 0),))


def _fused_attention(op: Op) -> Iterator[Link]:
    if (inputs := fused_attention.batch_axes(op)) is not None:
        yield Link(inputs, (0,) * len(op.outputs), op.inputs[0].shape[0])


_LINK_RULES: dict[str, Callable[[Op], Iterable[Link]]] = {
    **dict.fromkeys(primitives.ELEMENTWISE, _elementwise),
    **dict.fromkeys(primitives.REDUCTIONS, _reduction),
    **dict.fromkeys(primitives.CUMULATIVE, _all_but("axis")),
    **dict.fromkeys(primitives.WINDOWS, _window),
    **dict.fromkeys(fused_attention.NAMES, _fused_attention),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "concatenate": _all_but("dimension"),
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "dynamic_slice": _same_size,
    "dynamic_update_slice": _update_slice,
    "gather": _gather,
    "iota": _all_but("dimension"),
    "pad": _pad,
    "reduce": _variadic_reduction,
    "reshape": _reshape,
    "rev": _all_but("dimensions"),
    "scatter": _scatter,
    "scatter-add": _scatter,
    "slice": _same_size,
    "sort": _all_but("dimension"),
    "split": _all_but("axis"),
    "squeeze": lambda op: _dropping(op, op.params["dimensions"]),
    "stack": _stack,
    "tile": _tile,
    "top_k": _top_k,
    "transpose": _transpose,
    "unstack": lambda op: _dropping(op, [op.params["axis"]]),
}
