"""Dense Qwen3: Llama with a norm on each head's queries and keys."""

from pannier.formats.convert.checkpoint import Checkpoint
from pannier.formats.convert.decoder import HEAD_NORMS, NORMS, Decoder
from pannier.formats.convert.families.qwen2 import QwenConfig
from pannier.formats.convert.output import Conversion


def plan(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.read("config.json", QwenConfig)
    return Decoder("qwen3", NORMS | HEAD_NORMS).plan(checkpoint, config)
