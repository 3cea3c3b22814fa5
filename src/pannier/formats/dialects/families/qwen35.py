"""Qwen3.5 and Qwen3-Next, whose layers are part attention and part recurrent."""

from pannier.formats.dialects.dialect import Dialect, embeds_vision
from pannier.formats.dialects.draft import Draft
from pannier.formats.dialects.families import qwen3vl
from pannier.formats.gguf import Header

_SECTIONS = 4


def recognises(header: Header) -> bool:
    return embeds_vision(header) or any(t.name.endswith(".ssm_dt") for t in header.tensors)


def text(model: Draft) -> None:
    model.hide("mtp.")
    model.add_suffix(".ssm_dt", ".bias")
    # Ollama marks the recurrent layers with a zero.
    if isinstance(kv_heads := model["attention.head_count_kv"], list):
        model.set("attention.head_count_kv", max(kv_heads))
    if sections := model.get("rope.dimension_sections") or model.get("rope.mrope_section"):
        model.set("rope.dimension_sections", sections + [0] * (_SECTIONS - len(sections)))


DIALECT = Dialect(("qwen35", "qwen35moe", "qwen3next"), text, recognises, qwen3vl.projector)
