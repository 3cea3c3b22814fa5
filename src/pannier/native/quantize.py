"""Quantizing a GGUF with llama.cpp."""

import ctypes
import os

from pannier.core.errors import BadRequestError, PannierError
from pannier.core.messages import Quantize
from pannier.native.library import llama, log

_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


def quantize(request: Quantize) -> None:
    name = request.file_type.upper()
    constant = "ALL_F32" if name == "F32" else f"MOSTLY_{_ALIASES.get(name, name)}"
    if (file_type := getattr(llama, f"LLAMA_FTYPE_{constant}", None)) is None:
        raise BadRequestError(f"{request.file_type} is not a quantization; try Q8_0 or Q4_K_M")
    parameters = llama.llama_model_quantize_default_params()
    parameters.ftype, parameters.nthread = file_type, request.threads
    llama.llama_backend_init()
    log.clear()
    paths = os.fsencode(request.source), os.fsencode(request.destination)
    if llama.llama_model_quantize(*paths, ctypes.byref(parameters)):
        raise PannierError(
            f"quantizing to {name} failed: {log.cause()}; check the free disk space, and that "
            "the source is F32, F16 or BF16"
        )
