"""KerasHub's pretrained text models and Keras's image models, with the loss that `fit` computes."""

from typing import Any

import jax
import keras
import keras_hub
import numpy as np

from benchmarks.frameworks.classifying import padded_texts
from benchmarks.rows.encoder import CLASSES, TRAINED_BLOCKS
from benchmarks.rows.language import LORA_RANK, SHORTEST_SHARE
from benchmarks.rows.row import Row
from examples import hub


def loss(model: Any, x: Any, y: jax.Array, weights: jax.Array | None) -> jax.Array:
    value: jax.Array = model.loss(y, model(x, training=True), weights)
    return value


def _row(model: Any, x: Any, y: Any, weights: Any = None) -> Row:
    def stateless_loss(trained: Any, others: Any, x: Any, y: Any, weights: Any) -> Any:
        outputs, others = model.stateless_call(trained, others, x, training=True)
        return model.loss(y, outputs, weights), others

    @jax.jit
    def step(*operands: Any) -> Any:
        (value, _), gradients = jax.value_and_grad(stateless_loss, has_aux=True)(*operands)
        paths = (variable.path for variable in model.trainable_variables)
        return value, dict(zip(paths, gradients, strict=True))

    args = jax.device_put((x, y, weights))
    return Row(loss, model, args, None, own_step=(step, *_values(model), *args))


def _values(model: Any) -> list[list[jax.Array]]:
    groups = model.trainable_variables, model.non_trainable_variables
    return [[variable.value for variable in group] for group in groups]


def distilgpt2_lora(batch: int, length: int) -> Row:
    """Every real token is labelled, as by KerasHub's own preprocessor."""
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    model = keras_hub.models.GPT2CausalLM.from_preset(f"hf://{hub.DISTILGPT2}", preprocessor=None)
    model.backbone.enable_lora(LORA_RANK)
    for variable in model.trainable_variables:
        if variable.name == "lora_kernel_b":  # Zeros would leave A's gradient unchecked.
            variable.assign(rng.normal(scale=0.01, size=variable.shape))
    lengths = np.ceil(length * rng.permutation(np.linspace(1, SHORTEST_SHARE, batch)))
    mask = np.arange(length + 1) <= lengths[:, None]
    text = rng.integers(model.backbone.vocabulary_size, size=mask.shape) * mask
    x = {"token_ids": text[:, :-1], "padding_mask": mask[:, :-1]}
    return _row(model, x, text[:, 1:], mask[:, 1:])


def minilm_top_blocks(batch: int, length: int) -> Row:
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.BertBackbone.from_preset(f"hf://{hub.MINILM}")
    for layer in backbone.layers:
        layer.trainable = layer in (
            *backbone.transformer_layers[-TRAINED_BLOCKS:],
            backbone.pooled_dense,
        )
    model = keras_hub.models.BertTextClassifier(backbone, num_classes=CLASSES, preprocessor=None)
    tokens, mask, labels = padded_texts(batch, length)
    return _row(
        model, {"token_ids": tokens, "padding_mask": mask, "segment_ids": 0 * tokens}, labels
    )


def mobilenet_v2(batch: int, side: int) -> Row:
    return _last_stage(keras.applications.MobileNetV2, "block_13_expand", batch, side)


def resnet50(batch: int, side: int) -> Row:
    return _last_stage(keras.applications.ResNet50, "conv5_block1_1_conv", batch, side)


def _last_stage(make: Any, first_trained: str, batch: int, side: int) -> Row:
    """Random weights. Batch norm stays frozen, as Keras advises for fine-tuning."""
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    model = make(weights=None, input_shape=(side, side, 3), classes=CLASSES)
    images = rng.normal(size=(batch, side, side, 3)).astype(np.float32)
    _set_statistics(model, images[:4])
    first = model.layers.index(model.get_layer(first_trained))
    for position, layer in enumerate(model.layers):
        is_norm = isinstance(layer, keras.layers.BatchNormalization)
        layer.trainable = position >= first and not is_norm
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy())
    return _row(model, images, rng.integers(CLASSES, size=batch))


def _set_statistics(model: Any, images: Any) -> None:
    """With the initial statistics, activations vanish with depth and leave no gradient to check."""
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            # Centred on the ReLU's kink, a random net amplifies rounding past any useful check.
            layer.beta.assign(np.ones(layer.beta.shape))
    call = jax.jit(lambda *operands: model.stateless_call(*operands, training=True)[1])
    statistics = call(*_values(model), images)
    for variable, value in zip(model.non_trainable_variables, statistics, strict=True):
        variable.assign(value)
