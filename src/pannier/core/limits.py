"""Bounds on input, set above what real use brings. docs/api.md states them."""

from pannier.core.sizes import MIB

BODY_BYTES = 64 * MIB
JSON_DEPTH = 128
SCHEMA_DEPTH = 64
IMAGES_PER_REQUEST = 32
IMAGE_PIXELS = 100_000_000
BATCH_INPUTS = 16_384
CHOICES = 16
TOP_LOGPROBS = 20
STOP_STRINGS = 256
IMAGINED_DEVICES = 16
# Chunks held for a client that has stopped reading, after its socket buffers are full.
UNREAD_CHUNKS = 2048
