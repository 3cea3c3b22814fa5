import contextlib
import io
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pannier.core.errors import BadRequestError
from pannier.formats.ggml import TENSOR_TYPES
from pannier.formats.gguf import MAX_ARRAY_ITEMS, MAX_KEYS, MAX_TENSORS, read_header
from pannier.formats.values import Array, Kind, encode_string

TOKENS = ["<s>", "é", *(f"t{n}" for n in range(300))]


def write_sample(path, tokens=TOKENS):
    """Written by llama.cpp's own Python package, so that the reader is not judged by our writer."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(2)
    writer.add_file_type(7)
    writer.add_array("llama.per_layer", [3, 4])
    writer.add_token_list(tokens)
    writer.add_tensor("a.weight", np.arange(6, dtype=np.float32).reshape(2, 3))
    q8 = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("b.weight", gguf.quantize(np.ones((2, 32), np.float32), q8), raw_dtype=q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return write_sample(tmp_path_factory.mktemp("gguf") / "sample.gguf")


def test_reads_what_the_gguf_package_wrote(sample):
    header = read_header(sample)
    assert (header.architecture, header.kind, header.file_type) == ("llama", "model", "Q8_0")
    assert (header.get("block_count"), header.get("per_layer")) == (2, [3, 4])
    assert header.parameter_count == 70
    assert [(t.name, t.shape, t.type_name, t.offset, t.size) for t in header.tensors] == [
        (t.name, tuple(t.shape), t.tensor_type.name, t.data_offset, t.n_bytes)
        for t in gguf.GGUFReader(sample).tensors
    ]


def test_long_arrays_are_decoded_on_demand(sample):
    header = read_header(sample)
    assert isinstance(header.metadata["tokenizer.ggml.tokens"], Array)
    assert header.vocabulary_size == len(TOKENS)
    assert [header.token_text(n) for n in (1, 301, 302, -1, None)] == ["é", "t299", "", "", ""]
    assert read_header(sample, arrays=True).metadata["tokenizer.ggml.tokens"] == TOKENS


def test_a_stream_may_give_short_reads_and_need_not_hold_the_tensors(sample):
    class Trickle(io.BytesIO):
        def read(self, size):
            return super().read(min(size, 7))

    whole = read_header(sample)
    assert read_header(Trickle(sample.read_bytes()[: whole.data_offset])) == whole


def test_type_sizes_agree_with_the_gguf_package():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        # The package has a stale size for Q8_1, which no file uses.
        if kind.name != "Q8_1":
            assert TENSOR_TYPES[kind] == (kind.name, *sizes)


@pytest.mark.parametrize("missing", [40, 200, 3000])
def test_truncated_file(sample, tmp_path, missing):
    (tmp_path / "cut").write_bytes(sample.read_bytes()[:-missing])
    with pytest.raises(BadRequestError, match="truncated"):
        read_header(tmp_path / "cut")


def one_key(value):
    return b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + encode_string("k") + value


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a GGUF file"),
        (b"<!doctype html>", "not a GGUF file"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "little-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, MAX_TENSORS + 1, 0), "tensors, over the limit"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, MAX_KEYS + 1), "keys, over the limit"),
        (one_key(struct.pack("<IQ", Kind.STRING, 1 << 60)), "string, over the limit"),
        (one_key(struct.pack("<IIQ", 9, Kind.INT8, MAX_ARRAY_ITEMS + 1)), "array, over the limit"),
        (one_key(struct.pack("<IIQQ", 9, Kind.STRING, 2, 2**64 - 1)), "header is over the limit"),
        (one_key(struct.pack("<IIQ", 9, Kind.ARRAY, 1)), "array of arrays"),
        (one_key(struct.pack("<I", 13)), "unknown type"),
    ],
)
def test_refusals_name_their_cause(data, message):
    with pytest.raises(BadRequestError, match=message):
        read_header(io.BytesIO(data))


def test_missing_file(tmp_path):
    with pytest.raises(BadRequestError, match="cannot read"):
        read_header(tmp_path / "absent")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_sample(tmp_path_factory.mktemp("gguf") / "small.gguf", TOKENS[:3]).read_bytes()


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(
    edits=st.lists(st.tuples(st.integers(4, 360), st.binary(min_size=1, max_size=8)), max_size=3),
    length=st.none() | st.integers(0, 360),
)
def test_a_damaged_header_is_read_or_refused(small, edits, length):
    data = bytearray(small)
    for at, patch in edits:
        data[at : at + len(patch)] = patch
    with contextlib.suppress(BadRequestError):
        header = read_header(io.BytesIO(data[:length]), arrays=True)
        assert header.file_type
        assert header.kind
        assert header.parameter_count >= 0
        assert isinstance(header.token_text(header.vocabulary_size - 1), str)
