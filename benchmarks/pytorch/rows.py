"""Each row as a PyTorch model and loss, with the way from JAX's paths to its parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.contender import Arrays
from benchmarks.labels import IGNORED
from benchmarks.pytorch import models
from benchmarks.pytorch.weights import Weight, find

_BERT_NAMES = (
    (r"^embeddings/token", "embeddings/word_embeddings/weight"),
    (r"^embeddings/position", "embeddings/position_embeddings/weight"),
    (r"^embeddings/segment", "embeddings/token_type_embeddings/weight"),
    (r"^embeddings/norm", "embeddings/LayerNorm"),
    (r"^blocks", "encoder/layer"),
    (r"attention/(query|key|value)", r"attention/self/\1"),
    (r"attention/output", "attention/output/dense"),
    (r"attention_norm", "attention/output/LayerNorm"),
    (r"mlp/up", "intermediate/dense"),
    (r"mlp/down", "output/dense"),
    (r"mlp_norm", "output/LayerNorm"),
)
_LORA_NAMES = ((r"lora_a$", "lora_A/default/weight"), (r"lora_b$", "lora_B/default/weight"))
_SMOLLM2_NAMES = (
    (r"^blocks", "model/layers"),
    (r"attention/([qv])\w+", r"self_attn/\1_proj"),
    *_LORA_NAMES,
)
_GPT2_NAMES = (
    (r"^blocks", "transformer/h"),
    (r"attention/qkv", "attn/c_attn"),
    (r"attention/output", "attn/c_proj"),
    (r"mlp/up", "mlp/c_fc"),
    (r"mlp/down", "mlp/c_proj"),
    *_LORA_NAMES,
)
_RESNET_NAMES = (
    (r"^stem", "resnet/embedder/embedder"),
    (r"^stages/(\d)", r"resnet/encoder/stages/\1/layers"),
    (r"first", "layer/0"),
    (r"second", "layer/1"),
    (r"^(resnet.*)/kernel", r"\1/convolution/kernel"),
    (r"^(resnet.*)/(scale|bias)", r"\1/normalization/\2"),
    (r"^head", "classifier/1"),
)


@dataclass(frozen=True)
class TorchRow:
    model: nn.Module
    loss: Callable[..., Tensor]
    rewrites: models.Rewrites = ()
    stacked_blocks: range = range(0)  # The blocks that JAX holds under "stack".

    def weight(self, path: str) -> Weight:
        paths = [path]
        if path.startswith("stack/"):
            paths = [path.replace("stack", f"blocks/{index}") for index in self.stacked_blocks]
        return find(self.model, [models.rename(each, self.rewrites) for each in paths])


def linear_like(weights: Arrays, name: str) -> nn.Linear:
    inputs, outputs = weights[f"{name}/kernel"].shape
    return nn.Linear(inputs, outputs)


def conv_like(weights: Arrays, name: str, stride: int = 1, *, depthwise: bool = False) -> nn.Module:
    size, _, inputs, outputs = weights[f"{name}/kernel"].shape
    groups = outputs if depthwise else 1
    conv: Any = nn.Conv2d(inputs * groups, outputs, size, stride, size // 2, groups=groups)
    channels_last: nn.Module = conv.to(memory_format=torch.channels_last)
    return channels_last


def count(weights: Arrays, name: str) -> int:
    """The length of the list of layers called `name`."""
    return len({path.split("/")[1] for path in weights if path.startswith(f"{name}/")})


def channels_first(images: Tensor) -> Tensor:
    # Only the axes' order changes; memory stays channels last, PyTorch's faster layout on CPU.
    return images.permute(0, 3, 1, 2)


def token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED)


def encoder(weights: Arrays, *, mean_pool: bool) -> TorchRow:
    model = models.minilm()
    model.head = linear_like(weights, "head")

    def loss(tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        hidden = model(input_ids=tokens, attention_mask=mask).last_hidden_state
        if mean_pool:
            pooled = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        else:
            pooled = hidden[:, 0]
        return functional.cross_entropy(model.head(pooled), labels)

    depth = model.config.num_hidden_layers
    stacked = len(weights.get("stack/mlp_norm/bias", ()))
    return TorchRow(model, loss, _BERT_NAMES, range(depth - stacked, depth))


def add_lora(model: Any, weights: Arrays, targets: list[str], **options: Any) -> None:
    import peft  # Slow to import, and only the LoRA rows need it.

    rank = next(len(value) for path, value in weights.items() if path.endswith("lora_b"))
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, **options)
    peft.inject_adapter_in_model(config, model)
    model.eval()


def lora(weights: Arrays) -> TorchRow:
    model = models.smollm2()
    add_lora(model, weights, ["q_proj", "v_proj"])

    def loss(tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        return token_loss(model(input_ids=tokens, attention_mask=mask).logits, labels)

    return TorchRow(model, loss, _SMOLLM2_NAMES)


def merged_lora(weights: Arrays) -> TorchRow:
    """PEFT keeps the adapters beside the kernels, which is the cheaper order."""
    model = models.gpt2()
    add_lora(model, weights, ["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True)

    def loss(tokens: Tensor, labels: Tensor) -> Tensor:
        return token_loss(model(input_ids=tokens).logits, labels)

    return TorchRow(model, loss, _GPT2_NAMES)


def new_tokens(weights: Arrays) -> TorchRow:
    """Two tables, as in partitioned JAX, so that the full gradient is never built."""
    model = models.gpt2()
    model.embedding = nn.Parameter(torch.empty(weights["embedding"].shape))
    first_new = model.config.vocab_size - len(model.embedding)
    old = model.transformer.wte.weight.detach()[:first_new]

    def loss(tokens: Tensor, labels: Tensor) -> Tensor:
        embedded = torch.where(
            (tokens >= first_new)[..., None],
            model.embedding[(tokens - first_new).clamp(min=0)],
            old[tokens.clamp(max=first_new - 1)],
        )
        hidden = model.transformer(inputs_embeds=embedded).last_hidden_state
        return token_loss(torch.cat([hidden @ old.T, hidden @ model.embedding.T], -1), labels)

    return TorchRow(model, loss)


def soft_prompt(weights: Arrays) -> TorchRow:
    model = models.gpt2()
    model.prompt = nn.Parameter(torch.empty(weights["prompt"].shape))

    def loss(tokens: Tensor, labels: Tensor) -> Tensor:
        prompt = model.prompt.expand(len(tokens), -1, -1)
        embedded = torch.cat([prompt, model.transformer.wte(tokens)], 1)
        hidden = model.transformer(inputs_embeds=embedded).last_hidden_state
        return token_loss(model.lm_head(hidden[:, len(model.prompt) :]), labels)

    return TorchRow(model, loss)


def resnet_classifier(weights: Arrays) -> TorchRow:
    model = models.resnet()

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(model(channels_first(images)).logits, labels)

    return TorchRow(model, loss, _RESNET_NAMES)


def perceptual(weights: Arrays) -> TorchRow:
    model = models.resnet()
    strides = {"down1": 2, "down2": 2, "up1": 1, "up2": 1}
    layers = {name: conv_like(weights, f"generator/{name}", strides[name]) for name in strides}
    model.generator = nn.ModuleDict(layers)
    upsample = nn.Upsample(scale_factor=2)

    def features(images: Tensor) -> Any:
        return model.resnet(images, output_hidden_states=True).hidden_states[1:]

    def loss(images: Tensor, targets: Tensor) -> Tensor:
        images = channels_first(images)
        x = layers["down2"](layers["down1"](images).relu()).relu()
        generated = images + layers["up2"](upsample(layers["up1"](upsample(x)).relu()))
        pairs = zip(features(generated), features(channels_first(targets)), strict=True)
        return torch.stack([functional.mse_loss(a, b) for a, b in pairs]).sum()

    return TorchRow(model, loss)


def separable_classifier(weights: Arrays) -> TorchRow:
    model: Any = nn.Module()
    model.stem, model.head = conv_like(weights, "stem", 2), linear_like(weights, "head")
    model.blocks = nn.ModuleList(
        nn.ModuleDict(
            {
                "depthwise": conv_like(weights, f"blocks/{i}/depthwise", 1 + i % 2, depthwise=True),
                "pointwise": conv_like(weights, f"blocks/{i}/pointwise"),
            }
        )
        for i in range(count(weights, "blocks"))
    )

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        x = model.stem(channels_first(images)).relu()
        for block in model.blocks:
            x = block["pointwise"](block["depthwise"](x).relu()).relu()
        return functional.cross_entropy(model.head(x.mean((2, 3))), labels)

    return TorchRow(model, loss)


def mlp_classifier(weights: Arrays) -> TorchRow:
    model: Any = nn.Module()
    depth = count(weights, "layers")
    model.layers = nn.ModuleList(linear_like(weights, f"layers/{i}") for i in range(depth))
    model.head = linear_like(weights, "head")

    def loss(x: Tensor, labels: Tensor) -> Tensor:
        for layer in model.layers:
            x = layer(x).tanh()
        return functional.cross_entropy(model.head(x), labels)

    return TorchRow(model, loss)


# Each takes the trainable weights of the JAX side, for their shapes.
ROWS: dict[str, Callable[[Arrays], TorchRow]] = {
    "encoder-top": partial(encoder, mean_pool=False),
    "encoder-bias": partial(encoder, mean_pool=True),
    "encoder-stacked": partial(encoder, mean_pool=False),
    "lm-lora": lora,
    "lm-merged": merged_lora,
    "lm-tokens": new_tokens,
    "lm-prompt": soft_prompt,
    "cnn-stage": resnet_classifier,
    "cnn-bias": resnet_classifier,
    "cnn-through": perceptual,
    "encoder-dense": partial(encoder, mean_pool=False),
    "lm-long": lora,
    "guard-unfrozen": partial(encoder, mean_pool=True),
    "guard-probe": partial(encoder, mean_pool=True),
    "guard-depthwise": separable_classifier,
    "guard-mlp": mlp_classifier,
}
