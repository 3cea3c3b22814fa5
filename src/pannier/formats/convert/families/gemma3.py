"""Gemma 3's text-only checkpoints."""

import math
from dataclasses import replace

import msgspec

from pannier.formats.convert.checkpoint import Checkpoint, Count, Positive, damaged, unsupported
from pannier.formats.convert.decoder import HEAD_NORMS, Decoder, DecoderConfig
from pannier.formats.convert.output import Conversion, File, Keys, Tensor
from pannier.formats.convert.rope import Rope

_NORMS = HEAD_NORMS | {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


class _Config(DecoderConfig, kw_only=True):
    """With the defaults of transformers' Gemma3TextConfig."""

    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    vocab_size: Count = 262208
    max_position_embeddings: Count = 131072
    hidden_act: str = msgspec.field(name="hidden_activation", default="gelu_pytorch_tanh")
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Positive = 256.0
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool | None = False
    sliding_window: Count | None = 4096
    sliding_window_pattern: Count = 6
    layer_types: list[str] | None = None
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 1e4

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings


class _RopeByLayer(msgspec.Struct):
    """How transformers 5 writes the two rotary settings."""

    full_attention: Rope | None = None
    sliding_attention: Rope = msgspec.field(default_factory=Rope)


class _RopeConfig(msgspec.Struct):
    rope_parameters: _RopeByLayer | None = None


def plan(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.read("config.json", _Config)
    if config.use_bidirectional_attention:
        raise unsupported("bidirectional attention")
    if ropes := checkpoint.read("config.json", _RopeConfig).rope_parameters:
        config.rope_parameters = ropes.full_attention or config.rope_parameters
        config.rope_local_base_freq = (
            ropes.sliding_attention.rope_theta or config.rope_local_base_freq
        )
    plain = Decoder("gemma3", _NORMS, "gelu_pytorch_tanh").plan(checkpoint, config)
    tensors = [_with_plain_gain(tensor, config) for tensor in plain.model.tensors]
    return replace(plain, model=File(plain.model.keys | _keys(config), tensors))


def _keys(config: _Config) -> Keys:
    keys: Keys = {
        "gemma3.attention.sliding_window": config.sliding_window or 0,
        "gemma3.attention.sliding_window_pattern": _sliding_layers(config),
        "gemma3.rope.freq_base_swa": config.rope_local_base_freq,
    }
    if config.final_logit_softcapping:
        keys["gemma3.final_logit_softcapping"] = config.final_logit_softcapping
    return keys


def _sliding_layers(config: _Config) -> list[bool]:
    layers = range(config.num_hidden_layers)
    if config.layer_types is None:
        return [(index + 1) % config.sliding_window_pattern != 0 for index in layers]
    if len(config.layer_types) != len(layers):
        raise damaged("config.json", "layer_types does not have one item per layer")
    return [kind == "sliding_attention" for kind in config.layer_types]


def _with_plain_gain(tensor: Tensor, config: _Config) -> Tensor:
    """Gemma stores a norm's gain less one. The query norm also carries the attention scale."""
    if not tensor.name.endswith("norm.weight"):
        return tensor
    scale = _query_correction(config) if tensor.name.endswith("attn_q_norm.weight") else 1.0
    return replace(tensor, chunks=lambda: ((gain + 1) * scale for gain in tensor.chunks()))


def _query_correction(config: _Config) -> float:
    """llama.cpp has no key for the scale: it assumes the published models', by their depth."""
    is_27b = config.num_hidden_layers == 62
    assumed = config.hidden_size // config.num_attention_heads if is_27b else config.head_width
    return math.sqrt(assumed / config.query_pre_attn_scalar)
