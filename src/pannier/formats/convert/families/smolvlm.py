"""SmolVLM and Idefics3: a Llama decoder, and a SigLIP encoder written as its projector."""

from collections.abc import Iterator
from dataclasses import replace

import msgspec

from pannier.formats.convert.checkpoint import Checkpoint, Count, Positive, unsupported
from pannier.formats.convert.decoder import DecoderConfig
from pannier.formats.convert.families.llama import LLAMA
from pannier.formats.convert.output import Conversion, File, Keys, Tensor, copied, with_bias
from pannier.formats.convert.safetensors import Weights
from pannier.formats.ggml import F16


class _Text(DecoderConfig, kw_only=True):
    model_type: str = "llama"


class _Vision(msgspec.Struct):
    hidden_size: Count = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 16
    image_size: Count = 224
    patch_size: Count = 32
    layer_norm_eps: Positive = 1e-6
    hidden_act: str = "gelu_pytorch_tanh"


class _Config(msgspec.Struct):
    text_config: _Text
    vision_config: _Vision
    scale_factor: Count = 2


class _Edge(msgspec.Struct):
    longest_edge: Count


class _Preprocessor(msgspec.Struct):
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    size: _Edge | None = None


def plan(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.read("config.json", _Config)
    if config.text_config.model_type != "llama":
        raise unsupported(f"a {config.text_config.model_type!r} text model")
    if config.vision_config.hidden_act != "gelu_pytorch_tanh":
        raise unsupported(f"the vision activation {config.vision_config.hidden_act!r}")
    weights = Weights(checkpoint)
    config.text_config.tie_word_embeddings = "lm_head.weight" not in weights
    text = LLAMA.plan_within(checkpoint, config.text_config, weights, "model.text_model")
    preprocessor = checkpoint.read_optional("preprocessor_config.json", _Preprocessor)
    projector = File(_keys(config, preprocessor), list(_tensors(config, weights)))
    weights.check_all_taken()
    return replace(text, projector=projector)


def _keys(config: _Config, preprocessor: _Preprocessor) -> Keys:
    vision = config.vision_config
    edge = preprocessor.size.longest_edge if preprocessor.size else vision.image_size
    return {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "general.file_type": F16,
        "clip.projector_type": "idefics3",
        "clip.has_vision_encoder": True,
        "clip.use_gelu": True,
        "clip.vision.block_count": vision.num_hidden_layers,
        "clip.vision.embedding_length": vision.hidden_size,
        "clip.vision.feed_forward_length": vision.intermediate_size,
        "clip.vision.attention.head_count": vision.num_attention_heads,
        "clip.vision.attention.layer_norm_epsilon": vision.layer_norm_eps,
        "clip.vision.image_size": vision.image_size,
        "clip.vision.patch_size": vision.patch_size,
        "clip.vision.preproc_image_size": edge,
        "clip.vision.image_mean": list(preprocessor.image_mean),
        "clip.vision.image_std": list(preprocessor.image_std),
        "clip.vision.projection_dim": config.text_config.hidden_size,
        "clip.vision.projector.scale_factor": config.scale_factor,
    }


def _tensors(config: _Config, weights: Weights) -> Iterator[Tensor]:
    vision, root = config.vision_config, "model.vision_model"
    width, inner, patch = vision.hidden_size, vision.intermediate_size, vision.patch_size
    kernel = (width, 3, patch, patch)
    yield from with_bias(
        weights, f"{root}.embeddings.patch_embedding", "v.patch_embd", kernel, f32=True
    )
    grid = ((vision.image_size // patch) ** 2, width)
    positions = weights.take(f"{root}.embeddings.position_embedding.weight", grid)
    yield copied("v.position_embd.weight", positions, f32=True)
    for index in range(vision.num_hidden_layers):
        for module, name, shape in (
            ("layer_norm1", "ln1", (width,)),
            ("self_attn.q_proj", "attn_q", (width, width)),
            ("self_attn.k_proj", "attn_k", (width, width)),
            ("self_attn.v_proj", "attn_v", (width, width)),
            ("self_attn.out_proj", "attn_out", (width, width)),
            ("layer_norm2", "ln2", (width,)),
            ("mlp.fc1", "ffn_up", (inner, width)),
            ("mlp.fc2", "ffn_down", (width, inner)),
        ):
            source = f"{root}.encoder.layers.{index}.{module}"
            yield from with_bias(weights, source, f"v.blk.{index}.{name}", shape)
    yield from with_bias(weights, f"{root}.post_layernorm", "v.post_ln", (width,))
    merged = (config.text_config.hidden_size, width * config.scale_factor**2)
    connector = weights.take("model.connector.modality_projection.proj.weight", merged)
    yield copied("mm.model.fc.weight", connector)
