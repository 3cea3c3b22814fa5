"""What every projector made from embedded vision tensors has in common."""

from collections.abc import Mapping

from pannier.formats.dialects.draft import Draft
from pannier.formats.dialects.transforms import as_f32

Normalization = tuple[list[float], list[float]]
# The mean and standard deviation of each colour.
UNCHANGED: Normalization = [0.0] * 3, [1.0] * 3
CENTRED: Normalization = [0.5] * 3, [0.5] * 3
CLIP: Normalization = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]

_SHARED_KEYS = (
    "vision.block_count",
    "vision.embedding_length",
    "vision.feed_forward_length",
    "vision.image_size",
    "vision.patch_size",
    "vision.attention.head_count",
    "vision.attention.layer_norm_epsilon",
    "vision.image_mean",
    "vision.image_std",
)


def extract(
    model: Draft, kind: str, activation: str, normalization: Normalization, names: Mapping[str, str]
) -> Draft:
    """The model's vision keys and tensors, the tensors renamed by `names`."""
    tensors = {name: t for name, t in model.tensors.items() if name.startswith(("v.", "mm."))}
    projector = Draft("clip", {"general.type": "mmproj"}, tensors)
    projector.set("projector_type", kind)
    projector.set("has_vision_encoder", True)
    projector.set(f"use_{activation}", True)
    projector.set("vision.projection_dim", model["embedding_length"])
    for key in _SHARED_KEYS:
        if key in model:
            projector.set(key, model[key])
    projector.default("vision.image_mean", normalization[0])
    projector.default("vision.image_std", normalization[1])
    projector.rename(names)
    projector.default("vision.feed_forward_length", projector.shape("v.blk.0.ffn_up.weight")[1])
    # ggml's convolution and its addition of positions need F32 on some backends.
    for name, tensor in list(projector.tensors.items()):
        if name.startswith(("v.patch_embd.", "v.position_embd.", "v.class_embd")):
            projector.put(as_f32(tensor))
    return projector
