"""Families whose files in Ollama's dialect need changes that we do not make."""

from collections.abc import Callable

from pannier.core.errors import BadRequestError
from pannier.formats.dialects.dialect import has_keys, has_tensors
from pannier.formats.gguf import Header

REMEDY = "use a standard GGUF of the model: pannier pull hf.co/OWNER/MODEL-GGUF"

# llama.cpp has no architecture of these names.
_OLLAMA_ONLY = ("deepseekocr", "glmocr", "nemotron_h_omni")


def _has_part(header: Header, part: str) -> bool:
    return any(part in tensor.name for tensor in header.tensors)


def _embedding_tables_differ(header: Header) -> bool:
    tables = ("token_embd.weight", "per_layer_token_embd.weight")
    return len({tensor.shape[-1] for tensor in header.tensors if tensor.name in tables}) > 1


# Architectures that both dialects have, and what gives Ollama's away.
_TELLS: dict[str, Callable[[Header], bool]] = {
    "gemma3n": _embedding_tables_differ,
    "lfm2": lambda header: has_tensors(header, "output_norm."),
    "lfm2moe": lambda header: has_tensors(header, "output_norm."),
    "laguna": lambda header: _has_part(header, ".attn_g."),
    "nemotron_h_moe": lambda h: _has_part(h, ".ffn_latent_in.") or has_tensors(h, "mtp."),
}


def check(header: Header) -> None:
    """Refuses a file that no family recognised and that llama.cpp would fail on obscurely."""
    family = header.architecture
    if family == "mllama":
        raise BadRequestError(
            "llama.cpp cannot run mllama (Llama 3.2 Vision) in any format; use a standard GGUF of "
            "another vision model, such as hf.co/ggml-org/gemma-3-4b-it-GGUF"
        )
    if (
        family in _OLLAMA_ONLY
        or (family in _TELLS and _TELLS[family](header))
        or (header.kind == "model" and _embeds_unknown_vision(header))
    ):
        raise BadRequestError(f"{family} files in Ollama's own format are not supported; {REMEDY}")


def _embeds_unknown_vision(header: Header) -> bool:
    return has_keys(header, "vision.block_count") and has_tensors(header, "v.")
