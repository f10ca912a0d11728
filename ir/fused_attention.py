"""What is known of cuDNN's attention kernels. They are never opened, only given smaller arrays."""

from ir.graph import Op, Shape, Value

FORWARD, BACKWARD = "dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper"
NAMES = frozenset({FORWARD, BACKWARD})

# Operands: query, key, value, bias, two of lengths, two of offsets, two page tables. The backward
# kernel then takes the softmax's statistics, the result and its cotangent.
_BIAS, _OFFSETS, _STATISTICS = 3, 6, 10
_OPERAND_COUNTS = {FORWARD: 10, BACKWARD: 13}
_HEADS_FIRST = 1  # of `layout`
_LENGTH_STEP = 64  # The kernels work in blocks, and some refuse an odd length.


def position_axis(op: Op) -> int:
    return 2 if op.params["layout"] == _HEADS_FIRST else 1


def _is_causal(op: Op) -> bool:
    return "CAUSAL" in op.params["mask_type"].name


def count_flops(op: Op) -> int:
    """Two products forward; five backward, where the scores are made again."""
    query, key = op.inputs[:2]
    one_product = 2 * query.size * key.shape[position_axis(op)] // (1 + _is_causal(op))
    return one_product * (2 if op.name == FORWARD else 5)


def _is_plain(op: Op) -> bool:
    """Dropout draws by position in the batch; offsets, pages and a `score_mod` may cross it."""
    return (
        len(op.inputs) == _OPERAND_COUNTS[op.name]
        and len(op.inputs[0].shape) == 4
        and not op.params["dropout_rate"]
        and op.params.get("score_mod") is None
        and not any(value.size for value in op.inputs[_OFFSETS:_STATISTICS])
        and all(value.size for value in op.outputs)
    )


def batch_axes(op: Op) -> tuple[int | None, ...] | None:
    """Each operand's batch axis, if every result has one too and examples are independent."""
    batch = op.inputs[0].shape[0]
    if not _is_plain(op) or any(value.shape[0] != batch for value in op.outputs):
        return None
    return tuple(0 if value.size and value.shape[0] == batch else None for value in op.inputs)


def leading_shapes(op: Op, length: int) -> tuple[list[Shape], list[Shape]] | None:
    """Operands and results of causal self-attention, cut to at least `length` first positions.

    Those results are exact forward. Backward they are if the cotangent is zero from there on, and
    then so are the gradients.
    """
    axis = position_axis(op)
    full = op.inputs[0].shape[axis]
    length = -(-length // _LENGTH_STEP) * _LENGTH_STEP
    is_cuttable = (
        _is_plain(op)
        and op.params["mask_type"].name == "CAUSAL"
        and op.inputs[1].shape[axis] == full
    )
    if not is_cuttable or not 0 < length < full:
        return None

    def cut(value: Value, is_bias: bool) -> Shape:
        is_statistics = len(value.shape) == 3
        axes = (2, 3) if is_bias else (2,) if is_statistics else (axis,)
        return tuple(length if k in axes else size for k, size in enumerate(value.shape))

    # The bias and its gradient have the same place among operands and results.
    inputs = [cut(value, k == _BIAS) for k, value in enumerate(op.inputs)]
    return inputs, [cut(value, k == _BIAS) for k, value in enumerate(op.outputs)]
