"""Llama, and Mistral, which llama.cpp runs as Llama."""

from pannier.formats.convert.checkpoint import Checkpoint
from pannier.formats.convert.decoder import Decoder, DecoderConfig
from pannier.formats.convert.output import Conversion

LLAMA = Decoder("llama")


def plan(checkpoint: Checkpoint) -> Conversion:
    return LLAMA.plan(checkpoint, checkpoint.read("config.json", DecoderConfig))
