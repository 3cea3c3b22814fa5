"""Tiny checkpoints through the converter and llama.cpp, against a NumPy forward pass."""

import tracemalloc

import numpy as np
import pytest

from pannier.core.errors import BadRequestError
from pannier.formats.convert import check_supported, convert, convert_adapter, safetensors
from pannier.formats.dialects import text_view
from pannier.formats.gguf import read_header
from tests.formats.forward import decoder_logits
from tests.formats.llama_runner import running
from tests.support.tiny_checkpoints import (
    convert_folder,
    files_in,
    random_tensors,
    sentencepiece_tokenizer,
    write_decoder,
    write_json,
    write_safetensors,
)

TOKENS = np.random.default_rng(1).integers(5, 500, 80).tolist()
# Logits have a standard deviation near 1; the error is llama.cpp's F16 arithmetic.
TOLERANCE = 0.02
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LINEAR = {"rope_type": "linear", "factor": 8.0}
GEMMA = {
    "num_hidden_layers": 4,
    "tie_word_embeddings": True,
    "sliding_window": 16,
    "sliding_window_pattern": 3,
    "rope_theta": 1e6,
    "rope_local_base_freq": 100.0,
    "rope_scaling": LINEAR,
    "query_pre_attn_scalar": 256,
    "tokenizer": sentencepiece_tokenizer(),
}
CASES = {
    "llama": ("Llama", {}),
    "llama, bf16 shards": ("Llama", {"dtype": "BF16", "shards": 3}),
    "llama, f16, tied": ("Llama", {"dtype": "F16", "tie_word_embeddings": True}),
    "llama 3.1 rope": ("Llama", {"rope_scaling": LLAMA3_ROPE}),
    "llama, biases, linear rope": ("Llama", {"attention_bias": True, "rope_scaling": LINEAR}),
    "mistral": ("Mistral", {"head_dim": 32, "tokenizer": sentencepiece_tokenizer()}),
    "qwen2": ("Qwen2", {}),
    "qwen3, yarn": ("Qwen3", {"head_dim": 32, "rope_scaling": YARN}),
    "gemma3": ("Gemma3", GEMMA),
}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


def logits(model_path, adapter=None):
    with running(model_path) as model:
        if adapter:
            model.apply_adapter(adapter)
        model.feed(TOKENS)
        return model.logits()


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_the_reference(case, source, tmp_path, monkeypatch):
    # Small enough that every matrix goes through in several runs of rows.
    monkeypatch.setattr(safetensors, "CHUNK_ELEMENTS", 1500)
    family, settings = CASES[case]
    config, weights = write_decoder(source, family, **settings)
    model = convert_folder(source, tmp_path).model
    assert text_view(model) is None
    assert logits(model) == pytest.approx(decoder_logits(config, weights, TOKENS), abs=TOLERANCE)


def test_transformers_5_spells_gemmas_settings_differently(source, tmp_path):
    config, _ = write_decoder(source, "Gemma3", **GEMMA)
    expected = convert_folder(source, tmp_path / "old").model.read_bytes()
    config["rope_parameters"] = {
        "full_attention": {"rope_theta": config.pop("rope_theta"), **config.pop("rope_scaling")},
        "sliding_attention": {"rope_theta": config.pop("rope_local_base_freq")},
    }
    del config["sliding_window_pattern"]
    config["layer_types"] = [f"{k}_attention" for k in ("sliding", "sliding", "full", "sliding")]
    write_json(source / "config.json", config)
    assert convert_folder(source, tmp_path / "new").model.read_bytes() == expected


def test_a_window_that_llama_cpp_would_ignore_limits_the_context(source, tmp_path):
    write_decoder(source, "Mistral", sliding_window=256)
    assert read_header(convert_folder(source, tmp_path).model).get("context_length") == 256


def test_memory_does_not_grow_with_a_tensor_and_progress_reaches_its_total(
    source, tmp_path, monkeypatch
):
    monkeypatch.setattr(safetensors, "CHUNK_ELEMENTS", 1 << 14)
    write_decoder(source, intermediate_size=16384, num_hidden_layers=1)
    reports = []
    tracemalloc.start()
    try:
        convert(files_in(source), tmp_path, lambda *report: reports.append(report))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 16384 * 64 * 4 / 2
    assert reports == sorted(reports)
    assert reports[-1][0] == reports[-1][1]


def write_adapter(folder, weights, **settings):
    """Returns what the adapter adds to each weight, before scaling."""
    targets = [name for name in weights if name.endswith("_proj.weight")]
    tensors, products = {}, {}
    for seed, name in enumerate(targets):
        rows, columns = weights[name].shape
        down, up = random_tensors({"a": (4, columns), "b": (rows, 4)}, seed).values()
        stem = "base_model.model." + name.removesuffix(".weight")
        tensors |= {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}
        products[name] = up @ down
    write_json(folder / "adapter_config.json", {"r": 4, "lora_alpha": 1, **settings})
    write_safetensors(folder / "adapter_model.safetensors", tensors)
    return products


@pytest.mark.parametrize(("family", "rslora"), [("Llama", False), ("Qwen2", True)])
def test_an_adapter_equals_its_merged_weights(family, rslora, source, tmp_path):
    config, weights = write_decoder(source, family)
    model = convert_folder(source, tmp_path).model
    products = write_adapter(tmp_path / "peft", weights, use_rslora=rslora)
    adapter = convert_adapter(files_in(tmp_path / "peft"), read_header(model), tmp_path)
    merged = {n: w + products.get(n, 0) / (2 if rslora else 4) for n, w in weights.items()}
    assert read_header(adapter).kind == "adapter"
    expected = decoder_logits(config, merged, TOKENS)
    assert logits(model, adapter) == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize(
    ("base", "settings", "message"),
    [
        ({"intermediate_size": 128}, {}, "its shape is"),
        ({"num_hidden_layers": 1}, {}, "unexpected tensor"),
        ({}, {"use_dora": True}, "not plain LoRA"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(base, settings, message, source, tmp_path):
    write_adapter(tmp_path / "peft", write_decoder(source)[1], **settings)
    write_decoder(source, **base)
    header = read_header(convert_folder(source, tmp_path).model)
    with pytest.raises(BadRequestError, match=message):
        convert_adapter(files_in(tmp_path / "peft"), header, tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["T5ForConditionalGeneration"]}, "T5ForConditionalGeneration"),
        ({"model_type": "whisper"}, "whisper"),
        ({"architectures": [["odd"]]}, "unsupported architecture"),
        ({"architectures": ["Qwen2ForCausalLM"], "quantization_config": {"bits": 4}}, "quantized"),
    ],
)
def test_an_unsupported_checkpoint_is_refused_from_its_config(config, message):
    with pytest.raises(BadRequestError, match=message):
        check_supported(config)


def assert_refused(source, destination, message):
    with pytest.raises(BadRequestError, match=message) as refusal:
        convert_folder(source, destination)
    assert "\n" not in str(refusal.value)
    assert not list(destination.glob("*"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"intermediate_size": 128}, "its shape is"),
        ({"num_hidden_layers": 1 << 30}, "lacks tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "unexpected tensor model.layers.1"),
        ({"hidden_act": "relu"}, "activation 'relu'"),
        ({"rope_scaling": {"type": "longrope"}}, "'longrope' rope scaling"),
        ({"partial_rotary_factor": 0.5}, "partial rotary"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(change, message, source, tmp_path):
    config, _ = write_decoder(source)
    write_json(source / "config.json", config | change)
    assert_refused(source, tmp_path / "out", message)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", lambda data: data[:-1], "config.json is not valid"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", lambda data: b"[]", "tokenizer.json is not valid"),
        ("tokenizer_config.json", lambda data: data.replace(b"for", rb"\ud800"), "not valid"),
        ("model-00002-of-00002.safetensors", None, "has no model-00002"),
        ("model-00002-of-00002.safetensors", lambda data: data[:-9], "truncated"),
        ("model-00002-of-00002.safetensors", lambda data: b"version https", "not a safetensors"),
        ("model-00002-of-00002.safetensors", lambda data: data.replace(b"F32", b"I32"), "I32"),
        ("model-00002-of-00002.safetensors", lambda data: data[:-1] + b"\x70", "too large for F16"),
    ],
)
def test_a_damaged_file_is_refused(name, damage, message, source, tmp_path):
    write_decoder(source, shards=2)
    if damage:
        (source / name).write_bytes(damage((source / name).read_bytes()))
    else:
        (source / name).unlink()
    assert_refused(source, tmp_path / "out", message)
