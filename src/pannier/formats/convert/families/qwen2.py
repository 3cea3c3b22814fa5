"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from pannier.formats.convert.checkpoint import Checkpoint
from pannier.formats.convert.decoder import Decoder, DecoderConfig
from pannier.formats.convert.output import Conversion


class QwenConfig(DecoderConfig, kw_only=True):
    use_sliding_window: bool = False


def plan(checkpoint: Checkpoint) -> Conversion:
    return Decoder("qwen2").plan(checkpoint, checkpoint.read("config.json", QwenConfig))
