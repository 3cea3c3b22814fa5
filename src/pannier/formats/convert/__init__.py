"""Safetensors checkpoints to GGUF. NumPy and the families load only when a conversion starts."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pannier.core.errors import BadRequestError
from pannier.formats.gguf import Header

if TYPE_CHECKING:
    from pannier.formats.convert.output import Conversion

# The class that config.json names, and the module under `families` that converts it.
_FAMILIES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Gemma3ForCausalLM": "gemma3",
    "BertModel": "bert",
    "BertForMaskedLM": "bert",
    "BertForSequenceClassification": "cross_encoder",
    "Idefics3ForConditionalGeneration": "smolvlm",
    "SmolVLMForConditionalGeneration": "smolvlm",
}


@dataclass(frozen=True)
class Converted:
    model: Path
    projector: Path | None
    stop: tuple[str, ...]


def check_supported(config: dict[str, Any]) -> None:
    """Refuses, from config.json alone, a checkpoint that is not worth downloading."""
    _family(config)


def convert(
    files: Mapping[str, Path], destination: Path, progress: Callable[[int, int], None]
) -> Converted:
    """Writes unquantized GGUF into the folder `destination`, reporting bytes done and in all."""
    from pannier.formats.convert.output import write_files

    result = _conversion(files)
    model = destination / "model.gguf"
    outputs = {model: result.model}
    projector = None
    if result.projector:
        projector = destination / "projector.gguf"
        outputs[projector] = result.projector
    write_files(outputs, progress)
    return Converted(model, projector, result.stop)


def outline(files: Mapping[str, Path], destination: Path, quantization: str) -> Converted:
    """What `convert` and then quantizing would write, with holes for the tensors. Reads none."""
    from pannier.formats.convert.outline import write_outline

    result = _conversion(files)
    is_embedder = any(key.endswith(".pooling_type") for key in result.model.keys)
    file_type = quantization or default_quantization(is_embedder=is_embedder)
    model = write_outline(destination / "model.gguf", result.model, file_type)
    projector = None
    if result.projector:
        projector = write_outline(destination / "projector.gguf", result.projector, "F16")
    return Converted(model, projector, result.stop)


def default_quantization(*, is_embedder: bool) -> str:
    """Embedders are small, and their vectors are compared with ones made elsewhere."""
    return "F16" if is_embedder else "Q8_0"


def convert_adapter(files: Mapping[str, Path], base: Header, destination: Path) -> Path:
    """Writes a PEFT LoRA adapter for the model `base` into the folder `destination`."""
    from pannier.formats.convert import lora
    from pannier.formats.convert.checkpoint import Checkpoint
    from pannier.formats.convert.output import write_files

    adapter = destination / "adapter.gguf"
    write_files({adapter: lora.plan(Checkpoint(files), base)}, lambda done, total: None)
    return adapter


def _conversion(files: Mapping[str, Path]) -> "Conversion":
    from pannier.formats.convert.checkpoint import Checkpoint

    checkpoint = Checkpoint(files)
    family = _family(checkpoint.read("config.json", dict[str, Any]))
    result: Conversion = importlib.import_module(f"{__name__}.families.{family}").plan(checkpoint)
    return result


def _family(config: object) -> str:
    fields = config if isinstance(config, dict) else {}
    names = fields.get("architectures")
    name = str(names[0] if isinstance(names, list) and names else fields.get("model_type"))
    if name not in _FAMILIES:
        raise BadRequestError(
            f"unsupported architecture {name!r}: safetensors import covers Llama, Mistral, Qwen2, "
            "Qwen3, Gemma 3 text, BERT and SmolVLM; use a GGUF of this model instead"
        )
    if fields.get("quantization_config"):
        raise BadRequestError(
            f"this {name} checkpoint is already quantized: import the original or use a GGUF of it"
        )
    return _FAMILIES[name]
