"""Llama 4 Scout and Maverick."""

from pannier.formats.dialects.dialect import Dialect, ImageStyle, embeds_vision
from pannier.formats.dialects.draft import Draft
from pannier.formats.dialects.projector import CENTRED, extract

_VISION_NAMES = {
    "v.patch_embedding": "v.patch_embd",
    "v.positional_embedding_vlm": "v.position_embd.weight",
    "v.class_embedding": "v.class_embd",
    "v.layernorm_pre": "v.pre_ln",
    "v.layernorm_post": "v.post_ln",
    "v.vision_adapter.mlp.fc1": "mm.model.mlp.1",
    "v.vision_adapter.mlp.fc2": "mm.model.mlp.2",
    "mm.linear_1": "mm.model.fc",
    "attn_norm": "ln1",
    "ffn_norm": "ln2",
    "attn_output": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}


def text(model: Draft) -> None:
    model.name_pre_tokenizer("llama4")


def projector(model: Draft) -> Draft:
    result = extract(model, "llama4", "gelu", CENTRED, _VISION_NAMES)
    result.set("vision.attention.layer_norm_epsilon", model["vision.layer_norm_epsilon"])
    result.set("vision.projector.scale_factor", round(1 / model["vision.pixel_shuffle_ratio"]))
    return result


# mtmd leaves out the token that precedes a tile, and returns the grid column by column.
_STYLE = ImageStyle(lead_token="<|image|>", transpose=True)

DIALECT = Dialect(("llama4",), text, embeds_vision, projector, _STYLE)
