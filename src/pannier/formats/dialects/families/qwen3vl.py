"""Qwen3-VL, dense and mixture-of-experts."""

import math

from pannier.formats.dialects.dialect import Dialect, embeds_vision, has_keys
from pannier.formats.dialects.draft import Draft
from pannier.formats.dialects.projector import CENTRED, extract
from pannier.formats.dialects.transforms import frame, stacked
from pannier.formats.gguf import Header

# Ollama 0.24's bounds on an image, where the file's own upper one is eight times as large.
_MIN_PIXELS = 65_536
_MAX_PIXELS = 2_097_152

_VISION_NAMES = {
    "v.patch_embed": "v.patch_embd",
    "v.pos_embed": "v.position_embd",
    "v.merger.norm": "v.post_ln",
    "v.merger.linear_fc1": "mm.0",
    "v.merger.linear_fc2": "mm.2",
    "norm1": "ln1",
    "norm2": "ln2",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
}


def recognises(header: Header) -> bool:
    return embeds_vision(header) or not has_keys(header, "rope.dimension_sections")


def text(model: Draft) -> None:
    model.default("rope.dimension_sections", [24, 20, 20, 0])
    model.default("n_deepstack_layers", len(_deepstack_layers(model)))
    if model.get("expert_count"):
        model.size_experts()


def projector(model: Draft) -> Draft:
    deepstack = _deepstack_layers(model)
    merger_names = {
        f"v.deepstack_merger.{index}.{old}": f"v.deepstack.{layer}.{new}"
        for index, layer in enumerate(deepstack)
        for old, new in (("norm", "norm"), ("linear_fc1", "fc1"), ("linear_fc2", "fc2"))
    }
    result = extract(model, "qwen3vl_merger", "gelu", CENTRED, _VISION_NAMES | merger_names)
    blocks = [name for name in result.tensors if name.endswith(".attn_q.weight")]
    for query in blocks:
        _fuse_attention(result, query.removesuffix(".attn_q.weight"))
    kernel = result.tensors["v.patch_embd.weight"]
    result.put(frame("v.patch_embd.weight", kernel, 0))
    result.put(frame("v.patch_embd.weight.1", kernel, 1))
    positions_per_side = math.isqrt(result.shape("v.position_embd.weight")[1])
    result.set("vision.image_size", positions_per_side * model["vision.patch_size"])
    result.set("vision.is_deepstack_layers", [layer in deepstack for layer in range(len(blocks))])
    result.set("vision.spatial_merge_size", model.get("vision.spatial_merge_size", 2))
    result.set("vision.image_min_pixels", model.get("vision.shortest_edge") or _MIN_PIXELS)
    result.set("vision.image_max_pixels", _MAX_PIXELS)
    result.default("vision.attention.layer_norm_epsilon", 1e-6)
    return result


def _deepstack_layers(model: Draft) -> list[int]:
    return list(model.get("vision.deepstack_visual_indexes", ()))


def _fuse_attention(projector: Draft, block: str) -> None:
    for part in ("weight", "bias"):
        parts = [projector.tensors.pop(f"{block}.attn_{role}.{part}") for role in "qkv"]
        projector.put(stacked(f"{block}.attn_qkv.{part}", parts))


DIALECT = Dialect(("qwen3vl", "qwen3vlmoe"), text, recognises, projector)
