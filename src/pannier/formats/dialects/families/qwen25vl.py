"""Qwen2.5-VL, which llama.cpp runs as qwen2vl."""

from pannier.formats.dialects.dialect import Dialect
from pannier.formats.dialects.draft import Draft
from pannier.formats.dialects.projector import CLIP, extract

_VISION_NAMES = {
    "v.patch_embd_0.weight": "v.patch_embd.weight",
    "v.patch_embd_1.weight": "v.patch_embd.weight.1",
    "v.merger.ln_q": "v.post_ln",
    "v.merger.mlp": "mm",
}


def text(model: Draft) -> None:
    model.become("qwen2vl")
    model.set("rope.dimension_sections", [*model.get("rope.mrope_section", (16, 24, 24)), 0])


def projector(model: Draft) -> Draft:
    result = extract(model, "qwen2.5vl_merger", "silu", CLIP, _VISION_NAMES)
    # Every nth block attends to the whole image; the others, within windows.
    first_full_block = (model.get("vision.fullatt_block_indexes") or [7])[0]
    result.set("vision.n_wa_pattern", first_full_block + 1)
    result.set("vision.window_size", model.get("vision.window_size", 112))
    result.set("vision.image_size", 560)
    return result


DIALECT = Dialect(("qwen25vl",), text, projector=projector)
