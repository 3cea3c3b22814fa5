"""Quantizing a GGUF with llama.cpp."""

import ctypes
import os

from pannier.core.errors import BadRequestError, PannierError
from pannier.core.footprint import QUANTIZER_BUFFER
from pannier.core.messages import Quantize
from pannier.native.library import llama, log


def quantize(request: Quantize) -> None:
    name = request.file_type.upper()
    constant = "ALL_F32" if name == "F32" else f"MOSTLY_{name}"
    if (file_type := getattr(llama, f"LLAMA_FTYPE_{constant}", None)) is None:
        raise BadRequestError(f"{request.file_type} is not a quantization; try Q8_0 or Q4_K_M")
    parameters = llama.llama_model_quantize_default_params()
    parameters.ftype, parameters.nthread = file_type, request.threads
    parameters.max_buf_size = QUANTIZER_BUFFER
    llama.llama_backend_init()
    log.clear()
    paths = os.fsencode(request.source), os.fsencode(request.destination)
    if llama.llama_model_quantize(*paths, ctypes.byref(parameters)):
        raise PannierError(
            f"quantizing to {name} failed: {log.cause()}; check the free disk space, and that "
            "the source is F32, F16 or BF16"
        )
