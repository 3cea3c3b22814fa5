"""EmbeddingGemma, which Ollama files as a gemma3 with two dense layers after the pooling."""

from pannier.formats.dialects.dialect import Dialect, has_tensors
from pannier.formats.dialects.draft import Draft
from pannier.formats.dialects.families import gemma3


def text(model: Draft) -> None:
    gemma3.text(model)
    model.become("gemma-embedding")
    model.drop("attention.causal")
    model.rename({"dense.0": "dense_2", "dense.1": "dense_3", "norm": "output_norm"})
    for layer in ("dense_2", "dense_3"):
        inputs, outputs = model.shape(f"{layer}.weight")
        model.set(f"{layer}_feat_in", inputs)
        model.set(f"{layer}_feat_out", outputs)


DIALECT = Dialect(("gemma3",), text, lambda header: has_tensors(header, "dense.0."))
