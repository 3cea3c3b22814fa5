"""Gemma 4. Its embedded audio encoder is left unused."""

from pannier.formats.dialects.dialect import Dialect, embeds_vision, has_tensors
from pannier.formats.dialects.draft import Draft
from pannier.formats.dialects.projector import UNCHANGED, extract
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


def projector(model: Draft) -> Draft:
    # The clamps are also stored one by one, which is how mtmd reads them.
    model.hide("mm.a.", "v.clamp_data")
    result = extract(model, "gemma4v", "gelu", UNCHANGED, {})
    result.set("vision.projector.scale_factor", model.get("vision.projector.scale_factor", 3))
    # mtmd requires the key, though this encoder takes any size.
    result.default("vision.image_size", 224)
    return result


DIALECT = Dialect(("gemma4",), text, recognises, projector)
