"""Stands in for cuDNN's attention kernels where there is no GPU, so that plans still run."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir


def _attend(query, key, value, bias, query_lengths, key_lengths, *, scale, mask_type, **params):
    """The result, and the softmax's statistics."""
    assert params["layout"] == cudnn.AttentionLayout.BTNH.value
    window = params["sliding_window_length"]
    result, statistics = jax.nn.dot_product_attention(
        *(x.astype(jnp.float32) for x in (query, key, value)),
        bias=bias.astype(jnp.float32) if bias.size else None,
        scale=scale,
        is_causal="CAUSAL" in mask_type.name,
        query_seq_lengths=query_lengths if query_lengths.size else None,
        key_value_seq_lengths=key_lengths if key_lengths.size else None,
        local_window_size=window and (window - 1, 0),
        return_residual=True,
    )
    return result.astype(query.dtype), statistics.swapaxes(1, 2)


def _forward(*operands, is_training, **params):
    return _attend(*operands[:6], **params)[: 1 + is_training]


def _backward(*operands, **params):
    _, pull_back = jax.vjp(lambda *x: _attend(*x, *operands[4:6], **params)[0], *operands[:4])
    _, has_bias_gradient = params["variadic_args"]
    return pull_back(operands[-1])[: 3 + has_bias_gradient]


mlir.register_lowering(cudnn._dot_product_attention_fwd_p_wrapper, mlir.lower_fun(_forward), "cpu")
mlir.register_lowering(cudnn._dot_product_attention_bwd_p_wrapper, mlir.lower_fun(_backward), "cpu")


def available():
    """A context in which `implementation="cudnn"` works."""
    if jax.default_backend() == "gpu":
        return contextlib.nullcontext()
    return mock.patch.object(cudnn, "check_cudnn_version", lambda: 91300)
