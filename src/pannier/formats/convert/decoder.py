"""What the Llama-shaped decoders share: their config, their keys and their tensors."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import msgspec

from pannier.formats.convert.checkpoint import Checkpoint, Count, Positive, unsupported
from pannier.formats.convert.output import Conversion, File, Keys, Tensor, copied, model_keys
from pannier.formats.convert.rope import Rope, interleave_halves, scaling_keys, scaling_tensors
from pannier.formats.convert.safetensors import Stored, Weights
from pannier.formats.convert.tokenizers import read_tokenizer

# A block's matrices: transformers' name and llama.cpp's.
PROJECTIONS = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
HEAD_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}


class DecoderConfig(msgspec.Struct, kw_only=True):
    """config.json, with the defaults of transformers' LlamaConfig."""

    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    vocab_size: Count = 32000
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    sliding_window: Count | None = None
    use_sliding_window: bool = True
    rope_theta: Positive = 10000.0
    partial_rotary_factor: float = 1.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def rope(self) -> Rope:
        return self.rope_scaling or self.rope_parameters or Rope()

    @property
    def theta(self) -> float:
        return self.rope.rope_theta or self.rope_theta

    @property
    def context_length(self) -> int:
        """llama.cpp runs these families without a window, which is exact up to its width."""
        if self.sliding_window and self.use_sliding_window:
            return min(self.sliding_window, self.max_position_embeddings)
        return self.max_position_embeddings


@dataclass(frozen=True)
class Decoder:
    """How one family departs from Llama."""

    architecture: str
    norms: Mapping[str, str] = field(default_factory=NORMS.copy)
    activation: str = "silu"

    def plan(self, checkpoint: Checkpoint, config: DecoderConfig) -> Conversion:
        weights = Weights(checkpoint)
        conversion = self.plan_within(checkpoint, config, weights, "model")
        weights.check_all_taken(ignoring=r"rotary_emb\.inv_freq$|^lm_head\.weight$")
        return conversion

    def plan_within(
        self, checkpoint: Checkpoint, config: DecoderConfig, weights: Weights, prefix: str
    ) -> Conversion:
        """Takes the decoder's tensors, named under `prefix`, and leaves the others."""
        if config.hidden_act != self.activation:
            raise unsupported(f"the activation {config.hidden_act!r}")
        if not config.head_width or config.head_width % 2:
            raise unsupported(f"attention heads {config.head_width} wide")
        if config.partial_rotary_factor != 1 or config.rope.partial_rotary_factor != 1:
            raise unsupported("partial rotary embeddings")
        keys = self._keys(config)
        tensors = list(self._tensors(config, weights, prefix))
        tokenizer = read_tokenizer(checkpoint, config.vocab_size)
        return Conversion(File(keys | tokenizer.keys, tensors), tokenizer.stop)

    def _keys(self, config: DecoderConfig) -> Keys:
        keys: Keys = {
            "block_count": config.num_hidden_layers,
            "context_length": config.context_length,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "vocab_size": config.vocab_size,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.kv_heads,
            "attention.key_length": config.head_width,
            "attention.value_length": config.head_width,
            "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
            "rope.dimension_count": config.head_width,
            "rope.freq_base": config.theta,
        }
        keys |= scaling_keys(config.rope, config.max_position_embeddings, self.architecture)
        return model_keys(self.architecture, keys)

    def _tensors(self, config: DecoderConfig, weights: Weights, prefix: str) -> Iterator[Tensor]:
        table = (config.vocab_size, config.hidden_size)
        yield copied("token_embd.weight", weights.take(f"{prefix}.embed_tokens.weight", table))
        yield from scaling_tensors(config.rope, config.theta, config.head_width)
        for index in range(config.num_hidden_layers):
            yield from self._block(config, weights, f"{prefix}.layers.{index}", f"blk.{index}")
        yield copied("output_norm.weight", weights.take(f"{prefix}.norm.weight", table[1:]))
        if not config.tie_word_embeddings:
            yield copied("output.weight", weights.take("lm_head.weight", table))

    def _block(
        self, config: DecoderConfig, weights: Weights, layer: str, block: str
    ) -> Iterator[Tensor]:
        for module, name in self.norms.items():
            width = config.head_width if module in HEAD_NORMS else config.hidden_size
            stored = weights.take(f"{layer}.{module}.weight", (width,))
            yield copied(f"{block}.{name}.weight", stored)
        for module, name in PROJECTIONS.items():
            shape = _projection_shapes(config)[name]
            parts = {"weight": shape}
            if f"{layer}.{module}.bias" in weights:
                parts["bias"] = shape[:1]
            for part, part_shape in parts.items():
                stored = weights.take(f"{layer}.{module}.{part}", part_shape)
                target = f"{block}.{name}.{part}"
                yield projection(target, stored, self.architecture, config.head_width)


def projection(name: str, source: Stored, architecture: str, head_width: int) -> Tensor:
    """A tensor whose rows are a projection's outputs, in the order llama.cpp wants them."""
    if architecture == "llama" and (".attn_q." in name or ".attn_k." in name):
        change = functools.partial(interleave_halves, head_width=head_width)
        return copied(name, source, change, row_multiple=head_width)
    return copied(name, source)


def _projection_shapes(config: DecoderConfig) -> dict[str, tuple[int, ...]]:
    width, inner = config.hidden_size, config.intermediate_size
    queries = config.num_attention_heads * config.head_width
    keys = config.kv_heads * config.head_width
    return {
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_gate": (inner, width),
        "ffn_up": (inner, width),
        "ffn_down": (width, inner),
    }
