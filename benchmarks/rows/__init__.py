"""The rows of the benchmark. `build(name)` gives one's loss, parameters, batch and selection."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.models import resnet, untrained, vit
from benchmarks.rows import encoder, language, vision
from benchmarks.rows.row import Row

__all__ = ["ROWS", "Row", "RowSpec", "build"]


@dataclass(frozen=True)
class RowSpec:
    make: Callable[[int, int], Row]
    batch: int
    # Tokens a sequence; or else pixels a side or features, which `length=` leaves alone.
    size: int
    is_sequence: bool = True
    in_mean: bool = True
    has_hand_tuned: bool = False
    # The planner's memory budget is partitioned JAX's working memory over this.
    budget_divisor: int | None = None
    # The kind of device that it is sized for. A GPU's rows have random weights in bfloat16.
    device: str = "cpu"
    # A model from Flax, Equinox or Keras. Its one peer is that framework's own step.
    is_from_framework: bool = False


_fixed_size = partial(RowSpec, is_sequence=False)
_LAST_STAGE = ["stages/3", "head", "!*/mean", "!*/variance"]
_gpu_images = partial(_fixed_size, batch=256, size=224, device="gpu")
_resnet50 = partial(vision.large_classifier, logits=resnet.logits, make=untrained.resnet50)
_vit = partial(vision.large_classifier, logits=vit.logits, make=untrained.vit_base)


def _llama(*, uses_cudnn: bool) -> Callable[[int, int], Row]:
    return partial(language.lora, padded=True, load=partial(untrained.llama, uses_cudnn))


def _framework(maker: str, batch: int, size: int, *, is_sequence: bool = True) -> RowSpec:
    """The framework is imported only when its row is built."""

    def make(batch: int, size: int) -> Row:
        row: Row = pkgutil.resolve_name(f"benchmarks.frameworks.{maker}")(batch, size)
        return row

    return RowSpec(make, batch, size, is_sequence, in_mean=False, is_from_framework=True)


ROWS = {
    "encoder-top": RowSpec(partial(encoder.top_blocks, padded=True), 32, 128, has_hand_tuned=True),
    "encoder-bias": RowSpec(
        partial(encoder.mean_pooled, trainable=["*/bias", "head"], padded=True), 32, 128
    ),
    "encoder-stacked": RowSpec(encoder.stacked, 32, 128),
    "lm-lora": RowSpec(partial(language.lora, padded=True), 4, 256, has_hand_tuned=True),
    "lm-merged": RowSpec(language.merged_lora, 4, 256),
    "lm-tokens": RowSpec(language.new_tokens, 4, 256),
    "lm-prompt": RowSpec(language.soft_prompt, 8, 64),
    "cnn-stage": _fixed_size(partial(vision.resnet_classifier, trainable=_LAST_STAGE), 32, 224),
    "cnn-bias": _fixed_size(partial(vision.resnet_classifier, trainable=["*/bias"]), 32, 224),
    "cnn-through": _fixed_size(vision.perceptual, 16, 224),
    "encoder-dense": RowSpec(
        partial(encoder.top_blocks, padded=False), 32, 128, in_mean=False, has_hand_tuned=True
    ),
    "lm-long": RowSpec(
        partial(language.lora, padded=False), 1, 1280, in_mean=False, budget_divisor=12
    ),
    # Guards: jobs with little to prune, on which the planner must simply do no harm.
    "guard-unfrozen": RowSpec(
        partial(encoder.mean_pooled, trainable=["*"], padded=False), 32, 128, in_mean=False
    ),
    "guard-probe": RowSpec(
        partial(encoder.mean_pooled, trainable=["head"], padded=False), 32, 128, in_mean=False
    ),
    "guard-depthwise": _fixed_size(vision.separable_classifier, 32, 64, in_mean=False),
    "guard-mlp": _fixed_size(vision.mlp_classifier, 32, 16, in_mean=False),
    "keras-lora": _framework("keras_models:distilgpt2_lora", 4, 256),
    "keras-top": _framework("keras_models:minilm_top_blocks", 32, 128),
    "keras-mobilenet": _framework("keras_models:mobilenet_v2", 16, 224, is_sequence=False),
    "keras-resnet": _framework("keras_models:resnet50", 16, 224, is_sequence=False),
    "nnx-top": _framework("nnx_encoder:top_blocks", 32, 128),
    "equinox-top": _framework("equinox_encoder:top_blocks", 32, 128),
    "llama-cudnn": RowSpec(_llama(uses_cudnn=True), 8, 2048, device="gpu"),
    # With attention written out, plain JAX has no room for eight examples in 80 GB.
    "llama-plain": RowSpec(_llama(uses_cudnn=False), 4, 2048, device="gpu"),
    "vit-top": _gpu_images(partial(_vit, trainable=["blocks/10", "blocks/11", "norm", "head"])),
    "resnet50-stage": _gpu_images(partial(_resnet50, trainable=_LAST_STAGE)),
    "resnet50-bias": _gpu_images(partial(_resnet50, trainable=["*/bias"])),
}


def build(name: str, *, batch: int | None = None, length: int | None = None) -> Row:
    """The named row, with the same weights and data on every call."""
    spec = ROWS[name]
    return spec.make(batch or spec.batch, length if length and spec.is_sequence else spec.size)
