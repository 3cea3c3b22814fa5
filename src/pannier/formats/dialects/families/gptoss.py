"""gpt-oss."""

from pannier.formats.dialects.dialect import Dialect
from pannier.formats.dialects.draft import Draft
from pannier.formats.dialects.transforms import as_f32


def text(model: Draft) -> None:
    model.become("gpt-oss")
    model.name_pre_tokenizer("gpt-4o")
    model.default("rope.scaling.type", "yarn")
    model.size_experts()
    model.rename({"attn_out": "attn_output", "ffn_norm": "post_attention_norm"})
    model.add_suffix(".attn_sinks", ".weight")
    # ggml adds an expert's bias only in F32.
    for name, tensor in list(model.tensors.items()):
        if name.endswith("_exps.bias"):
            model.put(as_f32(tensor))


DIALECT = Dialect(("gptoss",), text)
