"""Gemma 4's text model. Its embedded vision and audio encoders are left unused."""

from pannier.formats.dialects.dialect import Dialect, embeds_vision, has_tensors
from pannier.formats.dialects.draft import Draft
from pannier.formats.gguf import Header

_OTHER_ENCODERS = ("a.", "model.vision_tower.")


def recognises(header: Header) -> bool:
    return (
        embeds_vision(header)
        or has_tensors(header, *_OTHER_ENCODERS)
        or header.metadata.get("tokenizer.ggml.model") == "llama"
    )


def text(model: Draft) -> None:
    model.hide(*_OTHER_ENCODERS)
    model.set("tokenizer.ggml.model", "gemma4")
    model.rename({"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"})


DIALECT = Dialect(("gemma4",), text, recognises)
